//! A register tile that unpacks weights as it multiplies them: for one token, or for too few to repay staging.

use std::marker::PhantomData;

use super::ahead::{Ahead, FETCH_BYTES};
use super::dot::{Dot, Int, Weights, lines};
use super::formats::{Format, Rows};
use super::lanes::{Lanes, forget_memory};
use super::tile::{Tile, add_group, group_factors, scaled_sum};
use crate::layout::{GROUP_BLOCKS, PANEL_ROWS};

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
#[inline(always)]
pub unsafe fn run<F: Format, D: Dot, const R: usize, const T: usize>(
    dot: D,
    Tile { tokens, out, blocks }: Tile,
    group: *const u8,
    mut ahead: Ahead,
) -> usize {
    let lanes = dot.lanes();
    let pass_rows = R * D::Lanes::COUNT;
    let passes = PANEL_ROWS / pass_rows;
    for pass in 0..passes {
        let first_row = pass * pass_rows;
        let mut weights = Packed::<D, F> { dot, group, first_row, block: 0, ahead, passes, format: PhantomData };
        let mut sums = [[lanes.float(0.0); R]; T];
        let mut min_sums = [[lanes.float(0.0); R]; T];
        each_block!(F, block < blocks {
            weights.block = block;
            let terms = dot.terms::<F, R, T>(&weights, tokens, block);
            each_vector!(r < R {
                each_token!(t < T {
                    let scale = lanes.float((*tokens.add(t)).scales[block]);
                    sums[t][r] = lanes.settle(lanes.fma(terms[t][r], scale, sums[t][r]));
                });
                unroll!(half in [0 1] below F::MINS_IN_BLOCK, {
                    let min = F::min(weights.rows(r), block, half);
                    each_token!(t < T {
                        let sum = lanes.float(scaled_sum::<F>(&*tokens.add(t), block, half));
                        min_sums[t][r] = lanes.settle(lanes.fma(min, sum, min_sums[t][r]));
                    });
                });
            });
            forget_memory();
        });
        each_vector!(r < R {
            let factors = group_factors::<_, F>(weights.rows(r));
            each_token!(t < T {
                let total = out.add(t).cast::<f32>().add(weights.rows(r).row);
                add_group::<_, F>(lanes, total, factors, sums[t][r], min_sums[t][r]);
            });
        });
        ahead = ahead.after(blocks * const { step_bytes::<F, D, R>() });
    }
    T
}
