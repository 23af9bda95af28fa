//! One forward pass: its tokens, and the memory that its steps hand to one another.

use std::any::Any;
use std::ops::Range;

use super::loader::{Norm, copy_row};
use super::routing::Routing;
use super::state::State;
use super::step::Step;
use crate::cpu::{Activations, Buffer, Cpu, Forms, Run};

const OWN_STATE: &str = "a sublayer's state is the kind that its body made";

/// The part of one step that is in a pass.
#[derive(Clone)]
pub struct Part {
    pub run: Run,
    /// Within the step's tokens.
    pub tokens: Range<usize>,
    /// How many of its last tokens need a result.
    pub wanted: usize,
}

/// Some steps, and the part of each that is in this pass. A row is a token; rows follow the order of the steps.
pub struct Batch<'p, 's> {
    pub steps: &'p mut [Step<'s>],
    pub parts: &'p mut [Part],
}

impl Batch<'_, '_> {
    pub fn rows(&self) -> usize {
        self.parts.last().map_or(0, |part| part.run.first_row + part.run.tokens)
    }

    pub fn wanted_rows(&self) -> usize {
        self.parts.iter().map(|part| part.wanted).sum()
    }

    fn part_of(&self, row: usize) -> (usize, usize) {
        let index = self.parts.partition_point(|part| part.run.first_row + part.run.tokens <= row);
        (index, row - self.parts[index].run.first_row)
    }

    pub fn position(&self, row: usize) -> usize {
        let (index, offset) = self.part_of(row);
        self.parts[index].run.first_position + offset
    }

    /// Valid until rows are dropped.
    pub fn token(&self, row: usize) -> u32 {
        let (index, offset) = self.part_of(row);
        self.steps[index].tokens[self.parts[index].tokens.start + offset]
    }

    /// The tokens of the row's step that come before it. Valid until rows are dropped.
    pub fn before(&self, row: usize) -> &[u32] {
        let (index, offset) = self.part_of(row);
        &self.steps[index].tokens[..self.parts[index].tokens.start + offset]
    }

    /// The token of the row's sequence that is `back` places before it. Valid until rows are dropped.
    pub fn token_before(&self, row: usize, back: usize) -> Option<u32> {
        let (index, offset) = self.part_of(row);
        match offset.checked_sub(back) {
            Some(_) => Some(self.token(row - back)),
            None => self.steps[index].sequence.tokens.iter().rev().nth(back - offset - 1).copied(),
        }
    }

    /// The row's embedding, if the caller gave it. Valid until rows are dropped.
    pub fn embedding(&self, row: usize, width: usize) -> Option<&[f32]> {
        let (index, offset) = self.part_of(row);
        Some(&self.steps[index].embeddings?[(self.parts[index].tokens.start + offset) * width..][..width])
    }

    /// The rows of each sequence that has any, and the sequence's state in `sublayer`.
    pub fn states<S: State>(&self, sublayer: usize) -> impl Iterator<Item = (Run, &S)> {
        let states = self.steps.iter().map(move |step| {
            let state: &dyn Any = step.sequence.states[sublayer].as_deref().expect(OWN_STATE);
            state.downcast_ref().expect(OWN_STATE)
        });
        self.parts.iter().map(|part| part.run).zip(states).filter(|(run, _)| run.tokens > 0)
    }

    pub fn states_mut<S: State>(&mut self, sublayer: usize) -> impl Iterator<Item = (Run, &mut S)> {
        self.states_with_guesses(sublayer).map(|(run, _, state)| (run, state))
    }

    /// The same, with how many of each run's last tokens may be taken back: none, unless it is the whole of its step.
    pub fn states_with_guesses<S: State>(&mut self, sublayer: usize) -> impl Iterator<Item = (Run, usize, &mut S)> {
        let with_rows = self.parts.iter().zip(self.steps.iter_mut()).filter(|(part, _)| part.run.tokens > 0);
        with_rows.map(move |(part, step)| {
            let guesses = if part.run.tokens == step.tokens.len() { step.guesses } else { 0 };
            let state: &mut dyn Any = step.sequence.states[sublayer].as_deref_mut().expect(OWN_STATE);
            (part.run, guesses, state.downcast_mut().expect(OWN_STATE))
        })
    }
}

/// One rope's cosines and sines for each row.
#[derive(Default)]
pub struct Angles {
    pub values: Buffer,
    pub width: usize,
}

impl Angles {
    pub fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.width..][..self.width]
    }
}

/// Buffers with a row for each token. They grow to the largest batch and are then reused.
#[derive(Default)]
pub struct Memory {
    /// The values in a row of the residual.
    pub width: usize,
    pub residual: Buffer,
    /// Where there are several residual streams, each token's in turn. `residual` is then what a body reads of them.
    pub streams: Buffer,
    /// What decides each stream's share of a body's output.
    pub injections: Buffer,
    /// What a body's first matrices read.
    pub input: Activations,
    /// What its last matrix reads.
    pub hidden: Activations,
    /// Queries, or a recurrent layer's channels.
    pub wide: Buffer,
    /// Keys and values, or small gates.
    pub narrow: [Buffer; 2],
    /// A mixer's heads, and then any output on its way to the residual.
    pub mixed: Buffer,
    /// A recurrent layer's gates, or the output of a shared expert.
    pub branch: Buffer,
    /// A product on its way into other buffers.
    pub spare: Buffer,
    pub per_layer: Buffer,
    /// The groups of positions that sparse attention sees.
    pub picks: Buffer<u32>,
    pub angles: Vec<Angles>,
    pub routing: Routing,
}

impl Memory {
    pub fn new(width: usize) -> Self {
        Self { width, ..Self::default() }
    }

    /// Makes [`input`](Self::input) the residual, through `norm` if there is one, in these `forms`.
    pub fn set_input(&mut self, cpu: &mut Cpu, norm: Option<&Norm>, forms: Forms) {
        let floats = cpu.floats();
        cpu.enter("norm");
        self.input.reset(self.width, self.residual.len() / self.width, forms);
        cpu.fill(&mut self.input, |row, out| copy_row(floats, &self.residual, row, norm, out));
    }
}

pub struct Pass<'p, 's> {
    pub cpu: &'p mut Cpu,
    pub memory: &'p mut Memory,
    pub batch: Batch<'p, 's>,
}

impl Pass<'_, '_> {
    /// Drops the tokens whose results are not wanted from the batch, from the buffers that outlive a sublayer, and
    /// from `wide`, `mixed` and `branch`, in which a body may be holding rows.
    pub fn keep_wanted_rows(&mut self) {
        let (rows, wanted) = (self.batch.rows(), self.batch.wanted_rows());
        if rows == wanted {
            return;
        }
        let Memory { residual, streams, injections, per_layer, angles, wide, mixed, branch, .. } = &mut *self.memory;
        let angles = angles.iter_mut().map(|angles| &mut angles.values);
        for buffer in [residual, streams, injections, per_layer, wide, mixed, branch].into_iter().chain(angles) {
            let (width, mut kept) = (buffer.len() / rows, 0);
            for Part { run, wanted, .. } in self.batch.parts.iter() {
                let end = run.first_row + run.tokens;
                buffer.copy_within((end - wanted) * width..end * width, kept * width);
                kept += wanted;
            }
            buffer.resized(kept * width);
        }
        let mut first_row = 0;
        for Part { run, wanted, .. } in self.batch.parts.iter_mut() {
            *run = Run { first_row, first_position: run.first_position + run.tokens - *wanted, tokens: *wanted };
            first_row += *wanted;
        }
    }
}
