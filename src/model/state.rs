//! What a sublayer remembers of one sequence. Each block has its own kind, and nothing else looks inside it.

use std::any::Any;
use std::collections::HashMap;
use std::io::{self, Read};
use std::ops::Range;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

use crate::cpu::{Buffer, KvType, PagePool};
use crate::offload::Pieces;

pub trait State: Any + Send + Sync + UnwindSafe + RefUnwindSafe {
    /// An independent copy, which shares memory with this one until either is written.
    fn fork(&self) -> Box<dyn State>;

    /// Whether it can return to what it was after `len` tokens, which are fewer than it has.
    fn can_go_back(&self, len: usize) -> bool;

    /// Needs [`can_go_back`](Self::can_go_back).
    fn go_back(&mut self, len: usize);

    /// Whether its body can undo those guesses of the last pass that come after `len` tokens.
    fn can_take_back(&self, len: usize) -> bool {
        self.can_go_back(len)
    }

    /// The bytes that it holds for `tokens` tokens. Memory that forks may share counts only if `is_unseen` says so of
    /// its address.
    fn bytes_held(&self, tokens: usize, is_unseen: &mut dyn FnMut(usize) -> bool) -> usize;

    /// Where a state has pieces for blocks of positions, the first that a token at `position` reads.
    fn first_piece_seen_from(&self, _position: usize) -> usize {
        0
    }

    /// Lends its memory to a plugin.
    fn pieces(&mut self, access: Access) -> crate::Result<Pieces<'_>>;

    /// Gives its stored form to `put`, in pieces. The form is part of a released format, so it must not change.
    fn store(&self, put: &mut dyn FnMut(&[u8]) -> io::Result<()>) -> io::Result<()>;

    /// Makes an empty state into the one that was stored after `tokens` tokens.
    fn restore(&mut self, tokens: usize, source: &mut dyn Read) -> io::Result<()>;
}

/// What a plugin will do with a state's pieces.
pub enum Access {
    Read,
    /// Take in the tokens at these positions.
    Advance(Range<usize>),
    /// Write a whole state, which holds these blocks of positions, over an empty one.
    Fill(Range<usize>),
}

/// How far back a kind of state can always go, from the best to the worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rewind {
    Anywhere,
    ToStartOfLastPass,
    Never,
}

/// What empty states are made from.
pub struct Blanks {
    pub kv_type: KvType,
    pub pages: Arc<PagePool>,
    zeros: HashMap<usize, Arc<Buffer>>,
}

impl Blanks {
    pub fn new(kv_type: KvType, pages: Arc<PagePool>) -> Self {
        Self { kv_type, pages, zeros: HashMap::new() }
    }

    /// All the states of one length share their zeros, since a state is copied when it is written.
    pub fn zeros(&mut self, len: usize) -> Arc<Buffer> {
        Arc::clone(self.zeros.entry(len).or_insert_with(|| Arc::new(Buffer::zeroed(len))))
    }
}

/// The error for a stored state that cannot be right.
pub fn damaged(how: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, how)
}
