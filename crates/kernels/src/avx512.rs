//! 512-bit x86 kernels, for AVX-512 with VNNI. Two registers span a panel.

use std::arch::asm;
use std::arch::x86_64::*;

use super::avx2::sum_by_halving;
use super::dot::{Dot, QuadDot};
use super::formats::Format;
use super::integer_matmul::{gemm, matvec};
use super::lanes::Lanes;
use super::{KernelSet, Loops, TableRows};
use crate::isa::Isa;

pub static KERNELS: KernelSet = KernelSet {
    isa: Isa::Avx512Vnni,
    matmuls: &[AVX512VNNI_MATVEC, AVX512VNNI_GEMM, AVX512VNNI_FLOAT],
    loops: Some(LOOPS),
};

const AVX512VNNI_MATVEC: TableRows =
    integer_rows! { #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")] Decode, matvec, Vnni, 2 };
const AVX512VNNI_GEMM: TableRows =
    integer_rows! { #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")] Prefill, gemm, Vnni, 2 };
const AVX512VNNI_FLOAT: TableRows = float_rows! { #[target_feature(enable = "avx512f,avx512bw,avx512vl")] Avx512 };
const LOOPS: Loops = float_loops! { #[target_feature(enable = "avx512f,avx512bw,avx512vl")] Avx512 };

#[derive(Clone, Copy)]
struct Avx512(());

impl Lanes for Avx512 {
    const ISA: Isa = Isa::Avx512Vnni;
    const COUNT: usize = 16;
    type Int = __m512i;
    type Float = __m512;

    memory_ops! {
        fn read(at: *const u8) -> __m512i { at.cast::<__m512i>().read_unaligned() }
        fn write(at: *mut u8, value: __m512i) -> () { at.cast::<__m512i>().write_unaligned(value) }
        fn read_i8(at: *const u8) -> __m512i { _mm512_cvtepi8_epi32(_mm_loadu_si128(at.cast())) }
        fn read_u16(at: *const u8) -> __m512i { _mm512_cvtepu16_epi32(_mm256_loadu_si256(at.cast())) }
        fn read_f16(at: *const u8) -> __m512 { _mm512_cvtph_ps(_mm256_loadu_si256(at.cast())) }
        fn write_i8(at: *mut i8, value: __m512i) -> () { _mm_storeu_si128(at.cast(), _mm512_cvtepi32_epi8(value)) }
    }

    lane_ops! {
        fn int(value: i32) -> __m512i { _mm512_set1_epi32(value) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn add_int(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
        fn max_int(a: __m512i, b: __m512i) -> __m512i { _mm512_max_epi32(a, b) }
        fn shift_left(a: __m512i, bits: usize) -> __m512i { _mm512_sllv_epi32(a, _mm512_set1_epi32(bits as i32)) }
        fn shift_right(a: __m512i, bits: usize) -> __m512i { _mm512_srlv_epi32(a, _mm512_set1_epi32(bits as i32)) }
        fn shift_right_signed(a: __m512i, bits: usize) -> __m512i {
            _mm512_srav_epi32(a, _mm512_set1_epi32(bits as i32))
        }
        fn look_up(table: &[u8; 16], indices: __m512i) -> __m512i {
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), indices)
        }
        fn largest_int(a: __m512i) -> i32 { _mm512_reduce_max_epi32(a) }
        fn float(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn fma(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn if_less(a: __m512, b: __m512, then: __m512, otherwise: __m512) -> __m512 {
            _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b), otherwise, then)
        }
        fn convert(a: __m512i) -> __m512 { _mm512_cvtepi32_ps(a) }
        fn bits(a: __m512) -> __m512i { _mm512_castps_si512(a) }
        fn with_bits(a: __m512i) -> __m512 { _mm512_castsi512_ps(a) }
        fn largest(a: __m512) -> f32 { _mm512_reduce_max_ps(a) }
        fn sum(a: __m512) -> f32 {
            let upper = _mm256_castpd_ps(_mm512_extractf64x4_pd::<1>(_mm512_castps_pd(a)));
            sum_by_halving(_mm256_add_ps(_mm512_castps512_ps256(a), upper))
        }
        fn settle(a: __m512) -> __m512 { _mm512_castsi512_ps(pinned(_mm512_castps_si512(a))) }
    }
}

/// Fixes the point at which a value is computed, so that the compiler keeps the order in which the loop is written.
#[inline]
#[target_feature(enable = "avx512f")]
fn pinned(mut value: __m512i) -> __m512i {
    // SAFETY: the assembly is empty.
    unsafe { asm!("/* {0} */", inout(zmm_reg) value, options(nomem, nostack, preserves_flags)) };
    value
}

#[derive(Clone, Copy)]
struct Vnni(());

quad_dot!(Vnni, Isa::Avx512Vnni, Avx512, tile_tokens: 6, with_halves: 4,
    const STAGED_FROM: usize = 17;
    const SUMS_IN_REGISTERS: bool = true;
);

impl QuadDot for Vnni {
    type Sum = __m512i;
    type Half = *const i32;

    #[inline(always)]
    unsafe fn start(self, correction: __m512i) -> __m512i {
        correction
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
