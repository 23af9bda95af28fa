//! The dot product of x86 without VNNI, at either width.
//!
//! `vpmaddubsw` adds two products into each 16-bit word, and the sums stay in 16 bits for as long as they provably fit,
//! which [`Cut`] works out. Then one `vpmaddwd` widens them and applies the integer scale.

use std::arch::x86_64::{__m128i, _mm_setr_epi32};

use crate::Group;
use crate::formats::{Format, Rows};
use crate::loops::dot::{Cut, Dot, Float, Int, Weights, cut};
use crate::loops::lanes::{Lanes, forget_memory};

/// Operations on the two 16-bit words of each lane. They wrap.
pub trait Words: Lanes {
    /// Unsigned `codes` times signed `activations`, with each two adjacent products added.
    fn pair_products(self, codes: Self::Int, activations: Self::Int) -> Self::Int;
    fn add_words(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn sub_words(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn mul_words(self, a: Self::Int, by: i16) -> Self::Int;
    /// Multiplies word by word, and adds each lane's two products in 32 bits.
    fn widen_words(self, a: Self::Int, scales: Self::Int) -> Self::Int;
    /// Reorders each 16 bytes.
    fn shuffle_bytes(self, a: Self::Int, order: __m128i) -> Self::Int;
    /// [`Lanes::settle`] for integers.
    fn pin(self, a: Self::Int) -> Self::Int;
}

/// Implements [`Dot`] by this module's functions, for lanes that have [`Words`].
macro_rules! narrow_dot {
    (
        $dot:ident, $isa:expr, $lanes:ident,
        tile_tokens: $whole:literal, with_halves: $halves:literal, with_large_codes: $large:literal $(, $($item:item)*)?
    ) => {
        impl Dot for $dot {
            const ISA: Isa = $isa;
            const TILE_TOKENS: [usize; 2] = [$whole, $halves];
            const NARROW_SUMS: bool = true;
            const TILE_TOKENS_WITH_LARGE_CODES: usize = $large;
            type Lanes = $lanes;

            $($($item)*)?

            #[inline(always)]
            fn lanes(self) -> $lanes {
                $lanes(())
            }

            #[inline(always)]
            unsafe fn line<F: $crate::formats::Format>(
                self,
                rows: $crate::formats::Rows<$lanes>,
                block: usize,
                line: usize,
            ) -> $crate::loops::dot::Int<Self> {
                super::narrow::line::<_, F>(rows, block, line)
            }

            #[inline(always)]
            unsafe fn scale<F: $crate::formats::Format>(
                self,
                rows: $crate::formats::Rows<$lanes>,
                block: usize,
                half: usize,
            ) -> $crate::loops::dot::Int<Self> {
                super::narrow::scale::<_, F>(rows, block, half)
            }

            #[inline(always)]
            unsafe fn terms<F: $crate::formats::Format, const R: usize, const T: usize>(
                self,
                weights: &impl $crate::loops::dot::Weights<Self>,
                tokens: *const $crate::Group,
                block: usize,
            ) -> [[$crate::loops::dot::Float<Self>; R]; T] {
                super::narrow::terms::<Self, F, R, T>(self, weights, tokens, block)
            }
        }
    };
}

/// A register of codes, or of one nibble of each if the type is cut so.
///
/// # Safety
/// As for [`Dot::line`].
#[inline(always)]
pub unsafe fn line<L: Lanes, F: Format>(rows: Rows<L>, block: usize, line: usize) -> L::Int {
    if const { !matches!(cut::<F>(), Cut::Nibbles) } {
        return F::codes(rows, block, line);
    }
    let (lanes, fields) = (rows.lanes, F::fields(rows, block, line % 8));
    if const { F::TABLE.is_some() } {
        lanes.look_up(&const { [nibble_table(F::TABLE, 0), nibble_table(F::TABLE, 4)] }[line / 8], fields)
    } else {
        lanes.and(lanes.shift_right(fields, line / 8 * 4), lanes.int(0x0f0f_0f0f))
    }
}

const fn nibble_table(table: Option<[u8; 16]>, shift: u8) -> [u8; 16] {
    let Some(mut table) = table else { return [0; 16] };
    let mut i = 0;
    while i < 16 {
        table[i] = table[i] >> shift & 15;
        i += 1;
    }
    table
}

/// With two levels, the integer scale in both words of each lane. With one, the bits of the float.
///
/// # Safety
/// As for [`Dot::scale`].
#[inline(always)]
pub unsafe fn scale<L: Words, F: Format>(rows: Rows<L>, block: usize, half: usize) -> L::Int {
    if F::TWO_LEVELS {
        let low_words = _mm_setr_epi32(0x0100_0100, 0x0504_0504, 0x0908_0908, 0x0d0c_0d0c);
        rows.lanes.shuffle_bytes(F::scale(rows, block, half), low_words)
    } else {
        rows.lanes.bits(F::float_scale(rows, block, half))
    }
}

/// # Safety
/// As for [`Dot::terms`].
#[inline(always)]
pub unsafe fn terms<D: Dot<Lanes: Words>, F: Format, const R: usize, const T: usize>(
    dot: D,
    weights: &impl Weights<D>,
    tokens: *const Group,
    block: usize,
) -> [[Float<D>; R]; T] {
    let lanes = dot.lanes();
    let (mut totals, mut terms) = ([[lanes.int(0); R]; T], [[lanes.float(0.0); R]; T]);
    unroll!(part in [0 1 2 3] below planes::<F>() * spans::<F>(), {
        let (plane, span) = const { (part / spans::<F>(), part % spans::<F>()) };
        // Of two planes, the high one carries the offset.
        let offset = if const { planes::<F>() == 2 } { F::OFFSET / 16 * plane as i32 } else { F::OFFSET };
        let sums = if const { spans::<F>() == 4 } {
            narrow_sums::<D, R, T, 2>(lanes, weights, tokens, block, 2 * span, offset)
        } else if const { spans::<F>() == 2 } {
            narrow_sums::<D, R, T, 4>(lanes, weights, tokens, block, 8 * plane + 4 * span, offset)
        } else {
            narrow_sums::<D, R, T, 8>(lanes, weights, tokens, block, 8 * plane, offset)
        };
        each_vector!(r < R {
            let half = if F::HALVES { 2 * span / spans::<F>() } else { 0 };
            let mut scale = if F::TWO_LEVELS { weights.scale(r, half) } else { lanes.int(0x0001_0001) };
            if plane == 1 {
                scale = lanes.mul_words(scale, 16);
            }
            each_token!(t < T {
                let widened = lanes.widen_words(sums[t][r], scale);
                if const { F::HALVES && !F::TWO_LEVELS } {
                    // Each half has a float scale of its own, whose product with the half's sum is exact.
                    terms[t][r] = lanes.fma(lanes.convert(widened), lanes.with_bits(weights.scale(r, half)), terms[t][r]);
                } else {
                    totals[t][r] = lanes.pin(lanes.add_int(totals[t][r], widened));
                }
            });
        });
        forget_memory();
    });
    if const { F::HALVES && !F::TWO_LEVELS } {
        return terms;
    }
    each_vector!(r < R {
        each_token!(t < T {
            terms[t][r] = lanes.convert(totals[t][r]);
            if !F::TWO_LEVELS {
                terms[t][r] = lanes.mul(terms[t][r], lanes.with_bits(weights.scale(r, 0)));
            }
        });
    });
    terms
}

/// The planes of nibbles that codes are cut into; one if they are whole.
const fn planes<F: Format>() -> usize {
    if matches!(cut::<F>(), Cut::Nibbles) { 2 } else { 1 }
}

/// The runs of a block's values that are summed apart.
const fn spans<F: Format>() -> usize {
    match cut::<F>() {
        Cut::Quarters => 4,
        Cut::Halves => 2,
        Cut::Whole | Cut::Nibbles => F::SCALES_IN_BLOCK,
    }
}

/// 16-bit sums over `QUADS` lines from `first_line`, for codes that carry `offset`.
///
/// # Safety
/// As for [`Dot::terms`].
#[inline(always)]
unsafe fn narrow_sums<D: Dot<Lanes: Words>, const R: usize, const T: usize, const QUADS: usize>(
    lanes: D::Lanes,
    weights: &impl Weights<D>,
    tokens: *const Group,
    block: usize,
    first_line: usize,
    offset: i32,
) -> [[Int<D>; R]; T] {
    let mut sums = [[lanes.int(0); R]; T];
    unroll!(step in [0 1 2 3 4 5 6 7] below QUADS, {
        let mut lines = [lanes.int(0); R];
        each_token!(t < T {
            let token = &*tokens.add(t);
            if const { step == 0 && QUADS == 2 } {
                sums[t] = [lanes.int(token.quarter_offset_sums[block][first_line / 2].as_ptr().cast::<i32>().read()); R];
            } else if const { step == 0 } && offset != 0 {
                let pair = match QUADS {
                    8 => &token.pair_sums[block],
                    _ => &token.half_pair_sums[block][first_line % 8 / 4],
                };
                let pair = lanes.int(pair.as_ptr().cast::<i32>().read());
                sums[t] = [lanes.pin(lanes.mul_words(pair, offset as i16)); R];
            }
            let quad = lanes.int(token.codes[block].as_ptr().cast::<i32>().add((first_line + step) % 8).read());
            each_vector!(r < R {
                if const { t == 0 } {
                    lines[r] = weights.line(r, first_line + step);
                }
                let products = lanes.pair_products(lines[r], quad);
                // The first step subtracts what the offset will add.
                sums[t][r] = lanes.pin(match step {
                    0 => lanes.sub_words(products, sums[t][r]),
                    _ => lanes.add_words(products, sums[t][r]),
                });
            });
        });
    });
    sums
}
