//! The vector operations of AVX2 with FMA and F16C. There are 16 registers, and four span a panel.

use std::arch::asm;
use std::arch::x86_64::*;

use crate::loops::lanes::Lanes;
use crate::{Isa, Prefetching};

#[derive(Clone, Copy)]
pub struct Ymm(pub(super) ());

impl Lanes for Ymm {
    const ISA: Isa = Isa::Avx2;
    const PREFETCHING: Prefetching = Prefetching::FourStreams;
    const COUNT: usize = 8;
    type Int = __m256i;
    type Float = __m256;

    memory_ops! {
        fn read(at: *const u8) -> __m256i { at.cast::<__m256i>().read_unaligned() }
        fn write(at: *mut u8, value: __m256i) -> () { at.cast::<__m256i>().write_unaligned(value) }
        fn read_i8(at: *const u8) -> __m256i { _mm256_cvtepi8_epi32(_mm_loadl_epi64(at.cast())) }
        fn read_u16(at: *const u8) -> __m256i { _mm256_cvtepu16_epi32(_mm_loadu_si128(at.cast())) }
        fn read_f16(at: *const u8) -> __m256 { _mm256_cvtph_ps(_mm_loadu_si128(at.cast())) }
        fn write_i8(at: *mut i8, value: __m256i) -> () {
            let low_bytes = _mm256_shuffle_epi8(value, _mm256_set1_epi32(0x0c08_0400));
            let gathered = _mm256_permutevar8x32_epi32(low_bytes, _mm256_set1_epi64x(4 << 32));
            at.cast::<i64>().write_unaligned(_mm_cvtsi128_si64(_mm256_castsi256_si128(gathered)))
        }
    }

    lane_ops! {
        fn int(value: i32) -> __m256i { _mm256_set1_epi32(value) }
        fn and(a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
        fn or(a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
        fn xor(a: __m256i, b: __m256i) -> __m256i { _mm256_xor_si256(a, b) }
        fn add_int(a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi32(a, b) }
        fn max_int(a: __m256i, b: __m256i) -> __m256i { _mm256_max_epi32(a, b) }
        fn shift_left(a: __m256i, bits: usize) -> __m256i { _mm256_sllv_epi32(a, _mm256_set1_epi32(bits as i32)) }
        fn shift_right(a: __m256i, bits: usize) -> __m256i { _mm256_srlv_epi32(a, _mm256_set1_epi32(bits as i32)) }
        fn shift_right_signed(a: __m256i, bits: usize) -> __m256i {
            _mm256_srav_epi32(a, _mm256_set1_epi32(bits as i32))
        }
        fn look_up(table: &[u8; 16], indices: __m256i) -> __m256i {
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())), indices)
        }
        fn largest_int(a: __m256i) -> i32 {
            let four = _mm_max_epi32(_mm256_castsi256_si128(a), _mm256_extracti128_si256::<1>(a));
            let two = _mm_max_epi32(four, _mm_unpackhi_epi64(four, four));
            _mm_cvtsi128_si32(_mm_max_epi32(two, _mm_shuffle_epi32::<1>(two)))
        }
        fn float(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn sub(a: __m256, b: __m256) -> __m256 { _mm256_sub_ps(a, b) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn div(a: __m256, b: __m256) -> __m256 { _mm256_div_ps(a, b) }
        fn fma(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn max(a: __m256, b: __m256) -> __m256 { _mm256_max_ps(a, b) }
        fn if_less(a: __m256, b: __m256, then: __m256, otherwise: __m256) -> __m256 {
            _mm256_blendv_ps(otherwise, then, _mm256_cmp_ps::<_CMP_LT_OQ>(a, b))
        }
        fn convert(a: __m256i) -> __m256 { _mm256_cvtepi32_ps(a) }
        fn bits(a: __m256) -> __m256i { _mm256_castps_si256(a) }
        fn with_bits(a: __m256i) -> __m256 { _mm256_castsi256_ps(a) }
        fn largest(a: __m256) -> f32 {
            let four = _mm_max_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
        fn sum(a: __m256) -> f32 { sum_by_halving(a) }
        fn settle(a: __m256) -> __m256 { _mm256_castsi256_ps(pinned(_mm256_castps_si256(a))) }
    }
}

#[inline]
#[target_feature(enable = "avx")]
pub fn sum_by_halving(a: __m256) -> f32 {
    let four = _mm_add_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
    let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
}

/// Hides a running sum from the compiler, which would otherwise regroup the additions into a tree and spill it.
#[inline]
#[target_feature(enable = "avx")]
pub fn pinned(mut value: __m256i) -> __m256i {
    // SAFETY: the assembly is empty.
    unsafe { asm!("/* {0} */", inout(ymm_reg) value, options(nomem, nostack, preserves_flags)) };
    value
}
