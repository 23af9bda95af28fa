//! NEON with `smmla`. It takes two tokens at once, so there is no matvec.

use std::arch::aarch64::*;
use std::arch::asm;

use super::vectors::{Neon, centred};
use crate::formats::{Format, Rows};
use crate::loops::dot::{Dot, Fold, Weights, bias, scaled};
use crate::loops::integer_matmul::gemm;
use crate::{Group, Isa};

kernel_set! {
    isa: I8mm,
    features: ["neon", "dotprod", "i8mm"],
    lanes: Neon,
    jobs: [Gemm],
    gemm: gemm(Smmla, 2),
}

/// `smmla` multiplies two tokens by two rows over eight values.
#[derive(Clone, Copy)]
struct Smmla(());

#[inline]
#[target_feature(enable = "i8mm")]
fn smmla(mut sum: int64x2_t, tokens: int64x2_t, rows: int32x4_t) -> int64x2_t {
    // SAFETY: the instruction touches only these registers, and the function's feature provides it.
    unsafe {
        asm!(
            "smmla {0:v}.4s, {1:v}.16b, {2:v}.16b",
            inout(vreg) sum, in(vreg) tokens, in(vreg) rows,
            options(nomem, nostack, preserves_flags)
        );
    }
    sum
}

impl Dot for Smmla {
    const ISA: Isa = Isa::I8mm;
    // Two registers by six tokens are 12 integer sums and 12 float sums, beside half a block of each pair of tokens in 6
    // registers and one line at a time. With halves each sum has the first half's term beside it.
    const TILE_TOKENS: [usize; 2] = [6, 4];
    const SUMS_IN_REGISTERS: bool = true;
    const FOLD: Fold = Fold::Subtract;
    type Lanes = Neon;

    #[inline(always)]
    fn lanes(self) -> Neon {
        Neon(())
    }

    /// An even line holds eight values of the first two rows, and the next line the same values of the last two.
    #[inline(always)]
    unsafe fn line<F: Format>(self, rows: Rows<Neon>, block: usize, line: usize) -> int32x4_t {
        let (even, odd) = (centred::<F>(rows, block, line & !1), centred::<F>(rows, block, line | 1));
        if line.is_multiple_of(2) { vzip1q_s32(even, odd) } else { vzip2q_s32(even, odd) }
    }

    #[inline(always)]
    unsafe fn terms<F: Format, const R: usize, const T: usize>(
        self,
        weights: &impl Weights<Self>,
        tokens: *const Group,
        block: usize,
    ) -> [[float32x4_t; R]; T] {
        let mut terms = [[vdupq_n_f32(0.0); R]; T];
        // For each pair of tokens, the sums with the first two rows and with the last two.
        let mut sums = [[[vdupq_n_s64(0); 2]; R]; T];
        unroll!(half in [0 1] {
            // For each pair of tokens, the first eight values of both, and the last eight.
            let mut eights = [[vdupq_n_s64(0); 2]; T];
            unroll!(pair in [0 1 2] below T.div_ceil(2), {
                // An odd token out is paired with itself.
                let first = vld1q_s64((*tokens.add(2 * pair)).codes[block].as_ptr().add(16 * half).cast());
                let second = tokens.add((2 * pair + 1).min(T - 1));
                let second = vld1q_s64((*second).codes[block].as_ptr().add(16 * half).cast());
                eights[pair] = [vzip1q_s64(first, second), vzip2q_s64(first, second)];
            });
            unroll!(line in [0 1 2 3] {
                each_vector!(r < R {
                    let rows = weights.line(r, 4 * half + line);
                    unroll!(pair in [0 1 2] below T.div_ceil(2), {
                        let sum = &mut sums[pair][r][line % 2];
                        if const { line < 2 && (F::HALVES || half == 0) } {
                            *sum = vreinterpretq_s64_s32(bias::<Self, F, _>(Neon(()), weights, half));
                        }
                        *sum = smmla(*sum, eights[pair][line / 2], rows);
                    });
                });
            });
            if F::HALVES || half == 1 {
                each_vector!(r < R {
                    let scale = vreinterpretq_f32_s32(weights.scale(r, if F::HALVES { half } else { 0 }));
                    each_token!(t < T {
                        let [low, high] = sums[t / 2][r];
                        let sum = if t.is_multiple_of(2) { vzip1q_s64(low, high) } else { vzip2q_s64(low, high) };
                        let sum = vreinterpretq_s32_s64(sum);
                        terms[t][r] = scaled::<Self, F, _>(Neon(()), weights, r, sum, scale, half, terms[t][r]);
                    });
                });
            }
        });
        terms
    }
}
