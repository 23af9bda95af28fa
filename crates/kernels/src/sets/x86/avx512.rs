//! AVX-512 F, BW and VL. It has no byte dot product, so it multiplies as AVX2 does, at twice the width.

use std::arch::x86_64::*;

use super::narrow::Words;
use super::zmm::{Zmm, pinned};
use crate::Isa;
use crate::loops::dot::Dot;
use crate::loops::integer_matmul::{gemm, matvec};

kernel_set! {
    isa: Avx512,
    features: ["avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512vl"],
    lanes: Zmm,
    jobs: [Matvec, Gemm, Floats],
    matvec: matvec(Maddubs, 2),
    gemm: gemm(Maddubs, 2),
    floats: Zmm,
}

#[derive(Clone, Copy)]
struct Maddubs(());

// The whole panel by four tokens is 8 narrow sums, 8 totals of a first part and 8 float sums, which leaves 8 registers
// for the operands. Six tokens would fit where there is one part, but each multiply has an addition beside it, so
// loads are not what the loop waits for.
narrow_dot!(Maddubs, Isa::Avx512, Zmm, tile_tokens: 4, with_halves: 4, with_large_codes: 4,
    const SUMS_IN_REGISTERS: bool = true;
);

impl Words for Zmm {
    lane_ops! {
        fn pair_products(codes: __m512i, activations: __m512i) -> __m512i { _mm512_maddubs_epi16(codes, activations) }
        fn add_words(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi16(a, b) }
        fn sub_words(a: __m512i, b: __m512i) -> __m512i { _mm512_sub_epi16(a, b) }
        fn mul_words(a: __m512i, by: i16) -> __m512i { _mm512_mullo_epi16(a, _mm512_set1_epi16(by)) }
        fn widen_words(a: __m512i, scales: __m512i) -> __m512i { _mm512_madd_epi16(a, scales) }
        fn shuffle_bytes(a: __m512i, order: __m128i) -> __m512i { _mm512_shuffle_epi8(a, _mm512_broadcast_i32x4(order)) }
        fn pin(a: __m512i) -> __m512i { pinned(a) }
    }
}
