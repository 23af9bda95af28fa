//! The integer dot product of one block, which is the one loop that instruction sets do not share.

use super::lanes::{Lanes, forget_memory};
use crate::Isa;
use crate::formats::{Format, Rows};
use crate::group::Group;
use crate::layout::{BLOCK_OFFSET, HALF_OFFSET};

pub type Int<D> = <<D as Dot>::Lanes as Lanes>::Int;
pub type Float<D> = <<D as Dot>::Lanes as Lanes>::Float;

/// One block of `R` registers of rows, in the form that a [`Dot`] asks for: packed for a matvec, staged for a GEMM.
///
/// # Safety
/// `vector` must be below `R`, `line` below [`lines`], and `half` below [`Format::SCALES_IN_BLOCK`].
pub trait Weights<D: Dot> {
    unsafe fn line(&self, vector: usize, line: usize) -> Int<D>;
    unsafe fn scale(&self, vector: usize, half: usize) -> Int<D>;
}

/// A way to multiply codes. A value of the implementing type is proof that the CPU has the instructions.
///
/// # Safety
/// `line` and `scale` have the contract of [`Format`]'s methods. For `terms`, `tokens` must point at `T` groups, and
/// `weights` must be those of `block`, made by this `Dot` for `F`.
pub trait Dot: Copy {
    const ISA: Isa;
    type Lanes: Lanes;

    fn lanes(self) -> Self::Lanes;

    /// The tokens in a register tile (at most 8): where a block is summed whole, and where it is summed in two parts,
    /// the first of which must then be kept in registers too.
    const TILE_TOKENS: [usize; 2];
    /// The fewest tokens that repay staging a group. Fewer take it packed.
    const STAGED_FROM: usize = 4;
    /// Whether the registers have room for a tile's float sums as well.
    const SUMS_IN_REGISTERS: bool = false;
    /// Whether sums are 16 bits wide, which cuts blocks as [`Cut`] says.
    const NARROW_SUMS: bool = false;
    /// The tokens in a register tile where narrow sums cut a block into planes.
    const TILE_TOKENS_WITH_NIBBLES: usize = 2;

    #[inline(always)]
    unsafe fn line<F: Format>(self, rows: Rows<Self::Lanes>, block: usize, line: usize) -> Int<Self> {
        F::codes(rows, block, line)
    }

    #[inline(always)]
    unsafe fn scale<F: Format>(self, rows: Rows<Self::Lanes>, block: usize, half: usize) -> Int<Self> {
        self.lanes().bits(F::float_scale(rows, block, half))
    }

    /// For `T` consecutive tokens, the block's integer sum times its [`Format::float_scale`].
    unsafe fn terms<F: Format, const R: usize, const T: usize>(
        self,
        weights: &impl Weights<Self>,
        tokens: *const Group,
        block: usize,
    ) -> [[Float<Self>; R]; T];
}

/// How a block is cut so that each 16-bit sum of pairs of products is within ±32,512. The additions wrap, and each lane
/// starts at minus the codes' offset times its own activations, so only the final, centred value has to fit.
pub enum Cut {
    /// 16 products of magnitude at most 16 × 127.
    Whole,
    /// 8 products of magnitude at most 32 × 127.
    Halves,
    /// 8-bit codes, as a plane of low nibbles (lines 0 to 7) and one of high nibbles (lines 8 to 15).
    Nibbles,
}

pub const fn cut<F: Format>() -> Cut {
    match F::LARGEST {
        ..=16 if !F::HALVES => Cut::Whole,
        ..=32 => Cut::Halves,
        _ => Cut::Nibbles,
    }
}

pub const fn tile_tokens<D: Dot, F: Format>() -> usize {
    match cut::<F>() {
        Cut::Nibbles if D::NARROW_SUMS => D::TILE_TOKENS_WITH_NIBBLES,
        Cut::Halves if D::NARROW_SUMS => D::TILE_TOKENS[1],
        _ => D::TILE_TOKENS[F::HALVES as usize],
    }
}

/// Registers of codes for one block of one register of rows.
pub const fn lines<D: Dot, F: Format>() -> usize {
    if D::NARROW_SUMS && matches!(cut::<F>(), Cut::Nibbles) { 16 } else { 8 }
}

/// Instructions that add four products to each lane.
///
/// # Safety
/// A `Half` must be made from 16 readable codes, and used only while they live. `quad` must be below 4.
pub trait QuadDot: Dot {
    type Sum: Copy;
    /// One token's 16 codes.
    type Half: Copy;

    /// A sum that has no products yet. `correction` cancels the offset of codes that are multiplied as unsigned.
    unsafe fn start(self, correction: Int<Self>) -> Self::Sum;
    unsafe fn half(self, codes: *const i8) -> Self::Half;
    unsafe fn add_quad<F: Format>(self, sum: Self::Sum, line: Int<Self>, half: Self::Half, quad: usize) -> Self::Sum;
    unsafe fn finish<F: Format>(self, sum: Self::Sum) -> Int<Self>;
}

/// [`Dot::terms`] for a [`QuadDot`]. With two levels each product and the sum of both are below 2^24, so doing them
/// in floats is exact.
///
/// # Safety
/// As for [`Dot::terms`].
#[inline(always)]
pub unsafe fn quad_terms<D: QuadDot, F: Format, const R: usize, const T: usize>(
    dot: D,
    weights: &impl Weights<D>,
    tokens: *const Group,
    block: usize,
) -> [[Float<D>; R]; T] {
    let lanes = dot.lanes();
    let mut terms = [[lanes.float(0.0); R]; T];
    let mut sums = [[dot.start(lanes.int(0)); R]; T];
    unroll!(half in [0 1] {
        let mut halves = [dot.half((*tokens).codes[block].as_ptr()); T];
        each_token!(t < T {
            let token = &*tokens.add(t);
            halves[t] = dot.half(token.codes[block].as_ptr().add(16 * half));
            if F::HALVES || half == 0 {
                sums[t] = [dot.start(correction::<_, F>(lanes, token, block, half)); R];
            }
        });
        unroll!(quad in [0 1 2 3] {
            let mut lines = [lanes.int(0); R];
            each_vector!(r < R {
                lines[r] = weights.line(r, 4 * half + quad);
            });
            each_token!(t < T {
                each_vector!(r < R {
                    sums[t][r] = dot.add_quad::<F>(sums[t][r], lines[r], halves[t], quad);
                });
            });
        });
        if F::HALVES || half == 1 {
            each_vector!(r < R {
                let scale = lanes.with_bits(weights.scale(r, if F::HALVES { half } else { 0 }));
                each_token!(t < T {
                    terms[t][r] = scaled::<_, F>(lanes, dot.finish::<F>(sums[t][r]), scale, half, terms[t][r]);
                });
            });
            forget_memory();
        }
    });
    terms
}

/// Minus the codes' offset times the sum of the activations in a block, or in its half. The commonest types find it
/// ready-made, which spares the multipliers an instruction.
#[inline(always)]
fn correction<L: Lanes, F: Format>(lanes: L, token: &Group, block: usize, half: usize) -> L::Int {
    let (sum, offset) = match F::HALVES {
        true => (token.half_offset_sums[block][half], HALF_OFFSET),
        false => (token.offset_sums[block], BLOCK_OFFSET),
    };
    match F::OFFSET {
        0 => lanes.int(0),
        own => lanes.shift_right_signed(lanes.int(sum), (offset / own).ilog2() as usize),
    }
}

/// The term so far, once the integer `sum` that ends with `half` is counted.
#[inline(always)]
pub fn scaled<L: Lanes, F: Format>(lanes: L, sum: L::Int, scale: L::Float, half: usize, first: L::Float) -> L::Float {
    let sum = lanes.convert(sum);
    match (F::HALVES, half) {
        (false, _) => lanes.mul(sum, scale),
        (true, 0) => lanes.settle(lanes.mul(sum, scale)),
        (true, _) => lanes.fma(sum, scale, first),
    }
}
