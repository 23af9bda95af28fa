//! What draft blocks keep of one sequence. It is never stored: a sequence without it only gets poorer guesses.

use crate::Result;
use crate::model::Sequence;

pub struct Lookahead {
    /// The blocks' own caches, whose rows each pair a hidden row with the next token; or copies of the model's.
    pub(super) own: Sequence,
    /// How many positions of those copies are still the model's.
    pub(super) copied: usize,
    /// The hidden rows that they have not taken yet, from position `first` on.
    pub(super) rows: Vec<f32>,
    pub(super) first: usize,
    pub(super) width: usize,
}

impl Lookahead {
    /// The position after its last hidden row.
    pub(super) fn end(&self) -> usize {
        self.first + self.rows.len() / self.width
    }

    pub fn fork(&self) -> Result<Self> {
        Ok(Self { own: self.own.fork()?, rows: self.rows.clone(), ..*self })
    }

    /// Room for the hidden row of `position`; `None` if it has had that already, from an earlier reading.
    pub fn room_for(&mut self, position: usize) -> Option<&mut [f32]> {
        if position > self.end() {
            self.rows.clear();
            self.first = position;
        }
        let start = self.rows.len();
        (position == self.end()).then(|| {
            self.rows.resize(start + self.width, 0.0);
            &mut self.rows[start..]
        })
    }

    /// Forgets the hidden rows before `position`.
    pub(super) fn pass(&mut self, position: usize) {
        self.rows.drain(..(position - self.first) * self.width);
        self.first = position;
    }

    /// Forgets all that came of the tokens after the first `len`.
    pub fn truncate(&mut self, len: usize) {
        self.copied = self.copied.min(len);
        self.rows.truncate(len.saturating_sub(self.first) * self.width);
        if len <= self.first {
            self.own.go_back(self.own.tokens.len().saturating_sub(self.first + 1 - len));
            self.first = len;
        }
    }

    pub fn bytes_held(&self, is_unseen: &mut dyn FnMut(usize) -> bool) -> usize {
        self.own.bytes_of_states(is_unseen) + self.rows.capacity() * size_of::<f32>()
    }
}
