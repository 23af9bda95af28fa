//! NEON with `sdot`, which adds four products to each lane.

use std::arch::aarch64::*;
use std::arch::asm;

use super::vectors::{Neon, centred};
use crate::Isa;
use crate::formats::{Format, Rows};
use crate::loops::dot::{Dot, Fold, QuadDot};
use crate::loops::integer_matmul::{gemm, matvec};
use crate::loops::lanes::Lanes;

kernel_set! {
    isa: Dotprod,
    features: ["neon", "dotprod"],
    lanes: Neon,
    jobs: [Matvec, Gemm],
    matvec: matvec(Sdot, 4),
    gemm: gemm(Sdot, 2),
}

#[derive(Clone, Copy)]
struct Sdot(());

// Two registers by six tokens are 12 integer sums and 12 float sums, beside the lines and the tokens' codes. With halves
// each sum has the first half's term beside it, so four tokens take the same 24 registers.
quad_dot!(Sdot, Isa::Dotprod, Neon, tile_tokens: 6, with_halves: 4,
    const SUMS_IN_REGISTERS: bool = true;
    const FOLD: Fold = Fold::Subtract;

    #[inline(always)]
    unsafe fn line<F: Format>(self, rows: Rows<Neon>, block: usize, line: usize) -> int32x4_t {
        centred::<F>(rows, block, line)
    }
);

#[inline]
#[target_feature(enable = "dotprod")]
fn sdot<const QUAD: usize>(mut sum: int32x4_t, line: int32x4_t, half: int8x16_t) -> int32x4_t {
    // SAFETY: the instruction touches only these registers, and the function's feature provides it.
    unsafe {
        asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.4b[{3}]",
            inout(vreg) sum, in(vreg) line, in(vreg) half, const QUAD,
            options(nomem, nostack, preserves_flags)
        );
    }
    sum
}

impl QuadDot for Sdot {
    type Sum = int32x4_t;
    type Half = int8x16_t;

    #[inline(always)]
    unsafe fn start(self, _: int32x4_t, bias: int32x4_t) -> int32x4_t {
        bias
    }

    #[inline(always)]
    unsafe fn half(self, codes: *const i8) -> int8x16_t {
        vld1q_s8(codes)
    }

    #[inline(always)]
    unsafe fn add_quad<F: Format>(self, sum: int32x4_t, line: int32x4_t, half: int8x16_t, quad: usize) -> int32x4_t {
        match quad {
            0 => sdot::<0>(sum, line, half),
            1 => sdot::<1>(sum, line, half),
            2 => sdot::<2>(sum, line, half),
            _ => sdot::<3>(sum, line, half),
        }
    }

    #[inline(always)]
    unsafe fn finish<F: Format>(self, sum: int32x4_t) -> int32x4_t {
        sum
    }
}
