//! Small fixed inputs for the float loops, on which they are checked against scalar and asked who they are.

use std::ops::Range;

use crate::dispatch::Operation;
use crate::dispatch::trials::{quantized, random_floats, random_rows};
use crate::drivers::floats::Floats;
use crate::memory::buffer::Buffer;
use widelane_base::gguf::TensorType;
use widelane_kernels::attention::{BlockJob, Partials};
use widelane_kernels::convolution::{ConvolutionJob, Finish};
use widelane_kernels::layout::{GROUP, HeadLayout, KvType, PANEL_ROWS};
use widelane_kernels::recurrence::{RuleJob, STRIP};
use widelane_kernels::{Activation, Isa, Pairing, Phase, STREAMS};

/// The values in a head or a row: whole registers on every instruction set, but not whole panels.
const SIZE: usize = 48;
/// The tokens of a prefill: a full register tile and a partial one.
const PREFILL_TOKENS: usize = 9;

/// One run of an operation.
pub struct Outcome {
    /// What its loop said of itself.
    pub isa: Isa,
    results: Vec<f32>,
}

pub fn try_operation(floats: Floats, operation: Operation, phase: Phase) -> Outcome {
    let tokens = if phase == Phase::Decode { 1 } else { PREFILL_TOKENS };
    match operation {
        Operation::Attention => attention(floats, None, tokens),
        Operation::LatentAttention => attention(floats, Some(PANEL_ROWS), tokens),
        Operation::Convolution => convolution(floats, tokens),
        Operation::DeltaRule | Operation::StateScan => rule(floats, operation, tokens),
        Operation::Elementwise => row_loops(floats, tokens),
        Operation::Indexer => indexer(floats, tokens),
    }
}

/// The bits that every float loop gives in both phases, and then those of some quantised activations.
pub fn loop_results(floats: Floats) -> Vec<u32> {
    let mut bits = Vec::new();
    for operation in Operation::ALL {
        for phase in Phase::ALL {
            bits.extend(try_operation(floats, operation, phase).results.into_iter().map(f32::to_bits));
        }
    }
    bits.extend_from_slice(bytemuck::cast_slice(quantized(floats, GROUP, 1).groups()));
    bits
}

fn row_loops(floats: Floats, tokens: usize) -> Outcome {
    let (mut rows, others) = (random_floats(3, tokens * SIZE), random_floats(4, SIZE));
    for row in rows.chunks_exact_mut(SIZE) {
        floats.rms_norm(row, Some(&others), 1e-5);
        floats.centre(&mut row[..32]);
        for activation in Activation::ALL {
            floats.gate(activation, row, &others);
            floats.activate(activation, &mut row[..SIZE / 2]);
            floats.add_scaled(row, &others, 0.7);
        }
        for pairing in [Pairing::Adjacent, Pairing::Halves] {
            floats.rotate(pairing, row, &others);
        }
    }
    // Logits need not fill whole registers.
    let (_, isa) = floats.finish_logits(&mut rows[3..], Some(3.0));
    Outcome { isa, results: rows }
}

fn attention(floats: Floats, latent: Option<usize>, tokens: usize) -> Outcome {
    let [mut outcome, eight_bits] =
        [KvType::F16, KvType::Q8].map(|ty| attend_and_merge(floats, HeadLayout { ty, size: SIZE, latent }, tokens));
    outcome.results.extend(eight_bits.results);
    outcome
}

/// Each query sees another part of one block, which is then merged into a total that is not empty.
fn attend_and_merge(floats: Floats, layout: HeadLayout, rows: usize) -> Outcome {
    fn partials(buffer: &mut [f32], rows: usize) -> Partials<'_> {
        let (peaks, rest) = buffer.split_at_mut(rows);
        let (totals, values) = rest.split_at_mut(rows);
        Partials { peaks, totals, values }
    }

    let mut block = Buffer::zeroed(layout.bytes());
    let (elements, scales) = block.split_at_mut(layout.scales_offset());
    elements.copy_from_slice(&random_rows(TensorType::F16, 4, 1, elements.len() / 2));
    scales.copy_from_slice(&random_rows(TensorType::F32, 5, 1, scales.len() / 4));
    let visible: Vec<Range<u8>> = (0..rows as u8).map(|row| row..56 + row).collect();
    let queries = &random_floats(6, layout.latent.map_or(rows, |_| PANEL_ROWS) * SIZE);
    let job = BlockJob {
        layout,
        block: &block,
        next_blocks: [block.as_ptr(); STREAMS],
        queries,
        first_row: 1,
        visible: &visible,
    };

    let (loops, width) = (floats.entries(), layout.padded_size());
    let [mut total, mut part] = [7, 8].map(|seed| random_floats(seed, rows * (2 + width)));
    // SAFETY: `Floats` holds only loops that this host can run.
    let isa = unsafe { (loops.attend_block)(&job, &mut bytemuck::zeroed_box(), partials(&mut part, rows)) };
    // SAFETY: likewise.
    unsafe { (loops.merge_block)(partials(&mut total, rows), partials(&mut part, rows), width) };
    Outcome { isa, results: total }
}

fn indexer(floats: Floats, heads: usize) -> Outcome {
    let (panel, queries) = (random_floats(3, PANEL_ROWS * SIZE), random_floats(4, heads * SIZE));
    let mut products = vec![[0.0; PANEL_ROWS]; heads];
    // SAFETY: `Floats` holds only loops that this host can run.
    let isa = unsafe { (floats.entries().score_panel)(&panel, &queries, &mut products) };
    Outcome { isa, results: products[0].into() }
}

fn convolution(floats: Floats, tokens: usize) -> Outcome {
    const TAPS: usize = 4;
    let (mut channels, mut history) = (random_floats(3, tokens * SIZE), random_floats(4, (TAPS - 1) * SIZE));
    let (values, taps) = (channels.as_mut_ptr(), &random_floats(5, TAPS * SIZE));
    let (factors, bias) = (random_floats(6, tokens * SIZE), random_floats(7, SIZE));
    let mut isa = Isa::Scalar;
    for (factors, bias, finish) in [
        (Some(factors.as_ptr()), None, Finish::Nothing),
        (None, Some(&bias[..]), Finish::Silu),
        (None, None, Finish::UnitLength(1e-6)),
    ] {
        let job = ConvolutionJob { values, factors, stride: SIZE, tokens, size: SIZE, taps, bias, finish };
        // SAFETY: `Floats` holds only loops that this host can run, and both pointers have a row for each token.
        isa = unsafe { (floats.entries().convolve)(&job, &mut history) };
    }
    Outcome { isa, results: [channels, history].concat() }
}

fn rule(floats: Floats, operation: Operation, tokens: usize) -> Outcome {
    let inputs = [3, 4, 5, 6, 7].map(|seed| random_floats(seed, tokens * SIZE));
    let [queries, keys, values, decays, strengths] = inputs.each_ref().map(|input| input.as_ptr());
    let (mut state, mut out) = (random_floats(8, SIZE * STRIP), vec![0.0; tokens * STRIP]);
    let job = RuleJob {
        queries,
        keys,
        values,
        input_stride: SIZE,
        decays,
        strengths,
        gate_stride: 1,
        out: out.as_mut_ptr(),
        out_stride: STRIP,
        tokens,
        size: SIZE,
    };
    // SAFETY: `Floats` holds only loops that this host can run, and each input and `out` has a row for each token.
    let isa = unsafe {
        match operation {
            Operation::StateScan => (floats.entries().state_scan)(&job, 0.7, &mut state),
            _ => (floats.entries().delta_rule)(&job, &mut state),
        }
    };
    Outcome { isa, results: [state, out].concat() }
}
