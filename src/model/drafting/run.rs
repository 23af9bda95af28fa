//! Running draft blocks: taking in the model's hidden rows, and guessing.

use std::sync::{Arc, MutexGuard, PoisonError};

use super::{Draft, Lookahead, MOST_WAITING_ROWS, Scratch};
use crate::Result;
use crate::cpu::{Cpu, Matrix, Run, Write};
use crate::model::forward::{Forward, Yield};
use crate::model::loader::copy_row;
use crate::model::pass::{Batch, Part, Pass};
use crate::model::placement::{Placement, apply_head};
use crate::model::state::Blanks;
use crate::model::{Logits, Model, Sequence, Step};

impl Draft {
    fn scratch(&self) -> MutexGuard<'_, Scratch> {
        self.scratch.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Leaves in `scratch.joined` the first layer's input for each token, from the hidden row before it.
    fn join(&self, cpu: &mut Cpu, scratch: &mut Scratch, tokens: &[u32], hidden: &[f32]) -> Result<()> {
        let (floats, width, failure) = (cpu.floats(), self.join.depth() / 2, std::sync::OnceLock::new());
        let input = scratch.memory.input.reset(2 * width, tokens.len(), Matrix::forms([&self.join]));
        cpu.enter("draft_input");
        cpu.fill(input, |row, out| {
            let (embedding, own) = out.split_at_mut(width);
            if let Err(error) = self.network.embedding.read_row(tokens[row], embedding) {
                let _ = failure.set(error);
            }
            self.network.embedding_scale.inspect(|&scale| floats.scale(embedding, scale));
            self.input_norms.as_ref().inspect(|[norm, _]| norm.apply(floats, embedding));
            copy_row(floats, hidden, row, self.input_norms.as_ref().map(|[_, norm]| norm), own);
        });
        cpu.project(input, Write::Replace, [(Some(&self.join), &mut scratch.joined)]);
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// Takes the joined rows through the layers. If it is `wanted`, the last one's result is left in `scratch.row`.
    fn pass(
        &self,
        cpu: &mut Cpu,
        scratch: &mut Scratch,
        ahead: &mut Lookahead,
        tokens: &[u32],
        wanted: bool,
    ) -> Result<()> {
        let Scratch { memory, joined, row, .. } = scratch;
        let first_position = if self.reads_every_token() { ahead.own.tokens.len() } else { ahead.copied - 1 };
        let run = Run { first_row: 0, first_position, tokens: tokens.len() };
        let steps = &mut [Step::new(&mut ahead.own, tokens, Logits::Last).with_embeddings(joined)];
        let parts = &mut [Part { run, tokens: 0..tokens.len(), wanted: wanted.into() }];
        let forward = Forward { network: &self.network, placement: &Placement::default(), draft: None };
        let out = row.resized(usize::from(wanted) * self.network.width);
        forward.run(&mut Pass { cpu, memory, batch: Batch { steps, parts } }, Yield::HiddenRows, out)?;
        if self.reads_every_token() {
            ahead.own.tokens.extend_from_slice(tokens);
        }
        Ok(())
    }

    /// Takes in each waiting row whose next token is among `tokens`, which start at position 0.
    fn take_in(
        &self,
        cpu: &mut Cpu,
        scratch: &mut Scratch,
        ahead: &mut Lookahead,
        tokens: &[u32],
        wanted: bool,
    ) -> Result<()> {
        if !self.reads_every_token() {
            ahead.pass(tokens.len() - 1 - usize::from(wanted));
        }
        let next = &tokens[ahead.first + 1..];
        if !next.is_empty() {
            cpu.begin_pass(next.len());
            self.join(cpu, scratch, next, &ahead.rows)?;
            self.pass(cpu, scratch, ahead, next, wanted)?;
        }
        ahead.pass(tokens.len() - 1);
        Ok(())
    }

    /// Keeps a sequence's waiting rows few. Its last `guesses` tokens may yet be taken back.
    pub fn catch_up(&self, cpu: &mut Cpu, sequence: &mut Sequence, guesses: usize) -> Result<()> {
        let Sequence { tokens, lookahead: Some(ahead), .. } = sequence else { return Ok(()) };
        let settled = tokens.len().saturating_sub(guesses).min(ahead.end());
        if settled <= ahead.first + MOST_WAITING_ROWS {
            return Ok(());
        }
        self.take_in(cpu, &mut self.scratch(), ahead, &tokens[..settled], false)
    }

    /// Turns `scratch.row` into the logits of some bands, and into the hidden row for the next guess.
    fn finish(&self, model: &Model, cpu: &mut Cpu, scratch: &mut Scratch, bands: &[usize]) -> Result<()> {
        let (Scratch { memory, row, logits, .. }, floats, models) = (scratch, cpu.floats(), model.network.head());
        let (head, logits) = (self.head.as_ref().unwrap_or(&models.matrix), logits.resized(model.vocabulary()));
        self.final_norm.apply(floats, row);
        let device = model.placement.device.as_deref().filter(|_| model.placement.head && self.head.is_none());
        if let Some((device, norm)) = device.zip(models.norm.as_ref()) {
            // The device applies the model's own norm first. With its weights undone, that only scales the logits.
            for ((out, value), &weight) in memory.residual.resized(row.len()).iter_mut().zip(&**row).zip(&norm.weights)
            {
                *out = if weight == 0.0 { 0.0 } else { value / weight };
            }
            return apply_head(&model.network, Some(device), cpu, memory, logits);
        }
        cpu.enter("draft_head");
        let input = memory.input.reset(row.len(), 1, Matrix::forms([head].into_iter().chain(&self.widen)));
        cpu.fill(input, |_, out| out.copy_from_slice(row));
        cpu.project_bands(input, head, bands, logits);
        cpu.project(input, Write::Replace, [(self.widen.as_ref(), row)]);
        Ok(())
    }

    fn guess(
        &self,
        (model, cpu): (&Model, &mut Cpu),
        ahead: &mut Lookahead,
        (tokens, bands): (&[u32], &[usize]),
        mut choose: impl FnMut(&[f32]) -> Option<u32>,
    ) -> Result<()> {
        let scratch = &mut *self.scratch();
        self.take_in(cpu, scratch, ahead, tokens, true)?;
        let known = ahead.own.tokens.len();
        cpu.begin_pass(1);
        loop {
            self.finish(model, cpu, scratch, bands)?;
            let Some(guess) = choose(&scratch.logits) else { break };
            let hidden = std::mem::take(&mut scratch.row);
            self.join(cpu, scratch, &[guess], &hidden)?;
            scratch.row = hidden;
            self.pass(cpu, scratch, ahead, &[guess], true)?;
        }
        ahead.own.go_back(known);
        Ok(())
    }
}

impl Model {
    /// Makes later passes of `sequence` keep what the draft blocks need, if there are any.
    #[doc(hidden)]
    pub fn prepare_to_draft(&self, sequence: &mut Sequence) {
        let (Some(draft), None) = (&self.draft, &sequence.lookahead) else { return };
        let mut blanks = Blanks::new(self.options.kv_type, Arc::clone(&self.pages));
        let mut states = Placement::default().empty_states(&draft.network, &mut blanks);
        states.resize_with(states.len().max(sequence.states.len()), || None);
        let (own, first) = (Sequence::of_states(states, Arc::clone(&self.pages)), sequence.tokens.len());
        sequence.lookahead = Some(Box::new(Lookahead { own, copied: 0, rows: Vec::new(), first, width: self.width() }));
    }

    /// Whether the draft blocks have the hidden row before the last of so many `tokens`.
    pub(crate) fn can_draft(&self, sequence: &Sequence, tokens: usize) -> bool {
        sequence.lookahead.as_ref().is_some_and(|ahead| ahead.end() + 1 == tokens && !ahead.rows.is_empty())
    }

    /// Gives `choose` the draft blocks' logits for the token after `tokens`, and goes on from each token that it returns.
    /// `sequence` must have read all but the last. Only the logits of the `bands`, of 1,024 ids each, are worked out.
    #[doc(hidden)]
    pub fn draft(
        &self,
        sequence: &mut Sequence,
        (tokens, bands): (&[u32], &[usize]),
        choose: impl FnMut(&[f32]) -> Option<u32>,
    ) -> Result<()> {
        let Some(draft) = self.draft.as_ref().filter(|_| self.can_draft(sequence, tokens.len())) else { return Ok(()) };
        // After a failure it is left out, since it may be half way through a pass.
        let mut ahead = sequence.lookahead.take().expect("it can draft");
        let cpu = &mut self.runner().cpu;
        for &sublayer in &draft.borrowed {
            sequence.copy_cache(sublayer, &mut ahead.own.states[sublayer], ahead.copied)?;
        }
        ahead.copied = sequence.tokens.len();
        let guessed = draft.guess((self, cpu), &mut ahead, (tokens, bands), choose);
        cpu.end_pass();
        guessed?;
        // A fork of the host's cache would make the next pass copy a page.
        let on_host = draft.borrowed.iter().filter(|&&it| self.placement.keeps_state_on_host(it));
        on_host.for_each(|&sublayer| ahead.own.states[sublayer] = None);
        sequence.lookahead = Some(ahead);
        Ok(())
    }

    /// What one guess of the draft blocks reads beside their head, and their whole head, as shares of a decoded token.
    pub(crate) fn draft_shares(&self) -> Option<(f32, f32)> {
        let ((layers, head), token) =
            (self.draft.as_ref()?.bytes_for_each_guess(&self.network), self.bytes_for_each_token());
        Some((layers as f32 / token as f32, head as f32 / token as f32))
    }
}
