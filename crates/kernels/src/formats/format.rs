//! How the kernels unpack a quantised type. One unpacker serves all instruction sets.
//!
//! A weight is `factor * scale * (code - OFFSET) - min_factor * min`. Whatever the length of the file's blocks, `block`
//! here counts [`BLOCK`] values within a [`GROUP`], `quad` counts 4 values within a block, and `half` counts 16.

use super::rows::Rows;
use super::{Expanded, Recorded};
use crate::layout::{BLOCK, GROUP, PANEL_ROWS};
use crate::loops::lanes::Lanes;

/// A quantised type.
///
/// # Safety
/// For each method, `rows` must point at a packed group of this type that holds `block`, with `quad` below 8 and `half`
/// below [`SCALES_IN_BLOCK`](Self::SCALES_IN_BLOCK).
pub trait Format: Recorded {
    /// What a code exceeds its integer by: 0, or a power of two.
    const OFFSET: i32 = 0;
    /// The largest magnitude of `code - OFFSET`.
    const LARGEST: i32;
    /// The codes, where the stored fields are indices.
    const TABLE: Option<[u8; 16]> = None;
    /// Whether blocks have integer scales under one factor for the group, rather than a factor each.
    const TWO_LEVELS: bool = false;
    /// Whether each half of a block has its own scale and min.
    const HALVES: bool = false;
    const HAS_MINS: bool = false;
    /// Whether a block's scale is an f16 or a small integer. A [fused fold](crate::loops::dot::Fold) needs that.
    const SHORT_SCALES: bool = true;
    /// What a loop over a group's blocks must know at compile time.
    const BLOCKS: Blocks = Blocks::Alike;

    /// Whether a packed group goes through [`expand`](Self::expand) first, so that the other methods read its result.
    const EXPANDS: bool = false;

    const SCALES_IN_BLOCK: usize = if Self::HALVES { 2 } else { 1 };
    const MINS_IN_BLOCK: usize = if Self::HAS_MINS { Self::SCALES_IN_BLOCK } else { 0 };
    const GROUP_BYTES: usize = PANEL_ROWS * Self::RECORD.ty.bytes_for(GROUP);

    #[inline(always)]
    unsafe fn expand<L: Lanes>(_packed: Rows<L>, _out: Expanded<L>) {}

    /// Four codes, or four indices into `TABLE`, in each lane.
    unsafe fn fields<L: Lanes>(rows: Rows<L>, block: usize, quad: usize) -> L::Int;

    #[inline(always)]
    unsafe fn codes<L: Lanes>(rows: Rows<L>, block: usize, quad: usize) -> L::Int {
        let fields = Self::fields(rows, block, quad);
        if const { Self::TABLE.is_some() } {
            rows.lanes.look_up(&Self::TABLE.unwrap_or_default(), fields)
        } else {
            fields
        }
    }

    #[inline(always)]
    unsafe fn factor<L: Lanes>(rows: Rows<L>, block: usize) -> L::Float {
        rows.f16(Self::start_of(block))
    }

    /// Used with `TWO_LEVELS`.
    #[inline(always)]
    unsafe fn scale<L: Lanes>(rows: Rows<L>, _block: usize, _half: usize) -> L::Int {
        rows.lanes.int(1)
    }

    /// Used with `HAS_MINS`. With one level it is added, not subtracted, and has no factor.
    #[inline(always)]
    unsafe fn min<L: Lanes>(rows: Rows<L>, block: usize, _half: usize) -> L::Float {
        rows.f16(Self::start_of(block) + 2)
    }

    /// Used with `HAS_MINS` and `TWO_LEVELS`.
    #[inline(always)]
    unsafe fn min_factor<L: Lanes>(rows: Rows<L>) -> L::Float {
        rows.f16(2)
    }

    /// What a block's (or half's) integer sum is multiplied by, as a float.
    #[inline(always)]
    unsafe fn float_scale<L: Lanes>(rows: Rows<L>, block: usize, half: usize) -> L::Float {
        if Self::TWO_LEVELS { rows.lanes.convert(Self::scale(rows, block, half)) } else { Self::factor(rows, block) }
    }

    /// The offset of the stored block that holds `block`.
    #[inline(always)]
    fn start_of(block: usize) -> usize {
        block / const { Self::RECORD.ty.block_len() / BLOCK } * const { Self::RECORD.ty.block_bytes() }
    }
}

/// How the blocks of a group differ in the way that they are read.
#[derive(Clone, Copy)]
pub enum Blocks {
    /// Only by their offsets, so one short loop reads them all.
    Alike,
    /// The first four and the last four each take a loop. The type's groups must be whole.
    TwoKinds,
    /// Several lie in one byte, so shifts depend on the block, and the loop is unrolled. The groups must be whole.
    ShareBytes,
}

/// A [`Format::TABLE`] that gives `values`, for a type whose `OFFSET` is `offset`.
pub const fn offset_table(values: [i8; 16], offset: i32) -> Option<[u8; 16]> {
    let mut table = [0; 16];
    let mut i = 0;
    while i < 16 {
        table[i] = (values[i] as i32 + offset) as u8;
        i += 1;
    }
    Some(table)
}
