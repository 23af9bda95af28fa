//! Sequences kept in memory, so that a prompt's beginning need not be read again.

use super::common_prefix;
use crate::Sequence;

/// Bounds the time of a look-up.
const MOST_ENTRIES: usize = 64;
/// An entry of fewer tokens than this is dropped, and not shortened.
const LEAST_SHORTENED: usize = 128;

/// How many tokens of `wanted` need not be read by going on from `sequence`.
pub fn reusable(sequence: &Sequence, wanted: &[u32]) -> usize {
    Some(common_prefix(sequence.tokens(), wanted)).filter(|&common| sequence.can_truncate(common)).unwrap_or(0)
}

pub struct PrefixCache {
    /// The least recently used first.
    entries: Vec<Sequence>,
    budget: usize,
    bytes: usize,
}

impl PrefixCache {
    pub fn new(budget: usize) -> Self {
        Self { entries: Vec::new(), budget, bytes: 0 }
    }

    pub fn is_enabled(&self) -> bool {
        self.budget > 0
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn entries(&self) -> &[Sequence] {
        &self.entries
    }

    /// The entry that saves most of `wanted`, which counts as a use of it.
    pub fn best(&mut self, wanted: &[u32]) -> Option<&Sequence> {
        let savings = self.entries.iter().map(|entry| reusable(entry, wanted)).enumerate();
        let (index, _) = savings.filter(|&(_, saved)| saved > 0).max_by_key(|&(_, saved)| saved)?;
        self.entries[index..].rotate_left(1);
        self.entries.last()
    }

    pub fn insert(&mut self, sequence: Sequence) {
        let covers = |long: &Sequence, short: &Sequence| reusable(long, short.tokens()) == short.tokens().len();
        if !self.is_enabled() || self.best(sequence.tokens()).is_some_and(|entry| covers(entry, &sequence)) {
            return;
        }
        if Sequence::bytes_held([&sequence]) > self.budget {
            let tokens = sequence.tokens().len();
            return tracing::warn!("{tokens} tokens are too many for the prompt cache; raise --cache-memory");
        }
        // With a sliding window, a shorter entry may reach further back than the one that goes on from it.
        if sequence.can_truncate(0) {
            self.entries.retain(|entry| !covers(&sequence, entry));
        }
        self.entries.push(sequence);
        if self.entries.len() > MOST_ENTRIES {
            self.entries.remove(0);
        }
        self.bytes = Sequence::bytes_held(&self.entries);
        self.shrink_to(self.budget);
    }

    /// Forgets the least recently used entries until it holds at most `bytes`, and tells whether there were any.
    pub fn shrink_to(&mut self, bytes: usize) -> bool {
        let was_over = self.bytes > bytes;
        while self.bytes > bytes {
            // The beginning of the last entry is still of use, above all to an answer that was set aside.
            let shortened = match &mut self.entries[..] {
                [last] => last.tokens().len() >= LEAST_SHORTENED && last.truncate(last.tokens().len() / 8 * 7),
                _ => false,
            };
            if !shortened {
                self.entries.remove(0);
            }
            self.bytes = Sequence::bytes_held(&self.entries);
        }
        was_over
    }
}
