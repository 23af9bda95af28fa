//! IQ3_S and IQ3_XXS, whose codes each select four magnitudes from a code book.

use super::code_books::{IQ3_S_BOOK, IQ3_S_LEVELS, IQ3_XXS_BOOK, IQ3_XXS_LEVELS};
use super::dequantize::{field, fill};
use super::low_bits::with_parity;
use super::{f16_at, u32_at};

/// `quad` gives, for each four values, the entry of the code book, the signs of their octet and the four-bit scale.
fn iq3(d: f32, levels: [i8; 8], out: &mut [f32; 256], quad: impl Fn(usize) -> (u16, u8, u8)) {
    for (index, out) in out.chunks_exact_mut(4).enumerate() {
        let (entry, signs, scale) = quad(index);
        let sign = |at: usize| if signs >> (index % 2 * 4 + at) & 1 == 0 { 1 } else { -1 };
        fill(out, |at| {
            d * f32::from(2 * scale + 1) * f32::from(levels[usize::from(entry) >> (4 * at) & 15] * sign(at))
        });
    }
}

/// d 2, low bits of the codes 64, their ninth bits 8, signs 32, scales 4.
pub fn iq3_s(block: &[u8; 110], out: &mut [f32; 256]) {
    iq3(f16_at(block, 0), IQ3_S_LEVELS, out, |quad| {
        let code = usize::from(block[2 + quad]) | usize::from(field::<1, 1>(&block[66..], quad)) << 8;
        (IQ3_S_BOOK[code], block[74 + quad / 2], field::<4, 1>(&block[106..], quad / 8))
    });
}

/// d 2, codes 64, then a word for each 32 values: four times 7 signs, and the scale in the top 4 bits.
pub fn iq3_xxs(block: &[u8; 98], out: &mut [f32; 256]) {
    iq3(f16_at(block, 0) * 0.25, IQ3_XXS_LEVELS, out, |quad| {
        let word = u32_at(block, 66 + quad / 8 * 4);
        (IQ3_XXS_BOOK[usize::from(block[2 + quad])], with_parity(word >> (quad / 2 % 4 * 7)), (word >> 28) as u8)
    });
}
