//! What a model remembers of one sequence of tokens.

use std::collections::HashSet;
use std::sync::Arc;

use super::state::State;
use crate::cpu::PagePool;
use crate::offload::DeviceState;

/// The tokens that a model has read, with their KV cache and recurrent state. [`Model::sequence`](crate::Model::sequence)
/// makes an empty one.
pub struct Sequence {
    pub(super) tokens: Vec<u32>,
    /// For each sublayer, what it keeps, if anything.
    pub(super) states: Vec<Option<Box<dyn State>>>,
    /// What a device holds of the sequence, from its first pass on.
    pub(super) device: Option<DeviceState>,
    /// Also tells which model the sequence belongs to.
    pub(super) pages: Arc<PagePool>,
    /// Set during a pass, so that one that failed half way cannot be built on.
    pub(super) torn: bool,
}

impl Sequence {
    /// The tokens read so far.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// A checkpoint: an independent sequence at the same point. The two share memory until one of them changes it.
    pub fn fork(&self) -> crate::Result<Self> {
        let (tokens, states) = (self.tokens.clone(), fork_all(&self.states));
        let device = self.device.as_ref().map(DeviceState::fork).transpose()?;
        Ok(Self { tokens, states, device, pages: Arc::clone(&self.pages), torn: self.torn })
    }

    /// Whether [`truncate`](Self::truncate) can go back to `len` tokens. Recurrent state cannot go back at all, and a
    /// sliding window only as far as it still holds, which is at least to the start of the last pass.
    pub fn can_truncate(&self, len: usize) -> bool {
        len >= self.tokens.len() || self.states.iter().flatten().all(|state| state.can_go_back(len))
    }

    /// Forgets all but the first `len` tokens. Returns false, having changed nothing, if it cannot.
    #[must_use]
    pub fn truncate(&mut self, len: usize) -> bool {
        let possible = self.can_truncate(len);
        if possible && len < self.tokens.len() {
            self.tokens.truncate(len);
            self.states.iter_mut().flatten().for_each(|state| state.go_back(len));
        }
        possible
    }

    /// The bytes that these sequences hold, counting once what they share in host memory. What a device holds for them
    /// is counted as if they shared nothing.
    pub fn bytes_held<'a>(sequences: impl IntoIterator<Item = &'a Self>) -> usize {
        let mut seen = HashSet::new();
        let mut total = 0;
        for sequence in sequences {
            for state in sequence.states.iter().flatten() {
                total += state.bytes_held(sequence.tokens.len(), &mut |address| seen.insert(address));
            }
        }
        total
    }
}

pub(super) fn fork_all(states: &[Option<Box<dyn State>>]) -> Vec<Option<Box<dyn State>>> {
    states.iter().map(|state| state.as_ref().map(|state| state.fork())).collect()
}
