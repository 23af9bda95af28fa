//! Which positions a query sees.

use std::ops::Range;

use widelane_kernels::layout::KV_BLOCK;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mask {
    /// Its own and all earlier ones.
    Causal,
    /// This many, ending with its own.
    Window(usize),
    /// All that its sequence has by the end of the pass.
    TwoWay,
}

impl Mask {
    pub(crate) fn first_seen_from(self, position: usize) -> usize {
        match self {
            Self::Window(window) => (position + 1).saturating_sub(window),
            Self::Causal | Self::TwoWay => 0,
        }
    }

    /// What the query at `position` sees, in a pass that leaves its sequence with `end` positions.
    pub(crate) fn visible(self, position: usize, end: usize) -> Range<usize> {
        self.first_seen_from(position)..if self == Self::TwoWay { end } else { position + 1 }
    }

    /// The positions whose queries see any of `block`.
    pub(crate) fn seeing(self, block: usize) -> Range<usize> {
        match self {
            Self::Causal => block * KV_BLOCK..usize::MAX,
            Self::Window(window) => block * KV_BLOCK..(block + 1) * KV_BLOCK - 1 + window,
            Self::TwoWay => 0..usize::MAX,
        }
    }
}
