//! 256-bit x86 kernels: AVX2 with FMA and F16C, and AVX-VNNI.

use std::arch::asm;
use std::arch::x86_64::*;

use super::dot::{Cut, Dot, QuadDot, Weights, cut};
use super::formats::{Format, Rows};
use super::integer_matmul::{gemm, matvec};
use super::lanes::{Lanes, forget_memory};
use super::{KernelSet, PanelJob, PanelRow, Staging, TableRows};
use crate::group::Group;
use crate::isa::Isa;

pub static KERNELS: KernelSet =
    KernelSet { isa: Isa::Avx2, matmuls: &[AVX2_MATVEC, AVX2_GEMM, AVX2_FLOAT], loops: Some(LOOPS) };
pub static VNNI_KERNELS: KernelSet =
    KernelSet { isa: Isa::AvxVnni, matmuls: &[AVXVNNI_MATVEC, AVXVNNI_GEMM], loops: None };

const AVX2_MATVEC: TableRows = integer_rows! { #[target_feature(enable = "avx2,fma,f16c")] Decode, matvec, Maddubs, 4 };
const AVX2_GEMM: TableRows =
    integer_rows! { #[target_feature(enable = "avx2,fma,f16c")] Prefill, narrow_gemm, Maddubs, 2 };
const AVX2_FLOAT: TableRows = float_rows! { #[target_feature(enable = "avx2,fma,f16c")] Avx2 };
const LOOPS: super::Loops = float_loops! { #[target_feature(enable = "avx2,fma,f16c")] Avx2 };
const AVXVNNI_MATVEC: TableRows =
    integer_rows! { #[target_feature(enable = "avx2,fma,f16c,avxvnni")] Decode, matvec, Vnni, 4 };
const AVXVNNI_GEMM: TableRows =
    integer_rows! { #[target_feature(enable = "avx2,fma,f16c,avxvnni")] Prefill, gemm, Vnni, 2 };

#[derive(Clone, Copy)]
struct Avx2(());

impl Lanes for Avx2 {
    const ISA: Isa = Isa::Avx2;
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
fn pinned(mut value: __m256i) -> __m256i {
    // SAFETY: the assembly is empty.
    unsafe { asm!("/* {0} */", inout(ymm_reg) value, options(nomem, nostack, preserves_flags)) };
    value
}

/// AVX2's dot product. `vpmaddubsw` adds two products into each 16-bit lane, and the sums stay in 16 bits for as long
/// as they provably fit; then one `vpmaddwd` widens them and applies the integer scale.
#[derive(Clone, Copy)]
struct Maddubs(());

/// [`gemm`], under its contract. Two planes of nibbles go fastest in tiles of the whole panel by two tokens.
#[inline(always)]
unsafe fn narrow_gemm<F: Format, D: Dot, const R: usize>(
    dot: D,
    job: &PanelJob,
    out: *mut PanelRow,
    staging: &mut Staging,
) {
    if const { matches!(cut::<F>(), Cut::Nibbles) } {
        gemm::<F, D, 4>(dot, job, out, staging)
    } else {
        gemm::<F, D, R>(dot, job, out, staging)
    }
}

const fn nibble_table(table: Option<[u8; 16]>, shift: u8) -> [u8; 16] {
    let Some(mut table) = table else { return [0; 16] };
    let mut i = 0;
    while i < 16 {
        table[i] = table[i] >> shift & 15;
        i += 1;
    }
    table
}

impl Maddubs {
    /// 16-bit sums over `QUADS` lines from `first_line`, for codes that carry `offset`. Needs [`Dot`]'s contract.
    #[inline(always)]
    unsafe fn narrow_sums<const R: usize, const T: usize, const QUADS: usize>(
        weights: &impl Weights<Self>,
        tokens: *const Group,
        block: usize,
        first_line: usize,
        offset: i32,
    ) -> [[__m256i; R]; T] {
        let mut sums = [[_mm256_setzero_si256(); R]; T];
        unroll!(step in [0 1 2 3 4 5 6 7] {
            if const { step < QUADS } {
                let mut lines = [_mm256_setzero_si256(); R];
                each_token!(t < T {
                    let token = &*tokens.add(t);
                    if const { step == 0 } && offset != 0 {
                        let pair = match QUADS {
                            8 => &token.pair_sums[block],
                            _ => &token.half_pair_sums[block][first_line / 4],
                        };
                        let pair = _mm256_set1_epi32(pair.as_ptr().cast::<i32>().read());
                        sums[t] = [pinned(_mm256_mullo_epi16(pair, _mm256_set1_epi16(offset as i16))); R];
                    }
                    let quad = token.codes[block].as_ptr().cast::<i32>().add((first_line + step) % 8);
                    let quad = _mm256_set1_epi32(quad.read());
                    each_vector!(r < R {
                        if const { t == 0 } {
                            lines[r] = weights.line(r, first_line + step);
                        }
                        let products = _mm256_maddubs_epi16(lines[r], quad);
                        sums[t][r] = pinned(match step {
                            0 => _mm256_sub_epi16(products, sums[t][r]),
                            _ => _mm256_add_epi16(products, sums[t][r]),
                        });
                    });
                });
            }
        });
        sums
    }
}

impl Dot for Maddubs {
    const ISA: Isa = Isa::Avx2;
    const TILE_TOKENS: [usize; 2] = [4, 3];
    const NARROW_SUMS: bool = true;
    type Lanes = Avx2;

    #[inline(always)]
    fn lanes(self) -> Avx2 {
        Avx2(())
    }

    #[inline(always)]
    unsafe fn line<F: Format>(self, rows: Rows<Avx2>, block: usize, line: usize) -> __m256i {
        if const { !matches!(cut::<F>(), Cut::Nibbles) } {
            return F::codes(rows, block, line);
        }
        let (lanes, fields) = (rows.lanes, F::fields(rows, block, line % 8));
        if const { F::TABLE.is_some() } {
            lanes.look_up(&const { [nibble_table(F::TABLE, 0), nibble_table(F::TABLE, 4)] }[line / 8], fields)
        } else {
            lanes.and(lanes.shift_right(fields, line / 8 * 4), lanes.int(0x0f0f_0f0f))
        }
    }

    /// With two levels, the integer scale in both halves of each lane.
    #[inline(always)]
    unsafe fn scale<F: Format>(self, rows: Rows<Avx2>, block: usize, half: usize) -> __m256i {
        if F::TWO_LEVELS {
            let low_halves = _mm_setr_epi32(0x0100_0100, 0x0504_0504, 0x0908_0908, 0x0d0c_0d0c);
            _mm256_shuffle_epi8(F::scale(rows, block, half), _mm256_broadcastsi128_si256(low_halves))
        } else {
            _mm256_castps_si256(F::factor(rows, block))
        }
    }

    #[inline(always)]
    unsafe fn terms<F: Format, const R: usize, const T: usize>(
        self,
        weights: &impl Weights<Self>,
        tokens: *const Group,
        block: usize,
    ) -> [[__m256; R]; T] {
        let mut totals = [[_mm256_setzero_si256(); R]; T];
        unroll!(part in [0 1] {
            if const { part == 0 || !matches!(cut::<F>(), Cut::Whole) } {
                let sums = if const { matches!(cut::<F>(), Cut::Halves) } {
                    Self::narrow_sums::<R, T, 4>(weights, tokens, block, 4 * part, F::OFFSET)
                } else {
                    // Of the planes, the high one carries the offset.
                    let offset = const { if F::LARGEST > 32 { F::OFFSET / 16 * part as i32 } else { F::OFFSET } };
                    Self::narrow_sums::<R, T, 8>(weights, tokens, block, 8 * part, offset)
                };
                each_vector!(r < R {
                    let half = if F::HALVES { part } else { 0 };
                    let mut scale = if F::TWO_LEVELS { weights.scale(r, half) } else { _mm256_set1_epi16(1) };
                    if const { part == 1 && matches!(cut::<F>(), Cut::Nibbles) } {
                        scale = _mm256_slli_epi16::<4>(scale);
                    }
                    each_token!(t < T {
                        totals[t][r] = pinned(_mm256_add_epi32(totals[t][r], _mm256_madd_epi16(sums[t][r], scale)));
                    });
                });
                forget_memory();
            }
        });
        let mut terms = [[_mm256_setzero_ps(); R]; T];
        each_vector!(r < R {
            each_token!(t < T {
                terms[t][r] = _mm256_cvtepi32_ps(totals[t][r]);
                if !F::TWO_LEVELS {
                    terms[t][r] = _mm256_mul_ps(terms[t][r], _mm256_castsi256_ps(weights.scale(r, 0)));
                }
            });
        });
        terms
    }
}

#[derive(Clone, Copy)]
struct Vnni(());

quad_dot!(Vnni, Isa::AvxVnni, Avx2, tile_tokens: 6, with_halves: 3);

impl QuadDot for Vnni {
    type Sum = __m256i;
    type Half = *const i32;

    #[inline(always)]
    unsafe fn start(self, correction: __m256i) -> __m256i {
        correction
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
