//! Giving a stream the longest beginning of its tokens that is to be had: from memory, the disk, or another stream.

use super::{Scheduler, fork};
use crate::generate::cache::reusable;
use crate::generate::guess::Hunches;
use crate::generate::stream::{OnDisk, Stage};
use crate::generate::{Stream, common_prefix};

/// Fewer tokens than this are not worth a wait for another stream, or a checkpoint where no message ends.
const WORTH_SHARING: usize = 32;
/// A prompt is checkpointed after its first message and after each of this many last ones.
const LAST_MESSAGES: usize = 3;

impl Scheduler<'_> {
    /// Takes `stream` on to reading, unless it must first wait for the disk or for one of the `others`.
    pub(super) fn start(&mut self, stream: &mut Stream, others: &mut [&mut Stream]) {
        if !search_is_over(stream) {
            return;
        }
        let others = if self.cache.is_enabled() { others } else { &mut [] };
        self.adopt_from_memory(stream, others);
        if self.follows_a_leader(stream, others) || self.waits_for_disk(stream, others) {
            return;
        }
        self.begin_reading(stream);
    }

    fn adopt_from_memory(&mut self, stream: &mut Stream, others: &[&mut Stream]) {
        let wanted = stream.cacheable();
        let live = others.iter().map(|other| &other.sequence);
        let best = live.chain(self.cache.best(wanted)).max_by_key(|sequence| reusable(sequence, wanted));
        if let Some(copy) = best.filter(|best| reusable(best, wanted) > stream.position()).and_then(fork) {
            stream.adopt(copy);
        }
    }

    /// Whether another stream is about to read tokens that this one needs. If so, it is made to keep them.
    fn follows_a_leader(&self, stream: &mut Stream, others: &mut [&mut Stream]) -> bool {
        let worth = if stream.follows { 1 } else { WORTH_SHARING };
        for other in others.iter_mut().filter(|other| other.is_at(Stage::Reading)) {
            let shared = common_prefix(other.cacheable(), stream.cacheable());
            if shared > other.position() && shared >= stream.position() + worth {
                if !self.model.keeps_every_position() && !other.checkpoints.contains(&shared) {
                    other.checkpoints.push(shared);
                }
                stream.follows = true;
                return true;
            }
        }
        false
    }

    /// Starts the one search that a stream makes, once no other stream is searching for the same tokens.
    fn waits_for_disk(&mut self, stream: &mut Stream, others: &[&mut Stream]) -> bool {
        let (Some(disk), OnDisk::NotAsked) = (&self.disk, &stream.on_disk) else { return false };
        let (wanted, known) = (stream.cacheable(), stream.position());
        let mut searching = others.iter().filter(|other| matches!(other.on_disk, OnDisk::Searching(_)));
        if searching.any(|other| common_prefix(other.cacheable(), wanted) >= known + WORTH_SHARING) {
            return true;
        }
        // A file is read whole, and may be longer than the prompt. Some room is left for the requests that come next.
        let claim = self.claim(stream);
        let beyond_claim = (self.unclaimed / 2).min(claim.saturating_mul(8));
        let Some(search) = disk.search(self.model, wanted, known, claim + beyond_claim) else { return false };
        self.unclaimed -= beyond_claim;
        stream.on_disk = OnDisk::Searching(search);
        true
    }

    fn begin_reading(&mut self, stream: &mut Stream) {
        if !self.model.keeps_every_position() && (self.cache.is_enabled() || self.disk.is_some()) {
            stream.checkpoints = self.checkpoints(stream.cacheable(), stream.position());
        }
        if !stream.was_set_aside {
            stream.work.cached = stream.position();
            stream.hunches = self.speculates.then(Hunches::default);
        }
        stream.stage = Stage::Reading;
    }

    /// Where later prompts are likely to part from this one: at the ends of messages, where an earlier prompt did, and
    /// at its own end.
    fn checkpoints(&self, prompt: &[u32], known: usize) -> Vec<usize> {
        let ends_message = |id| self.model.tokenizer().is_ok_and(|tokenizer| tokenizer.ends_generation(id));
        let mut lengths: Vec<_> = (1..=prompt.len()).filter(|&len| ends_message(prompt[len - 1])).collect();
        if lengths.len() > 1 + LAST_MESSAGES {
            lengths.drain(1..lengths.len() - LAST_MESSAGES);
        }
        let parting = self.cache.entries().iter().map(|entry| common_prefix(entry.tokens(), prompt)).max();
        for len in parting.into_iter().chain([prompt.len()]) {
            let nearest = lengths.iter().copied().filter(|&other| other <= len).fold(known, usize::max);
            if len >= nearest + WORTH_SHARING {
                lengths.push(len);
            }
        }
        lengths.retain(|&len| len > known);
        lengths
    }
}

/// Takes what a search of the disk has found. False while one is in progress.
fn search_is_over(stream: &mut Stream) -> bool {
    let OnDisk::Searching(search) = &stream.on_disk else { return true };
    let Some(found) = search.outcome() else { return false };
    stream.on_disk = OnDisk::Searched;
    if let Some(sequence) = found {
        stream.adopt(sequence);
    }
    true
}
