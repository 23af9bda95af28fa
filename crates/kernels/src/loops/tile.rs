//! What the register tiles of quantised weights, and their scalar reference, have in common.

use super::lanes::Lanes;
use crate::PanelRow;
use crate::formats::{Format, Rows, has_short_groups};
use crate::group::Group;
use crate::layout::{BLOCK, GROUP_BLOCKS};

/// Consecutive tokens' activations for one group of `blocks`, and those tokens' outputs.
///
/// A tile is valid for `T` tokens if that many groups can be read at `tokens`, and that many rows written at `out`.
#[derive(Clone, Copy)]
pub struct Tile {
    pub tokens: *const Group,
    pub out: *mut PanelRow,
    pub blocks: usize,
}

impl Tile {
    #[inline(always)]
    pub fn after(self, tokens: usize) -> Self {
        Self { tokens: self.tokens.wrapping_add(tokens), out: self.out.wrapping_add(tokens), ..self }
    }
}

/// Blocks in the group that starts at `start`. Only the last group can be short.
#[inline(always)]
pub fn blocks_in_group<F: Format>(depth: usize, start: usize) -> usize {
    if const { has_short_groups(F::RECORD.ty) } { ((depth - start) / BLOCK).min(GROUP_BLOCKS) } else { GROUP_BLOCKS }
}

#[inline(always)]
pub fn scaled_sum<F: Format>(token: &Group, block: usize, half: usize) -> f32 {
    if F::HALVES { token.half_scaled_sums[block][half] } else { token.scaled_sums[block] }
}

/// The multipliers of a group's sum of terms and of its sum of mins.
///
/// # Safety
/// `rows` must point at a packed group of `F`.
#[inline(always)]
pub unsafe fn group_factors<L: Lanes, F: Format>(rows: Rows<L>) -> (L::Float, L::Float) {
    let one = rows.lanes.float(1.0);
    match (F::TWO_LEVELS, F::HAS_MINS) {
        (false, _) => (one, one),
        (true, false) => (F::factor(rows, 0), one),
        (true, true) => (F::factor(rows, 0), rows.lanes.mul(F::min_factor(rows), rows.lanes.float(-1.0))),
    }
}

/// Adds a finished group to one register of one token's outputs.
///
/// # Safety
/// `L::COUNT` floats must be readable and writable at `total`.
#[inline(always)]
pub unsafe fn add_group<L: Lanes, F: Format>(
    lanes: L,
    total: *mut f32,
    (factor, min_factor): (L::Float, L::Float),
    sum: L::Float,
    min_sum: L::Float,
) {
    let with_terms = lanes.fma(factor, sum, lanes.read_f32(total));
    lanes.write_f32(total, if F::HAS_MINS { lanes.fma(min_factor, min_sum, with_terms) } else { with_terms });
}
