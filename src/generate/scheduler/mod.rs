//! Advancing many answers by one pass at a time: which have room, what each reads, what is reused, and what is guessed.

mod pass;
mod room;
mod start;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub(super) use self::room::{Footprint, logits_bytes, sequence_bytes};
use super::cache::PrefixCache;
use super::disk::DiskCache;
use super::guess::{Answer, Costs, Guessers, LONGEST_DRAFT, Offer};
use super::stream::Stage;
use super::{EngineOptions, Stream, catching_panics};
use crate::{Error, Model, Result, Sequence};

/// The most tokens of prompts in a pass for which some answer is waiting.
const CHUNK_BESIDE_ANSWERS: usize = 64;
/// Each guess takes a row of logits, so this bounds their memory.
const MOST_GUESSES_IN_A_PASS: usize = 2 * LONGEST_DRAFT;
/// So does each token of a prompt that is scored. A pass that reads prompts has no guesses, so these take their memory.
const MOST_SCORED_IN_A_PASS: usize = MOST_GUESSES_IN_A_PASS;
/// Where a device's state cannot go back, the right guesses are read again along with the next ones, until a whole draft is
/// right. This bounds those rows.
const MOST_KNOWN_BEFORE_GUESSES: usize = 5;
const DEFAULT_CACHE_BYTES: u64 = 2_000_000_000;
/// The longest pause in a step in which every stream is waiting for the disk.
const PAUSE: Duration = Duration::from_millis(2);

pub(crate) struct Scheduler<'m> {
    /// The most tokens of prompts in a pass.
    pub chunk: usize,
    /// The bytes for all sequences, of streams and of caches.
    pub room: u64,
    /// The claims of streams that hold memory and are not given to [`step`](Self::step).
    pub claimed_elsewhere: u64,
    /// Whether a stream with a grammar is left with its logits, for [`Drawers`](super::Drawers) to draw from.
    pub leaves_grammars_undrawn: bool,
    /// How often a stream has had to give up its memory to older ones.
    pub times_set_aside: usize,
    model: &'m Model,
    footprint: Footprint<'m>,
    /// Takes the place of `room` from a failed allocation until an answer ends.
    room_after_failure: Option<u64>,
    /// What the streams leave of the room in this step.
    unclaimed: u64,
    cache: PrefixCache,
    disk: Option<DiskCache>,
    speculates: bool,
    guessers: Guessers<'m>,
    costs: Costs,
    logits: Vec<f32>,
}

impl<'m> Scheduler<'m> {
    /// One with no folder and no draft model, which cannot fail to be made.
    pub fn in_memory(model: &'m Model, options: &EngineOptions) -> Self {
        let default = || crate::os::free_memory().map_or(DEFAULT_CACHE_BYTES, |free| DEFAULT_CACHE_BYTES.min(free / 4));
        Self {
            chunk: model.options().batch,
            room: model.spare_bytes().unwrap_or(u64::MAX),
            claimed_elsewhere: 0,
            leaves_grammars_undrawn: false,
            times_set_aside: 0,
            model,
            footprint: Footprint { model, draft: None },
            room_after_failure: None,
            unclaimed: 0,
            cache: PrefixCache::new(options.cache_bytes.unwrap_or_else(default) as usize),
            disk: None,
            speculates: options.speculate,
            guessers: Guessers::new(model),
            costs: Costs::new(!model.takes_guesses_back()),
            logits: Vec::new(),
        }
    }

    pub fn new(model: &'m Model, draft: Option<&'m Model>, options: &EngineOptions) -> Result<Self> {
        let mut scheduler = Self::in_memory(model, options);
        scheduler.footprint.draft = draft;
        draft.map(|draft| scheduler.guessers.add_draft_model(model, draft)).transpose()?;
        if let Some(folder) = &options.cache_folder {
            match DiskCache::open(model, folder, options.cache_folder_bytes) {
                Err(Error::Unsupported(why)) => tracing::warn!("not using {}: {why}", folder.display()),
                disk => scheduler.disk = Some(disk?),
            }
        }
        Ok(scheduler)
    }

    pub fn cache_bytes(&self) -> usize {
        self.cache.bytes()
    }

    /// Runs one pass for those of `streams`, the oldest first, that have room and have not ended. If none can take part
    /// yet, it pauses instead. A failure or a panic ends only the stream at fault.
    pub fn step(&mut self, streams: &mut [&mut Stream]) {
        self.share_room(streams);
        self.start_streams(streams);
        // Only now, since a stream that has just started has taken what it can use of them.
        self.shrink_caches(self.unclaimed);
        self.plan(streams);
        if !self.run_passes(streams) {
            std::thread::park_timeout(PAUSE);
        }
    }

    /// Keeps what a stream has read, whether it ended or was given up.
    pub fn retire(&mut self, stream: &mut Stream) {
        self.room_after_failure = None;
        self.keep(&stream.sequence);
        if let Some(hunches) = &mut stream.hunches {
            self.guessers.retire(hunches);
        }
    }

    fn start_streams(&mut self, streams: &mut [&mut Stream]) {
        for index in 0..streams.len() {
            let (before, rest) = streams.split_at_mut(index);
            let Some((stream, after)) = rest.split_first_mut().filter(|(stream, _)| stream.is_at(Stage::Starting))
            else {
                continue;
            };
            let mut others: Vec<_> = before.iter_mut().chain(after).map(|other| &mut **other).collect();
            let started = catching_panics(|| {
                self.start(stream, &mut others);
                Ok(())
            });
            started.unwrap_or_else(|error| stream.fail(self.model, error));
        }
    }

    /// Sets each stream's tokens for the next pass.
    fn plan(&mut self, streams: &mut [&mut Stream]) {
        for stream in streams.iter_mut() {
            stream.plan(if stream.is_at(Stage::Writing) { stream.unread() } else { 0 });
            if stream.hunches.is_some() {
                self.model.prepare_to_draft(&mut stream.sequence);
            }
        }
        let rows: usize = streams.iter().map(|stream| stream.feed.len()).sum();
        let mut readers: Vec<_> = streams.iter_mut().filter(|stream| stream.is_at(Stage::Reading)).collect();
        if readers.is_empty() {
            return self.add_drafts(streams, rows);
        }
        // Equal shares, so a short prompt is not held up by a long one. What it leaves goes to the others.
        readers.sort_by_key(|stream| stream.unread());
        let mut left = if rows > 0 { self.chunk.min(CHUNK_BESIDE_ANSWERS) } else { self.chunk };
        let mut left_to_score = MOST_SCORED_IN_A_PASS;
        for (waiting, stream) in (1..=readers.len()).rev().zip(readers) {
            let mut count = stream.unread().min(left.div_ceil(waiting));
            if stream.generator.is_scoring() {
                count = count.min(left_to_score);
                left_to_score -= count;
            }
            stream.plan(count);
            left -= stream.feed.len();
        }
    }

    /// Adds guesses to a pass that has `rows`. A stream whose guessing fails goes on without.
    fn add_drafts(&mut self, streams: &mut [&mut Stream], mut rows: usize) {
        // A sliding window can go back only within one pass.
        let most_rows = self.model.options().batch.min(rows + MOST_GUESSES_IN_A_PASS);
        for stream in streams.iter_mut().filter(|stream| (1..=MOST_KNOWN_BEFORE_GUESSES).contains(&stream.feed.len())) {
            if let Err(error) = catching_panics(|| self.add_draft(stream, rows, most_rows.saturating_sub(rows))) {
                tracing::warn!("an answer goes on without speculation: {error}");
                stream.hunches = None;
                stream.plan(stream.unread());
            }
            rows += stream.guesses;
        }
    }

    fn add_draft(&mut self, stream: &mut Stream, rows: usize, most: usize) -> Result<()> {
        let Some(hunches) = &mut stream.hunches else { return Ok(()) };
        let (known, most) = (stream.feed.len(), most.min(LONGEST_DRAFT).min(stream.generator.room().saturating_sub(1)));
        let answer = Answer { tokens: stream.generator.tokens(), sequence: &mut stream.sequence, hunches };
        self.guessers.guess(answer, &Offer { rows: rows + 1 - known, most, costs: &self.costs }, &mut stream.feed)?;
        stream.guesses = stream.feed.len() - known;
        if stream.guesses > 0 && !self.model.takes_guesses_back() {
            stream.before_draft = Some(stream.sequence.fork()?);
        }
        Ok(())
    }

    fn keep(&mut self, sequence: &Sequence) {
        if sequence.tokens().is_empty() {
            return;
        }
        if let Some(disk) = &mut self.disk
            && let Some(copy) = fork(sequence)
        {
            disk.store(copy);
        }
        if self.cache.is_enabled()
            && let Some(copy) = fork(sequence)
        {
            self.cache.insert(copy);
        }
    }
}

/// A copy for or from a cache, which an answer can do without.
fn fork(sequence: &Sequence) -> Option<Sequence> {
    sequence.fork().inspect_err(|error| tracing::warn!("cannot use the prompt cache: {error}")).ok()
}
