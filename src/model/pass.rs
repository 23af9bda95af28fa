//! One forward pass: its tokens, and the memory that its steps hand to one another.

use std::ops::Range;

use super::blocks::Routing;
use super::sequence::{LayerState, Sequence};
use crate::cpu::{Activations, Buffer, Cpu, Run};

/// Which of a step's tokens need logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Logits {
    /// None of them.
    None,
    /// The last, from which the next token is drawn.
    Last,
    /// A row for each.
    All,
}

/// Tokens to append to one sequence.
#[non_exhaustive]
pub struct Step<'a> {
    /// What they are appended to.
    pub sequence: &'a mut Sequence,
    /// The token ids.
    pub tokens: &'a [u32],
    /// The rows wanted.
    pub logits: Logits,
}

impl<'a> Step<'a> {
    /// A step for [`Model::forward`](crate::Model::forward).
    pub fn new(sequence: &'a mut Sequence, tokens: &'a [u32], logits: Logits) -> Self {
        Self { sequence, tokens, logits }
    }
}

/// The part of one step that is in a pass.
#[derive(Clone)]
pub struct Part {
    pub run: Run,
    /// Within the step's tokens.
    pub tokens: Range<usize>,
    /// How many of its last tokens need logits.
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

    pub fn states(&self, layer: usize) -> impl Iterator<Item = (Run, &LayerState)> {
        let states = self.steps.iter().map(move |step| &step.sequence.layers[layer]);
        self.parts.iter().map(|part| part.run).zip(states).filter(|(run, _)| run.tokens > 0)
    }

    pub fn states_mut(&mut self, layer: usize) -> impl Iterator<Item = (Run, &mut LayerState)> {
        let states = self.steps.iter_mut().map(move |step| &mut step.sequence.layers[layer]);
        self.parts.iter().map(|part| part.run).zip(states).filter(|(run, _)| run.tokens > 0)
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
    pub residual: Buffer,
    /// The input of the next product, and an FFN's hidden values.
    pub input: Activations,
    pub hidden: Activations,
    /// Queries, or a delta layer's channels.
    pub wide: Buffer,
    /// Keys and values, or small gates.
    pub narrow: [Buffer; 2],
    /// A mixer's heads, or the sum of experts.
    pub mixed: Buffer,
    /// A result on its way to the residual.
    pub branch: Buffer,
    pub per_layer: Buffer,
    pub angles: Vec<Angles>,
    pub routing: Routing,
}

pub struct Pass<'p, 's> {
    pub cpu: &'p mut Cpu,
    pub memory: &'p mut Memory,
    pub batch: Batch<'p, 's>,
}

impl Pass<'_, '_> {
    /// Drops the tokens whose logits are not wanted from the batch, and from every buffer that outlives a step.
    pub fn keep_wanted_rows(&mut self) {
        let (rows, wanted) = (self.batch.rows(), self.batch.wanted_rows());
        if rows == wanted {
            return;
        }
        let Memory { residual, wide, per_layer, angles, .. } = &mut *self.memory;
        for buffer in [residual, wide, per_layer].into_iter().chain(angles.iter_mut().map(|angles| &mut angles.values))
        {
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
