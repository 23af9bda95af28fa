//! Each format's definition, as a function from one block to its values.
//!
//! A comment gives each layout as fields and their sizes in bytes. Products are taken in the same order as in ggml,
//! so the results are equal bit for bit.

use half::slice::HalfFloatSliceExt;

pub use super::iq3::{iq3_s, iq3_xxs};
pub use super::low_bits::{iq1_m, iq1_s, iq2_s, iq2_xs, iq2_xxs, q1_0, q2_0, tq1_0, tq2_0};
use super::{dequantizer, f16_at, u32_at};
use crate::TensorType;

/// The value of each 4-bit code of IQ4_NL and IQ4_XS.
pub const IQ4_VALUES: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Twice the value of each E2M1 code of MXFP4, so that all are integers.
pub const MXFP4_VALUES: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// Whether [`dequantize`] knows `ty`.
pub fn can_dequantize(ty: TensorType) -> bool {
    dequantizer(ty).is_some()
}

/// Expands whole blocks of `ty` into `out`. `bytes` needs no alignment.
///
/// # Panics
/// Unless [`can_dequantize`] holds and `bytes` has exactly the blocks for `out`.
pub fn dequantize(ty: TensorType, bytes: &[u8], out: &mut [f32]) {
    assert!(out.len().is_multiple_of(ty.block_len()) && bytes.len() == ty.bytes_for(out.len()));
    dequantizer(ty).unwrap_or_else(|| panic!("{ty} has no dequantiser"))(bytes, out);
}

/// Expands whole blocks, which the caller has counted.
pub type Dequantizer = fn(&[u8], &mut [f32]);

pub fn each_block<const BYTES: usize, const LEN: usize>(
    bytes: &[u8],
    out: &mut [f32],
    expand: impl Fn(&[u8; BYTES], &mut [f32; LEN]),
) {
    for (block, values) in bytes.as_chunks().0.iter().zip(out.as_chunks_mut().0) {
        expand(block, values);
    }
}

pub(super) fn fill(out: &mut [f32], value: impl Fn(usize) -> f32) {
    out.iter_mut().enumerate().for_each(|(index, slot)| *slot = value(index));
}

/// Item `index` of a run of `BITS`-wide items. Each group of `STRIDE` bytes holds `STRIDE` items in its lowest bits,
/// the next `STRIDE` above them, and so on.
pub(super) fn field<const BITS: usize, const STRIDE: usize>(bytes: &[u8], index: usize) -> u8 {
    let per_byte = 8 / BITS;
    let byte = bytes[index / (STRIDE * per_byte) * STRIDE + index % STRIDE];
    (byte >> (index / STRIDE % per_byte * BITS)) & ((1 << BITS) - 1)
}

pub fn f16(bytes: &[u8], out: &mut [f32]) {
    // The bulk conversion is vectorised, but wants aligned halves.
    let mut halves = [half::f16::ZERO; 256];
    for (bytes, out) in bytes.chunks(2 * halves.len()).zip(out.chunks_mut(halves.len())) {
        let halves = &mut halves[..out.len()];
        bytemuck::cast_slice_mut(halves).copy_from_slice(bytes);
        halves.convert_to_f32_slice(out);
    }
}

pub fn f32(block: &[u8; 4], [value]: &mut [f32; 1]) {
    *value = f32::from_le_bytes(*block);
}

pub fn bf16(block: &[u8; 2], [value]: &mut [f32; 1]) {
    *value = f32::from_bits(u32::from(u16::from_le_bytes(*block)) << 16);
}

/// d 2, codes 16.
pub fn q4_0(block: &[u8; 18], out: &mut [f32; 32]) {
    let d = f16_at(block, 0);
    fill(out, |i| d * (f32::from(field::<4, 16>(&block[2..], i)) - 8.0));
}

/// d 2, min 2, codes 16.
pub fn q4_1(block: &[u8; 20], out: &mut [f32; 32]) {
    let (d, min) = (f16_at(block, 0), f16_at(block, 2));
    fill(out, |i| d * f32::from(field::<4, 16>(&block[4..], i)) + min);
}

/// A code from 4 bytes of fifth bits and 16 of low bits.
fn five_bits(bytes: &[u8], index: usize) -> f32 {
    f32::from(field::<4, 16>(&bytes[4..], index) | ((u32_at(bytes, 0) >> index) as u8 & 1) << 4)
}

/// d 2, fifth bits 4, low bits 16.
pub fn q5_0(block: &[u8; 22], out: &mut [f32; 32]) {
    let d = f16_at(block, 0);
    fill(out, |i| d * (five_bits(&block[2..], i) - 16.0));
}

/// d 2, min 2, fifth bits 4, low bits 16.
pub fn q5_1(block: &[u8; 24], out: &mut [f32; 32]) {
    let (d, min) = (f16_at(block, 0), f16_at(block, 2));
    fill(out, |i| d * five_bits(&block[4..], i) + min);
}

/// d 2, signed codes 32.
pub fn q8_0(block: &[u8; 34], out: &mut [f32; 32]) {
    let d = f16_at(block, 0);
    fill(out, |i| d * f32::from(block[2 + i] as i8));
}

/// Scale and min of each 16 values 16, codes 64, d 2, dmin 2.
pub fn q2_k(block: &[u8; 84], out: &mut [f32; 256]) {
    let (d, dmin) = (f16_at(block, 80), f16_at(block, 82));
    for (sub, out) in out.chunks_exact_mut(16).enumerate() {
        let (scale, min) = (d * f32::from(block[sub] & 15), dmin * f32::from(block[sub] >> 4));
        fill(out, |i| scale * f32::from(field::<2, 32>(&block[16..], 16 * sub + i)) - min);
    }
}

/// Third bits 32, low bits 64, low and high bits of the scale of each 16 values 8 + 4, d 2.
pub fn q3_k(block: &[u8; 110], out: &mut [f32; 256]) {
    let d = f16_at(block, 108);
    let code = |index| field::<2, 32>(&block[32..], index) | field::<1, 32>(block, index) << 2;
    for (sub, out) in out.chunks_exact_mut(16).enumerate() {
        let scale = field::<4, 8>(&block[96..], sub) | field::<2, 4>(&block[104..], sub) << 4;
        let scale = d * (f32::from(scale) - 32.0);
        fill(out, |i| scale * (f32::from(code(16 * sub + i)) - 4.0));
    }
}

/// Q4_K and Q5_K start alike: d 2, dmin 2, a 6-bit scale and min for each 32 values 12.
/// The last four scales and mins keep their top two bits in the spare bits of the first four.
fn scaled_with_mins(block: &[u8], out: &mut [f32; 256], code: impl Fn(usize) -> u8) {
    let (d, dmin, packed) = (f16_at(block, 0), f16_at(block, 2), &block[4..16]);
    for (sub, out) in out.chunks_exact_mut(32).enumerate() {
        let (scale, min) = match sub {
            0..4 => (packed[sub] & 63, packed[sub + 4] & 63),
            _ => (packed[sub + 4] & 15 | packed[sub - 4] >> 6 << 4, packed[sub + 4] >> 4 | packed[sub] >> 6 << 4),
        };
        let (scale, min) = (d * f32::from(scale), dmin * f32::from(min));
        fill(out, |i| scale * f32::from(code(32 * sub + i)) - min);
    }
}

/// Scales 16, codes 128.
pub fn q4_k(block: &[u8; 144], out: &mut [f32; 256]) {
    scaled_with_mins(block, out, |index| field::<4, 32>(&block[16..], index));
}

/// Scales 16, fifth bits 32, low bits 128.
pub fn q5_k(block: &[u8; 176], out: &mut [f32; 256]) {
    scaled_with_mins(block, out, |index| {
        field::<4, 32>(&block[48..], index) | field::<1, 32>(&block[16..], index) << 4
    });
}

/// Low bits 128, high bits 64, a signed scale for each 16 values 16, d 2.
pub fn q6_k(block: &[u8; 210], out: &mut [f32; 256]) {
    let d = f16_at(block, 208);
    let code = |index| field::<4, 64>(block, index) | field::<2, 32>(&block[128..], index) << 4;
    for (sub, out) in out.chunks_exact_mut(16).enumerate() {
        let scale = d * f32::from(block[192 + sub] as i8);
        fill(out, |i| scale * (f32::from(code(16 * sub + i)) - 32.0));
    }
}

/// 32 values from 16 bytes of indices into `table`.
fn look_up(table: &[i8; 16], scale: f32, codes: &[u8], out: &mut [f32]) {
    fill(out, |i| scale * f32::from(table[usize::from(field::<4, 16>(codes, i))]));
}

/// d 2, codes 16.
pub fn iq4_nl(block: &[u8; 18], out: &mut [f32; 32]) {
    look_up(&IQ4_VALUES, f16_at(block, 0), &block[2..], out);
}

/// d 2, high and low bits of the scale of each 32 values 2 + 4, codes 128.
pub fn iq4_xs(block: &[u8; 136], out: &mut [f32; 256]) {
    let d = f16_at(block, 0);
    for (sub, out) in out.chunks_exact_mut(32).enumerate() {
        let scale = field::<4, 1>(&block[4..], sub) | field::<2, 1>(&block[2..], sub) << 4;
        look_up(&IQ4_VALUES, d * (f32::from(scale) - 32.0), &block[8 + 16 * sub..], out);
    }
}

/// Exponent 1, codes 16.
pub fn mxfp4(block: &[u8; 17], out: &mut [f32; 32]) {
    // 2^(exponent - 128): the extra halving undoes the table's doubling. The two smallest are subnormal.
    let bits = match u32::from(block[0]) {
        exponent @ 0..2 => 1 << (21 + exponent),
        exponent => (exponent - 1) << 23,
    };
    look_up(&MXFP4_VALUES, f32::from_bits(bits), &block[1..], out);
}

/// A scale for each 16 values 4, codes 32. A scale is an unsigned E4M3, whose NaN reads as zero.
pub fn nvfp4(block: &[u8; 36], out: &mut [f32; 64]) {
    for (part, out) in out.chunks_exact_mut(16).enumerate() {
        let (exponent, mantissa) = (block[part] >> 3 & 15, block[part] & 7);
        let steps = if exponent == 0 { u32::from(mantissa) } else { u32::from(8 + mantissa) << (exponent - 1) };
        // A step is 2^-9, and the table's values are doubled.
        let scale = if block[part] == 0x7f { 0.0 } else { steps as f32 / 1024.0 };
        fill(out, |at| scale * f32::from(MXFP4_VALUES[usize::from(field::<4, 8>(&block[4 + 8 * part..], at))]));
    }
}
