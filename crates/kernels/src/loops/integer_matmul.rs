//! Matvec and GEMM for quantised weights. Both fold floats as [`scalar`](crate::sets::scalar) specifies.
//!
//! `R` is the registers of rows that are worked on together; a panel takes `32 / (R * lanes)` such passes.

use super::ahead::{Ahead, Lookahead, Prefetching};
use super::dot::{Dot, tile_tokens};
use super::lanes::Lanes;
use super::packed_tile::{self, step_bytes};
use super::staged_tile::{self, Staging};
use super::tile::{Tile, blocks_in_group};
use crate::formats::{Blocks, Format, Room};
use crate::layout::{GROUP, GROUP_BLOCKS};
use crate::{PanelJob, PanelRow};

/// How far ahead a lone panel is fetched into L1. It must be over a group, within which reading is not in order.
const PREFETCH_BYTES: usize = 8192;
/// How far ahead a line is last asked for, where requests are repeated.
const LAST_REQUEST_BYTES: usize = 4096;

/// # Safety
/// As for a [`MatmulFn`](crate::MatmulFn) for decode.
#[inline(always)]
pub unsafe fn matvec<F: Format, D: Dot, const R: usize>(dot: D, job: &PanelJob, out: *mut PanelRow, _: &mut Staging) {
    stream::<F, D, R, 1>(dot, job, out);
}

/// # Safety
/// As for a [`MatmulFn`](crate::MatmulFn) for prefill.
#[inline(always)]
pub unsafe fn gemm<F: Format, D: Dot, const R: usize>(
    dot: D,
    job: &PanelJob,
    out: *mut PanelRow,
    staging: &mut Staging,
) {
    if job.tokens >= D::STAGED_FROM {
        for panel in 0..job.panels {
            sweep::<F, D, R>(dot, job, job.panel(panel), out.add(panel * job.tokens), staging);
        }
    } else if const { matches!(F::BLOCKS, Blocks::ShareBytes) || F::EXPANDS } {
        // With its blocks unrolled, a wider tile would outgrow the cache of decoded instructions. An expanded group has
        // little unpacking left to share, so a wider tile would not repay its time to compile.
        stream::<F, D, R, 2>(dot, job, out);
    } else if const { D::STAGED_FROM <= 4 } {
        stream::<F, D, R, 3>(dot, job, out);
    } else {
        stream::<F, D, R, 4>(dot, job, out);
    }
}

/// Reads the panels once, a group of each in turn, in tiles of up to `WIDEST` tokens that unpack in registers.
///
/// # Safety
/// As for [`matvec`] if `WIDEST` is 1, and otherwise as for [`gemm`].
#[inline(always)]
unsafe fn stream<F: Format, D: Dot, const R: usize, const WIDEST: usize>(dot: D, job: &PanelJob, out: *mut PanelRow) {
    let tokens = if WIDEST == 1 { 1 } else { job.tokens };
    let lead = match job.panels {
        _ if D::Lanes::PREFETCHING == Prefetching::OneStream => LAST_REQUEST_BYTES,
        1 => PREFETCH_BYTES,
        _ => F::GROUP_BYTES,
    };
    let mut room = Room::new();
    out.write_bytes(0, job.panels * tokens);
    for index in 0..job.depth.div_ceil(GROUP) {
        let blocks = blocks_in_group::<F>(job.depth, index * GROUP);
        let step = const { step_bytes::<F, D, R>() };
        let mut ahead = Ahead::in_panels(job, D::Lanes::PREFETCHING, index * F::GROUP_BYTES + lead, step);
        for panel in 0..job.panels {
            let (_, group) = room.fetch::<F, _>(dot.lanes(), job.panel(panel), index);
            let first = Tile { tokens: job.groups.add(index * job.group_stride), out: out.add(panel * tokens), blocks };
            let mut done = 0;
            while done < tokens {
                let (tile, left) = (first.after(done), tokens - done);
                // Five tokens go as three and two, so that no tile of one has to be compiled.
                done += if const { WIDEST >= 4 } && left >= 4 && left != 5 {
                    packed_tile::run::<F, D, R, 4>(dot, tile, group, ahead)
                } else if const { WIDEST >= 3 } && left >= 3 {
                    packed_tile::run::<F, D, R, 3>(dot, tile, group, ahead)
                } else if const { WIDEST >= 3 } || const { WIDEST == 2 } && left >= 2 {
                    // With tiles of three, a batch of several tokens never leaves one over.
                    packed_tile::run::<F, D, R, 2>(dot, tile, group, ahead)
                } else {
                    packed_tile::run::<F, D, R, 1>(dot, tile, group, ahead)
                };
            }
            ahead = ahead.after(blocks * (F::GROUP_BYTES / GROUP_BLOCKS));
        }
    }
}

/// What a GEMM prefetches while it works on `group`.
#[inline(always)]
pub fn lookahead<F: Format>(group: *const u8) -> Lookahead {
    Lookahead::of(group.wrapping_add(PREFETCH_BYTES.max(F::GROUP_BYTES)), F::GROUP_BYTES)
}

/// Unpacks one group of `panel` at a time into `staging`, and sweeps all the tokens over it.
///
/// # Safety
/// `panel` must be one of the panels of a valid `job`, and `out` must have a row for each token.
#[inline(always)]
unsafe fn sweep<F: Format, D: Dot, const R: usize>(
    dot: D,
    job: &PanelJob,
    panel: *const u8,
    out: *mut PanelRow,
    staging: &mut Staging,
) {
    let mut room = Room::new();
    out.write_bytes(0, job.tokens);
    for index in 0..job.depth.div_ceil(GROUP) {
        let (in_memory, group) = room.fetch::<F, _>(dot.lanes(), panel, index);
        let blocks = blocks_in_group::<F>(job.depth, index * GROUP);
        let mut ahead = lookahead::<F>(in_memory);
        staged_tile::stage::<F, D>(dot, group, blocks, staging, &mut ahead);
        let first = Tile { tokens: job.groups.add(index * job.group_stride), out, blocks };
        let mut done = 0;
        while done < job.tokens {
            let (tile, left) = (first.after(done), job.tokens - done);
            // Tiles of two and one take what the full tiles leave. Four tokens go as two and two, not three and one.
            done += if const { tile_tokens::<D, F>() == 8 } && left >= 8 {
                staged_tile::run::<F, D, R, 8>(dot, tile, staging, &mut ahead)
            } else if const { tile_tokens::<D, F>() == 6 } && left >= 6 {
                staged_tile::run::<F, D, R, 6>(dot, tile, staging, &mut ahead)
            } else if const { tile_tokens::<D, F>() == 4 } && left >= 4 {
                staged_tile::run::<F, D, R, 4>(dot, tile, staging, &mut ahead)
            } else if const { tile_tokens::<D, F>() == 3 } && left >= 3 && left != 4 {
                staged_tile::run::<F, D, R, 3>(dot, tile, staging, &mut ahead)
            } else if left >= 2 {
                staged_tile::run::<F, D, R, 2>(dot, tile, staging, &mut ahead)
            } else {
                staged_tile::run::<F, D, R, 1>(dot, tile, staging, &mut ahead)
            };
        }
        while ahead.step() {}
    }
}
