//! The vector operations of AVX-512 F, BW and VL. There are 32 registers, and two span a panel.

use std::arch::asm;
use std::arch::x86_64::*;

use super::ymm::sum_by_halving;
use crate::loops::lanes::Lanes;
use crate::{Isa, Prefetching};

#[derive(Clone, Copy)]
pub struct Zmm(pub(super) ());

impl Lanes for Zmm {
    const ISA: Isa = Isa::Avx512;
    const PREFETCHING: Prefetching = Prefetching::OneStream;
    const COUNT: usize = 16;
    const MOST_PERMUTED: usize = 1024;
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

    /// A permutation looks up 64 entries, and blends choose among the permutations. That beats gathers by seven times
    /// with 256 entries, and no longer does with 2,048.
    #[inline(always)]
    unsafe fn permute_pairs<const N: usize>(self, table: &[u16; N], indices: __m512i) -> __m512i {
        let mut found = [indices; 16];
        unroll!(part in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15] below N / 64, {
            let entries = table.as_ptr().add(64 * part);
            found[part] = _mm512_permutex2var_epi16(self.read(entries.cast()), indices, self.read(entries.add(32).cast()));
        });
        unroll!(level in [0 1 2 3] below (N / 64).ilog2() as usize, {
            let is_later = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(64 << level));
            unroll!(pair in [0 1 2 3 4 5 6 7] below N / (128 << level), {
                found[pair] = _mm512_mask_blend_epi16(is_later, found[2 * pair], found[2 * pair + 1]);
            });
        });
        found[0]
    }

    #[inline(always)]
    unsafe fn gather_pairs<const N: usize>(self, table: &[u32; N], pairs: *const u32) -> [__m512i; 2] {
        let pairs = self.read(pairs.cast());
        [
            gather(table.as_ptr(), self.and(pairs, self.int(0xffff))),
            gather(table.as_ptr(), _mm512_srli_epi32::<16>(pairs)),
        ]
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
pub fn pinned(mut value: __m512i) -> __m512i {
    // SAFETY: the assembly is empty.
    unsafe { asm!("/* {0} */", inout(zmm_reg) value, options(nomem, nostack, preserves_flags)) };
    value
}

/// The word at each of the entries, which must all be readable. The indices have a fixed register, since Bochs refuses
/// them in the upper sixteen.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn gather(entries: *const u32, indices: __m512i) -> __m512i {
    let words;
    asm!(
        "vpxord {words}, {words}, {words}",
        "kxnorw {mask}, k0, k0",
        "vpgatherdd {words} {{{mask}}}, [{entries} + 4 * zmm15]",
        words = out(zmm_reg) words, entries = in(reg) entries, mask = out(kreg) _,
        in("zmm15") indices, options(pure, readonly, nostack, preserves_flags)
    );
    words
}
