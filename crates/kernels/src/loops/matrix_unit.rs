//! A GEMM for a matrix unit such as AMX, whose registers each hold a small matrix.
//!
//! One instruction multiplies a block of 16 tokens by the same block of 16 rows. The arithmetic scales each block on its
//! own, so each such product is stored, and folded into floats by the vector unit. The two units work side by side:
//! while the vectors fold one [`Square`] of tokens and rows, the matrix unit makes the products of the next.
//!
//! Weights are staged as signed bytes. After that a type differs only in having halves or mins, so all types share four
//! copies of [`sweep`].

use std::mem::MaybeUninit;
use std::ops::Range;

use super::ahead::Lookahead;
use super::integer_matmul::lookahead;
use super::lanes::{Lanes, forget_memory};
use super::staged_tile::{Staging, stage_factors};
use super::tile::{Tile, blocks_in_group};
use crate::formats::{Format, Rows};
use crate::layout::{BLOCK, GROUP, GROUP_BLOCKS, PANEL_ROWS};
use crate::{Group, PanelJob, PanelRow};

/// The tokens, and the rows of weights, in one product. It is all that a register has room for.
pub const SIDE: usize = 16;
const QUADS: usize = BLOCK / 4;

// The registers are not renamed, so consecutive blocks take turns in them, and need not wait for each other.
pub const SUM_REGISTERS: Range<usize> = 0..4;
pub const TOKEN_REGISTERS: Range<usize> = 4..6;
pub const WEIGHT_REGISTERS: Range<usize> = 6..8;

/// The rows of each register, and the bytes in a row.
pub const SHAPES: [(usize, usize); 8] = {
    let (sums, tokens, weights) = ((SIDE, 4 * SIDE), (SIDE, BLOCK), (QUADS, 4 * SIDE));
    [sums, sums, sums, sums, tokens, tokens, weights, weights]
};

/// The instructions of a matrix unit. Registers are named by numbers, which are constants once a caller is inlined.
///
/// # Safety
/// The host must have the unit, and this thread's registers must have the [`SHAPES`]. Each of a register's rows must be
/// readable, or writable, at its multiple of `stride` from `at`.
pub trait MatrixUnit {
    /// Fills one of the [`TOKEN_REGISTERS`] or [`WEIGHT_REGISTERS`].
    unsafe fn load(register: usize, at: *const u8, stride: usize);
    unsafe fn clear(sums: usize);
    /// Adds to `sums[t][r]` the products of the signed bytes `tokens[t][4 * q + i]` and `weights[q][4 * r + i]`.
    unsafe fn multiply(sums: usize, tokens: usize, weights: usize);
    unsafe fn store(sums: usize, at: *mut u8, stride: usize);
}

/// An entry around [`sweep`], under its contract.
pub type Sweep = unsafe fn(Tile, usize, &Staging, &mut Lookahead);
/// By whether a type has halves, and then by whether it has mins.
pub type Sweeps = [[Sweep; 2]; 2];

/// # Safety
/// As for a [`MatmulFn`](crate::MatmulFn), with at least [`SIDE`] tokens.
#[inline(always)]
pub unsafe fn gemm<F: Format, L: Lanes>(
    lanes: L,
    sweeps: Sweeps,
    job: &PanelJob,
    out: *mut PanelRow,
    staging: &mut Staging,
) {
    let sweep = sweeps[F::HALVES as usize][F::HAS_MINS as usize];
    out.write_bytes(0, job.panels * job.tokens);
    for panel in 0..job.panels {
        for index in 0..job.depth.div_ceil(GROUP) {
            let group = job.panel(panel).add(index * F::GROUP_BYTES);
            let blocks = blocks_in_group::<F>(job.depth, index * GROUP);
            let mut ahead = lookahead::<F>(group);
            stage::<F, L>(lanes, group, blocks, staging, &mut ahead);
            let (tokens, out) = (job.groups.add(index * job.group_stride), out.add(panel * job.tokens));
            sweep(Tile { tokens, out, blocks }, job.tokens, staging, &mut ahead);
            while ahead.step() {}
        }
    }
}

/// The first staged line of the weights that one product takes.
///
/// A product always spans a whole block. So where halves have their own scales, a block is staged as its first half, as
/// many lines of zeros, and its second half, and each of its two products takes one half and the zeros.
const fn first_line(halves: bool, block: usize, half: usize) -> usize {
    if halves { (3 * block + half) * QUADS / 2 } else { block * QUADS }
}

/// Unpacks `blocks` of `group` into `staging`.
///
/// # Safety
/// `group` must point at a packed group of `F` that has that many blocks.
#[inline(always)]
unsafe fn stage<F: Format, L: Lanes>(
    lanes: L,
    group: *const u8,
    blocks: usize,
    staging: &mut Staging,
    ahead: &mut Lookahead,
) {
    each_block!(F, block < blocks {
        ahead.step();
        for vector in 0..PANEL_ROWS / L::COUNT {
            let rows = Rows { lanes, group, row: vector * L::COUNT };
            let out = staging.lines.as_mut_ptr().add(first_line(F::HALVES, block, 0)).cast::<f32>().add(rows.row);
            unroll!(quad in [0 1 2 3 4 5 6 7] {
                let mut line = quad;
                if const { F::HALVES && quad >= QUADS / 2 } {
                    lanes.write(out.add(line * PANEL_ROWS).cast(), lanes.int(0));
                    line += QUADS / 2;
                }
                lanes.write(out.add(line * PANEL_ROWS).cast(), signed::<F, L>(lanes, F::codes(rows, block, quad)));
            });
            unroll!(half in [0 1] below F::SCALES_IN_BLOCK, {
                let scale = F::float_scale(rows, block, half);
                lanes.write_f32((&raw mut staging.scales[block][half]).cast::<f32>().add(rows.row), scale);
                if F::HAS_MINS {
                    let min = F::min(rows, block, half);
                    lanes.write_f32((&raw mut staging.mins[block][half]).cast::<f32>().add(rows.row), min);
                }
            });
            forget_memory();
        }
    });
    stage_factors::<F, L>(lanes, group, staging);
}

/// Takes the type's offset from each byte. With an offset of 128 instead, no byte carries into the next, and flipping
/// its top bit then makes it signed.
#[inline(always)]
fn signed<F: Format, L: Lanes>(lanes: L, codes: L::Int) -> L::Int {
    let each_byte = |byte: i32| i32::from_ne_bytes([byte as u8; 4]);
    match F::OFFSET {
        0 => codes,
        own => lanes.xor(lanes.add_int(codes, lanes.int(each_byte(128 - own))), lanes.int(each_byte(128))),
    }
}

/// Adds the staged group to the outputs of `count` tokens.
///
/// # Safety
/// `count` must be at least [`SIDE`], and `tile` valid for that many tokens. `staging` must hold the tile's blocks, of a
/// type with these `HALVES` and `MINS`. The thread must be fit for `U`.
#[inline(always)]
pub unsafe fn sweep<U: MatrixUnit, L: Lanes, const HALVES: bool, const MINS: bool>(
    lanes: L,
    tile: Tile,
    count: usize,
    staging: &Staging,
    ahead: &mut Lookahead,
) {
    let mut room = MaybeUninit::<Products>::uninit();
    let products = room.as_mut_ptr();
    let squares = count.div_ceil(SIDE) * SQUARES_IN_PANEL;

    // The first square's products have no fold to hide behind.
    let first = Square::<HALVES>::at(0, tile, count, staging);
    first.multiply::<U>(0);
    unroll!(block in [0 1 2 3 4 5 6 7] {
        first.multiply::<U>(block + 1);
        first.store::<U>(block, products);
    });

    for index in 0..squares {
        let (square, next) = (Square::<HALVES>::at(index, tile, count, staging), index + 1);
        // With 16 lanes there is one turn. With fewer, the products must stay until the last has folded them.
        for vector in 0..SIDE / L::COUNT {
            let goes_on = next < squares && vector + 1 == SIDE / L::COUNT;
            let next = Square::<HALVES>::at(next, tile, count, staging).only_if(goes_on);
            let column = vector * L::COUNT;
            let mut sums = [lanes.float(0.0); SIDE];
            next.multiply::<U>(0);
            unroll!(block in [0 1 2 3 4 5 6 7] {
                if block < tile.blocks {
                    // A block is multiplied one step before it is stored, in the room that the fold has just freed.
                    next.multiply::<U>(block + 1);
                    square.fold(lanes, block, products, column, &mut sums);
                    next.store::<U>(block, products);
                    ahead.step();
                }
            });
            square.add_to_outputs(lanes, &staging.factors, column, &sums);
            if MINS {
                square.add_to_outputs(lanes, &staging.min_factors, column, &square.min_sums(lanes, column));
            }
        }
    }
}

const SQUARES_IN_PANEL: usize = PANEL_ROWS / SIDE;

/// A square's integer sums, by half, block, token and row.
#[repr(C, align(64))]
struct Products([[[[i32; SIDE]; SIDE]; GROUP_BLOCKS]; 2]);

/// For each of a square's tokens.
macro_rules! each_of_side {
    ($index:ident $body:block) => { unroll!($index in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15] $body) };
}

/// 16 tokens by 16 rows, over one staged group.
#[derive(Clone, Copy)]
struct Square<'a, const HALVES: bool> {
    tile: Tile,
    /// How many of the first tokens belong to an earlier square too. The last square of a batch ends with the batch,
    /// rather than read past it.
    repeated: usize,
    row: usize,
    staging: &'a Staging,
}

/// # Safety
/// The `unsafe` methods need a square that [`sweep`] has made under its contract, and `L::COUNT` of its rows from
/// `column` on. A block's products must have been stored before they are folded.
impl<'a, const HALVES: bool> Square<'a, HALVES> {
    const PARTS: usize = if HALVES { 2 } else { 1 };

    /// Squares go across the panel, and then on to the next of the `count` tokens.
    #[inline(always)]
    fn at(index: usize, first: Tile, count: usize, staging: &'a Staging) -> Self {
        let new_token = index / SQUARES_IN_PANEL * SIDE;
        let token = new_token.min(count - SIDE);
        Self { tile: first.after(token), repeated: new_token - token, row: index % SQUARES_IN_PANEL * SIDE, staging }
    }

    /// The square, or one with no blocks to multiply or store.
    #[inline(always)]
    fn only_if(self, wanted: bool) -> Self {
        Self { tile: Tile { blocks: if wanted { self.tile.blocks } else { 0 }, ..self.tile }, ..self }
    }

    #[inline(always)]
    fn register(of: Range<usize>, turn: usize) -> usize {
        of.start + turn % (of.end - of.start)
    }

    /// Starts the products of `block`, if the square has it.
    #[inline(always)]
    unsafe fn multiply<U: MatrixUnit>(self, block: usize) {
        if block >= GROUP_BLOCKS || block >= self.tile.blocks {
            return;
        }
        let tokens = Self::register(TOKEN_REGISTERS, block);
        U::load(tokens, (&raw const (*self.tile.tokens).codes[block]).cast(), size_of::<Group>());
        unroll!(half in [0 1] below Self::PARTS, {
            let turn = block * Self::PARTS + half;
            let (sums, weights) = (Self::register(SUM_REGISTERS, turn), Self::register(WEIGHT_REGISTERS, turn));
            let lines = self.staging.lines.as_ptr().add(first_line(HALVES, block, half));
            U::load(weights, lines.cast::<f32>().add(self.row).cast(), size_of::<PanelRow>());
            U::clear(sums);
            U::multiply(sums, tokens, weights);
        });
    }

    /// Stores the products of `block`, if the square has it.
    #[inline(always)]
    unsafe fn store<U: MatrixUnit>(self, block: usize, products: *mut Products) {
        if block < self.tile.blocks {
            unroll!(half in [0 1] below Self::PARTS, {
                let sums = Self::register(SUM_REGISTERS, block * Self::PARTS + half);
                U::store(sums, (&raw mut (*products).0[half][block]).cast(), size_of::<[i32; SIDE]>());
            });
        }
    }

    /// Scales the products of `block`, and adds them to each token's sum.
    #[inline(always)]
    unsafe fn fold<L: Lanes>(
        self,
        lanes: L,
        block: usize,
        products: *const Products,
        column: usize,
        sums: &mut [L::Float; SIDE],
    ) {
        let mut scales = [lanes.float(0.0); 2];
        unroll!(half in [0 1] below Self::PARTS, {
            scales[half] = lanes.read_f32(self.staging.scales[block][half].as_ptr().add(self.row + column));
        });
        each_of_side!(t {
            let mut term = lanes.float(0.0);
            unroll!(half in [0 1] below Self::PARTS, {
                let at = (&raw const (*products).0[half][block][t]).cast::<i32>().add(column);
                let sum = lanes.convert(lanes.read(at.cast()));
                term = if half == 0 { lanes.mul(sum, scales[0]) } else { lanes.fma(sum, scales[1], term) };
            });
            let scale = lanes.float((*self.tile.tokens.add(t)).scales[block]);
            sums[t] = lanes.settle(lanes.fma(term, scale, sums[t]));
        });
        forget_memory();
    }

    #[inline(always)]
    unsafe fn min_sums<L: Lanes>(self, lanes: L, column: usize) -> [L::Float; SIDE] {
        let mut sums = [lanes.float(0.0); SIDE];
        for block in 0..self.tile.blocks.min(GROUP_BLOCKS) {
            unroll!(half in [0 1] below Self::PARTS, {
                let min = lanes.read_f32(self.staging.mins[block][half].as_ptr().add(self.row + column));
                each_of_side!(t {
                    let token = &*self.tile.tokens.add(t);
                    let sum = if HALVES { token.half_scaled_sums[block][half] } else { token.scaled_sums[block] };
                    sums[t] = lanes.fma(min, lanes.float(sum), sums[t]);
                });
            });
            forget_memory();
        }
        sums
    }

    /// Adds `sums`, each row's under its factor, to the outputs of the tokens that are not repeated.
    #[inline(always)]
    unsafe fn add_to_outputs<L: Lanes>(self, lanes: L, factors: &PanelRow, column: usize, sums: &[L::Float; SIDE]) {
        let factor = lanes.read_f32(factors.as_ptr().add(self.row + column));
        each_of_side!(t {
            if self.repeated < t + 1 {
                let total = self.tile.out.add(t).cast::<f32>().add(self.row + column);
                lanes.write_f32(total, lanes.fma(factor, sums[t], lanes.read_f32(total)));
            }
        });
    }
}
