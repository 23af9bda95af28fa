//! 512-bit VNNI, whose `vpdpbusd` adds four products to each lane.

use std::arch::x86_64::*;

use super::zmm::{Zmm, pinned};
use crate::Isa;
use crate::formats::Format;
use crate::loops::dot::{Dot, Fold, QuadDot};
use crate::loops::integer_matmul::{gemm, matvec};
use crate::loops::lanes::Lanes;

kernel_set! {
    isa: Avx512Vnni,
    features: ["avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512vl", "avx512vnni"],
    lanes: Zmm,
    jobs: [Matvec, Gemm],
    matvec: matvec(Vnni, 2),
    gemm: gemm(Vnni, 2),
}

#[derive(Clone, Copy)]
struct Vnni(());

// The whole panel by six tokens is 12 integer sums and 12 float sums, which leaves 8 registers for the operands. With
// halves a token takes six registers, not four. There is room for packed tiles of four tokens as well, and four of
// those cost less than staging does.
quad_dot!(Vnni, Isa::Avx512Vnni, Zmm, tile_tokens: 6, with_halves: 4,
    const STAGED_FROM: usize = 17;
    const SUMS_IN_REGISTERS: bool = true;
    const FOLD: Fold = Fold::Fuse;
);

impl QuadDot for Vnni {
    type Sum = __m512i;
    type Half = *const i32;

    #[inline(always)]
    unsafe fn start(self, correction: __m512i, bias: __m512i) -> __m512i {
        _mm512_add_epi32(correction, bias)
    }

    #[inline(always)]
    unsafe fn half(self, codes: *const i8) -> *const i32 {
        codes.cast()
    }

    #[inline(always)]
    unsafe fn add_quad<F: Format>(self, sum: __m512i, line: __m512i, half: *const i32, quad: usize) -> __m512i {
        pinned(_mm512_dpbusd_epi32(sum, line, _mm512_set1_epi32(half.add(quad).read())))
    }

    #[inline(always)]
    unsafe fn finish<F: Format>(self, sum: __m512i) -> __m512i {
        sum
    }
}
