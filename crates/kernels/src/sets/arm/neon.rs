//! NEON with no dot product.

use std::arch::aarch64::*;
use std::arch::asm;

use super::vectors::{Neon, centred};
use crate::Isa;
use crate::formats::{Format, Rows};
use crate::loops::dot::{Dot, QuadDot};
use crate::loops::integer_matmul::{gemm, matvec};
use crate::loops::lanes::Lanes;

kernel_set! {
    isa: Neon,
    features: ["neon"],
    lanes: Neon,
    jobs: [Matvec, Gemm, Floats],
    matvec: matvec(Widening, 4),
    gemm: gemm(Widening, 4),
    floats: Neon,
}

/// Widening multiplies, which leave each product in its own lane until the block ends.
#[derive(Clone, Copy)]
struct Widening(());

// A sum takes two registers, so four registers of rows by three tokens take 24, and the operands 7 more. With halves
// each sum has the first half's term beside it.
quad_dot!(Widening, Isa::Neon, Neon, tile_tokens: 3, with_halves: 2,
    #[inline(always)]
    unsafe fn line<F: Format>(self, rows: Rows<Neon>, block: usize, line: usize) -> int32x4_t {
        centred::<F>(rows, block, line)
    }
);

impl QuadDot for Widening {
    /// The first two rows and the last two. Eight products of at most 32 × 127 fit 16-bit lanes; larger codes are
    /// widened at each step.
    type Sum = [int16x8_t; 2];
    type Half = *const i32;

    #[inline(always)]
    unsafe fn start(self, _: int32x4_t, _: int32x4_t) -> Self::Sum {
        [vdupq_n_s16(0); 2]
    }

    #[inline(always)]
    unsafe fn half(self, codes: *const i8) -> *const i32 {
        codes.cast()
    }

    #[inline(always)]
    unsafe fn add_quad<F: Format>(self, sum: Self::Sum, line: int32x4_t, half: *const i32, quad: usize) -> Self::Sum {
        let (line, quad) = (vreinterpretq_s8_s32(line), vreinterpretq_s8_s32(vld1q_dup_s32(half.add(quad))));
        let [mut first, mut last] = sum;
        if F::LARGEST <= 32 {
            asm!(
                "smlal {first:v}.8h, {line:v}.8b, {quad:v}.8b",
                "smlal2 {last:v}.8h, {line:v}.16b, {quad:v}.16b",
                first = inout(vreg) first, last = inout(vreg) last, line = in(vreg) line, quad = in(vreg) quad,
                options(nomem, nostack, preserves_flags)
            );
        } else {
            asm!(
                "smull {low:v}.8h, {line:v}.8b, {quad:v}.8b",
                "smull2 {high:v}.8h, {line:v}.16b, {quad:v}.16b",
                "sadalp {first:v}.4s, {low:v}.8h",
                "sadalp {last:v}.4s, {high:v}.8h",
                first = inout(vreg) first, last = inout(vreg) last, line = in(vreg) line, quad = in(vreg) quad,
                low = out(vreg) _, high = out(vreg) _,
                options(nomem, nostack, preserves_flags)
            );
        }
        [first, last]
    }

    #[inline(always)]
    unsafe fn finish<F: Format>(self, [first, last]: Self::Sum) -> int32x4_t {
        if F::LARGEST <= 32 {
            vpaddq_s32(vpaddlq_s16(first), vpaddlq_s16(last))
        } else {
            vpaddq_s32(vreinterpretq_s32_s16(first), vreinterpretq_s32_s16(last))
        }
    }
}
