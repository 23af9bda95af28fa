//! The rules by which a token changes a head's matrix of state: DeltaNet's and Mamba-2's. They run token by token in
//! every phase.

use super::lanes::Lanes;
use crate::Isa;

/// Value columns of a head's state that are worked on together; 8 KiB for a key size of 128.
pub const STRIP: usize = 16;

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

/// Mamba-2's rule, whose B and C are the keys and the queries, and whose step Δ is β:
/// `M = fma(k, β v, γ M)`, `out = fma(v, skip, Mᵀq)`. The state and the product's sums are as in [`delta_rule`].
///
/// # Safety
/// The job's pointers must be as described.
#[inline(always)]
pub unsafe fn state_scan<L: Lanes>(lanes: L, job: &RuleJob, skip: f32, state: &mut [f32]) -> Isa {
    assert!(state.len() == job.size * STRIP && job.size.is_multiple_of(4));
    for column in (0..STRIP).step_by(L::COUNT) {
        let state = state.as_mut_ptr().add(column);
        // Two tokens share each load and store of the state, which would otherwise bound the loop.
        for token in (0..job.tokens - job.tokens % 2).step_by(2) {
            scan_tokens::<L, 2>(lanes, job, (token, column), skip, state);
        }
        if job.tokens % 2 == 1 {
            scan_tokens::<L, 1>(lanes, job, (job.tokens - 1, column), skip, state);
        }
    }
    L::ISA
}

/// # Safety
/// As for [`state_scan`], with `T` tokens from `first` on, and `state` at a register's `column` of the first row.
#[inline(always)]
unsafe fn scan_tokens<L: Lanes, const T: usize>(
    lanes: L,
    job: &RuleJob,
    (first, column): (usize, usize),
    skip: f32,
    state: *mut f32,
) {
    let zero = lanes.float(0.0);
    let (mut values, mut decays, mut inputs, mut sums) = ([zero; T], [zero; T], [zero; T], [[zero; 4]; T]);
    for t in 0..T {
        values[t] = lanes.read_f32(job.values.add((first + t) * job.input_stride + column));
        decays[t] = lanes.float(*job.decays.add((first + t) * job.gate_stride));
        inputs[t] = lanes.mul(lanes.float(*job.strengths.add((first + t) * job.gate_stride)), values[t]);
    }
    for row in (0..job.size).step_by(4) {
        unroll!(i in [0 1 2 3] {
            let mut memory = lanes.read_f32(state.add((row + i) * STRIP));
            for t in 0..T {
                let at = (first + t) * job.input_stride + row + i;
                memory = lanes.fma(lanes.float(*job.keys.add(at)), inputs[t], lanes.mul(decays[t], memory));
                sums[t][i] = lanes.fma(lanes.float(*job.queries.add(at)), memory, sums[t][i]);
            }
            lanes.write_f32(state.add((row + i) * STRIP), memory);
        });
    }
    for t in 0..T {
        let out = lanes.fma(values[t], lanes.float(skip), fold(lanes, sums[t]));
        lanes.write_f32(job.out.add((first + t) * job.out_stride + column), out);
    }
}

#[inline(always)]
fn fold<L: Lanes>(lanes: L, sums: [L::Float; 4]) -> L::Float {
    lanes.add(lanes.add(sums[0], sums[2]), lanes.add(sums[1], sums[3]))
}
