//! Loops over one row of floats: quantising, norms, gates and rotation.

use super::lanes::{Lanes, PARTIAL_SUMS, fold_partial_sums};
use super::math::{self, ROUNDER};
use crate::Isa;
use crate::group::Group;
use crate::layout::{BLOCK, BLOCK_OFFSET, GROUP_BLOCKS, HALF_OFFSET, QUARTER_OFFSET};

/// The function that a gate passes through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Silu,
    Gelu,
    Sigmoid,
    /// GELU by the error function. [`Gelu`](Self::Gelu) is its tanh form.
    ExactGelu,
    SquaredRelu,
    /// gpt-oss's `x sigmoid(1.702 x)` of a gate that is cut off at 7. What it gates is held within ±7 and raised by 1.
    Clamped,
}

impl Activation {
    pub const ALL: [Self; 6] =
        [Self::Silu, Self::Gelu, Self::Sigmoid, Self::ExactGelu, Self::SquaredRelu, Self::Clamped];
}

const CLAMP: f32 = 7.0;

/// Which values of a head rotate together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// Values 2i and 2i + 1.
    Adjacent,
    /// Values i and i + pairs (NeoX).
    Halves,
}

/// The blocks of one token from `first_block` on. Threads fill different blocks of one group, so this is a pointer.
pub struct GroupPart<'a> {
    /// The token's first group; the next is `stride` further on.
    pub groups: *mut Group,
    pub stride: usize,
    pub first_block: usize,
    pub buffer: std::marker::PhantomData<&'a mut Group>,
}

/// Rounds each 32 values to codes within ±127 under one scale. A NaN or an infinity makes the scale one too.
///
/// # Safety
/// `part` must have room for the blocks, and no other thread may use those blocks meanwhile.
#[inline(always)]
pub unsafe fn quantize<L: Lanes>(lanes: L, values: &[f32], part: &mut GroupPart<'_>) {
    for (index, values) in values.as_chunks::<BLOCK>().0.iter().enumerate() {
        let group = part.groups.add((part.first_block + index) / GROUP_BLOCKS * part.stride);
        let block = (part.first_block + index) % GROUP_BLOCKS;
        // Magnitudes order as their bits do, and among bits NaN is the largest.
        let mut peak = lanes.int(0);
        for values in values.chunks_exact(L::COUNT) {
            peak = lanes.max_int(peak, lanes.and(lanes.bits(lanes.load(values)), lanes.int(i32::MAX)));
        }
        let peak = f32::from_bits(lanes.largest_int(peak) as u32);
        let (scale, inverse) = if peak < 1e-30 { (0.0, 0.0) } else { (peak / 127.0, 127.0 / peak) };
        let codes = (&raw mut (*group).codes[block]).cast::<i8>();
        for (at, values) in values.chunks_exact(L::COUNT).enumerate() {
            let rounded = lanes.fma(lanes.load(values), lanes.float(inverse), lanes.float(ROUNDER));
            lanes.write_i8(codes.add(at * L::COUNT), lanes.bits(rounded));
        }
        let (quarters, [low, high]) = pair_sums(codes.cast::<[u64; 4]>().read_unaligned());
        let total = |pair: [i16; 2]| i32::from(pair[0] + pair[1]);
        let whole = [low[0] + high[0], low[1] + high[1]];
        (*group).scales[block] = scale;
        (*group).scaled_sums[block] = scale * total(whole) as f32;
        (*group).pair_sums[block] = whole;
        (*group).half_pair_sums[block] = [low, high];
        (*group).half_scaled_sums[block] = [scale * total(low) as f32, scale * total(high) as f32];
        (*group).offset_sums[block] = -BLOCK_OFFSET * total(whole);
        (*group).half_offset_sums[block] = [-HALF_OFFSET * total(low), -HALF_OFFSET * total(high)];
        (*group).quarter_offset_sums[block] = quarters;
    }
}

/// The sums of the codes at 4i and 4i + 1, and of those at 4i + 2 and 4i + 3: for each quarter of a block, times
/// [`QUARTER_OFFSET`], and for each half.
#[inline(always)]
fn pair_sums(codes: [u64; 4]) -> ([[i16; 2]; 4], [[i16; 2]; 2]) {
    const EVEN_BYTES: u64 = 0x00ff_00ff_00ff_00ff;
    let (mut quarters, mut halves) = ([[0; 2]; 4], [0_u32; 2]);
    for quarter in 0..4 {
        // Biased by 128, the bytes add in 16-bit fields with no borrow between them.
        let biased = codes[quarter] ^ 0x8080_8080_8080_8080;
        let fields = (biased & EVEN_BYTES) + (biased >> 8 & EVEN_BYTES);
        let both = fields as u32 + (fields >> 32) as u32;
        halves[quarter / 2] += both;
        // The bias of four codes has become each field's top bit.
        const { assert!(4 * 128 * QUARTER_OFFSET == 0x8000) };
        quarters[quarter] = bytemuck::cast((both * QUARTER_OFFSET as u32) ^ 0x8000_8000);
    }
    let centred = |fields: u32| [fields as i16 - 8 * 128, (fields >> 16) as i16 - 8 * 128];
    (quarters, [centred(halves[0]), centred(halves[1])])
}

/// By 32 partial sums of fused multiply-adds, folded by halving.
#[inline(always)]
pub fn sum_of_squares<L: Lanes>(lanes: L, values: &[f32]) -> f32 {
    let mut sums = [lanes.float(0.0); PARTIAL_SUMS];
    let (whole, rest) = values.as_chunks::<PARTIAL_SUMS>();
    let mut padded = [0.0; PARTIAL_SUMS];
    let mut last: &[[f32; PARTIAL_SUMS]] = &[];
    if !rest.is_empty() {
        padded[..rest.len()].copy_from_slice(rest);
        last = std::slice::from_ref(&padded);
    }
    for chunks in [whole, last] {
        for chunk in chunks {
            for i in 0..PARTIAL_SUMS / L::COUNT {
                let x = lanes.load(&chunk[i * L::COUNT..]);
                sums[i] = lanes.fma(x, x, sums[i]);
            }
        }
    }
    fold_partial_sums(lanes, sums)
}

/// `(value * factor) * weight`. This loop and the two that follow have no reduction, so the compiler vectorises them.
#[inline(always)]
pub fn scale<L: Lanes>(_: L, values: &mut [f32], factor: f32, weights: Option<&[f32]>) {
    if let Some(weights) = weights {
        for (value, weight) in values.iter_mut().zip(weights) {
            *value = *value * factor * weight;
        }
    } else {
        for value in values {
            *value *= factor;
        }
    }
}

/// `sum = fma(value, factor, sum)`.
#[inline(always)]
pub fn add_scaled<L: Lanes>(_: L, sums: &mut [f32], values: &[f32], factor: f32) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum = value.mul_add(factor, *sum);
    }
}

/// Rotates the first `angles.len()` values; `angles` is all the cosines, then all the sines. Nothing is fused.
#[inline(always)]
pub fn rotate<L: Lanes>(_: L, pairing: Pairing, head: &mut [f32], angles: &[f32]) {
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    if pairing == Pairing::Adjacent {
        for (([x, y], cos), sin) in head.as_chunks_mut().0.iter_mut().zip(cosines).zip(sines) {
            (*x, *y) = (*x * cos - *y * sin, *x * sin + *y * cos);
        }
    } else {
        let (first, second) = head.split_at_mut(cosines.len());
        for (((x, y), cos), sin) in first.iter_mut().zip(second).zip(cosines).zip(sines) {
            (*x, *y) = (*x * cos - *y * sin, *x * sin + *y * cos);
        }
    }
}

/// The comparisons let a NaN through.
#[inline(always)]
fn activated<L: Lanes>(lanes: L, activation: Activation, x: L::Float) -> L::Float {
    match activation {
        Activation::Silu => math::times_sigmoid(lanes, x, x),
        Activation::Gelu => math::gelu(lanes, x),
        Activation::Sigmoid => math::times_sigmoid(lanes, lanes.float(1.0), x),
        Activation::ExactGelu => math::exact_gelu(lanes, x),
        Activation::SquaredRelu => lanes.if_less(x, lanes.float(0.0), lanes.float(0.0), lanes.mul(x, x)),
        Activation::Clamped => {
            let x = lanes.if_less(lanes.float(CLAMP), x, lanes.float(CLAMP), x);
            math::times_sigmoid(lanes, x, lanes.mul(x, lanes.float(1.702)))
        }
    }
}

/// `value * activation(gate)`, for a multiple of 16 values.
#[inline(always)]
pub fn gate<L: Lanes>(lanes: L, activation: Activation, values: &mut [f32], gates: &[f32]) {
    for (values, gates) in values.chunks_exact_mut(L::COUNT).zip(gates.chunks_exact(L::COUNT)) {
        let mut value = lanes.load(values);
        if activation == Activation::Clamped {
            let (least, most) = (lanes.float(-CLAMP), lanes.float(CLAMP));
            value = lanes.if_less(value, least, least, lanes.if_less(most, value, most, value));
            value = lanes.add(value, lanes.float(1.0));
        }
        lanes.store(values, lanes.mul(value, activated(lanes, activation, lanes.load(gates))));
    }
}

/// `activation(value)`, for a multiple of 16 values.
#[inline(always)]
pub fn activate<L: Lanes>(lanes: L, activation: Activation, values: &mut [f32]) {
    for values in values.chunks_exact_mut(L::COUNT) {
        lanes.store(values, activated(lanes, activation, lanes.load(values)));
    }
}

/// Subtracts the mean, whose sum goes through 32 partial sums that are folded by halving. The values must be a multiple
/// of 32.
#[inline(always)]
pub fn centre<L: Lanes>(lanes: L, values: &mut [f32]) {
    let mut sums = [lanes.float(0.0); PARTIAL_SUMS];
    for chunk in values.as_chunks::<PARTIAL_SUMS>().0 {
        for i in 0..PARTIAL_SUMS / L::COUNT {
            sums[i] = lanes.add(sums[i], lanes.load(&chunk[i * L::COUNT..]));
        }
    }
    let mean = fold_partial_sums(lanes, sums) / values.len() as f32;
    for value in values {
        *value -= mean;
    }
}

/// Says whether all logits are finite, and applies `cap * tanh(x / cap)` as `2 cap sigmoid(2x / cap) - cap`.
#[inline(always)]
pub fn finish_logits<L: Lanes>(lanes: L, logits: &mut [f32], cap: Option<f32>) -> (bool, Isa) {
    let mut peak = 0;
    for logit in logits.iter() {
        peak = peak.max(logit.to_bits() as i32 & i32::MAX);
    }
    if let Some(cap) = cap {
        for chunk in logits.chunks_mut(PARTIAL_SUMS) {
            let mut padded = [0.0; PARTIAL_SUMS];
            padded[..chunk.len()].copy_from_slice(chunk);
            for values in padded.chunks_exact_mut(L::COUNT) {
                let x = lanes.mul(lanes.load(values), lanes.float(2.0 / cap));
                let shifted = math::times_sigmoid(lanes, lanes.float(2.0 * cap), x);
                lanes.store(values, lanes.sub(shifted, lanes.float(cap)));
            }
            chunk.copy_from_slice(&padded[..chunk.len()]);
        }
    }
    (f32::from_bits(peak as u32).is_finite(), L::ISA)
}
