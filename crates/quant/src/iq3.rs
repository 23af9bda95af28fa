//! IQ3_S and IQ3_XXS, whose codes each select four magnitudes from a code book.

use std::array;

use super::iq3_grids::{IQ3_S_GRID, IQ3_XXS_GRID};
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
        IQ3_S_GRID[usize::from(block[2 + group]) | ninth_bit << 8]
    };
    Iq3Block {
        d: f16_at(block, 0),
        scales: array::from_fn(|sub| 1 + 2 * (block[106 + sub / 2] >> (sub % 2 * 4) & 15)),
        values: signed_values(entry, |octet| block[74 + octet]),
    }
}

/// d 2, codes 64, then a word for each 32 values: four times 7 signs, and the scale in the top 4 bits.
fn iq3_xxs(block: &[u8]) -> Iq3Block {
    let word = |sub: usize| u32_at(block, 66 + 4 * sub);
    // The eighth sign makes the number of negative values even.
    let signs = |octet: usize| {
        let seven = (word(octet / 4) >> (octet % 4 * 7)) as u8 & 127;
        seven | (seven.count_ones() as u8 & 1) << 7
    };
    Iq3Block {
        d: f16_at(block, 0) * 0.25,
        scales: array::from_fn(|sub| 1 + 2 * (word(sub) >> 28) as u8),
        values: signed_values(|group| IQ3_XXS_GRID[usize::from(block[2 + group])], signs),
    }
}

/// `entry` gives the magnitudes of each 4 values, and `signs` the sign bits of each 8.
fn signed_values(entry: impl Fn(usize) -> u32, signs: impl Fn(usize) -> u8) -> [i8; 256] {
    let mut values = [0; 256];
    for (group, values) in values.as_chunks_mut::<4>().0.iter_mut().enumerate() {
        let (magnitudes, signs) = (entry(group).to_le_bytes(), signs(group / 2) >> (group % 2 * 4));
        *values = array::from_fn(|i| if signs >> i & 1 == 0 { magnitudes[i] as i8 } else { -(magnitudes[i] as i8) });
    }
    values
}
