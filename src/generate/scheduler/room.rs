//! Sharing memory among streams. The oldest come first, and the caches have what is left.
//!
//! A stream claims memory for the tokens that it has, not for all that it may write. When the claims outgrow the room,
//! the youngest streams are set aside. The oldest never is, so each one in turn is sure to finish.

use super::{MOST_GUESSES_IN_A_PASS, Scheduler};
use crate::Model;
use crate::generate::Stream;
use crate::generate::guess::LONGEST_DRAFT;
use crate::generate::stream::{OnDisk, Stage};

/// A stream starts only if it could also write this many tokens, so that it is not set aside again at once.
const HEADROOM_TOKENS: usize = 256;
/// Rows of logits for each stream: its own in the pass, a masked copy, and the sampler's candidates.
const ROWS_FOR_A_STREAM: u64 = 4;
/// The tokens themselves, in the answer, the sequence, a search of the disk and a stored file's header.
const TOKEN_BYTES: u64 = 24;

/// One answer of `tokens` whose states take `state_bytes`.
pub fn sequence_bytes(state_bytes: u64, tokens: usize) -> u64 {
    state_bytes + tokens as u64 * TOKEN_BYTES
}

/// The logits of a pass with `streams` answers.
pub fn logits_bytes(vocabulary: usize, streams: usize) -> u64 {
    let rows = ROWS_FOR_A_STREAM.saturating_mul(streams as u64).saturating_add(MOST_GUESSES_IN_A_PASS as u64);
    rows.saturating_mul((vocabulary * size_of::<f32>()) as u64)
}

/// What answers take in host memory.
#[derive(Clone, Copy)]
pub struct Footprint<'m> {
    pub model: &'m Model,
    pub draft: Option<&'m Model>,
}

impl Footprint<'_> {
    /// One answer of `tokens`, its prompt included, in both models.
    pub fn of_sequence(&self, tokens: usize) -> u64 {
        // There is a second copy of recurrent state while guesses are checked.
        let in_model = |model: &Model| model.state_bytes(tokens.min(model.context())) + model.state_bytes(0);
        sequence_bytes(in_model(self.model) + self.draft.map_or(0, in_model), tokens)
    }

    /// The most tokens, up to the model's context, that one answer can have in `bytes`.
    pub fn longest_within(&self, bytes: u64) -> usize {
        let (mut fits, mut too_long) = (0, self.model.context() + 1);
        while too_long - fits > 1 {
            let middle = fits + (too_long - fits) / 2;
            *(if self.of_sequence(middle) <= bytes { &mut fits } else { &mut too_long }) = middle;
        }
        fits
    }
}

impl Scheduler<'_> {
    /// The memory that `stream` may hold by the end of its next pass. Pages that it shares are counted in full.
    pub fn claim(&self, stream: &Stream) -> u64 {
        let ahead = if stream.stage == Stage::Waiting { HEADROOM_TOKENS } else { LONGEST_DRAFT };
        let sequence = self.footprint.of_sequence(stream.generator.tokens().len() + stream.generator.room().min(ahead));
        match &stream.on_disk {
            OnDisk::Searching(search) => sequence.max(search.most_bytes),
            _ => sequence,
        }
    }

    /// Changes the room, and at once gives up what no longer fits in it.
    pub fn set_room(&mut self, room: u64, streams: &mut [&mut Stream]) {
        (self.room, self.room_after_failure) = (room, None);
        self.share_room(streams);
        self.shrink_caches(self.unclaimed);
    }

    /// Admits each stream that fits beside the older ones, and sets aside each that no longer does. A young one may so
    /// use room that is too small for an older one, but only until there is enough.
    pub(super) fn share_room(&mut self, streams: &mut [&mut Stream]) {
        let room = self.room_after_failure.unwrap_or(self.room);
        let unwritten = self.disk.as_ref().map_or(0, |disk| disk.unwritten_bytes());
        let mut claimed = self.claimed_elsewhere;
        for stream in streams.iter_mut().filter(|stream| !stream.has_ended()) {
            let (claim, waiting) = (self.claim(stream), stream.stage == Stage::Waiting);
            // Writes end soon, and mostly share their pages with a stream, so they only hold back new ones.
            let taken = claimed + if waiting { unwritten } else { 0 };
            if taken == 0 || taken.saturating_add(claim) <= room {
                claimed += claim;
                if waiting {
                    stream.stage = Stage::Starting;
                }
            } else if !waiting {
                self.times_set_aside += 1;
                self.cache.insert(stream.set_aside(self.model));
            }
        }
        self.unclaimed = room.saturating_sub(claimed);
    }

    /// Makes the caches fit in `bytes`.
    pub(super) fn shrink_caches(&mut self, bytes: u64) {
        let left = bytes - self.guessers.shrink_to(bytes);
        // Recurrent states are on the heap, which would keep their pages from the KV cache.
        if self.cache.shrink_to(usize::try_from(left).unwrap_or(usize::MAX)) && self.model.is_recurrent() {
            crate::heap::release_free_memory();
        }
    }
}
