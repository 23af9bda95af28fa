//! IQ3_S and IQ3_XXS, whose codes each select four magnitudes from a code book.

use std::array;

use super::code_books::{IQ3_S_BOOK, IQ3_S_LEVELS, IQ3_XXS_BOOK, IQ3_XXS_LEVELS};
use super::low_bits::with_parity;
use super::{f16_at, u32_at};
use crate::TensorType;

/// A block with its code book applied: weight `i` is `d * scales[i / 32] * values[i]`, exactly.
pub struct Iq3Block {
    /// The stored f16 for IQ3_S, and a quarter of it for IQ3_XXS, which an f16 may not hold exactly.
    pub d: f32,
    /// Odd, from 1 to 31.
    pub scales: [u8; 8],
    /// Within ±15 for IQ3_S, and ±62 for IQ3_XXS.
    pub values: [i8; 256],
}

/// Expands one block to integers.
///
/// # Panics
/// Unless `ty` is IQ3_S or IQ3_XXS, and `block` is one block of it.
pub fn iq3_integers(ty: TensorType, block: &[u8]) -> Iq3Block {
    assert_eq!(block.len(), ty.block_bytes());
    match ty {
        TensorType::IQ3_S => iq3_s(block),
        TensorType::IQ3_XXS => iq3_xxs(block),
        _ => panic!("{ty} is not an IQ3 type"),
    }
}

/// d 2, low bits of the codes 64, their ninth bits 8, signs 32, scales 4.
fn iq3_s(block: &[u8]) -> Iq3Block {
    let entry = |group: usize| {
        let ninth_bit = usize::from(block[66 + group / 8] >> (group % 8) & 1);
        IQ3_S_BOOK[usize::from(block[2 + group]) | ninth_bit << 8]
    };
    Iq3Block {
        d: f16_at(block, 0),
        scales: array::from_fn(|sub| 1 + 2 * (block[106 + sub / 2] >> (sub % 2 * 4) & 15)),
        values: signed_values(IQ3_S_LEVELS, entry, |octet| block[74 + octet]),
    }
}

/// d 2, codes 64, then a word for each 32 values: four times 7 signs, and the scale in the top 4 bits.
fn iq3_xxs(block: &[u8]) -> Iq3Block {
    let word = |sub: usize| u32_at(block, 66 + 4 * sub);
    let signs = |octet: usize| with_parity(word(octet / 4) >> (octet % 4 * 7));
    Iq3Block {
        d: f16_at(block, 0) * 0.25,
        scales: array::from_fn(|sub| 1 + 2 * (word(sub) >> 28) as u8),
        values: signed_values(IQ3_XXS_LEVELS, |group| IQ3_XXS_BOOK[usize::from(block[2 + group])], signs),
    }
}

/// `entry` gives the magnitudes of each 4 values, and `signs` the sign bits of each 8.
fn signed_values(levels: [i8; 8], entry: impl Fn(usize) -> u16, signs: impl Fn(usize) -> u8) -> [i8; 256] {
    let mut values = [0; 256];
    for (group, values) in values.as_chunks_mut::<4>().0.iter_mut().enumerate() {
        let (entry, signs) = (usize::from(entry(group)), signs(group / 2) >> (group % 2 * 4));
        *values = array::from_fn(|i| levels[entry >> (4 * i) & 15] * if signs >> i & 1 == 0 { 1 } else { -1 });
    }
    values
}
