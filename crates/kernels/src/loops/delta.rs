//! Gated DeltaNet: the short causal convolution and the delta rule. Both run token by token in every phase.

use super::ahead::prefetch;
use super::elementwise::{scale, sum_of_squares};
use super::lanes::Lanes;
use super::math::times_sigmoid;
use crate::Isa;

/// Value columns of a head's state that are worked on together; 8 KiB for a head size of 128.
pub const STRIP: usize = 16;

/// One head's channels of some consecutive tokens, convolved in place.
pub struct ConvolutionJob<'a> {
    /// `tokens` rows of `size` values, `stride` apart, that no other thread uses.
    pub values: *mut f32,
    pub stride: usize,
    pub tokens: usize,
    /// A multiple of 16.
    pub size: usize,
    /// `size` weights for each tap, the oldest input's first.
    pub taps: &'a [f32],
    /// For a query or key head, the ε under the root when it is scaled to unit length.
    pub unit_length: Option<f32>,
}

/// `silu(Σ tap * input)`, as one chain from the oldest input. `history` holds the inputs before these, oldest first.
///
/// # Safety
/// `job.values` must be as described.
#[inline(always)]
pub unsafe fn convolve<L: Lanes>(lanes: L, job: &ConvolutionJob<'_>, history: &mut [f32]) -> Isa {
    let size = job.size;
    let earlier = history.len() / size;
    assert!(size.is_multiple_of(L::COUNT) && earlier > 0 && job.taps.len() == (earlier + 1) * size);
    let (history, taps) = (history.as_mut_ptr(), job.taps.as_ptr());
    for token in 0..job.tokens {
        let values = job.values.add(token * job.stride);
        for at in (0..size).step_by(L::COUNT) {
            prefetch(values.wrapping_add(3 * job.stride + at).cast());
            let mut sum = lanes.mul(lanes.read_f32(history.add(at)), lanes.read_f32(taps.add(at)));
            for tap in 1..earlier + 1 {
                let input = lanes.read_f32(if tap < earlier { history.add(tap * size + at) } else { values.add(at) });
                sum = lanes.fma(input, lanes.read_f32(taps.add(tap * size + at)), sum);
                lanes.write_f32(history.add((tap - 1) * size + at), input);
            }
            lanes.write_f32(values.add(at), times_sigmoid(lanes, sum, sum));
        }
        if let Some(epsilon) = job.unit_length {
            let head = std::slice::from_raw_parts_mut(values, size);
            scale(lanes, head, 1.0 / (sum_of_squares(lanes, head) + epsilon).sqrt(), None);
        }
    }
    L::ISA
}

/// One strip of one value head, for some consecutive tokens. Each pointer is for the first token, and its stride is
/// in floats.
pub struct RuleJob {
    /// `size` values each, and [`STRIP`] for `values`.
    pub queries: *const f32,
    pub keys: *const f32,
    pub values: *const f32,
    pub input_stride: usize,
    /// γ and β.
    pub decays: *const f32,
    pub strengths: *const f32,
    pub gate_stride: usize,
    /// [`STRIP`] values that no other thread uses.
    pub out: *mut f32,
    pub out_stride: usize,
    pub tokens: usize,
    /// A multiple of 4.
    pub size: usize,
}

/// With `state` as M, a row of [`STRIP`] columns for each key dimension:
/// `δ = β (v - γ Mᵀk)`, `M = fma(k, δ, γ M)`, `out = Mᵀq * (1 / √size)`.
/// Both products take four partial sums, row `i` going to sum `i % 4`, added as `(s0 + s2) + (s1 + s3)`.
///
/// # Safety
/// The job's pointers must be as described.
#[inline(always)]
pub unsafe fn delta_rule<L: Lanes>(lanes: L, job: &RuleJob, state: &mut [f32]) -> Isa {
    assert!(state.len() == job.size * STRIP && job.size.is_multiple_of(4));
    let state = state.as_mut_ptr();
    let vectors = STRIP / L::COUNT;
    let shrink = lanes.float(1.0 / (job.size as f32).sqrt());
    for token in 0..job.tokens {
        let (query, key) = (job.queries.add(token * job.input_stride), job.keys.add(token * job.input_stride));
        let decay = lanes.float(*job.decays.add(token * job.gate_stride));
        let strength = lanes.float(*job.strengths.add(token * job.gate_stride));

        let mut sums = [[lanes.float(0.0); 4]; STRIP];
        for first in (0..job.size).step_by(4) {
            for i in 0..4 {
                let k = lanes.float(*key.add(first + i));
                for v in 0..vectors {
                    let memory = lanes.read_f32(state.add((first + i) * STRIP + v * L::COUNT));
                    sums[v][i] = lanes.fma(k, memory, sums[v][i]);
                }
            }
        }
        let mut deltas = [lanes.float(0.0); STRIP];
        for v in 0..vectors {
            let value = lanes.read_f32(job.values.add(token * job.input_stride + v * L::COUNT));
            deltas[v] = lanes.mul(strength, lanes.sub(value, lanes.mul(decay, fold(lanes, sums[v]))));
            sums[v] = [lanes.float(0.0); 4];
        }
        for first in (0..job.size).step_by(4) {
            for i in 0..4 {
                let (k, q) = (lanes.float(*key.add(first + i)), lanes.float(*query.add(first + i)));
                for v in 0..vectors {
                    let at = state.add((first + i) * STRIP + v * L::COUNT);
                    let memory = lanes.fma(k, deltas[v], lanes.mul(decay, lanes.read_f32(at)));
                    lanes.write_f32(at, memory);
                    sums[v][i] = lanes.fma(q, memory, sums[v][i]);
                }
            }
        }
        for v in 0..vectors {
            let out = job.out.add(token * job.out_stride + v * L::COUNT);
            lanes.write_f32(out, lanes.mul(fold(lanes, sums[v]), shrink));
        }
    }
    L::ISA
}

#[inline(always)]
fn fold<L: Lanes>(lanes: L, sums: [L::Float; 4]) -> L::Float {
    lanes.add(lanes.add(sums[0], sums[2]), lanes.add(sums[1], sums[3]))
}
