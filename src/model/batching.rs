//! Checks a caller's steps, and cuts them into passes of at most one batch.

use super::forward::{Forward, Yield};
use super::pass::{Batch, Part, Pass};
use super::{Model, Runner, Sequence, Step};
use crate::cpu::Run;
use crate::{Error, Result};

/// The first token that no pass has taken yet.
#[derive(Clone, Copy, Default)]
struct Cursor {
    step: usize,
    token: usize,
}

impl Model {
    /// Appends each step's tokens to its sequence, in passes of at most [`batch`](super::LoadOptions::batch) tokens, and
    /// replaces `logits` by the wanted rows in order. A row's bits depend only on the tokens of its own sequence.
    ///
    /// Invalid steps are refused before anything changes. After any other error, discard the sequences.
    pub fn forward(&self, steps: &mut [Step<'_>], logits: &mut Vec<f32>) -> Result<()> {
        self.run_all(steps, Yield::Logits, logits)
    }

    /// As [`forward`](Self::forward), but a wanted row is the last layer's output after the final norm:
    /// [`width`](Self::width) values, from which the logits would be made.
    pub fn forward_hidden(&self, steps: &mut [Step<'_>], rows: &mut Vec<f32>) -> Result<()> {
        self.run_all(steps, Yield::HiddenRows, rows)
    }

    /// As [`forward`](Self::forward), but a step whose own logits are not finite spares the rest. `failures` is
    /// replaced by each such step's index and error. Its rows hold anything, and its sequence takes no more tokens.
    pub(crate) fn forward_sparing(
        &self,
        steps: &mut [Step<'_>],
        logits: &mut Vec<f32>,
        failures: &mut Vec<(usize, Error)>,
    ) -> Result<()> {
        self.run(steps, Yield::Logits, logits, failures)
    }

    fn run_all(&self, steps: &mut [Step<'_>], wanted: Yield, out: &mut Vec<f32>) -> Result<()> {
        let mut failures = Vec::new();
        self.run(steps, wanted, out, &mut failures)?;
        failures.into_iter().next().map_or(Ok(()), |(_, error)| Err(error))
    }

    fn run(
        &self,
        steps: &mut [Step<'_>],
        wanted: Yield,
        out: &mut Vec<f32>,
        failures: &mut Vec<(usize, Error)>,
    ) -> Result<()> {
        steps.iter().try_for_each(|step| self.check(step, wanted))?;
        failures.clear();
        let forward = Forward { network: &self.network, placement: &self.placement, draft: self.draft.as_ref() };
        let rows: usize = steps.iter().map(|step| step.tokens.len() - step.first_wanted()).sum();
        out.resize(rows * forward.row_len(wanted), 0.0);
        let mut unwritten = out.as_mut_slice();
        let Runner { cpu, memory, parts, .. } = &mut *self.runner();

        let mut next = Cursor::default();
        while next.step < steps.len() {
            let first_step = next.step;
            next = self.plan_pass(steps, next, parts);
            let steps = &mut steps[first_step..][..parts.len()];
            // Until its part is done, so that a pass that fails half way cannot be built on.
            steps.iter_mut().for_each(|step| step.sequence.torn = true);

            let mut pass = Pass { cpu, memory, batch: Batch { steps, parts } };
            if pass.batch.rows() > 0 {
                pass.cpu.begin_pass(pass.batch.rows());
                let len = pass.batch.wanted_rows() * forward.row_len(wanted);
                forward.run(&mut pass, wanted, &mut unwritten[..len]).inspect_err(|_| cpu.end_pass())?;
            }
            for ((index, step), part) in (first_step..).zip(steps).zip(parts.iter()) {
                let rows;
                (rows, unwritten) = unwritten.split_at_mut(part.wanted * forward.row_len(wanted));
                let has_failed = |failures: &[(usize, Error)]| failures.last().is_some_and(|last| last.0 == index);
                if !has_failed(failures) {
                    failures.extend(forward.finish(cpu, wanted, rows).err().map(|error| (index, error)));
                }
                step.sequence.tokens.extend_from_slice(&step.tokens[part.tokens.clone()]);
                if let Some(draft) = self.draft.as_ref().filter(|_| !has_failed(failures)) {
                    draft.catch_up(cpu, step.sequence, step.guesses).inspect_err(|_| cpu.end_pass())?;
                }
                step.sequence.torn = has_failed(failures);
            }
            cpu.end_pass();
        }
        Ok(())
    }

    /// Undoes those guesses of a sequence's last step that come after `len` tokens, and reads no weights to do so. Returns
    /// false, having changed nothing, if it cannot.
    pub(crate) fn take_back(&self, sequence: &mut Sequence, len: usize) -> bool {
        if sequence.truncate(len) {
            return true;
        }
        if !sequence.states.iter().flatten().all(|state| state.can_take_back(len)) {
            return false;
        }
        let Runner { cpu, memory, .. } = &mut *self.runner();
        cpu.begin_pass(1);
        cpu.enter("take_back");
        for (sublayer, state) in self.network.sublayers().zip(&mut sequence.states) {
            if let Some(state) = state {
                sublayer.body.take_back(cpu, memory, &mut **state, len);
            }
        }
        cpu.end_pass();
        sequence.forget_tokens(len);
        true
    }

    /// Replaces `parts` by a batch of the tokens from `next` on, and returns where the next pass starts.
    fn plan_pass(&self, steps: &[Step<'_>], mut next: Cursor, parts: &mut Vec<Part>) -> Cursor {
        parts.clear();
        let mut rows = 0;
        while let Some(step) = steps.get(next.step).filter(|_| rows < self.options.batch) {
            let tokens = next.token..step.tokens.len().min(next.token + self.options.batch - rows);
            let ends_step = tokens.end == step.tokens.len();
            if !ends_step && self.looks_ahead {
                break;
            }
            let run = Run { first_row: rows, first_position: step.sequence.tokens.len(), tokens: tokens.len() };
            let wanted = tokens.end.saturating_sub(step.first_wanted().max(tokens.start));
            rows += tokens.len();
            next =
                if ends_step { Cursor { step: next.step + 1, token: 0 } } else { Cursor { token: tokens.end, ..next } };
            parts.push(Part { run, tokens, wanted });
        }
        next
    }

    pub(crate) fn check_that_it_writes(&self) -> Result<()> {
        let problem = "the model is an encoder (attention.causal is false), so it writes no text";
        match self.looks_ahead {
            true => Err(Error::Unsupported(format!("{problem}; use `widelane embed` or /v1/embeddings"))),
            false => Ok(()),
        }
    }

    fn check(&self, step: &Step<'_>, wanted: Yield) -> Result<()> {
        let refuse = |problem: String| Err(Error::BadInput(problem));
        let (held, count) = (step.sequence.tokens.len(), step.tokens.len());
        if !std::sync::Arc::ptr_eq(&step.sequence.pages, &self.pages) || step.sequence.torn {
            return refuse("the sequence belongs to another model or to a failed pass; start a new one".into());
        }
        if held + count > self.context {
            return Err(Error::ContextFull { needed: held + count, context: self.context });
        }
        if let Some(token) = step.tokens.iter().find(|&&token| token as usize >= self.vocabulary()) {
            return refuse(format!("token id {token} is outside the vocabulary of {}", self.vocabulary()));
        }
        if let Some(given) = step.embeddings {
            if given.len() != count * self.width() {
                let (given, width) = (given.len(), self.width());
                return refuse(format!("{count} tokens need {width} values of embedding each, not {given} in all"));
            }
            if !given.iter().all(|value| value.is_finite()) {
                return refuse("the embeddings hold NaN or an infinity".into());
            }
        }
        if wanted == Yield::Logits {
            self.check_that_it_writes()?;
        }
        if self.looks_ahead && (held > 0 || count > self.options.batch) {
            let batch = self.options.batch;
            return refuse(format!(
                "an encoder reads a whole sequence in one step, of at most one batch ({batch} tokens)"
            ));
        }
        Ok(())
    }
}
