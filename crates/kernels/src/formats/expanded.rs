//! The form into which a group is expanded, in L1, where its type's codes cannot be unpacked by shifts and masks alone.
//! The weights in memory stay as small as the file's.
//!
//! Fields are interleaved as a packed group's are. A row has four words of codes for each block, then a word for each
//! half's scale, and then the factor as an f32.

use std::mem::MaybeUninit;

use super::{Format, Rows};
use crate::layout::{GROUP_BLOCKS, PANEL_ROWS};
use crate::loops::lanes::Lanes;

const SCALES: usize = 16 * GROUP_BLOCKS;
const FACTOR: usize = SCALES + 8 * GROUP_BLOCKS;

/// Room for one expanded group.
#[repr(C, align(64))]
pub struct Room(MaybeUninit<[u8; (FACTOR + 4) * PANEL_ROWS]>);

impl Room {
    #[inline(always)]
    pub fn new() -> Self {
        Self(MaybeUninit::uninit())
    }

    /// Where group `index` of a panel lies in memory, and where the methods of `F` can read it.
    ///
    /// # Safety
    /// `panel` must be a packed panel of `F` that has that group.
    #[inline(always)]
    pub unsafe fn fetch<F: Format, L: Lanes>(
        &mut self,
        lanes: L,
        panel: *const u8,
        index: usize,
    ) -> (*const u8, *const u8) {
        let group = panel.add(index * F::GROUP_BYTES);
        if const { !F::EXPANDS } {
            return (group, group);
        }
        let room = self.0.as_mut_ptr().cast::<u8>();
        for row in (0..PANEL_ROWS).step_by(L::COUNT) {
            F::expand(Rows { lanes, group, row }, Expanded(Rows { lanes, group: room, row }));
        }
        (group, room)
    }
}

impl Default for Room {
    fn default() -> Self {
        Self::new()
    }
}

/// Some rows of a [`Room`], to be written.
#[derive(Clone, Copy)]
pub struct Expanded<L>(Rows<L>);

/// # Safety
/// `block` must be below 8, `word` below 4, and `half` below 2.
impl<L: Lanes> Expanded<L> {
    #[inline(always)]
    unsafe fn write(self, offset: usize, value: L::Int) {
        self.0.lanes.write(self.0.at(offset, 4).cast_mut(), value);
    }

    #[inline(always)]
    pub(super) unsafe fn set_codes(self, block: usize, word: usize, codes: L::Int) {
        self.write(16 * block + 4 * word, codes);
    }

    /// Sets the scale to `2 * steps + 1`, as all the code book types have it.
    #[inline(always)]
    pub(super) unsafe fn set_odd_scale(self, block: usize, half: usize, steps: L::Int) {
        let lanes = self.0.lanes;
        self.write(SCALES + 8 * block + 4 * half, lanes.or(lanes.add_int(steps, steps), lanes.int(1)));
    }

    #[inline(always)]
    pub(super) unsafe fn set_factor(self, factor: L::Float) {
        self.write(FACTOR, self.0.lanes.bits(factor));
    }
}

/// # Safety
/// The rows must be those of an expanded group in which the field has been set.
impl<L: Lanes> Rows<L> {
    /// Where word `w` of a block has quad `2w` in its low nibbles, and quad `2w + 1` in its high ones.
    #[inline(always)]
    pub(super) unsafe fn expanded_nibbles(self, block: usize, quad: usize) -> L::Int {
        self.fields(16 * block + quad / 2 * 4, quad % 2 * 4, 15, 0)
    }

    #[inline(always)]
    pub(super) unsafe fn expanded_scale(self, block: usize, half: usize) -> L::Int {
        self.word(SCALES + 8 * block + 4 * half)
    }

    #[inline(always)]
    pub(super) unsafe fn expanded_factor(self) -> L::Float {
        self.lanes.with_bits(self.word(FACTOR))
    }
}
