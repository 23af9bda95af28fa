//! Reading the fields of packed blocks, with a row in each lane.

use super::splice::Splice;
use crate::layout::PANEL_ROWS;
use crate::loops::lanes::Lanes;

/// `L::COUNT` rows of a packed group, from `row` on.
#[derive(Clone, Copy)]
pub struct Rows<L> {
    pub lanes: L,
    pub group: *const u8,
    pub row: usize,
}

/// Offsets count bytes from the start of one row's group, as packing leaves it.
///
/// # Safety
/// For each `unsafe` method, `group` must be readable up to the end of the field at `offset`, for all 32 rows.
impl<L: Lanes> Rows<L> {
    #[inline(always)]
    pub(super) unsafe fn at(self, offset: usize, size: usize) -> *const u8 {
        self.group.add(offset * PANEL_ROWS + self.row * size)
    }

    #[inline(always)]
    pub(super) unsafe fn word(self, offset: usize) -> L::Int {
        self.lanes.read(self.at(offset, 4))
    }

    #[inline(always)]
    pub(super) unsafe fn f16(self, offset: usize) -> L::Float {
        self.lanes.read_f16(self.at(offset, 2))
    }

    /// Moves bit `from` of `word` to bit `to`, and keeps `mask << to`.
    #[inline(always)]
    pub(super) fn moved(self, word: L::Int, from: usize, mask: u32, to: usize) -> L::Int {
        let lanes = self.lanes;
        // One of the two shifts is by zero, and vanishes where the arguments are constants.
        let shifted = lanes.shift_left(lanes.shift_right(word, from.saturating_sub(to)), to.saturating_sub(from));
        lanes.and(shifted, lanes.int((mask << to) as i32))
    }

    /// A field from each of the four bytes at `offset`.
    #[inline(always)]
    pub(super) unsafe fn fields(self, offset: usize, from: usize, mask: u32, to: usize) -> L::Int {
        self.moved(self.word(offset), from, mask * 0x0101_0101, to)
    }

    /// The byte at `offset` as the lowest of each lane, in a type whose words start at multiples of 4. The read is not
    /// aligned, and goes up to three bytes past the word, so another field must follow it.
    #[inline(always)]
    pub(super) unsafe fn byte(self, offset: usize) -> L::Int {
        self.lanes.read(self.at(offset / 4 * 4, 4).add(offset % 4))
    }

    /// A field from the one [`byte`](Self::byte) at `offset`.
    #[inline(always)]
    pub(super) unsafe fn field(self, offset: usize, from: usize, mask: u32, to: usize) -> L::Int {
        self.moved(self.byte(offset), from, mask, to)
    }

    /// From 16 bytes that hold values 0 to 15 in their low nibbles and 16 to 31 in their high ones.
    #[inline(always)]
    pub(super) unsafe fn split_nibbles(self, offset: usize, quad: usize) -> L::Int {
        self.fields(offset + quad % 4 * 4, quad / 4 * 4, 15, 0)
    }

    /// Four codes of `bits` each, from the words at `offset`.
    #[inline(always)]
    pub(super) unsafe fn spliced(self, offset: usize, parts: Splice, bits: usize) -> L::Int {
        let mut codes = self.lanes.int(0);
        unroll!(part in [0 1 2] {
            if let Some(&(word, shift)) = parts.get(part) {
                codes = self.lanes.xor(codes, self.lanes.shift_right(self.word(offset + 4 * word), shift));
            }
        });
        self.moved(codes, 0, ((1 << bits) - 1) * 0x0101_0101, 0)
    }
}
