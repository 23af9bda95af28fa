//! A group of weights that is unpacked once into L1, and the register tile that sweeps tokens over it.

use super::ahead::Lookahead;
use super::dot::{BIAS, Dot, Float, Fold, Int, Weights, lines};
use super::lanes::{Lanes, forget_memory};
use super::matrix_unit::STAGED_LINES;
use super::tile::{Tile, add_group, group_factors, scaled_sum};
use crate::PanelRow;
use crate::formats::{Format, Rows};
use crate::layout::{GROUP_BLOCKS, PANEL_ROWS};

const MOST_TILE_TOKENS: usize = 8;

/// One group of a panel, unpacked, and a tile's running sums. It stays in L1 while the tokens sweep over it.
#[derive(Clone, Copy, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub struct Staging {
    sums: [PanelRow; MOST_TILE_TOKENS],
    pub(super) factors: PanelRow,
    pub(super) min_factors: PanelRow,
    pub(super) scales: [[PanelRow; 2]; GROUP_BLOCKS],
    pub(super) mins: [[PanelRow; 2]; GROUP_BLOCKS],
    /// For [`Fold::Fuse`]: each block's first scale times minus the bias.
    pub(super) scaled_biases: [PanelRow; GROUP_BLOCKS],
    /// [`lines`] for each block, with no gaps. A matrix unit has a layout of its own, which is longer.
    pub(super) lines: [PanelRow; STAGED_LINES],
}

const _: () = assert!(STAGED_LINES >= 16 * GROUP_BLOCKS);

/// One block of a staged group, for one pass over its rows.
struct Staged<D: Dot> {
    lanes: D::Lanes,
    lines: *const f32,
    scales: *const f32,
    scaled_biases: *const f32,
}

impl<D: Dot> Weights<D> for Staged<D> {
    const FOLD: Fold = D::FOLD;

    #[inline(always)]
    unsafe fn scaled_bias(&self, vector: usize) -> Float<D> {
        self.lanes.read_f32(self.scaled_biases.add(vector * D::Lanes::COUNT))
    }

    #[inline(always)]
    unsafe fn line(&self, vector: usize, line: usize) -> Int<D> {
        self.lanes.read(self.lines.add(line * PANEL_ROWS + vector * D::Lanes::COUNT).cast())
    }

    #[inline(always)]
    unsafe fn scale(&self, vector: usize, half: usize) -> Int<D> {
        self.lanes.read(self.scales.add(half * PANEL_ROWS + vector * D::Lanes::COUNT).cast())
    }
}

/// Unpacks `blocks` of `group` into `staging`.
///
/// # Safety
/// `group` must point at a packed group of `F` that has that many blocks.
#[inline(always)]
pub unsafe fn stage<F: Format, D: Dot>(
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
                if const { half == 0 && matches!(D::FOLD, Fold::Fuse) } {
                    let scaled_bias = lanes.mul(lanes.with_bits(scale), lanes.float(-BIAS));
                    lanes.write_f32(staging.scaled_biases[block].as_mut_ptr().add(row), scaled_bias);
                }
                if F::HAS_MINS {
                    lanes.write_f32(staging.mins[block][half].as_mut_ptr().add(row), F::min(rows, block, half));
                }
            });
            forget_memory();
        }
    });
    stage_factors::<F, _>(lanes, group, staging);
}

/// # Safety
/// `group` must point at a packed group of `F`.
#[inline(always)]
pub unsafe fn stage_factors<F: Format, L: Lanes>(lanes: L, group: *const u8, staging: &mut Staging) {
    for row in (0..PANEL_ROWS).step_by(L::COUNT) {
        let (factor, min_factor) = group_factors::<_, F>(Rows { lanes, group, row });
        lanes.write_f32(staging.factors.as_mut_ptr().add(row), factor);
        lanes.write_f32(staging.min_factors.as_mut_ptr().add(row), min_factor);
    }
}

/// Adds the staged group to `T` tokens' outputs, and returns `T`. Where the integer sums take all the registers, the
/// float sums live in `staging`, at the cost of a load and a store for every eight integer multiplies.
///
/// # Safety
/// `tile` must be valid for `T` tokens, and [`stage`] must have filled `staging` with its blocks, for `F` and `D`.
#[inline(always)]
pub unsafe fn run<F: Format, D: Dot, const R: usize, const T: usize>(
    dot: D,
    tile: Tile,
    staging: *mut Staging,
    ahead: &mut Lookahead,
) -> usize {
    let lanes = dot.lanes();
    let count = D::Lanes::COUNT;
    let sums = (&raw mut (*staging).sums).cast::<f32>();
    let mut row = 0;
    while row < PANEL_ROWS {
        let mut kept = [[lanes.float(0.0); R]; T];
        if const { !D::SUMS_IN_REGISTERS } {
            sums.write_bytes(0, T * R * count);
        }
        for block in 0..tile.blocks {
            forget_memory();
            ahead.step();
            let weights = Staged::<D> {
                lanes,
                lines: (&raw const (*staging).lines)
                    .cast::<f32>()
                    .add(block * const { lines::<D, F>() } * PANEL_ROWS + row),
                scales: (&raw const (*staging).scales).cast::<f32>().add(block * 2 * PANEL_ROWS + row),
                scaled_biases: (&raw const (*staging).scaled_biases).cast::<f32>().add(block * PANEL_ROWS + row),
            };
            let terms = dot.terms::<F, R, T>(&weights, tile.tokens, block);
            each_token!(t < T {
                let scale = lanes.float((*tile.tokens.add(t)).scales[block]);
                each_vector!(r < R {
                    if const { D::SUMS_IN_REGISTERS } {
                        kept[t][r] = lanes.settle(lanes.fma(terms[t][r], scale, kept[t][r]));
                    } else {
                        let sum = sums.add((t * R + r) * count);
                        lanes.write_f32(sum, lanes.fma(terms[t][r], scale, lanes.read_f32(sum)));
                    }
                });
            });
        }
        forget_memory();
        let min_sums = min_sums::<F, D, R, T>(lanes, tile, &*staging, row);
        each_vector!(r < R {
            let at = row + r * count;
            let factors = (
                lanes.read_f32((*staging).factors.as_ptr().add(at)),
                lanes.read_f32((*staging).min_factors.as_ptr().add(at)),
            );
            each_token!(t < T {
                let sum = if D::SUMS_IN_REGISTERS { kept[t][r] } else { lanes.read_f32(sums.add((t * R + r) * count)) };
                add_group::<_, F>(lanes, tile.out.add(t).cast::<f32>().add(at), factors, sum, min_sums[t][r]);
            });
        });
        row += R * count;
    }
    T
}

/// The group's sum of mins, for `R` registers from `row`. It has a loop of its own, when the registers are free.
///
/// # Safety
/// As for [`run`].
#[inline(always)]
unsafe fn min_sums<F: Format, D: Dot, const R: usize, const T: usize>(
    lanes: D::Lanes,
    tile: Tile,
    staging: &Staging,
    row: usize,
) -> [[Float<D>; R]; T] {
    let mut sums = [[lanes.float(0.0); R]; T];
    for block in 0..if F::HAS_MINS { tile.blocks } else { 0 } {
        forget_memory();
        unroll!(half in [0 1] below F::SCALES_IN_BLOCK, {
            let mins = staging.mins[block][half].as_ptr().add(row);
            each_token!(t < T {
                let sum = lanes.float(scaled_sum::<F>(&*tile.tokens.add(t), block, half));
                each_vector!(r < R {
                    sums[t][r] = lanes.fma(lanes.read_f32(mins.add(r * D::Lanes::COUNT)), sum, sums[t][r]);
                });
            });
        });
    }
    sums
}
