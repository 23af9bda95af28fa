//! The input of a matrix product: a batch of tokens, as floats, as 8-bit codes, or both.

use std::marker::PhantomData;

use crate::drivers::floats::Floats;
use crate::memory::buffer::{Buffer, SharedPtr};
use widelane_kernels::layout::{BLOCK, GROUP};
use widelane_kernels::{Group, GroupPart, PanelJob};

/// The most tokens that sweep over one unpacked group. More would spread the unpacking further, but their codes
/// should stay in L2.
pub const SEGMENT_TOKENS: usize = 128;

/// Which forms the matrices that read an input need.
#[derive(Clone, Copy, Default)]
pub struct Forms {
    pub floats: bool,
    pub codes: bool,
}

/// Consecutive tokens that go through one expert (0 in a dense matrix) in one kernel call.
#[derive(Clone, Copy)]
pub struct Segment {
    pub expert: usize,
    pub first: usize,
    pub tokens: usize,
}

#[derive(Default)]
pub struct Activations {
    width: usize,
    tokens: usize,
    forms: Forms,
    segments: Vec<Segment>,
    /// A row for each token.
    floats: Buffer,
    /// All tokens' first group, then all their second, so that a tile's tokens are adjacent.
    groups: Buffer<Group>,
}

impl Activations {
    /// Makes room for a dense batch.
    pub fn reset(&mut self, width: usize, tokens: usize, forms: Forms) -> &mut Self {
        self.reset_by_expert(width, [(0, tokens)].into_iter(), forms)
    }

    /// Makes room for tokens that are sorted by expert, given each expert and its number of tokens.
    pub fn reset_by_expert(
        &mut self,
        width: usize,
        experts: impl Iterator<Item = (usize, usize)>,
        forms: Forms,
    ) -> &mut Self {
        assert!(width.is_multiple_of(BLOCK));
        self.segments.clear();
        let mut first = 0;
        for (expert, mut left) in experts {
            for parts in (1..=left.div_ceil(SEGMENT_TOKENS)).rev() {
                // Even parts, in multiples of AMX's tokens where that fits.
                let tokens = left.div_ceil(parts).next_multiple_of(16).min(left);
                self.segments.push(Segment { expert, first, tokens });
                (first, left) = (first + tokens, left - tokens);
            }
        }
        (self.width, self.tokens, self.forms) = (width, first, forms);
        self.floats.resized(if forms.floats { first * width } else { 0 });
        self.groups.resized(if forms.codes { first * width.div_ceil(GROUP) } else { 0 });
        self
    }

    /// Makes room for the same tokens as `other` has, at another width.
    pub(crate) fn reset_like(&mut self, other: &Self, width: usize, forms: Forms) {
        self.reset_by_expert(width, other.segments.iter().map(|segment| (segment.expert, segment.tokens)), forms);
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub fn tokens(&self) -> usize {
        self.tokens
    }

    pub(crate) fn forms(&self) -> Forms {
        self.forms
    }

    pub(crate) fn segments(&self) -> &[Segment] {
        &self.segments
    }

    pub(crate) fn groups(&self) -> &[Group] {
        &self.groups
    }

    pub(crate) fn job(&self, panel: *const u8, segment: Segment) -> PanelJob {
        PanelJob {
            panel,
            panels: 1,
            panel_stride: 0,
            depth: self.width,
            tokens: segment.tokens,
            groups: self.groups.as_ptr().wrapping_add(segment.first),
            group_stride: self.tokens,
            floats: self.floats.as_ptr().wrapping_add(segment.first * self.width),
        }
    }

    pub(crate) fn filler(&mut self, loops: Floats) -> Filler<'_> {
        let (floats, groups) = (SharedPtr::new(self.floats.as_mut_ptr()), SharedPtr::new(self.groups.as_mut_ptr()));
        Filler { floats, groups, loops, target: self }
    }
}

/// Lets several threads fill the activations.
pub struct Filler<'a> {
    floats: SharedPtr<f32>,
    groups: SharedPtr<Group>,
    loops: Floats,
    target: &'a Activations,
}

impl Filler<'_> {
    /// Stores whole blocks of one token, from value `offset` on.
    ///
    /// # Safety
    /// No other thread may store the same values of the same token.
    pub unsafe fn store(&self, token: usize, offset: usize, values: &[f32]) {
        let Activations { width, tokens, forms, .. } = *self.target;
        assert!(token < tokens && offset + values.len() <= width && offset.is_multiple_of(BLOCK));
        if forms.floats {
            // SAFETY: in bounds by the assertion, and exclusive by the caller's promise.
            unsafe { self.floats.slice(token * width + offset, values.len()) }.copy_from_slice(values);
        }
        if forms.codes {
            let groups = self.groups.at(token);
            let mut part = GroupPart { groups, stride: tokens, first_block: offset / BLOCK, buffer: PhantomData };
            // SAFETY: likewise; and `Floats` holds only loops that this host can run.
            unsafe { (self.loops.entries().quantize)(values, &mut part) };
        }
    }
}
