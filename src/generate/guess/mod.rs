//! Guessing the next tokens: from the context, with a smaller model, or with the model's own draft blocks.
//!
//! Nothing here can change an answer: a guess is kept only if the sampler draws that very token.

mod blocks;
mod context;
mod costs;
mod draft_model;

use self::blocks::{Bands, Blocks};
use self::context::{Context, Lookup};
pub use self::costs::Costs;
use self::costs::{Odds, Promise};
use self::draft_model::DraftModel;
use crate::{Model, Result, Sequence};

/// With the token that is known, a pass of 16 rows.
pub const LONGEST_DRAFT: usize = 15;

/// A source of guesses.
trait Guesser {
    /// How many guesses would pay best, with no work done yet.
    fn promise(&mut self, answer: &mut Answer<'_>, offer: &Offer<'_>) -> Promise;

    /// Appends up to `count` guesses.
    fn guess(&mut self, answer: &mut Answer<'_>, count: usize, costs: &Costs, out: &mut Vec<u32>) -> Result<()>;
}

/// An answer whose next tokens are to be guessed.
pub struct Answer<'a> {
    /// Its prompt too. The model has not read the last.
    pub tokens: &'a [u32],
    pub sequence: &'a mut Sequence,
    pub hunches: &'a mut Hunches,
}

/// The pass that guesses would join.
pub struct Offer<'a> {
    /// The rows that it has already, and the most that may be added.
    pub rows: usize,
    pub most: usize,
    pub costs: &'a Costs,
}

#[derive(Clone, Copy)]
enum Source {
    Context,
    DraftModel,
    Blocks,
}

/// What the guessers know of one answer.
#[derive(Default)]
pub struct Hunches {
    lookup: Lookup,
    /// What the draft model has read.
    read: Option<Sequence>,
    model_odds: Odds,
    bands: Bands,
    block_odds: Odds,
    /// Whose the last guesses were.
    source: Option<Source>,
}

impl Hunches {
    /// Takes the answer's tokens after each new one, and what that one was guessed to be.
    pub fn observe(&mut self, tokens: &[u32], guess: Option<u32>) {
        self.lookup.observe(tokens);
        let odds = match self.source {
            Some(Source::DraftModel) => &mut self.model_odds,
            Some(Source::Blocks) => &mut self.block_odds,
            Some(Source::Context) | None => return,
        };
        guess.inspect(|guess| odds.observe(Some(guess) == tokens.last()));
    }

    /// Lets go of all but a few bytes.
    pub fn release(&mut self) {
        self.read = None;
    }
}

/// Every source that an engine has.
pub struct Guessers<'m> {
    draft_model: Option<DraftModel<'m>>,
    blocks: Option<Blocks<'m>>,
}

impl<'m> Guessers<'m> {
    pub fn new(model: &'m Model) -> Self {
        Self { draft_model: None, blocks: Blocks::of(model) }
    }

    pub fn add_draft_model(&mut self, model: &Model, draft: &'m Model) -> Result<()> {
        DraftModel::new(model, draft).map(|draft| self.draft_model = Some(draft))
    }

    /// Appends the guesses of the source that promises most, if any pays.
    pub fn guess(&mut self, mut answer: Answer<'_>, offer: &Offer<'_>, out: &mut Vec<u32>) -> Result<()> {
        let sources: [(Source, Option<&mut dyn Guesser>); 3] = [
            (Source::DraftModel, self.draft_model.as_mut().map(|it| it as _)),
            (Source::Blocks, self.blocks.as_mut().map(|it| it as _)),
            (Source::Context, Some(&mut Context)),
        ];
        let promises = sources.into_iter().filter_map(|(source, guesser)| {
            guesser.map(|guesser| (guesser.promise(&mut answer, offer), source, guesser))
        });
        let best = promises.filter(|(promise, ..)| promise.count > 0).max_by(|a, b| a.0.rate.total_cmp(&b.0.rate));
        answer.hunches.source = best.as_ref().map(|&(_, source, _)| source);
        best.map_or(Ok(()), |(promise, _, guesser)| guesser.guess(&mut answer, promise.count, offer.costs, out))
    }

    /// Keeps what the draft model read of an answer, with which the next prompt is likely to begin.
    pub fn retire(&mut self, hunches: &mut Hunches) {
        if let Some((draft_model, read)) = self.draft_model.as_mut().zip(hunches.read.take()) {
            draft_model.spare = Some(read);
        }
    }

    /// Keeps that only if it takes at most `bytes`, and returns what it then takes.
    pub fn shrink_to(&mut self, bytes: u64) -> u64 {
        self.draft_model.as_mut().map_or(0, |draft_model| draft_model.shrink_to(bytes))
    }
}
