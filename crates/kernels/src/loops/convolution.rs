//! The short causal convolution of each channel with its own earlier inputs. It runs token by token in every phase.

use super::ahead::prefetch;
use super::elementwise::{scale, sum_of_squares};
use super::lanes::Lanes;
use super::math::times_sigmoid;
use crate::Isa;

/// Some channels of some consecutive tokens, convolved in place.
pub struct ConvolutionJob<'a> {
    /// `tokens` rows of `size` values, `stride` apart, that no other thread uses.
    pub values: *mut f32,
    /// Rows like those of `values`, by which each input is first multiplied.
    pub factors: Option<*const f32>,
    pub stride: usize,
    pub tokens: usize,
    /// A multiple of 16.
    pub size: usize,
    /// `size` weights for each tap, the oldest input's first.
    pub taps: &'a [f32],
    pub bias: Option<&'a [f32]>,
    pub finish: Finish,
}

/// What becomes of a convolution's sums.
#[derive(Clone, Copy, PartialEq)]
pub enum Finish {
    Nothing,
    Silu,
    /// SiLU, and then the job's channels are scaled to unit length, with this ε under the root.
    UnitLength(f32),
}

/// `Σ tap * input`, as one chain from the oldest input, plus the bias. `history` holds the inputs before these, oldest
/// first.
///
/// # Safety
/// The job's pointers must be as described.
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
            let mut newest = lanes.read_f32(values.add(at));
            if let Some(factors) = job.factors {
                prefetch(factors.wrapping_add((token + 3) * job.stride + at).cast());
                newest = lanes.mul(newest, lanes.read_f32(factors.add(token * job.stride + at)));
            }
            let mut sum = lanes.mul(lanes.read_f32(history.add(at)), lanes.read_f32(taps.add(at)));
            for tap in 1..earlier + 1 {
                let input = if tap < earlier { lanes.read_f32(history.add(tap * size + at)) } else { newest };
                sum = lanes.fma(input, lanes.read_f32(taps.add(tap * size + at)), sum);
                lanes.write_f32(history.add((tap - 1) * size + at), input);
            }
            if let Some(bias) = job.bias {
                sum = lanes.add(sum, lanes.load(&bias[at..]));
            }
            if job.finish != Finish::Nothing {
                sum = times_sigmoid(lanes, sum, sum);
            }
            lanes.write_f32(values.add(at), sum);
        }
        if let Finish::UnitLength(epsilon) = job.finish {
            let head = std::slice::from_raw_parts_mut(values, size);
            scale(lanes, head, 1.0 / (sum_of_squares(lanes, head) + epsilon).sqrt(), None);
        }
    }
    L::ISA
}
