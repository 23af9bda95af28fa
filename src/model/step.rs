//! What a caller asks of the model for one sequence.

use super::sequence::Sequence;

/// Which of a step's tokens need a row of results: their logits, or their hidden rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Logits {
    /// None of them.
    None,
    /// The last, from which the next token is drawn.
    Last,
    /// A row for each.
    All,
}

/// Tokens to append to one sequence.
#[non_exhaustive]
pub struct Step<'a> {
    /// What they are appended to.
    pub sequence: &'a mut Sequence,
    /// The token ids.
    pub tokens: &'a [u32],
    /// The rows wanted.
    pub logits: Logits,
    pub(super) embeddings: Option<&'a [f32]>,
    /// How many of its last tokens [`Model::take_back`](crate::Model::take_back) may be asked to undo.
    pub(super) guesses: usize,
}

impl<'a> Step<'a> {
    /// A step for [`Model::forward`](crate::Model::forward).
    pub fn new(sequence: &'a mut Sequence, tokens: &'a [u32], logits: Logits) -> Self {
        Self { sequence, tokens, logits, embeddings: None, guesses: 0 }
    }

    /// Gives the first layer these rows, [`Model::width`](crate::Model::width) values for each token, in place of the
    /// tokens' own scaled embeddings. The sequence still records the ids, and per-layer embeddings are looked up by them.
    #[must_use]
    pub fn with_embeddings(self, rows: &'a [f32]) -> Self {
        Self { embeddings: Some(rows), ..self }
    }

    /// Says that its last tokens are guesses. [`Logits::Last`] then wants their rows too, and the one before them.
    pub(crate) fn with_guesses(self, guesses: usize) -> Self {
        Self { guesses, ..self }
    }

    /// The first of its tokens whose row is wanted. All that follow are wanted too.
    pub(super) fn first_wanted(&self) -> usize {
        match self.logits {
            Logits::None => self.tokens.len(),
            Logits::Last => self.tokens.len().saturating_sub(1 + self.guesses),
            Logits::All => 0,
        }
    }
}
