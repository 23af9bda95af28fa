//! The definitions of the types that take one or two bits for a weight, in the manner of [`dequantize`](super::dequantize).

use super::code_books::{IQ1_S_BOOK, IQ1_S_LEVELS, IQ2_S_BOOK, IQ2_XS_BOOK, IQ2_XXS_BOOK, IQ2_XXS_LEVELS};
use super::dequantize::{field, fill};
use super::{f16_at, u32_at};

fn u16_at(block: &[u8], offset: usize) -> usize {
    u16::from_le_bytes([block[offset], block[offset + 1]]).into()
}

/// Adds to the lowest seven signs an eighth that makes the number of negative values even.
pub(super) fn with_parity(signs: u32) -> u8 {
    let seven = signs as u8 & 127;
    seven | (seven.count_ones() as u8 & 1) << 7
}

/// `octet` gives, for each eight values, the entry of the code book, the signs and the four-bit scale.
fn iq2(block: &[u8], out: &mut [f32; 256], octet: impl Fn(usize) -> (u16, u8, u8)) {
    let d = f16_at(block, 0);
    for (index, out) in out.chunks_exact_mut(8).enumerate() {
        let (entry, signs, scale) = octet(index);
        let factor = d * (0.5 + f32::from(scale)) * 0.25;
        let magnitude = |at: usize| f32::from(IQ2_XXS_LEVELS[usize::from(entry) >> (2 * at) & 3]);
        fill(out, |at| factor * magnitude(at) * if signs >> at & 1 == 0 { 1.0 } else { -1.0 });
    }
}

/// d 2, then for each 32 values: four codes, and a word of four times 7 signs with the scale in its top 4 bits.
pub fn iq2_xxs(block: &[u8; 66], out: &mut [f32; 256]) {
    iq2(block, out, |octet| {
        let (start, place) = (2 + octet / 4 * 8, octet % 4);
        let word = u32_at(block, start + 4);
        (IQ2_XXS_BOOK[usize::from(block[start + place])], with_parity(word >> (7 * place)), (word >> 28) as u8)
    });
}

/// d 2, 32 halfwords of a nine-bit code and 7 signs, a nibble of scale for each 16 values 8.
pub fn iq2_xs(block: &[u8; 74], out: &mut [f32; 256]) {
    iq2(block, out, |octet| {
        let both = u16_at(block, 2 + 2 * octet);
        (IQ2_XS_BOOK[both & 511], with_parity(both as u32 >> 9), field::<4, 1>(&block[66..], octet / 2))
    });
}

/// d 2, low bits of the codes 32, signs 32, their two high bits 8, a nibble of scale for each 16 values 8.
pub fn iq2_s(block: &[u8; 82], out: &mut [f32; 256]) {
    iq2(block, out, |octet| {
        let code = usize::from(block[2 + octet]) | usize::from(field::<2, 1>(&block[66..], octet)) << 8;
        (IQ2_S_BOOK[code], block[34 + octet], field::<4, 1>(&block[74..], octet / 2))
    });
}

/// `octet` gives, for each eight values, the code, whether an eighth is taken from them rather than added, and the
/// three-bit scale.
fn iq1(d: f32, out: &mut [f32; 256], octet: impl Fn(usize) -> (usize, bool, usize)) {
    for (index, out) in out.chunks_exact_mut(8).enumerate() {
        let (code, lowered, scale) = octet(index);
        let level = |at: usize| f32::from(IQ1_S_LEVELS[usize::from(IQ1_S_BOOK[code]) >> (2 * at) & 3]);
        fill(out, |at| d * (2 * scale + 1) as f32 * (level(at) + if lowered { -0.125 } else { 0.125 }));
    }
}

/// d 2, low bits of the codes 32, then a halfword for each 32 values: four times 3 high bits, the scale and the shift.
pub fn iq1_s(block: &[u8; 50], out: &mut [f32; 256]) {
    iq1(f16_at(block, 0), out, |octet| {
        let rest = u16_at(block, 34 + octet / 4 * 2);
        (usize::from(block[2 + octet]) | (rest >> (octet % 4 * 3) & 7) << 8, rest >> 15 == 1, rest >> 12 & 7)
    });
}

/// Low bits of the codes 32, a nibble of 3 high bits and the shift for each 16, then four halfwords, each of four scales
/// for 16 values and a nibble of d.
pub fn iq1_m(block: &[u8; 56], out: &mut [f32; 256]) {
    let d = (0..4).fold(0, |d, part| d | (u16_at(block, 48 + 2 * part) as u16 >> 12) << (4 * part));
    iq1(half::f16::from_bits(d).to_f32(), out, |octet| {
        let (rest, scales) = (usize::from(field::<4, 1>(&block[32..], octet)), u16_at(block, 48 + octet / 8 * 2));
        (usize::from(block[octet]) | (rest & 7) << 8, rest >> 3 == 1, scales >> (octet / 2 % 4 * 3) & 7)
    });
}

/// Runs of 32, 16 and 4 bytes, each byte a fraction of 256 whose ternary digits are five values (four in the last); d 2.
pub fn tq1_0(block: &[u8; 54], out: &mut [f32; 256]) {
    let d = f16_at(block, 52);
    fill(out, |at| {
        let (start, run, within) = match at {
            ..160 => (0, 32, at),
            160..240 => (32, 16, at - 160),
            _ => (48, 4, at - 240),
        };
        let fraction = block[start + within % run].wrapping_mul(3_u8.pow((within / run) as u32));
        d * (f32::from((u16::from(fraction) * 3) >> 8) - 1.0)
    });
}

/// Codes 64, d 2.
pub fn tq2_0(block: &[u8; 66], out: &mut [f32; 256]) {
    let d = f16_at(block, 64);
    fill(out, |at| d * (f32::from(field::<2, 32>(block, at)) - 1.0));
}

/// d 2, a bit for each value's sign 16.
pub fn q1_0(block: &[u8; 18], out: &mut [f32; 128]) {
    let d = f16_at(block, 0);
    fill(out, |at| if field::<1, 1>(&block[2..], at) == 1 { d } else { -d });
}

/// d 2, codes 16.
pub fn q2_0(block: &[u8; 18], out: &mut [f32; 64]) {
    let d = f16_at(block, 0);
    fill(out, |at| (f32::from(field::<2, 1>(&block[2..], at)) - 1.0) * d);
}
