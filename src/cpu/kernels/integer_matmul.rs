//! Matvec and GEMM for quantised weights. Both fold floats as [`scalar`](super::scalar) specifies.
//!
//! All functions here need the contract of [`MatmulFn`](super::MatmulFn). `R` is the registers of rows that are
//! worked on together; a panel takes `32 / (R * lanes)` such passes.

use std::marker::PhantomData;

use super::ahead::{Ahead, FETCH_BYTES, prefetch};
use super::dot::{Dot, Float, Int, Weights, lines, tile_tokens};
use super::formats::{Format, Rows};
use super::lanes::{Lanes, forget_memory};
use super::{PanelJob, PanelRow};
use crate::cpu::activations::Group;
use crate::cpu::layout::{BLOCK, CACHE_LINE, GROUP, GROUP_BLOCKS, PANEL_ROWS};

const MOST_TILE_TOKENS: usize = 8;
/// How far ahead one stream is fetched. It must be over a group, within which reading is not in order.
const PREFETCH_BYTES: usize = 8192;

/// One group of a panel, unpacked, and a tile's running sums. It stays in L1 while the tokens sweep over it.
#[derive(Clone, Copy, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub struct Staging {
    sums: [PanelRow; MOST_TILE_TOKENS],
    factors: PanelRow,
    min_factors: PanelRow,
    scales: [[PanelRow; 2]; GROUP_BLOCKS],
    mins: [[PanelRow; 2]; GROUP_BLOCKS],
    /// [`lines`] for each block, with no gaps.
    lines: [PanelRow; 16 * GROUP_BLOCKS],
}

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

struct Staged<D: Dot> {
    lanes: D::Lanes,
    lines: *const f32,
    scales: *const f32,
}

impl<D: Dot> Weights<D> for Staged<D> {
    #[inline(always)]
    unsafe fn line(&self, vector: usize, line: usize) -> Int<D> {
        self.lanes.read(self.lines.add(line * PANEL_ROWS + vector * D::Lanes::COUNT).cast())
    }

    #[inline(always)]
    unsafe fn scale(&self, vector: usize, half: usize) -> Int<D> {
        self.lanes.read(self.scales.add(half * PANEL_ROWS + vector * D::Lanes::COUNT).cast())
    }
}

/// Blocks in the group that starts at `start`. Only the last group of a one-level type can be short.
#[inline(always)]
pub fn blocks_in_group<F: Format>(depth: usize, start: usize) -> usize {
    if F::TWO_LEVELS { GROUP_BLOCKS } else { ((depth - start) / BLOCK).min(GROUP_BLOCKS) }
}

#[inline(always)]
pub fn scaled_sum<F: Format>(token: &Group, block: usize, half: usize) -> f32 {
    if F::HALVES { token.half_scaled_sums[block][half] } else { token.scaled_sums[block] }
}

/// The multipliers of a group's sum of terms and of its sum of mins.
#[inline(always)]
pub unsafe fn group_factors<L: Lanes, F: Format>(rows: Rows<L>) -> (L::Float, L::Float) {
    let one = rows.lanes.float(1.0);
    match (F::TWO_LEVELS, F::HAS_MINS) {
        (false, _) => (one, one),
        (true, false) => (F::factor(rows, 0), one),
        (true, true) => (F::factor(rows, 0), rows.lanes.mul(F::min_factor(rows), rows.lanes.float(-1.0))),
    }
}

/// Streams the panels once, a group of each in turn, unpacking in registers.
#[inline(always)]
pub unsafe fn matvec<F: Format, D: Dot, const R: usize>(dot: D, job: &PanelJob, out: *mut PanelRow, _: &mut Staging) {
    let lanes = dot.lanes();
    let pass_rows = R * D::Lanes::COUNT;
    let passes = PANEL_ROWS / pass_rows;
    let lead = if job.panels == 1 { PREFETCH_BYTES } else { F::GROUP_BYTES };
    let share = F::GROUP_BYTES / GROUP_BLOCKS / passes;
    out.write_bytes(0, job.panels);
    for index in 0..job.depth.div_ceil(GROUP) {
        let token = job.groups.add(index * job.group_stride);
        let blocks = blocks_in_group::<F>(job.depth, index * GROUP);
        let mut ahead = job.ahead(index * F::GROUP_BYTES + lead, share);
        for pass in 0..job.panels * passes {
            let (panel, first_row) = (pass / passes, pass % passes * pass_rows);
            let group = job.panel(panel).add(index * F::GROUP_BYTES);
            let mut weights = Packed::<D, F> { dot, group, first_row, block: 0, ahead, passes, format: PhantomData };
            let mut sums = [lanes.float(0.0); R];
            let mut min_sums = [lanes.float(0.0); R];
            each_block!(F, block < blocks {
                weights.block = block;
                let [terms] = dot.terms::<F, R, 1>(&weights, token, block);
                each_vector!(r < R {
                    sums[r] = lanes.fma(terms[r], lanes.float((*token).scales[block]), sums[r]);
                    unroll!(half in [0 1] below F::MINS_IN_BLOCK, {
                        let sum = lanes.float(scaled_sum::<F>(&*token, block, half));
                        min_sums[r] = lanes.fma(F::min(weights.rows(r), block, half), sum, min_sums[r]);
                    });
                    (sums[r], min_sums[r]) = (lanes.settle(sums[r]), lanes.settle(min_sums[r]));
                });
                forget_memory();
            });
            each_vector!(r < R {
                let total = out.add(panel).cast::<f32>().add(weights.rows(r).row);
                add_group::<_, F>(lanes, total, group_factors::<_, F>(weights.rows(r)), sums[r], min_sums[r]);
            });
            ahead = ahead.after(blocks * share);
        }
    }
}

#[inline(always)]
unsafe fn add_group<L: Lanes, F: Format>(
    lanes: L,
    total: *mut f32,
    (factor, min_factor): (L::Float, L::Float),
    sum: L::Float,
    min_sum: L::Float,
) {
    let with_terms = lanes.fma(factor, sum, lanes.read_f32(total));
    lanes.write_f32(total, if F::HAS_MINS { lanes.fma(min_factor, min_sum, with_terms) } else { with_terms });
}

/// Unpacks one group at a time into `staging`, and sweeps all the tokens over it in register tiles.
#[inline(always)]
pub unsafe fn gemm<F: Format, D: Dot, const R: usize>(
    dot: D,
    job: &PanelJob,
    out: *mut PanelRow,
    staging: &mut Staging,
) {
    out.write_bytes(0, job.tokens);
    for index in 0..job.depth.div_ceil(GROUP) {
        let group = job.panel.add(index * F::GROUP_BYTES);
        let blocks = blocks_in_group::<F>(job.depth, index * GROUP);
        let mut ahead = Lookahead::of_group::<F>(group);
        stage::<F, D>(dot, group, blocks, staging, &mut ahead);
        let mut done = 0;
        while done < job.tokens {
            let tile = Tile { tokens: job.groups.add(index * job.group_stride + done), out: out.add(done), blocks };
            let left = job.tokens - done;
            done += if const { tile_tokens::<D, F>() == 8 } && left >= 8 {
                tile.run::<F, D, R, 8>(dot, staging, &mut ahead)
            } else if const { tile_tokens::<D, F>() == 6 } && left >= 6 {
                tile.run::<F, D, R, 6>(dot, staging, &mut ahead)
            } else if const { tile_tokens::<D, F>() == 4 } && left >= 4 {
                tile.run::<F, D, R, 4>(dot, staging, &mut ahead)
            } else if const { tile_tokens::<D, F>() == 3 } && left >= 3 && left != 4 {
                tile.run::<F, D, R, 3>(dot, staging, &mut ahead)
            } else if left >= 2 {
                tile.run::<F, D, R, 2>(dot, staging, &mut ahead)
            } else {
                tile.run::<F, D, R, 1>(dot, staging, &mut ahead)
            };
        }
        while ahead.step() {}
    }
}

/// Prefetches a later group a few lines at a time, so that memory works while a small batch computes.
struct Lookahead {
    next: *const u8,
    end: *const u8,
}

impl Lookahead {
    const LINES_IN_STEP: usize = 3;

    #[inline(always)]
    fn of_group<F: Format>(group: *const u8) -> Self {
        let next = group.wrapping_add(PREFETCH_BYTES.max(F::GROUP_BYTES));
        Self { next, end: next.wrapping_add(F::GROUP_BYTES) }
    }

    #[inline(always)]
    fn step(&mut self) -> bool {
        let more = self.next < self.end;
        if more {
            for line in 0..Self::LINES_IN_STEP {
                prefetch(self.next.wrapping_add(line * CACHE_LINE));
            }
            self.next = self.next.wrapping_add(Self::LINES_IN_STEP * CACHE_LINE);
        }
        more
    }
}

#[inline(always)]
unsafe fn stage<F: Format, D: Dot>(
    dot: D,
    group: *const u8,
    blocks: usize,
    staging: &mut Staging,
    ahead: &mut Lookahead,
) {
    let lanes = dot.lanes();
    let count = const { lines::<D, F>() };
    each_block!(F, block < blocks {
        ahead.step();
        for vector in 0..PANEL_ROWS / D::Lanes::COUNT {
            let row = vector * D::Lanes::COUNT;
            let rows = Rows { lanes, group, row };
            let out = staging.lines.as_mut_ptr().cast::<f32>().add(block * count * PANEL_ROWS + row);
            unroll!(line in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15] below lines::<D, F>(), {
                lanes.write(out.add(line * PANEL_ROWS).cast(), dot.line::<F>(rows, block, line));
            });
            unroll!(half in [0 1] below F::SCALES_IN_BLOCK, {
                let scale = dot.scale::<F>(rows, block, half);
                lanes.write(staging.scales[block][half].as_mut_ptr().add(row).cast(), scale);
                if F::HAS_MINS {
                    lanes.write_f32(staging.mins[block][half].as_mut_ptr().add(row), F::min(rows, block, half));
                }
            });
            forget_memory();
        }
    });
    for row in (0..PANEL_ROWS).step_by(D::Lanes::COUNT) {
        let (factor, min_factor) = group_factors::<_, F>(Rows { lanes, group, row });
        lanes.write_f32(staging.factors.as_mut_ptr().add(row), factor);
        lanes.write_f32(staging.min_factors.as_mut_ptr().add(row), min_factor);
    }
}

struct Tile {
    tokens: *const Group,
    out: *mut PanelRow,
    blocks: usize,
}

impl Tile {
    /// Adds the staged group to `T` tokens' outputs, and returns `T`. The integer sums take the registers, so the
    /// float sums live in `staging`, at the cost of a load and a store for every eight integer multiplies.
    #[inline(always)]
    unsafe fn run<F: Format, D: Dot, const R: usize, const T: usize>(
        &self,
        dot: D,
        staging: *mut Staging,
        ahead: &mut Lookahead,
    ) -> usize {
        let lanes = dot.lanes();
        let count = D::Lanes::COUNT;
        let sums = (&raw mut (*staging).sums).cast::<f32>();
        let mut row = 0;
        while row < PANEL_ROWS {
            sums.write_bytes(0, T * R * count);
            for block in 0..self.blocks {
                forget_memory();
                ahead.step();
                let weights = Staged::<D> {
                    lanes,
                    lines: (&raw const (*staging).lines)
                        .cast::<f32>()
                        .add(block * const { lines::<D, F>() } * PANEL_ROWS + row),
                    scales: (&raw const (*staging).scales).cast::<f32>().add(block * 2 * PANEL_ROWS + row),
                };
                let terms = dot.terms::<F, R, T>(&weights, self.tokens, block);
                each_token!(t < T {
                    let scale = lanes.float((*self.tokens.add(t)).scales[block]);
                    each_vector!(r < R {
                        let sum = sums.add((t * R + r) * count);
                        lanes.write_f32(sum, lanes.fma(terms[t][r], scale, lanes.read_f32(sum)));
                    });
                });
            }
            forget_memory();
            let min_sums = self.min_sums::<F, D, R, T>(lanes, &*staging, row);
            each_vector!(r < R {
                let at = row + r * count;
                let factors = (
                    lanes.read_f32((*staging).factors.as_ptr().add(at)),
                    lanes.read_f32((*staging).min_factors.as_ptr().add(at)),
                );
                each_token!(t < T {
                    let sum = lanes.read_f32(sums.add((t * R + r) * count));
                    add_group::<_, F>(lanes, self.out.add(t).cast::<f32>().add(at), factors, sum, min_sums[t][r]);
                });
            });
            row += R * count;
        }
        T
    }

    #[inline(always)]
    unsafe fn min_sums<F: Format, D: Dot, const R: usize, const T: usize>(
        &self,
        lanes: D::Lanes,
        staging: &Staging,
        row: usize,
    ) -> [[Float<D>; R]; T] {
        let mut sums = [[lanes.float(0.0); R]; T];
        for block in 0..if F::HAS_MINS { self.blocks } else { 0 } {
            forget_memory();
            unroll!(half in [0 1] below F::SCALES_IN_BLOCK, {
                let mins = staging.mins[block][half].as_ptr().add(row);
                each_token!(t < T {
                    let sum = lanes.float(scaled_sum::<F>(&*self.tokens.add(t), block, half));
                    each_vector!(r < R {
                        sums[t][r] = lanes.fma(lanes.read_f32(mins.add(r * D::Lanes::COUNT)), sum, sums[t][r]);
                    });
                });
            });
        }
        sums
    }
}
