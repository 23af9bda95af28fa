//! AVX2 with FMA and F16C.

use std::arch::x86_64::*;

use super::narrow::Words;
use super::ymm::{Ymm, pinned};
use crate::formats::Format;
use crate::loops::dot::{Cut, Dot, cut};
use crate::loops::integer_matmul::{gemm, matvec};
use crate::{Isa, PanelJob, PanelRow, Staging};

kernel_set! {
    isa: Avx2,
    features: ["avx2", "fma", "f16c"],
    lanes: Ymm,
    jobs: [Matvec, Gemm, Floats],
    matvec: matvec(Maddubs, 4),
    gemm: narrow_gemm(Maddubs, 2),
    floats: Ymm,
}

#[derive(Clone, Copy)]
struct Maddubs(());

/// Quarters and planes of nibbles go fastest in tiles of the whole panel by two tokens.
///
/// # Safety
/// As for [`gemm`].
#[inline(always)]
unsafe fn narrow_gemm<F: Format, D: Dot, const R: usize>(
    dot: D,
    job: &PanelJob,
    out: *mut PanelRow,
    staging: &mut Staging,
) {
    if const { matches!(cut::<F>(), Cut::Quarters | Cut::Nibbles) } {
        gemm::<F, D, 4>(dot, job, out, staging)
    } else {
        gemm::<F, D, R>(dot, job, out, staging)
    }
}

// Two registers by four tokens are 8 sums. Two lines, a token's quad and the products on their way to the sums take
// most of the other 8 registers. In two parts, three tokens have 6 sums and the first part's 6 totals.
narrow_dot!(Maddubs, Isa::Avx2, Ymm, tile_tokens: 4, with_halves: 3, with_large_codes: 2);

impl Words for Ymm {
    lane_ops! {
        fn pair_products(codes: __m256i, activations: __m256i) -> __m256i { _mm256_maddubs_epi16(codes, activations) }
        fn add_words(a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi16(a, b) }
        fn sub_words(a: __m256i, b: __m256i) -> __m256i { _mm256_sub_epi16(a, b) }
        fn mul_words(a: __m256i, by: i16) -> __m256i { _mm256_mullo_epi16(a, _mm256_set1_epi16(by)) }
        fn widen_words(a: __m256i, scales: __m256i) -> __m256i { _mm256_madd_epi16(a, scales) }
        fn shuffle_bytes(a: __m256i, order: __m128i) -> __m256i {
            _mm256_shuffle_epi8(a, _mm256_broadcastsi128_si256(order))
        }
        fn pin(a: __m256i) -> __m256i { pinned(a) }
    }
}
