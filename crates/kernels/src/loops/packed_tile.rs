//! A register tile that unpacks weights as it multiplies them: for one token, or for too few to repay staging.

use std::marker::PhantomData;

use super::ahead::{Ahead, FETCH_BYTES};
use super::dot::{Dot, Float, Int, Weights, lines};
use super::lanes::{Lanes, forget_memory};
use super::tile::{Tile, add_group, group_factors, scaled_sum};
use crate::formats::{Format, Rows};
use crate::layout::{GROUP_BLOCKS, PANEL_ROWS};
use crate::{Group, PanelRow};

/// One block of a packed group, for one pass over its rows.
struct Packed<D: Dot, F> {
    dot: D,
    group: *const u8,
    first_row: usize,
    block: usize,
    /// What this pass prefetches as it goes, which is as much as it reads: `1 / passes` of a group.
    ahead: Ahead,
    passes: usize,
    format: PhantomData<F>,
}

impl<D: Dot, F> Packed<D, F> {
    #[inline(always)]
    fn rows(&self, vector: usize) -> Rows<D::Lanes> {
        Rows { lanes: self.dot.lanes(), group: self.group, row: self.first_row + vector * D::Lanes::COUNT }
    }
}

impl<D: Dot, F: Format> Weights<D> for Packed<D, F> {
    #[inline(always)]
    unsafe fn line(&self, vector: usize, line: usize) -> Int<D> {
        if vector == 0 {
            // Reading a word again is cheaper than keeping it in a register for its later lines.
            forget_memory();
            // Prefetches that come in bursts are dropped, so they are spread evenly over the lines.
            let (share, steps) = (F::GROUP_BYTES / self.passes / GROUP_BLOCKS, const { lines::<D, F>() });
            let fetches = share.div_ceil(FETCH_BYTES);
            let fetch = line * fetches / steps;
            if fetch < (line + 1) * fetches / steps {
                self.ahead.after(self.block * share).fetch(fetch);
            }
        }
        self.dot.line::<F>(self.rows(vector), self.block, line)
    }

    #[inline(always)]
    unsafe fn scale(&self, vector: usize, half: usize) -> Int<D> {
        self.dot.scale::<F>(self.rows(vector), self.block, half)
    }
}

/// The bytes of a group that are read for one block of `R` registers of rows.
pub const fn step_bytes<F: Format, D: Dot, const R: usize>() -> usize {
    F::GROUP_BYTES / GROUP_BLOCKS * R * D::Lanes::COUNT / PANEL_ROWS
}

/// Adds the packed `group` to `T` tokens' outputs, and returns `T`. As much is fetched from `ahead` as is read.
///
/// # Safety
/// `tile` must be valid for `T` tokens, and `group` must point at a packed group of `F` that has the tile's blocks.
#[inline(always)]
pub unsafe fn run<F: Format, D: Dot, const R: usize, const T: usize>(
    dot: D,
    Tile { tokens, out, blocks }: Tile,
    group: *const u8,
    mut ahead: Ahead,
) -> usize {
    let pass_rows = R * D::Lanes::COUNT;
    let passes = PANEL_ROWS / pass_rows;
    for pass in 0..passes {
        let first_row = pass * pass_rows;
        let mut weights = Packed::<D, F> { dot, group, first_row, block: 0, ahead, passes, format: PhantomData };
        let mut sums = Sums::<D, R, T>::zeros(dot);
        each_block!(F, block < blocks {
            weights.block = block;
            let terms = dot.terms::<F, R, T>(&weights, tokens, block);
            each_vector!(r < R {
                sums.add_terms(r, &terms, tokens, block);
                sums.add_mins::<F>(r, weights.rows(r), tokens, block);
            });
            forget_memory();
        });
        each_vector!(r < R {
            sums.add_to_outputs::<F>(r, weights.rows(r), out);
        });
        ahead = ahead.after(blocks * const { step_bytes::<F, D, R>() });
    }
    T
}

/// The two running sums of a group, `s` and `m` in docs/arithmetic.md, for each token and each register of rows.
struct Sums<D: Dot, const R: usize, const T: usize> {
    lanes: D::Lanes,
    of_terms: [[Float<D>; R]; T],
    of_mins: [[Float<D>; R]; T],
}

/// Each step is for register `r` of the tile, whose weights are `rows`.
///
/// # Safety
/// `tokens`, `out` and `rows` must come from the arguments of [`run`], and `block` must be one of the tile's.
impl<D: Dot, const R: usize, const T: usize> Sums<D, R, T> {
    #[inline(always)]
    fn zeros(dot: D) -> Self {
        let lanes = dot.lanes();
        Self { lanes, of_terms: [[lanes.float(0.0); R]; T], of_mins: [[lanes.float(0.0); R]; T] }
    }

    /// Adds a block's terms, each under the scale of its token's activations.
    #[inline(always)]
    unsafe fn add_terms(&mut self, r: usize, terms: &[[Float<D>; R]; T], tokens: *const Group, block: usize) {
        let lanes = self.lanes;
        each_token!(t < T {
            let scale = lanes.float((*tokens.add(t)).scales[block]);
            self.of_terms[t][r] = lanes.settle(lanes.fma(terms[t][r], scale, self.of_terms[t][r]));
        });
    }

    /// Adds a block's mins, if the type has any, each times the sum of the activations that it covers.
    #[inline(always)]
    unsafe fn add_mins<F: Format>(&mut self, r: usize, rows: Rows<D::Lanes>, tokens: *const Group, block: usize) {
        let lanes = self.lanes;
        unroll!(half in [0 1] below F::MINS_IN_BLOCK, {
            let min = F::min(rows, block, half);
            each_token!(t < T {
                let sum = lanes.float(scaled_sum::<F>(&*tokens.add(t), block, half));
                self.of_mins[t][r] = lanes.settle(lanes.fma(min, sum, self.of_mins[t][r]));
            });
        });
    }

    /// Applies the group's factors, and adds the result to what the earlier groups left in `out`.
    #[inline(always)]
    unsafe fn add_to_outputs<F: Format>(&self, r: usize, rows: Rows<D::Lanes>, out: *mut PanelRow) {
        let factors = group_factors::<_, F>(rows);
        each_token!(t < T {
            let total = out.add(t).cast::<f32>().add(rows.row);
            add_group::<_, F>(self.lanes, total, factors, self.of_terms[t][r], self.of_mins[t][r]);
        });
    }
}
