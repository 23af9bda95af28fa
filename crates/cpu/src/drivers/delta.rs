//! Gated DeltaNet in parallel: the convolution by head, and the delta rule by head or by strip of columns.

use crate::dispatch::Operation;
use crate::drivers::attention::Run;
use crate::drivers::cpu::Cpu;
use crate::memory::buffer::{Buffer, SharedPtr};
use widelane_kernels::delta::{ConvolutionJob, RuleJob, STRIP};
use widelane_kernels::prefetch;

/// Tokens that go through one strip before the next, so that their keys and queries stay in L1 for all strips.
const CHUNK_TOKENS: usize = 8;

#[derive(Clone, Copy, Debug)]
pub struct DeltaShape {
    pub key_heads: usize,
    /// Value head `h` uses key head `h % key_heads`.
    pub value_heads: usize,
    /// Of every head; a multiple of 16.
    pub size: usize,
    pub taps: usize,
}

impl DeltaShape {
    /// Query, key and value heads together.
    pub fn heads(self) -> usize {
        2 * self.key_heads + self.value_heads
    }

    pub fn channels(self) -> usize {
        self.heads() * self.size
    }

    fn history_len(self) -> usize {
        (self.taps - 1) * self.channels()
    }

    pub fn state_len(self) -> usize {
        self.history_len() + self.value_heads * self.size * self.size
    }
}

/// One layer's state for one sequence: each head's last inputs, then each value head's matrix, strip by strip.
pub type DeltaState = Buffer;

pub struct DeltaRun(Run, SharedPtr<f32>);

/// A row for each token in each slice.
pub struct DeltaInputs<'a> {
    /// Queries, keys and values before the convolution, which overwrites them.
    pub channels: &'a mut [f32],
    /// γ and β for each value head.
    pub decays: &'a [f32],
    pub strengths: &'a [f32],
}

impl Cpu {
    /// Advances each run's state, and writes each token's value heads to `out`. `taps` is by head, tap and channel.
    pub fn delta<'a>(
        &mut self,
        shape: DeltaShape,
        (taps, epsilon): (&[f32], f32),
        runs: impl Iterator<Item = (Run, &'a mut DeltaState)>,
        inputs: DeltaInputs<'_>,
        out: &mut Buffer,
    ) {
        let DeltaShape { key_heads, value_heads, size, .. } = shape;
        let mut tokens = 0;
        self.delta_runs.clear();
        for (run, state) in runs {
            assert!(run.first_row == tokens && state.len() == shape.state_len());
            tokens += run.tokens;
            self.delta_runs.push(DeltaRun(run, SharedPtr::new(state.as_mut_ptr())));
        }
        let stride = shape.channels();
        assert!(inputs.channels.len() == tokens * stride && size.is_multiple_of(STRIP));
        assert!(inputs.decays.len() == tokens * value_heads && inputs.strengths.len() == tokens * value_heads);
        let sequences = self.delta_runs.len();
        self.count_work(|| (sequences * shape.state_len() * size_of::<f32>(), 4 * tokens * value_heads * size * size));

        let channels = SharedPtr::new(inputs.channels.as_mut_ptr());
        let out = SharedPtr::new(out.resized(tokens * value_heads * size).as_mut_ptr());
        let (runs, calls, loops) = (&self.delta_runs, &self.loop_calls, self.floats.entries());
        self.pool.run(sequences * shape.heads(), &|item, _| {
            let (&DeltaRun(run, state), head) = (&runs[item / shape.heads()], item % shape.heads());
            let job = ConvolutionJob {
                values: channels.at(run.first_row * stride + head * size),
                stride,
                tokens: run.tokens,
                size,
                taps: &taps[head * shape.taps * size..][..shape.taps * size],
                unit_length: (head < 2 * key_heads).then_some(epsilon),
            };
            let history = (shape.taps - 1) * size;
            // SAFETY: the host can run these loops; the assertions bound the run's rows and its state; and this item
            // alone has this head of this run.
            let isa = unsafe { (loops.convolve)(&job, state.slice(head * history, history)) };
            if item == 0 {
                calls[Operation::Convolution as usize].add(isa);
            }
        });

        // An item is a whole head unless there are too few of those.
        let strips = size / STRIP;
        let item_strips = if sequences * value_heads >= 4 * self.pool.active() { strips } else { 1 };
        let run_items = value_heads * strips / item_strips;
        self.pool.run(sequences * run_items, &|item, _| {
            let &DeltaRun(run, state) = &runs[item / run_items];
            let first_strip = item % run_items * item_strips;
            let head = first_strip / strips;
            let starts = [head % key_heads, key_heads + head % key_heads, 2 * key_heads + head].map(|head| head * size);
            for row in (run.first_row..run.first_row + run.tokens).step_by(CHUNK_TOKENS) {
                let [queries, keys, values] = starts.map(|start| channels.at(row * stride + start).cast_const());
                let left = run.first_row + run.tokens - row;
                for strip in first_strip..first_strip + item_strips {
                    let column = strip % strips * STRIP;
                    for token in CHUNK_TOKENS..left.min(2 * CHUNK_TOKENS) {
                        for start in [queries, keys, values] {
                            prefetch(start.wrapping_add(token * stride + column).cast());
                        }
                    }
                    let job = RuleJob {
                        queries,
                        keys,
                        values: values.wrapping_add(column),
                        input_stride: stride,
                        decays: inputs.decays[row * value_heads + head..].as_ptr(),
                        strengths: inputs.strengths[row * value_heads + head..].as_ptr(),
                        gate_stride: value_heads,
                        out: out.at((row * value_heads + head) * size + column),
                        out_stride: value_heads * size,
                        tokens: left.min(CHUNK_TOKENS),
                        size,
                    };
                    let start = shape.history_len() + strip * size * STRIP;
                    // SAFETY: as above, and this item alone has this strip of this run.
                    let isa = unsafe { (loops.delta_rule)(&job, state.slice(start, size * STRIP)) };
                    if item == 0 && strip == 0 && row == 0 {
                        calls[Operation::DeltaRule as usize].add(isa);
                    }
                }
            }
        });
    }
}
