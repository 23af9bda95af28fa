//! A GEMM for a matrix unit such as AMX, whose registers each hold a small matrix.
//!
//! One instruction multiplies 16 tokens by 16 rows. The arithmetic scales each block on its own, so each block's product
//! is stored, and folded into floats by the vector unit, while the matrix unit makes the next ones. Two facts of Intel's
//! cores, timed on Emerald Rapids, shape the loops:
//!
//! - While the matrix unit is in use, only one port multiplies 512-bit floats, though another still adds. So the loop takes
//!   as long as its float multiplications do, and a sum becomes a float by an integer addition, not by a conversion.
//! - When a core runs two threads, each load of a register holds its thread up for some 20 cycles. So 16 tokens' whole
//!   group stays in four registers, and only weights are loaded for a product.

mod stage;
mod sweep;

use std::ops::Range;

pub use self::stage::STAGED_LINES;
pub use self::sweep::sweep;
use super::ahead::Lookahead;
use super::integer_matmul::lookahead;
use super::lanes::Lanes;
use super::staged_tile::Staging;
use super::tile::{Tile, blocks_in_group};
use crate::formats::{Format, Room};
use crate::layout::GROUP;
use crate::{PanelJob, PanelRow};

/// The tokens, and the rows of weights, in one product. It is also the rows of a register.
pub const SIDE: usize = 16;
/// The bytes in a register's row: 16 sums, 64 of a token's codes, or four codes of each of 16 rows of weights.
pub const ROW_BYTES: usize = 64;

// Consecutive products take turns in the registers of sums and of weights, so that they need not wait for each other.
const SUM_REGISTERS: Range<usize> = 0..2;
const TOKEN_REGISTERS: Range<usize> = 2..6;
const WEIGHT_REGISTERS: Range<usize> = 6..8;

/// The instructions of a matrix unit. Registers are named by numbers, which are constants once a caller is inlined.
///
/// # Safety
/// The host must have the unit, and this thread's eight registers must have [`SIDE`] rows of [`ROW_BYTES`]. Each of a
/// register's rows must be readable, or writable, at its multiple of `stride` from `at`.
pub trait MatrixUnit {
    /// Fills a register of tokens (2 to 5) or of weights (6 or 7).
    unsafe fn load(register: usize, at: *const u8, stride: usize);
    /// Registers of sums are 0 and 1.
    unsafe fn clear(sums: usize);
    /// Adds to `sums[t][r]` the products of the signed bytes `tokens[t][4 * q + i]` and `weights[q][4 * r + i]`.
    unsafe fn multiply(sums: usize, tokens: usize, weights: usize);
    unsafe fn store(sums: usize, at: *mut u8, stride: usize);
}

/// An entry around [`sweep`] that is not inlined. Once staged, types differ only in these three constants of their
/// [`Format`], so they share a few copies of it.
///
/// # Safety
/// As for [`sweep`].
pub trait Sweeps {
    type Unit: MatrixUnit;

    unsafe fn sweep<const HALVES: bool, const HAS_MINS: bool, const SHORT_SCALES: bool>(
        tile: Tile,
        count: usize,
        staging: &Staging,
        ahead: &mut Lookahead,
    );
}

/// # Safety
/// As for a [`MatmulFn`](crate::MatmulFn), with a multiple of [`SIDE`] tokens.
#[inline(always)]
pub unsafe fn gemm<F: Format, L: Lanes, S: Sweeps>(
    lanes: L,
    job: &PanelJob,
    out: *mut PanelRow,
    staging: &mut Staging,
) {
    let sweep = const {
        match (F::HALVES, F::HAS_MINS, F::SHORT_SCALES) {
            (false, false, true) => S::sweep::<false, false, true>,
            (false, true, true) => S::sweep::<false, true, true>,
            (true, false, true) => S::sweep::<true, false, true>,
            (true, true, true) => S::sweep::<true, true, true>,
            (false, false, false) => S::sweep::<false, false, false>,
            _ => panic!("no sweep is compiled for such a type"),
        }
    };
    let mut room = Room::new();
    out.write_bytes(0, job.panels * job.tokens);
    stage::write_padding(F::HALVES, staging);
    for panel in 0..job.panels {
        for index in 0..job.depth.div_ceil(GROUP) {
            let (in_memory, group) = room.fetch::<F, L>(lanes, job.panel(panel), index);
            let blocks = blocks_in_group::<F>(job.depth, index * GROUP);
            let mut ahead = lookahead::<F>(in_memory);
            stage::stage::<F, L, S::Unit>(lanes, group, blocks, staging, &mut ahead);
            let (tokens, out) = (job.groups.add(index * job.group_stride), out.add(panel * job.tokens));
            sweep(Tile { tokens, out, blocks }, job.tokens, staging, &mut ahead);
            while ahead.step() {}
        }
    }
}
