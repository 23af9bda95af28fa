//! Guessing the next tokens with a smaller model.

use std::time::Instant;

use super::costs::{Effort, Promise};
use super::{Answer, Costs, Guesser, Offer};
use crate::generate::cache::reusable;
use crate::{Error, Logits, Model, Result, Sampler, SamplerOptions, Sequence, Step};

/// The most tokens that the draft model reads to catch up before one pass, so that no stream waits long for it.
const CATCH_UP: usize = 256;

pub struct DraftModel<'m> {
    model: &'m Model,
    /// The ids that both models have.
    vocabulary: usize,
    greedy: Sampler,
    effort: Effort,
    pub spare: Option<Sequence>,
    logits: Vec<f32>,
}

impl<'m> DraftModel<'m> {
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
        Ok(Self { model, vocabulary, greedy, effort: Effort::new(cost), spare: None, logits: Vec::new() })
    }

    /// Keeps the spare sequence only if it takes at most `bytes`, and returns what it then takes.
    pub fn shrink_to(&mut self, bytes: u64) -> u64 {
        let held = |spare: &Sequence| self.model.state_bytes(spare.tokens().len());
        self.spare.take_if(|spare| held(spare) > bytes);
        self.spare.as_ref().map_or(0, held)
    }
}

impl Guesser for DraftModel<'_> {
    fn promise(&mut self, answer: &mut Answer<'_>, offer: &Offer<'_>) -> Promise {
        let most = offer.most.min(self.model.context().saturating_sub(answer.tokens.len()));
        self.effort.promise(&mut answer.hunches.model_odds, &Offer { most, ..*offer })
    }

    fn guess(&mut self, answer: &mut Answer<'_>, count: usize, costs: &Costs, out: &mut Vec<u32>) -> Result<()> {
        // An id that the draft model lacks is read as 0, so it must be compared as 0 too.
        let known = |&id: &u32| if (id as usize) < self.vocabulary { id } else { 0 };
        let (tokens, kept) = (Vec::from_iter(answer.tokens.iter().map(known)), &mut answer.hunches.read);
        let mut sequence = kept.take().or_else(|| self.spare.take()).unwrap_or_else(|| self.model.sequence());
        if !sequence.truncate(reusable(&sequence, &tokens[..tokens.len() - 1])) {
            sequence = self.model.sequence();
        }
        let unread = &tokens[sequence.tokens().len()..];
        let read = &unread[..unread.len().min(CATCH_UP)];
        let sequence = kept.insert(sequence);
        self.model.forward(&mut [Step::new(sequence, read, Logits::Last)], &mut self.logits)?;
        if read.len() < unread.len() {
            return Ok(());
        }
        let mut scratch = (!self.model.keeps_every_position()).then(|| sequence.fork()).transpose()?;
        let (sequence, end) = (scratch.as_mut().unwrap_or(sequence), out.len() + count);
        loop {
            let guess = self.greedy.sample(&self.logits[..self.vocabulary], &[])?;
            out.push(guess);
            if out.len() == end {
                return Ok(());
            }
            let started = Instant::now();
            self.model.forward(&mut [Step::new(sequence, &[guess], Logits::Last)], &mut self.logits)?;
            self.effort.observe(costs, started.elapsed());
        }
    }
}
