//! Guessing the next tokens with a smaller model.

use std::time::Instant;

use super::cache::reusable;
use super::speculation::{Costs, blend};
use crate::{Error, Logits, Model, Result, Sampler, SamplerOptions, Sequence, Step};

const PRIOR_CHANCE: f32 = 0.7;
/// The most tokens that the draft model reads to catch up before one pass, so that no stream waits long for it.
const CATCH_UP: usize = 256;

pub struct Drafter<'m> {
    model: &'m Model,
    /// The ids that both models have.
    vocabulary: usize,
    greedy: Sampler,
    /// A pass of the draft model, as a share of one of the main model.
    cost: f32,
    prior_cost: f32,
    /// The last answer's sequence, with which the next prompt is likely to begin.
    spare: Option<Sequence>,
    logits: Vec<f32>,
}

/// The draft model's view of one stream.
pub struct Draft {
    sequence: Option<Sequence>,
    chance: f32,
}

impl Default for Draft {
    fn default() -> Self {
        Self { sequence: None, chance: PRIOR_CHANCE }
    }
}

impl Draft {
    pub fn observe(&mut self, right: bool) {
        blend(&mut self.chance, f32::from(right));
    }
}

impl<'m> Drafter<'m> {
    pub fn new(main: &Model, model: &'m Model) -> Result<Self> {
        let (ours, theirs) = (main.tokenizer()?, model.tokenizer()?);
        let vocabulary = ours.len().min(theirs.len());
        let differs = |&id: &u32| ours.token_bytes(id) != theirs.token_bytes(id);
        // Models of one family differ in a few added tokens, for which a guess is merely wrong.
        if (0..vocabulary as u32).filter(differs).count() + ours.len() - vocabulary > ours.len() / 100 {
            let path = model.file().path().display();
            return Err(Error::BadInput(format!(
                "{path} has another vocabulary; draft with a model of the same family"
            )));
        }
        let greedy = Sampler::new(SamplerOptions { temperature: 0.0, ..SamplerOptions::default() })?;
        let cost = (model.bytes_for_each_token() as f32 / main.bytes_for_each_token() as f32).min(1.0);
        Ok(Self { model, vocabulary, greedy, cost, prior_cost: cost, spare: None, logits: Vec::new() })
    }

    /// Up to `most` guesses at what follows `tokens`, as many as pay in a pass that has `rows` already.
    pub fn guess(
        &mut self,
        draft: &mut Draft,
        tokens: &[u32],
        most: usize,
        rows: usize,
        costs: &Costs,
    ) -> Result<Vec<u32>> {
        let most = most.min(self.model.context().saturating_sub(tokens.len()));
        let count = costs.worthwhile(rows, std::iter::repeat_n(draft.chance, most), self.cost);
        if count == 0 {
            // Having backed off, it tries again in time.
            draft.chance += (PRIOR_CHANCE - draft.chance).max(0.0) / 128.0;
            self.cost += (self.prior_cost - self.cost) / 128.0;
            return Ok(Vec::new());
        }
        let mut sequence = draft.sequence.take().or_else(|| self.spare.take()).unwrap_or_else(|| self.model.sequence());
        if !sequence.truncate(reusable(&sequence, &tokens[..tokens.len() - 1])) {
            sequence = self.model.sequence();
        }
        let unread = &tokens[sequence.tokens().len()..];
        let known = |&id: &u32| if (id as usize) < self.vocabulary { id } else { 0 };
        let read: Vec<u32> = unread.iter().take(CATCH_UP).map(known).collect();
        let sequence = draft.sequence.insert(sequence);
        self.model.forward(&mut [Step::new(sequence, &read, Logits::Last)], &mut self.logits)?;
        if read.len() < unread.len() {
            return Ok(Vec::new());
        }
        let mut scratch = (!self.model.keeps_every_position()).then(|| sequence.fork()).transpose()?;
        let (sequence, mut guesses) = (scratch.as_mut().unwrap_or(sequence), Vec::new());
        loop {
            let guess = self.greedy.sample(&self.logits[..self.vocabulary], &[])?;
            guesses.push(guess);
            if guesses.len() == count {
                return Ok(guesses);
            }
            let started = Instant::now();
            self.model.forward(&mut [Step::new(sequence, &[guess], Logits::Last)], &mut self.logits)?;
            if let Some(share) = costs.share(started.elapsed()) {
                let share = share.min(self.cost * 2.0);
                blend(&mut self.cost, share);
            }
        }
    }

    pub fn retire(&mut self, draft: &mut Draft) {
        self.spare = draft.sequence.take().or(self.spare.take());
    }

    /// Keeps the last answer's sequence only if it takes at most `bytes`, and returns what it then takes.
    pub fn shrink_to(&mut self, bytes: u64) -> u64 {
        let held = |spare: &Sequence| self.model.state_bytes(spare.tokens().len());
        self.spare.take_if(|spare| held(spare) > bytes);
        self.spare.as_ref().map_or(0, held)
    }
}
