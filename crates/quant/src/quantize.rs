//! Turns floats into blocks. The layouts are given in [`super::dequantize`].

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use multiversion::multiversion;

use super::fit::{Best, Groups, Line};
use super::lanes::{LANES, Lanes};
use crate::TensorType;

/// The weights that are fitted at once: one K block, or eight small blocks.
const BATCH: usize = 256;

/// The greatest magnitude of a weight that [`quantize`] can store as `ty`.
pub fn largest_weight(ty: TensorType) -> f32 {
    match ty {
        TensorType::F32 => f32::MAX,
        TensorType::BF16 => bf16::MAX.to_f32(),
        // Scales and offsets are f16. A fitted offset may lie somewhat outside the weights.
        TensorType::Q5_1 => f16::MAX.to_f32() / 2.0,
        _ => f16::MAX.to_f32(),
    }
}

/// Writes `weights`, none beyond [`largest_weight`], as whole blocks of `ty`. Every machine gives the same bytes.
///
/// # Panics
/// If there is no quantiser for `ty`, or `out` is not exactly the size of the blocks.
#[multiversion(targets("x86_64+avx2"))]
pub fn quantize(ty: TensorType, weights: &[f32], out: &mut [u8]) {
    assert!(weights.len().is_multiple_of(ty.block_len()) && out.len() == ty.bytes_for(weights.len()));
    for (weights, out) in weights.chunks(BATCH).zip(out.chunks_mut(ty.bytes_for(BATCH))) {
        let mut batch = [0.0; BATCH];
        batch[..weights.len()].copy_from_slice(weights);
        out.fill(0);
        match ty {
            TensorType::F32 => out.copy_from_slice(bytemuck::cast_slice(weights)),
            TensorType::F16 => narrow::<f16>(&batch, out),
            TensorType::BF16 => narrow::<bf16>(&batch, out),
            TensorType::Q4_0 | TensorType::Q5_0 | TensorType::Q5_1 => small_blocks(ty, &batch, out),
            TensorType::Q8_0 => q8_0(&batch, out),
            TensorType::Q4_K | TensorType::Q5_K => scaled_with_mins(ty, &batch, out),
            TensorType::Q6_K => q6_k(&batch, out),
            _ => panic!("{ty} has no quantiser"),
        }
    }
}

fn narrow<T: bytemuck::Pod>(batch: &[f32; BATCH], out: &mut [u8])
where
    [T]: HalfFloatSliceExt,
{
    let mut halves = [T::zeroed(); BATCH];
    halves.convert_from_f32_slice(batch);
    out.copy_from_slice(&bytemuck::cast_slice(&halves)[..out.len()]);
}

/// Stores `value` as an f16 at `offset`, and returns what was stored.
#[inline(always)]
fn store_f16(value: f32, out: &mut [u8], offset: usize) -> f32 {
    let rounded = f16::from_f32(value);
    out[offset..offset + 2].copy_from_slice(&rounded.to_le_bytes());
    rounded.to_f32()
}

/// Adds `BITS` bits of each code, from bit `from` up, to zeroed bytes, where the dequantisers' `field` finds them.
#[inline(always)]
fn pack<const BITS: usize, const STRIDE: usize>(codes: &[u8], from: usize, out: &mut [u8]) {
    for (codes, out) in codes.chunks_exact(STRIDE * 8 / BITS).zip(out.chunks_exact_mut(STRIDE)) {
        for (layer, codes) in codes.chunks_exact(STRIDE).enumerate() {
            for (byte, code) in out.iter_mut().zip(codes) {
                *byte |= (code >> from & ((1 << BITS) - 1)) << (layer * BITS);
            }
        }
    }
}

/// Up to eight blocks of Q4_0, Q5_0 or Q5_1.
#[inline(always)]
fn small_blocks(ty: TensorType, batch: &[f32; BATCH], out: &mut [u8]) {
    let (low, high) = match ty {
        TensorType::Q4_0 => (-8.0, 7.0),
        TensorType::Q5_0 => (-16.0, 15.0),
        _ => (0.0, 31.0),
    };
    let groups = Groups::<32>::new(batch, low, high);
    let has_offset = ty == TensorType::Q5_1;
    let mut line = if has_offset { groups.fit_line() } else { Line { scale: groups.fit_scale(), offset: Lanes::ZERO } };
    for (lane, block) in out.chunks_exact_mut(ty.block_bytes()).enumerate() {
        line.scale.0[lane] = store_f16(line.scale.0[lane], block, 0);
        if has_offset {
            line.offset.0[lane] = store_f16(line.offset.0[lane], block, 2);
        }
    }
    let mut codes = [0; BATCH];
    groups.write_codes(line, &mut codes);
    for (codes, block) in codes.chunks_exact(32).zip(out.chunks_exact_mut(ty.block_bytes())) {
        let low_bits = block.len() - 16;
        pack::<4, 16>(codes, 0, &mut block[low_bits..]);
        if ty != TensorType::Q4_0 {
            pack::<1, 1>(codes, 4, &mut block[low_bits - 4..]);
        }
    }
}

/// Up to eight blocks. With 255 codes there is little for a search to gain, so the largest weight sets the scale.
#[inline(always)]
fn q8_0(batch: &[f32; BATCH], out: &mut [u8]) {
    for (weights, block) in batch.chunks_exact(32).zip(out.chunks_exact_mut(34)) {
        // Magnitudes order as their bits do, and a maximum of integers vectorises.
        let peak = f32::from_bits(weights.iter().fold(0, |peak, weight| peak.max(weight.abs().to_bits())));
        let per_step = Lanes::splat(store_f16(peak / 127.0, block, 0)).inverse();
        for (weights, codes) in weights.as_chunks().0.iter().zip(block[2..].as_chunks_mut::<LANES>().0) {
            let rounded = (Lanes(*weights) * per_step).nearest(-127.0, 127.0);
            *codes = rounded.0.map(|code| code as i8 as u8);
        }
    }
}

/// The value of greatest magnitude, with its sign.
#[inline(always)]
fn peak(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |peak, &value| if value.abs() > peak.abs() { value } else { peak })
}

/// One block of Q4_K or Q5_K.
#[inline(always)]
fn scaled_with_mins(ty: TensorType, batch: &[f32; BATCH], out: &mut [u8]) {
    let groups = Groups::<32>::new(batch, 0.0, if ty == TensorType::Q4_K { 15.0 } else { 31.0 });
    let ideal = groups.fit_line();
    let d = store_f16(peak(&ideal.scale.0).abs() / 63.0, out, 0);
    let dmin = store_f16(peak(&ideal.offset.0).abs() / 63.0, out, 2);
    let (scales, mins) = (ideal.scale * Lanes::splat(d).inverse(), ideal.offset * Lanes::splat(-dmin).inverse());

    // Rounding the scale and the min to 6 bits moves the grid, so their neighbours may do better than they do.
    let mut best = Best::new(Line { scale: Lanes::ZERO, offset: Lanes::ZERO });
    for scale_shift in [0.0, -1.0, 1.0] {
        for min_shift in [0.0, -1.0, 1.0] {
            let (scale, min) = ((scales + scale_shift).nearest(0.0, 63.0), (mins + min_shift).nearest(0.0, 63.0));
            best.offer(Line { scale, offset: min }, groups.error(Line { scale: scale * d, offset: min * -dmin }));
        }
    }
    let Line { scale: scales, offset: mins } = best.line;
    let mut codes = [0; BATCH];
    groups.write_codes(Line { scale: scales * d, offset: mins * -dmin }, &mut codes);

    let (scales, mins) = (scales.0.map(|scale| scale as u8), mins.0.map(|min| min as u8));
    for sub in 0..4 {
        out[4 + sub] = scales[sub] | scales[sub + 4] >> 4 << 6;
        out[8 + sub] = mins[sub] | mins[sub + 4] >> 4 << 6;
        out[12 + sub] = scales[sub + 4] & 15 | mins[sub + 4] << 4;
    }
    let low_bits = out.len() - 128;
    pack::<4, 32>(&codes, 0, &mut out[low_bits..]);
    if ty == TensorType::Q5_K {
        pack::<1, 32>(&codes, 4, &mut out[16..]);
    }
}

/// One block, whose sixteen groups are fitted as two halves.
#[inline(always)]
fn q6_k(batch: &[f32; BATCH], out: &mut [u8]) {
    let halves = [Groups::<16>::new(&batch[..128], -32.0, 31.0), Groups::new(&batch[128..], -32.0, 31.0)];
    let ideal = [halves[0].fit_scale(), halves[1].fit_scale()];
    let d = store_f16(peak(&[peak(&ideal[0].0), peak(&ideal[1].0)]) / -128.0, out, 208);

    let mut codes = [0; BATCH];
    for (half, groups) in halves.iter().enumerate() {
        let scales = ideal[half] * Lanes::splat(d).inverse();
        let through_zero = |scale| Line { scale, offset: Lanes::ZERO };
        let mut best = Best::new(through_zero(Lanes::ZERO));
        for shift in [0.0, -1.0, 1.0] {
            let scale = (scales + shift).nearest(-128.0, 127.0);
            best.offer(through_zero(scale), groups.error(through_zero(scale * d)));
        }
        groups.write_codes(through_zero(best.line.scale * d), &mut codes[128 * half..]);
        out[192 + LANES * half..][..LANES].copy_from_slice(&best.line.scale.0.map(|scale| scale as i8 as u8));
    }
    pack::<4, 64>(&codes, 0, out);
    pack::<2, 32>(&codes, 4, &mut out[128..]);
}
