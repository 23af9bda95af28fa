//! Sweeps tokens over a staged group, a [`Square`] at a time, with the matrix unit a few products ahead of the fold.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::stage::Layout;
use super::{MatrixUnit, ROW_BYTES, SIDE, SUM_REGISTERS, TOKEN_REGISTERS, WEIGHT_REGISTERS};
use crate::layout::{CACHE_LINE, GROUP, GROUP_BLOCKS, PANEL_ROWS};
use crate::loops::ahead::{Lookahead, prefetch};
use crate::loops::dot::BIAS;
use crate::loops::lanes::{Lanes, forget_memory};
use crate::loops::staged_tile::Staging;
use crate::loops::tile::Tile;
use crate::{Group, PanelRow};

/// A product is stored when its register is next wanted.
const STORED_AFTER: usize = SUM_REGISTERS.end - SUM_REGISTERS.start;
/// How many products the matrix unit is ahead of the fold, which must not wait for a store.
const LEAD: usize = 5;
/// Stored products take turns in this many places. It divides the products of a square.
const PLACES: usize = 8;

/// What does not fit in registers, by token and row.
#[repr(C, align(64))]
struct Room {
    products: [[[i32; SIDE]; SIDE]; PLACES],
    min_sums: [[f32; SIDE]; SIDE],
}

/// Adds the staged group to the outputs of `count` tokens. `V` registers of `L` hold [`SIDE`] rows.
///
/// # Safety
/// `count` must be a multiple of [`SIDE`] and not zero, and `tile` valid for that many tokens. `staging` must hold the
/// tile's blocks, of a type with these constants, and their padding. The thread must be fit for `U`.
#[inline(always)]
pub unsafe fn sweep<
    U: MatrixUnit,
    L: Lanes,
    const V: usize,
    const HALVES: bool,
    const HAS_MINS: bool,
    const SHORT_SCALES: bool,
>(
    lanes: L,
    tile: Tile,
    count: usize,
    staging: &Staging,
    ahead: &mut Lookahead,
) {
    const { assert!(V * L::COUNT == SIDE && PANEL_ROWS == 2 * SIDE && LEAD < GROUP_BLOCKS) };
    let mut room = MaybeUninit::<Room>::uninit();
    let room = room.as_mut_ptr();
    let first = Square::<L, HALVES> { lanes, tile, row: 0, staging, room };
    unroll!(part in [0 1 2 3 4 5 6 7] below LEAD, {
        if const { part >= STORED_AFTER } {
            first.store::<U>(part.wrapping_sub(STORED_AFTER));
        }
        first.multiply::<U>(part);
    });

    for token in (0..count).step_by(SIDE) {
        let left = Square { tile: tile.after(token), ..first };
        let right = Square { row: SIDE, ..left };
        // After the last tokens, a few of their products are made again, in vain.
        let later = Square { tile: tile.after((token + SIDE).min(count - SIDE)), ..first };
        left.run::<U, V, HAS_MINS, SHORT_SCALES>(right, ahead);
        right.run::<U, V, HAS_MINS, SHORT_SCALES>(later, ahead);
    }
}

/// For each of a square's tokens.
macro_rules! each_of_side {
    ($index:ident $body:block) => { unroll!($index in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15] $body) };
}

/// 16 tokens by 16 rows, over one staged group.
#[derive(Clone, Copy)]
struct Square<'a, L, const HALVES: bool> {
    lanes: L,
    tile: Tile,
    row: usize,
    staging: &'a Staging,
    room: *mut Room,
}

/// # Safety
/// The `unsafe` methods need a square that [`sweep`] has made under its contract, and `L::COUNT` of its rows from
/// `column` on. What they read from the [`Room`] must have been written.
impl<'a, L: Lanes, const HALVES: bool> Square<'a, L, HALVES> {
    const PARTS_IN_BLOCK: usize = if HALVES { 2 } else { 1 };
    const PARTS: usize = GROUP_BLOCKS * Self::PARTS_IN_BLOCK;
    const LAYOUT: Layout = Layout::of(HALVES);

    /// Adds the square to the outputs. Its first [`LEAD`] products must have been started, and it starts those of `next`.
    #[inline(always)]
    unsafe fn run<U: MatrixUnit, const V: usize, const HAS_MINS: bool, const SHORT_SCALES: bool>(
        self,
        next: Self,
        ahead: &mut Lookahead,
    ) {
        let mut sums = [[self.lanes.float(0.0); SIDE]; V];
        unroll!(block in [0 1 2 3 4 5 6 7] {
            unroll!(half in [0 1] below Self::PARTS_IN_BLOCK, {
                self.advance::<U>(next, block * Self::PARTS_IN_BLOCK + half + LEAD);
                if block < self.tile.blocks {
                    for vector in 0..V {
                        self.fold::<SHORT_SCALES, { half }>(block, vector * L::COUNT, &mut sums[vector]);
                    }
                }
            });
            // Work that needs no product is spread among the blocks, to keep the matrix unit's instructions apart.
            for vector in 0..if HAS_MINS { V } else { 0 } {
                match self.tile.blocks {
                    GROUP_BLOCKS => self.sum_mins(GROUP_BLOCKS, 2 * block, vector * L::COUNT),
                    fewer => self.sum_mins(fewer, 2 * block, vector * L::COUNT),
                }
            }
            self.prefetch_later_token(block);
            if block.is_multiple_of(2) {
                ahead.step();
            }
        });
        for vector in 0..V {
            self.add_to_outputs::<HAS_MINS>(vector * L::COUNT, &sums[vector]);
        }
    }

    #[inline(always)]
    fn register(of: Range<usize>, turn: usize) -> usize {
        of.start + turn % (of.end - of.start)
    }

    /// Starts the product of `part`, which is of the `next` square if this has no such part, once its register is free.
    #[inline(always)]
    unsafe fn advance<U: MatrixUnit>(self, next: Self, part: usize) {
        self.store::<U>(part - STORED_AFTER);
        if part < Self::PARTS { self.multiply::<U>(part) } else { next.multiply::<U>(part - Self::PARTS) }
    }

    /// The parts that a short group lacks are multiplied too, from whatever is there, but are never folded.
    #[inline(always)]
    unsafe fn multiply<U: MatrixUnit>(self, part: usize) {
        let stretch = Self::LAYOUT.stretch(part);
        let tokens = Self::register(TOKEN_REGISTERS, stretch);
        let starts_stretch = part == 0 || Self::LAYOUT.stretch(part - 1) < stretch;
        if starts_stretch && self.row == 0 {
            let codes = (&raw const (*self.tile.tokens).codes).cast::<u8>();
            U::load(tokens, codes.add(stretch * ROW_BYTES), size_of::<Group>());
        }
        let (sums, weights) = (Self::register(SUM_REGISTERS, part), Self::register(WEIGHT_REGISTERS, part));
        let lines = self.staging.lines.as_ptr().add(Self::LAYOUT.first_line_of_product(part));
        U::load(weights, lines.cast::<f32>().add(self.row).cast(), size_of::<PanelRow>());
        U::clear(sums);
        U::multiply(sums, tokens, weights);
    }

    #[inline(always)]
    unsafe fn store<U: MatrixUnit>(self, part: usize) {
        let place = &raw mut (*self.room).products[part % PLACES];
        U::store(Self::register(SUM_REGISTERS, part), place.cast(), ROW_BYTES);
    }

    /// Scales the products of `block`, and adds them to the tokens' sums. With halves, each of two turns takes eight tokens.
    #[inline(always)]
    unsafe fn fold<const SHORT_SCALES: bool, const TURN: usize>(
        self,
        block: usize,
        column: usize,
        sums: &mut [L::Float; SIDE],
    ) {
        let (lanes, at) = (self.lanes, self.row + column);
        let [first_scale, second_scale] = &self.staging.scales[block];
        let (first_scale, second_scale) =
            (lanes.read_f32(first_scale.as_ptr().add(at)), lanes.read_f32(second_scale.as_ptr().add(at)));
        let scaled_bias = lanes.read_f32(self.staging.scaled_biases[block].as_ptr().add(at));
        each_of_side!(t {
            if const { t * Self::PARTS_IN_BLOCK / SIDE == TURN } {
                let first = self.biased_sum(block * Self::PARTS_IN_BLOCK, t, column);
                let mut term = if SHORT_SCALES {
                    lanes.fma(first, first_scale, scaled_bias)
                } else {
                    lanes.mul(lanes.sub(first, lanes.float(BIAS)), first_scale)
                };
                if HALVES {
                    let second = lanes.sub(self.biased_sum(2 * block + 1, t, column), lanes.float(BIAS));
                    term = lanes.fma(second, second_scale, term);
                }
                let scale = lanes.float((*self.tile.tokens.add(t)).scales[block]);
                sums[t] = lanes.settle(lanes.fma(term, scale, sums[t]));
            }
        });
        forget_memory();
    }

    /// A token's stored sums, as the floats that exceed them by [`BIAS`].
    #[inline(always)]
    unsafe fn biased_sum(self, part: usize, token: usize, column: usize) -> L::Float {
        let (lanes, sums) = (self.lanes, &raw const (*self.room).products[part % PLACES][token]);
        let sums = lanes.read(sums.cast::<i32>().add(column).cast());
        lanes.with_bits(lanes.add_int(sums, lanes.bits(lanes.float(BIAS))))
    }

    /// Writes the group's sums of mins for the token `first` and the next.
    #[inline(always)]
    unsafe fn sum_mins(self, blocks: usize, first: usize, column: usize) {
        let lanes = self.lanes;
        let mut sums = [lanes.float(0.0); 2];
        for block in 0..blocks.min(GROUP_BLOCKS) {
            unroll!(half in [0 1] below Self::PARTS_IN_BLOCK, {
                let min = lanes.read_f32(self.staging.mins[block][half].as_ptr().add(self.row + column));
                unroll!(t in [0 1] {
                    let token = &*self.tile.tokens.add(first + t);
                    let sum = if HALVES { token.half_scaled_sums[block][half] } else { token.scaled_sums[block] };
                    sums[t] = lanes.fma(min, lanes.float(sum), sums[t]);
                });
            });
        }
        unroll!(t in [0 1] {
            lanes.write_f32((&raw mut (*self.room).min_sums[first + t]).cast::<f32>().add(column), sums[t]);
        });
        forget_memory();
    }

    /// Asks for the codes and the scales of one of the next 16 tokens. Two squares' blocks cover them all.
    #[inline(always)]
    fn prefetch_later_token(self, block: usize) {
        let later = self.tile.after(SIDE + self.row / SIDE * GROUP_BLOCKS + block);
        for line in 0..=GROUP / CACHE_LINE {
            prefetch(later.tokens.cast::<u8>().wrapping_add(line * CACHE_LINE));
        }
    }

    /// Adds the group's sums, each row's under its factors, to the outputs.
    #[inline(always)]
    unsafe fn add_to_outputs<const HAS_MINS: bool>(self, column: usize, sums: &[L::Float; SIDE]) {
        let (lanes, at) = (self.lanes, self.row + column);
        let factor = lanes.read_f32(self.staging.factors.as_ptr().add(at));
        let min_factor = lanes.read_f32(self.staging.min_factors.as_ptr().add(at));
        each_of_side!(t {
            let out = self.tile.out.add(t).cast::<f32>().add(at);
            let mut total = lanes.fma(factor, sums[t], lanes.read_f32(out));
            if HAS_MINS {
                let min_sum = lanes.read_f32((&raw const (*self.room).min_sums[t]).cast::<f32>().add(column));
                total = lanes.fma(min_factor, min_sum, total);
            }
            lanes.write_f32(out, total);
        });
    }
}
