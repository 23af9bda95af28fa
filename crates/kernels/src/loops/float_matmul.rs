//! Products of a panel of floats with rows of f32: float weights, and attention's keys and values.
//!
//! An output is one chain of fused multiply-adds over the depth, starting from zero.

use super::ahead::{Ahead, FETCH_BYTES, prefetch};
use super::lanes::{Lanes, forget_memory};
use crate::formats::Element;
use crate::layout::{GROUP, PANEL_ROWS};
use crate::{PanelJob, PanelRow};

/// Steps of depth in one turn of a tile's loop.
pub const UNROLLED: usize = 4;
/// From this many tokens on there are enough tiles for each to prefetch a quarter, which costs fewer instructions.
const MANY_TOKENS: usize = 32;

/// `out[t][row] = Σ_k inputs[t][k] * panel[k][row]`, for 32 rows.
#[derive(Clone, Copy)]
pub struct Product {
    pub panel: *const u8,
    /// A multiple of [`UNROLLED`].
    pub depth: usize,
    pub inputs: *const f32,
    pub input_stride: usize,
    pub out: *mut f32,
    pub out_stride: usize,
    /// Whether the result is added to `out`.
    pub accumulate: bool,
    /// Memory as large as the panel, which is prefetched at the pace that the panel is read.
    pub ahead: Ahead,
}

impl Product {
    /// Covers the tokens with tiles of `R` registers by `T` tokens.
    ///
    /// The widest tile has 12 sums where there are 16 registers, and 16 where there are 32. A narrow tile has too few
    /// sums to hide the latency of the multiply-adds, so it takes more rows where the panel has them, and the last tokens
    /// are split evenly: with eight lanes 8 go as 4 and 4, not as 6 and 2.
    ///
    /// # Safety
    /// `panel` must hold `depth` elements for each of 32 rows, `inputs` must have `depth` values for each of the
    /// `tokens`, and `out` room for 32.
    #[inline(always)]
    pub unsafe fn run<L: Lanes, E: Element>(mut self, lanes: L, tokens: usize) {
        let (mut left, mut tile) = (tokens, 0);
        while left > 0 {
            let share = (tokens >= MANY_TOKENS).then_some(tile);
            let done = if const { L::COUNT == 16 } {
                match (left, share) {
                    (8.., Some(share)) => self.tile::<L, E, 2, 8>(lanes, Some(share)),
                    (8.., None) => self.tile::<L, E, 2, 8>(lanes, None),
                    (4 | 7, _) => self.tile::<L, E, 2, 4>(lanes, None),
                    (3.., _) => self.tile::<L, E, 2, 3>(lanes, None),
                    (2, _) => self.tile::<L, E, 2, 2>(lanes, None),
                    _ => self.tile::<L, E, 2, 1>(lanes, None),
                }
            } else if const { L::COUNT == 8 } {
                match (left, share) {
                    (6 | 7 | 9.., Some(share)) => self.tile::<L, E, 2, 6>(lanes, Some(share)),
                    (6 | 7 | 9.., None) => self.tile::<L, E, 2, 6>(lanes, None),
                    (4.., _) => self.tile::<L, E, 2, 4>(lanes, None),
                    (3, _) => self.tile::<L, E, 4, 3>(lanes, None),
                    (2, _) => self.tile::<L, E, 4, 2>(lanes, None),
                    _ => self.tile::<L, E, 4, 1>(lanes, None),
                }
            } else {
                match left {
                    4.. => self.tile::<L, E, 4, 4>(lanes, None),
                    _ => self.tile::<L, E, 8, 1>(lanes, None),
                }
            };
            tile += 1;
            left -= done;
            self.inputs = self.inputs.wrapping_add(done * self.input_stride);
            self.out = self.out.wrapping_add(done * self.out_stride);
        }
    }

    /// With a `share`, the tile's number, each pass over the rows prefetches a quarter of the lines.
    ///
    /// # Safety
    /// As for [`run`](Self::run) with `T` tokens.
    #[inline(always)]
    unsafe fn tile<L: Lanes, E: Element, const R: usize, const T: usize>(
        &self,
        lanes: L,
        share: Option<usize>,
    ) -> usize {
        let turn_bytes = UNROLLED * R * L::COUNT * E::BYTES;
        let mut row = 0;
        while row < PANEL_ROWS {
            let mut sums = [[lanes.float(0.0); R]; T];
            let ahead = self.ahead.after(row * self.depth * E::BYTES);
            let (stream, step) = self.ahead.quarter((share.unwrap_or(0) * PANEL_ROWS + row) / (R * L::COUNT));
            for turn in 0..self.depth / UNROLLED {
                if share.is_some() {
                    prefetch(stream.wrapping_add(turn * step * E::BYTES / 2));
                } else {
                    unroll!(fetch in [0 1] {
                        if fetch * FETCH_BYTES < turn_bytes {
                            ahead.after(turn * turn_bytes + fetch * FETCH_BYTES).fetch(0);
                        }
                    });
                }
                unroll!(k in [0 1 2 3] { self.add_step::<L, E, R, T>(lanes, row, turn * UNROLLED + k, &mut sums) });
            }
            each_token!(t < T {
                unroll!(r in [0 1 2 3 4 5 6 7] below R, {
                    let out = self.out.add(t * self.out_stride + row + r * L::COUNT);
                    let sum = if self.accumulate { lanes.add(lanes.read_f32(out), sums[t][r]) } else { sums[t][r] };
                    lanes.write_f32(out, sum);
                });
            });
            row += R * L::COUNT;
        }
        T
    }

    /// # Safety
    /// As for [`tile`](Self::tile), with `k` below the depth and `R` registers from `row` within the panel.
    #[inline(always)]
    unsafe fn add_step<L: Lanes, E: Element, const R: usize, const T: usize>(
        &self,
        lanes: L,
        row: usize,
        k: usize,
        sums: &mut [[L::Float; R]; T],
    ) {
        let mut weights = [lanes.float(0.0); R];
        unroll!(r in [0 1 2 3 4 5 6 7] below R, {
            weights[r] = E::read(lanes, self.panel.add((k * PANEL_ROWS + row + r * L::COUNT) * E::BYTES));
        });
        each_token!(t < T {
            let input = lanes.float(*self.inputs.add(t * self.input_stride + k));
            unroll!(r in [0 1 2 3 4 5 6 7] below R, {
                sums[t][r] = lanes.settle(lanes.fma(weights[r], input, sums[t][r]));
            });
        });
        forget_memory();
    }
}

/// Float weights: one chain for each group of 256, the groups added in order.
///
/// # Safety
/// As for a [`MatmulFn`](crate::MatmulFn), with `tokens` the job's.
#[inline(always)]
pub unsafe fn multiply<L: Lanes, E: Element>(lanes: L, job: &PanelJob, tokens: usize, out: *mut PanelRow) {
    out.write_bytes(0, job.panels * tokens);
    let line_bytes = PANEL_ROWS * E::BYTES;
    for start in (0..job.depth).step_by(GROUP) {
        let depth = (job.depth - start).min(GROUP);
        let lead = if job.panels * tokens == 1 { 8192 } else { GROUP * line_bytes };
        for panel in 0..job.panels {
            let product = Product {
                panel: job.panel(panel).add(start * line_bytes),
                depth,
                inputs: job.floats.add(start),
                input_stride: job.depth,
                out: out.add(panel * tokens).cast(),
                out_stride: PANEL_ROWS,
                accumulate: true,
                ahead: Ahead::in_panels(job, L::PREFETCHING, start * line_bytes + lead, FETCH_BYTES)
                    .after(panel * depth * line_bytes),
            };
            product.run::<L, E>(lanes, tokens);
        }
    }
}
