//! The integer dot product of one block, which is the one loop that instruction sets do not share.

use super::lanes::{Lanes, forget_memory};
use crate::Isa;
use crate::formats::{Format, Rows};
use crate::group::Group;
use crate::layout::{BLOCK_OFFSET, HALF_OFFSET, QUARTER_OFFSET};

pub type Int<D> = <<D as Dot>::Lanes as Lanes>::Int;
pub type Float<D> = <<D as Dot>::Lanes as Lanes>::Float;

/// One block of `R` registers of rows, in the form that a [`Dot`] asks for: packed for a matvec, staged for a GEMM.
///
/// # Safety
/// `vector` must be below `R`, `line` below [`lines`], and `half` below [`Format::SCALES_IN_BLOCK`].
pub trait Weights<D: Dot> {
    unsafe fn line(&self, vector: usize, line: usize) -> Int<D>;
    unsafe fn scale(&self, vector: usize, half: usize) -> Int<D>;

    /// How the block's sums become terms.
    const FOLD: Fold = Fold::Convert;

    /// Minus [`BIAS`] times the block's first scale, for [`Fold::Fuse`].
    unsafe fn scaled_bias(&self, _vector: usize) -> Float<D> {
        unreachable!("only staged weights take that fold")
    }
}

/// A float whose last bit is worth 1, with room on either side of it for any block's sum.
pub const BIAS: f32 = super::math::ROUNDER;

/// How a block's integer sum becomes its term, `sum * scale` rounded once. All give the same bits.
///
/// A conversion takes the multipliers' ports on Intel, and twice over on Neoverse. It can be done without: a sum that
/// starts at the bits of [`BIAS`] reads as the float `BIAS + sum`.
#[derive(Clone, Copy)]
#[allow(dead_code, reason = "each architecture takes only some")]
pub enum Fold {
    /// A conversion and a multiply.
    Convert,
    /// `(that - BIAS) * scale`, for where a multiply-add overwrites its addend, which would cost `Fuse` a copy.
    Subtract,
    /// `fma(that, scale, -BIAS * scale)`. `BIAS` has two significant bits, so its product with a short scale is exact.
    Fuse,
}

impl Fold {
    /// The fold of the sum that ends with `half`. A second half cannot be fused, since its addend is the first's term.
    #[inline(always)]
    const fn of_half<F: Format>(self, half: usize) -> Self {
        match self {
            Self::Fuse if !F::SHORT_SCALES || F::HALVES && half == 1 => Self::Convert,
            fold => fold,
        }
    }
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
    /// The fold of staged tiles. Packed ones convert, since they have few tokens to share the bias among.
    const FOLD: Fold = Fold::Convert;
    /// Whether sums are 16 bits wide, which cuts blocks as [`Cut`] says.
    const NARROW_SUMS: bool = false;
    /// The tokens in a register tile where narrow sums cut a block into quarters or planes.
    const TILE_TOKENS_WITH_LARGE_CODES: usize = 2;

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
    /// 4 products of magnitude at most 63 × 127.
    Quarters,
    /// 8-bit codes, as a plane of low nibbles (lines 0 to 7) and one of high nibbles (lines 8 to 15).
    Nibbles,
}

pub const fn cut<F: Format>() -> Cut {
    match F::LARGEST {
        ..=16 if !F::HALVES => Cut::Whole,
        ..=32 => Cut::Halves,
        ..=63 if F::OFFSET == QUARTER_OFFSET => Cut::Quarters,
        _ => Cut::Nibbles,
    }
}

pub const fn tile_tokens<D: Dot, F: Format>() -> usize {
    match cut::<F>() {
        Cut::Quarters | Cut::Nibbles if D::NARROW_SUMS => D::TILE_TOKENS_WITH_LARGE_CODES,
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

    /// A sum that has no products yet. `correction` cancels the offset of codes that are multiplied as unsigned, and
    /// `bias` is zero unless the [`Fold`] needs one.
    unsafe fn start(self, correction: Int<Self>, bias: Int<Self>) -> Self::Sum;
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
    let mut sums = [[dot.start(lanes.int(0), lanes.int(0)); R]; T];
    unroll!(half in [0 1] {
        let mut halves = [dot.half((*tokens).codes[block].as_ptr()); T];
        each_token!(t < T {
            let token = &*tokens.add(t);
            halves[t] = dot.half(token.codes[block].as_ptr().add(16 * half));
            if F::HALVES || half == 0 {
                let correction = correction::<_, F>(lanes, token, block, half);
                each_vector!(r < R {
                    sums[t][r] = dot.start(correction, bias::<D, F, _>(lanes, weights, half));
                });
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
                    let sum = dot.finish::<F>(sums[t][r]);
                    terms[t][r] = scaled::<D, F, _>(lanes, weights, r, sum, scale, half, terms[t][r]);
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
        own if own > offset => lanes.shift_left(lanes.int(sum), (own / offset).ilog2() as usize),
        own => lanes.shift_right_signed(lanes.int(sum), (offset / own).ilog2() as usize),
    }
}

/// What the sum that begins with `half` starts from.
#[inline(always)]
pub fn bias<D: Dot, F: Format, W: Weights<D>>(lanes: D::Lanes, _: &W, half: usize) -> Int<D> {
    match W::FOLD.of_half::<F>(half) {
        Fold::Convert => lanes.int(0),
        Fold::Subtract | Fold::Fuse => lanes.bits(lanes.float(BIAS)),
    }
}

/// The term so far for register `vector`, once the integer `sum` that ends with `half` is counted.
///
/// # Safety
/// As for the methods of [`Weights`].
#[inline(always)]
pub unsafe fn scaled<D: Dot, F: Format, W: Weights<D>>(
    lanes: D::Lanes,
    weights: &W,
    vector: usize,
    sum: Int<D>,
    scale: Float<D>,
    half: usize,
    first: Float<D>,
) -> Float<D> {
    let term = match W::FOLD.of_half::<F>(half) {
        Fold::Fuse => lanes.fma(lanes.with_bits(sum), scale, weights.scaled_bias(vector)),
        fold => {
            let sum = match fold {
                Fold::Subtract => lanes.sub(lanes.with_bits(sum), lanes.float(BIAS)),
                _ => lanes.convert(sum),
            };
            if F::HALVES && half == 1 { lanes.fma(sum, scale, first) } else { lanes.mul(sum, scale) }
        }
    };
    if F::HALVES && half == 0 { lanes.settle(term) } else { term }
}
