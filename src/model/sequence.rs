//! What a model remembers of one sequence of tokens.

use std::collections::HashSet;
use std::sync::Arc;

use super::drafting::Lookahead;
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
    pub(super) lookahead: Option<Box<Lookahead>>,
}

impl Sequence {
    pub(super) fn of_states(states: Vec<Option<Box<dyn State>>>, pages: Arc<PagePool>) -> Self {
        Self { tokens: Vec::new(), states, device: None, pages, torn: false, lookahead: None }
    }

    /// The tokens read so far.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// A checkpoint: an independent sequence at the same point. The two share memory until one of them changes it.
    pub fn fork(&self) -> crate::Result<Self> {
        let (tokens, states) = (self.tokens.clone(), fork_all(&self.states));
        let device = self.device.as_ref().map(DeviceState::fork).transpose()?;
        let mut lookahead = self.lookahead.as_ref().map(|ahead| ahead.fork().map(Box::new)).transpose()?;
        lookahead.iter_mut().for_each(|ahead| ahead.truncate(tokens.len()));
        Ok(Self { tokens, states, device, pages: Arc::clone(&self.pages), torn: self.torn, lookahead })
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
        if possible {
            self.go_back(len);
        }
        possible
    }

    /// Needs [`can_truncate`](Self::can_truncate).
    pub(super) fn go_back(&mut self, len: usize) {
        if len < self.tokens.len() {
            self.states.iter_mut().flatten().for_each(|state| state.go_back(len));
            self.forget_tokens(len);
        }
    }

    pub(super) fn forget_tokens(&mut self, len: usize) {
        self.tokens.truncate(len);
        self.lookahead.iter_mut().for_each(|ahead| ahead.truncate(len));
    }

    /// Becomes `earlier`, which is to read the first `len` tokens again. Draft blocks keep what they have of those.
    pub(crate) fn fall_back_on(&mut self, earlier: Self, len: usize) {
        self.forget_tokens(len);
        *self = Self { lookahead: self.lookahead.take(), ..earlier };
    }

    pub(super) fn bytes_of_states(&self, is_unseen: &mut dyn FnMut(usize) -> bool) -> usize {
        let own: usize = self.states.iter().flatten().map(|state| state.bytes_held(self.tokens.len(), is_unseen)).sum();
        own + self.lookahead.as_ref().map_or(0, |ahead| ahead.bytes_held(is_unseen))
    }

    /// The bytes that these sequences hold, counting once what they share in host memory. What a device holds for them
    /// is counted as if they shared nothing.
    pub fn bytes_held<'a>(sequences: impl IntoIterator<Item = &'a Self>) -> usize {
        let mut seen = HashSet::new();
        sequences.into_iter().map(|sequence| sequence.bytes_of_states(&mut |address| seen.insert(address))).sum()
    }
}

pub(super) fn fork_all(states: &[Option<Box<dyn State>>]) -> Vec<Option<Box<dyn State>>> {
    states.iter().map(|state| state.as_ref().map(|state| state.fork())).collect()
}
