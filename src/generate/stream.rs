//! One answer in progress, and its part in a pass.

use std::time::{Duration, Instant};

use super::cache::reusable;
use super::disk::Search;
use super::guess::Hunches;
use super::{Generator, catching_panics};
use crate::{Error, Logits, Model, Result, Sequence, Step};

/// What an answer cost.
#[derive(Clone, Copy, Default)]
pub(crate) struct Work {
    /// Tokens of the prompt that did not have to be read.
    pub cached: usize,
    pub drafted: usize,
    pub accepted: usize,
    /// From the stream's making to its first row of logits.
    pub prefill_time: Option<Duration>,
}

/// A stream goes through these in order, and back to the first if it is set aside.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    /// It has no memory for its sequence.
    Waiting,
    /// It is looking for its tokens in the caches, or waiting for another stream to read those that they share.
    Starting,
    Reading,
    Writing,
}

/// How far the search of the cache's folder has come.
pub(super) enum OnDisk {
    NotAsked,
    Searching(Search),
    Searched,
}

pub(crate) struct Stream {
    pub generator: Generator,
    /// Between passes, it holds a beginning of the generator's tokens, and never the last of them.
    pub sequence: Sequence,
    pub work: Work,
    pub made: Instant,
    pub(super) stage: Stage,
    pub(super) on_disk: OnDisk,
    /// Whether it has had to give up its sequence, and so reads some tokens twice.
    pub(super) was_set_aside: bool,
    /// Whether it was in a pass that failed, and so has passes to itself.
    pub(super) suspect: bool,
    /// Whether it has begun to wait for another stream to read what they share.
    pub(super) follows: bool,
    /// Lengths at which the sequence is to be cached on the way through the prompt.
    pub(super) checkpoints: Vec<usize>,
    /// The next pass's tokens, of which the last `guesses` are a draft.
    pub(super) feed: Vec<u32>,
    pub(super) guesses: usize,
    /// The sequence before a draft, where a device could not otherwise go back.
    pub(super) before_draft: Option<Sequence>,
    /// `None` if it does not speculate.
    pub(super) hunches: Option<Hunches>,
    /// Rows of logits that another thread is to draw from.
    pub(super) undrawn: Vec<f32>,
}

impl Stream {
    /// A stream that goes on from as much of `sequence` as its prompt begins with.
    pub fn new(model: &Model, generator: Generator, mut sequence: Sequence) -> Self {
        if !sequence.truncate(reusable(&sequence, &generator.prompt()[..generator.first_needed()])) {
            sequence = model.sequence();
        }
        Self {
            generator,
            sequence,
            work: Work::default(),
            made: Instant::now(),
            stage: Stage::Waiting,
            on_disk: OnDisk::NotAsked,
            was_set_aside: false,
            suspect: false,
            follows: false,
            checkpoints: Vec::new(),
            feed: Vec::new(),
            guesses: 0,
            before_draft: None,
            hunches: None,
            undrawn: Vec::new(),
        }
    }

    pub fn has_ended(&self) -> bool {
        self.generator.ending.is_some()
    }

    pub fn is_waiting_for_room(&self) -> bool {
        self.is_at(Stage::Waiting)
    }

    pub(super) fn is_at(&self, stage: Stage) -> bool {
        self.stage == stage && !self.has_ended()
    }

    /// What a cache can supply. The last token must be read for its logits, and so must a prompt that is scored.
    pub(super) fn cacheable(&self) -> &[u32] {
        &self.generator.tokens()[..self.generator.first_needed()]
    }

    pub(super) fn position(&self) -> usize {
        self.sequence.tokens().len()
    }

    /// Goes on from `sequence`, if that saves more than the stream's own.
    pub(super) fn adopt(&mut self, mut sequence: Sequence) {
        let saved = reusable(&sequence, self.cacheable());
        if saved > self.position() && sequence.truncate(saved) {
            self.sequence = sequence;
        }
    }

    /// Gives up its memory, and returns its sequence. Logits depend only on the tokens, so when it has read them again
    /// the answer goes on as it would have.
    pub(super) fn set_aside(&mut self, model: &Model) -> Sequence {
        self.was_set_aside |= self.stage != Stage::Starting;
        (self.stage, self.on_disk, self.follows) = (Stage::Waiting, OnDisk::NotAsked, false);
        self.before_draft = None;
        self.hunches.iter_mut().for_each(Hunches::release);
        self.checkpoints.clear();
        let sequence = std::mem::replace(&mut self.sequence, model.sequence());
        self.plan(0);
        sequence
    }

    /// Ends the answer with `error`. The sequence cannot be trusted, and is dropped.
    pub(super) fn fail(&mut self, model: &Model, error: Error) {
        drop(self.set_aside(model));
        self.generator.ending = Some(Err(error));
    }

    /// How many tokens can be read before the next checkpoint or the next draw.
    pub(super) fn unread(&self) -> usize {
        let ahead = self.checkpoints.iter().copied().filter(|&checkpoint| checkpoint > self.position());
        ahead.min().unwrap_or(self.generator.tokens().len()) - self.position()
    }

    pub(super) fn plan(&mut self, count: usize) {
        self.feed.clear();
        self.feed.extend_from_slice(&self.generator.tokens()[self.sequence.tokens().len()..][..count]);
        self.guesses = 0;
    }

    /// Its step in the pass, and how many rows of logits that gives.
    pub(super) fn step(&mut self) -> (Step<'_>, usize) {
        let (logits, rows) = match self.guesses {
            0 if self.generator.is_scoring() => (Logits::All, self.feed.len()),
            0 if self.position() + self.feed.len() < self.generator.tokens().len() => (Logits::None, 0),
            guesses => (Logits::Last, 1 + guesses),
        };
        (Step::new(&mut self.sequence, &self.feed, logits).with_guesses(self.guesses), rows)
    }

    /// Scores the prompt with the rows that its step gave, if that is wanted, and returns those left to draw from.
    pub(super) fn score<'l>(&mut self, model: &Model, logits: &'l [f32]) -> Result<&'l [f32]> {
        if !self.generator.is_scoring() {
            return Ok(logits);
        }
        let (tokenizer, first) = (model.tokenizer()?, self.position() - self.feed.len());
        for (position, row) in (first..).zip(logits.chunks(model.vocabulary())) {
            self.generator.score(tokenizer, position, row);
        }
        let has_read_all = self.position() == self.generator.tokens().len();
        Ok(if has_read_all { &logits[logits.len() - model.vocabulary()..] } else { &[] })
    }

    pub fn has_undrawn_logits(&self) -> bool {
        !self.undrawn.is_empty()
    }

    /// Draws from the logits that the scheduler left with it.
    pub(super) fn take_undrawn_logits(&mut self, model: &Model) {
        let logits = std::mem::take(&mut self.undrawn);
        self.take_logits(model, &logits);
    }

    /// Draws from the rows that its step gave. A failure or a panic ends this answer alone.
    pub(super) fn take_logits(&mut self, model: &Model, logits: &[f32]) {
        if let Err(error) = catching_panics(|| self.draw(model, logits)) {
            self.fail(model, error);
        }
    }

    /// Draws from each row for as long as the draws agree with the draft, and forgets the rest of the draft.
    fn draw(&mut self, model: &Model, logits: &[f32]) -> Result<()> {
        let tokenizer = model.tokenizer()?;
        self.stage = Stage::Writing;
        self.work.prefill_time.get_or_insert_with(|| self.made.elapsed());
        let (draft, mut accepted) = (&self.feed[self.feed.len() - self.guesses..], 0);
        for row in logits.chunks(model.vocabulary()) {
            let Some(id) = self.generator.write(tokenizer, row) else { break };
            let guess = draft.get(accepted).copied();
            if let Some(hunches) = &mut self.hunches {
                hunches.observe(self.generator.tokens(), guess);
            }
            if guess != Some(id) {
                break;
            }
            accepted += 1;
        }
        self.work.drafted += draft.len();
        self.work.accepted += accepted;
        let (before, right) = (self.before_draft.take(), self.position() - (draft.len() - accepted));
        if !model.take_back(&mut self.sequence, right) {
            // The tokens that were right are read again, along with the next pass.
            self.sequence.fall_back_on(before.unwrap_or_else(|| model.sequence()), right);
        }
        Ok(())
    }
}
