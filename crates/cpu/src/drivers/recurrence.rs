//! Recurrent layers in parallel: a convolution by part of the channels, and a rule by head or by strip of columns.
//!
//! One layer's state for one sequence is each part's last inputs, and then each head's matrix, strip by strip.

use crate::dispatch::Operation;
use crate::drivers::attention::Run;
use crate::drivers::cpu::Cpu;
use crate::memory::buffer::{Buffer, SharedPtr};
use widelane_kernels::convolution::{ConvolutionJob, Finish};
use widelane_kernels::prefetch;
use widelane_kernels::recurrence::{RuleJob, STRIP};

/// Tokens that go through one strip before the next, so that their keys and queries stay in L1 for all strips.
const CHUNK_TOKENS: usize = 8;

/// A short causal convolution of each channel.
pub struct Convolution {
    /// By part, tap and channel.
    pub taps: Vec<f32>,
    pub bias: Option<Vec<f32>>,
    pub channels: usize,
    /// The channels of a part, which is one item's work. It is a multiple of 16 that divides `channels`.
    pub part: usize,
    pub silu: bool,
    /// So many of the first parts are scaled to unit length after their SiLU, with this ε.
    pub unit_length: (usize, f32),
}

impl Convolution {
    /// A plain convolution with no bias. `by_channel` has each channel's taps in turn, the oldest input's first.
    pub fn new(by_channel: &[f32], channels: usize, part: usize) -> Self {
        let taps = by_channel.len() / channels;
        assert!(taps > 1 && part.is_multiple_of(STRIP) && channels.is_multiple_of(part));
        let by_tap = |all: &[f32]| Vec::from_iter((0..taps * part).map(|at| all[at % part * taps + at / part]));
        let taps = by_channel.chunks_exact(taps * part).flat_map(by_tap).collect();
        Self { taps, bias: None, channels, part, silu: false, unit_length: (0, 0.0) }
    }

    fn history_len(&self) -> usize {
        self.taps.len() - self.channels
    }
}

/// Heads that each keep a matrix, and where their inputs are among the convolved channels.
pub struct Heads {
    pub count: usize,
    /// The length of a key and of a query, which is a multiple of 4.
    pub key_size: usize,
    /// A multiple of 16.
    pub value_size: usize,
    /// Where the queries, the keys and the values start.
    pub starts: [usize; 3],
    /// The heads that share a key and a query are neighbours if `adjacent`, and else `key_heads` apart.
    pub key_heads: usize,
    pub adjacent: bool,
    pub rule: Rule,
}

pub enum Rule {
    Delta,
    /// Mamba-2's, with the share of each head's value that goes straight to the output.
    Scan {
        skips: Vec<f32>,
    },
}

impl Heads {
    fn starts_of(&self, head: usize) -> [usize; 3] {
        let key_head = if self.adjacent { head / (self.count / self.key_heads) } else { head % self.key_heads };
        let [queries, keys, values] = self.starts;
        [queries + key_head * self.key_size, keys + key_head * self.key_size, values + head * self.value_size]
    }
}

/// All of a layer that has to do with its state.
pub struct Recurrence {
    pub convolution: Convolution,
    pub heads: Option<Heads>,
}

impl Recurrence {
    /// The floats in a state.
    pub fn state_len(&self) -> usize {
        let matrices = self.heads.as_ref().map_or(0, |heads| heads.count * heads.key_size * heads.value_size);
        self.convolution.history_len() + matrices
    }
}

/// A row for each token in each slice that is not empty.
pub struct RecurrenceInputs<'a> {
    /// The convolution overwrites these.
    pub channels: &'a mut [f32],
    /// What the channels are first multiplied by; or empty.
    pub factors: &'a [f32],
    /// γ and β for each head.
    pub decays: &'a [f32],
    pub strengths: &'a [f32],
}

pub struct RecurrentRun(Run, SharedPtr<f32>);

impl Cpu {
    /// Advances each run's state. Each token's heads go to `out`, if there are heads.
    pub fn recur<'a>(
        &mut self,
        recurrence: &Recurrence,
        runs: impl Iterator<Item = (Run, &'a mut Buffer)>,
        mut inputs: RecurrenceInputs<'_>,
        out: &mut Buffer,
    ) {
        let mut tokens = 0;
        self.recurrent_runs.clear();
        for (run, state) in runs {
            assert!(run.first_row == tokens && state.len() == recurrence.state_len());
            tokens += run.tokens;
            self.recurrent_runs.push(RecurrentRun(run, SharedPtr::new(state.as_mut_ptr())));
        }
        let Recurrence { convolution, heads } = recurrence;
        let len = tokens * convolution.channels;
        assert!(inputs.channels.len() == len && [0, len].contains(&inputs.factors.len()));
        let (sequences, matrices) = (self.recurrent_runs.len(), recurrence.state_len() - convolution.history_len());
        self.count_work(|| (sequences * recurrence.state_len() * size_of::<f32>(), 4 * tokens * matrices));

        self.convolve(convolution, &mut inputs);
        if let Some(heads) = heads {
            assert!(inputs.decays.len() == tokens * heads.count && inputs.strengths.len() == tokens * heads.count);
            self.apply_rule(convolution, heads, &inputs, out.resized(tokens * heads.count * heads.value_size));
        }
    }

    fn convolve(&mut self, convolution: &Convolution, inputs: &mut RecurrenceInputs<'_>) {
        let &Convolution { channels: stride, part: size, unit_length: (unit_parts, epsilon), .. } = convolution;
        let (runs, calls, loops) = (&self.recurrent_runs, &self.loop_calls, self.floats.entries());
        let (channels, factors) = (SharedPtr::new(inputs.channels.as_mut_ptr()), inputs.factors);
        let parts = stride / size;
        let (taps, history) = (convolution.taps.len() / parts, convolution.history_len() / parts);
        self.pool.run(runs.len() * parts, &|item, _| {
            let (&RecurrentRun(run, state), part) = (&runs[item / parts], item % parts);
            let start = run.first_row * stride + part * size;
            let job = ConvolutionJob {
                values: channels.at(start),
                factors: factors.get(start..).filter(|rest| !rest.is_empty()).map(<[f32]>::as_ptr),
                stride,
                tokens: run.tokens,
                size,
                taps: &convolution.taps[part * taps..][..taps],
                bias: convolution.bias.as_ref().map(|bias| &bias[part * size..][..size]),
                finish: match convolution.silu {
                    true if part < unit_parts => Finish::UnitLength(epsilon),
                    true => Finish::Silu,
                    false => Finish::Nothing,
                },
            };
            // SAFETY: the host can run these loops; `recur` has bounded the run's rows and its state; and this item
            // alone has this part of this run.
            let isa = unsafe { (loops.convolve)(&job, state.slice(part * history, history)) };
            if item == 0 {
                calls[Operation::Convolution as usize].add(isa);
            }
        });
    }

    fn apply_rule(&mut self, convolution: &Convolution, heads: &Heads, inputs: &RecurrenceInputs<'_>, out: &mut [f32]) {
        let (&Heads { count, key_size, value_size, .. }, stride) = (heads, convolution.channels);
        let [queries, keys, values] = heads.starts_of(count - 1);
        assert!(count.is_multiple_of(heads.key_heads) && value_size.is_multiple_of(STRIP));
        assert!(queries.max(keys) + key_size <= stride && values + value_size <= stride);
        let (runs, calls, loops) = (&self.recurrent_runs, &self.loop_calls, self.floats.entries());
        let out = SharedPtr::new(out.as_mut_ptr());

        // An item is a whole head unless there are too few of those.
        let strips = value_size / STRIP;
        let item_strips = if runs.len() * count >= 4 * self.pool.active() { strips } else { 1 };
        let run_items = count * strips / item_strips;
        self.pool.run(runs.len() * run_items, &|item, _| {
            let &RecurrentRun(run, state) = &runs[item / run_items];
            let first_strip = item % run_items * item_strips;
            let head = first_strip / strips;
            for row in (run.first_row..run.first_row + run.tokens).step_by(CHUNK_TOKENS) {
                let [queries, keys, values] =
                    heads.starts_of(head).map(|start| inputs.channels[row * stride + start..].as_ptr());
                let left = run.first_row + run.tokens - row;
                for strip in first_strip..first_strip + item_strips {
                    let column = strip % strips * STRIP;
                    for token in CHUNK_TOKENS..left.min(2 * CHUNK_TOKENS) {
                        prefetch(values.wrapping_add(token * stride + column).cast());
                        for at in (column..key_size).step_by(value_size) {
                            prefetch(queries.wrapping_add(token * stride + at).cast());
                            prefetch(keys.wrapping_add(token * stride + at).cast());
                        }
                    }
                    let job = RuleJob {
                        queries,
                        keys,
                        values: values.wrapping_add(column),
                        input_stride: stride,
                        decays: inputs.decays[row * count + head..].as_ptr(),
                        strengths: inputs.strengths[row * count + head..].as_ptr(),
                        gate_stride: count,
                        out: out.at((row * count + head) * value_size + column),
                        out_stride: count * value_size,
                        tokens: left.min(CHUNK_TOKENS),
                        size: key_size,
                    };
                    // SAFETY: as in `convolve`; the assertions above bound the heads; and this item alone has this
                    // strip of this run.
                    let (operation, isa) = unsafe {
                        let state = state.slice(convolution.history_len() + strip * key_size * STRIP, key_size * STRIP);
                        match &heads.rule {
                            Rule::Delta => (Operation::DeltaRule, (loops.delta_rule)(&job, state)),
                            Rule::Scan { skips } => {
                                (Operation::StateScan, (loops.state_scan)(&job, skips[head], state))
                            }
                        }
                    };
                    if item == 0 && strip == 0 && row == 0 {
                        calls[operation as usize].add(isa);
                    }
                }
            }
        });
    }
}
