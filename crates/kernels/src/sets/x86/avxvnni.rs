//! 256-bit VNNI, whose `vpdpbusd` adds four products to each lane.

use std::arch::x86_64::*;

use super::ymm::{Ymm, pinned};
use crate::Isa;
use crate::formats::Format;
use crate::loops::dot::{Dot, Fold, QuadDot};
use crate::loops::integer_matmul::{gemm, matvec};
use crate::loops::lanes::Lanes;

kernel_set! {
    isa: AvxVnni,
    features: ["avx2", "fma", "f16c", "avxvnni"],
    lanes: Ymm,
    jobs: [Matvec, Gemm],
    matvec: matvec(Vnni, 4),
    gemm: gemm(Vnni, 2),
}

#[derive(Clone, Copy)]
struct Vnni(());

// Two registers by six tokens are 12 sums, which with two lines and one token's quad take 15 of the 16 registers.
// With halves each sum has the first half's term beside it, so there are half as many tokens.
quad_dot!(Vnni, Isa::AvxVnni, Ymm, tile_tokens: 6, with_halves: 3,
    const FOLD: Fold = Fold::Fuse;
);

impl QuadDot for Vnni {
    type Sum = __m256i;
    type Half = *const i32;

    #[inline(always)]
    unsafe fn start(self, correction: __m256i, bias: __m256i) -> __m256i {
        _mm256_add_epi32(correction, bias)
    }

    #[inline(always)]
    unsafe fn half(self, codes: *const i8) -> *const i32 {
        codes.cast()
    }

    #[inline(always)]
    unsafe fn add_quad<F: Format>(self, sum: __m256i, line: __m256i, half: *const i32, quad: usize) -> __m256i {
        pinned(_mm256_dpbusd_avx_epi32(sum, line, _mm256_set1_epi32(half.add(quad).read())))
    }

    #[inline(always)]
    unsafe fn finish<F: Format>(self, sum: __m256i) -> __m256i {
        sum
    }
}
