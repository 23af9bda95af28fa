//! AVX2 with FMA and F16C.

use std::arch::x86_64::*;

use super::ymm::{Ymm, pinned};
use crate::formats::{Format, Rows};
use crate::loops::dot::{Cut, Dot, Weights, cut};
use crate::loops::integer_matmul::{gemm, matvec};
use crate::loops::lanes::{Lanes, forget_memory};
use crate::{Group, Isa, PanelJob, PanelRow, Staging};

kernel_set! {
    isa: Avx2,
    features: ["avx2", "fma", "f16c"],
    lanes: Ymm,
    jobs: [Matvec, Gemm, Floats],
    matvec: matvec(Maddubs, 4),
    gemm: narrow_gemm(Maddubs, 2),
    floats: Ymm,
}

/// AVX2's dot product. `vpmaddubsw` adds two products into each 16-bit lane, and the sums stay in 16 bits for as long
/// as they provably fit; then one `vpmaddwd` widens them and applies the integer scale.
#[derive(Clone, Copy)]
struct Maddubs(());

/// Two planes of nibbles go fastest in tiles of the whole panel by two tokens.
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
    /// 16-bit sums over `QUADS` lines from `first_line`, for codes that carry `offset`.
    ///
    /// # Safety
    /// As for [`Dot::terms`].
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
    // Two registers by four tokens are 8 sums. Two lines, a token's quad and the products on their way to the sums take
    // most of the other 8 registers. In two parts, three tokens have 6 sums and the first part's 6 totals.
    const TILE_TOKENS: [usize; 2] = [4, 3];
    const NARROW_SUMS: bool = true;
    type Lanes = Ymm;

    #[inline(always)]
    fn lanes(self) -> Ymm {
        Ymm(())
    }

    #[inline(always)]
    unsafe fn line<F: Format>(self, rows: Rows<Ymm>, block: usize, line: usize) -> __m256i {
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
    unsafe fn scale<F: Format>(self, rows: Rows<Ymm>, block: usize, half: usize) -> __m256i {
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
