//! AArch64 kernels: plain NEON, `sdot`, and `smmla` for GEMM. All multiply signed bytes, so codes are centred as they
//! are unpacked.

use std::arch::aarch64::*;
use std::arch::asm;

use super::dot::{Dot, QuadDot, Weights, scaled};
use super::formats::{Format, Rows};
use super::integer_matmul::{gemm, matvec};
use super::lanes::Lanes;
use super::{KernelSet, TableRows};
use crate::group::Group;
use crate::isa::Isa;

pub static KERNELS: KernelSet =
    KernelSet { isa: Isa::Neon, matmuls: &[NEON_MATVEC, NEON_GEMM, NEON_FLOAT], loops: Some(float_loops!(Neon)) };
pub static DOTPROD_KERNELS: KernelSet =
    KernelSet { isa: Isa::Dotprod, matmuls: &[DOTPROD_MATVEC, DOTPROD_GEMM], loops: None };
pub static I8MM_KERNELS: KernelSet = KernelSet { isa: Isa::I8mm, matmuls: &[I8MM_GEMM], loops: None };

const NEON_MATVEC: TableRows = integer_rows!(Decode, matvec, Widening, 4);
const NEON_GEMM: TableRows = integer_rows!(Prefill, gemm, Widening, 4);
const NEON_FLOAT: TableRows = float_rows!(Neon);
const DOTPROD_MATVEC: TableRows = integer_rows! { #[target_feature(enable = "dotprod")] Decode, matvec, Sdot, 4 };
const DOTPROD_GEMM: TableRows = integer_rows! { #[target_feature(enable = "dotprod")] Prefill, gemm, Sdot, 4 };
const I8MM_GEMM: TableRows = integer_rows! { #[target_feature(enable = "i8mm")] Prefill, gemm, Smmla, 2 };

#[derive(Clone, Copy)]
struct Neon(());

impl Lanes for Neon {
    const ISA: Isa = Isa::Neon;
    const COUNT: usize = 4;
    type Int = int32x4_t;
    type Float = float32x4_t;

    memory_ops! {
        fn read(at: *const u8) -> int32x4_t { at.cast::<int32x4_t>().read_unaligned() }
        fn write(at: *mut u8, value: int32x4_t) -> () { at.cast::<int32x4_t>().write_unaligned(value) }
        fn read_i8(at: *const u8) -> int32x4_t {
            let bytes = vreinterpret_s8_s32(vdup_n_s32(at.cast::<i32>().read_unaligned()));
            vmovl_s16(vget_low_s16(vmovl_s8(bytes)))
        }
        fn read_u16(at: *const u8) -> int32x4_t {
            vreinterpretq_s32_u32(vmovl_u16(at.cast::<uint16x4_t>().read_unaligned()))
        }
        fn read_f16(at: *const u8) -> float32x4_t {
            let floats;
            let halves = at.cast::<uint16x4_t>().read_unaligned();
            asm!("fcvtl {0:v}.4s, {1:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack));
            floats
        }
        fn write_i8(at: *mut i8, value: int32x4_t) -> () {
            let bytes = vmovn_s16(vcombine_s16(vmovn_s32(value), vdup_n_s16(0)));
            at.cast::<i32>().write_unaligned(vget_lane_s32::<0>(vreinterpret_s32_s8(bytes)))
        }
    }

    lane_ops! {
        fn int(value: i32) -> int32x4_t { vdupq_n_s32(value) }
        fn and(a: int32x4_t, b: int32x4_t) -> int32x4_t { vandq_s32(a, b) }
        fn or(a: int32x4_t, b: int32x4_t) -> int32x4_t { vorrq_s32(a, b) }
        fn xor(a: int32x4_t, b: int32x4_t) -> int32x4_t { veorq_s32(a, b) }
        fn add_int(a: int32x4_t, b: int32x4_t) -> int32x4_t { vaddq_s32(a, b) }
        fn max_int(a: int32x4_t, b: int32x4_t) -> int32x4_t { vmaxq_s32(a, b) }
        fn shift_left(a: int32x4_t, bits: usize) -> int32x4_t { vshlq_s32(a, vdupq_n_s32(bits as i32)) }
        fn shift_right(a: int32x4_t, bits: usize) -> int32x4_t {
            vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(a), vdupq_n_s32(-(bits as i32))))
        }
        fn shift_right_signed(a: int32x4_t, bits: usize) -> int32x4_t { vshlq_s32(a, vdupq_n_s32(-(bits as i32))) }
        fn look_up(table: &[u8; 16], indices: int32x4_t) -> int32x4_t {
            vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), vreinterpretq_u8_s32(indices)))
        }
        fn largest_int(a: int32x4_t) -> i32 { vmaxvq_s32(a) }
        fn float(value: f32) -> float32x4_t { vdupq_n_f32(value) }
        fn add(a: float32x4_t, b: float32x4_t) -> float32x4_t { vaddq_f32(a, b) }
        fn sub(a: float32x4_t, b: float32x4_t) -> float32x4_t { vsubq_f32(a, b) }
        fn mul(a: float32x4_t, b: float32x4_t) -> float32x4_t { vmulq_f32(a, b) }
        fn div(a: float32x4_t, b: float32x4_t) -> float32x4_t { vdivq_f32(a, b) }
        fn fma(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t { vfmaq_f32(c, a, b) }
        fn max(a: float32x4_t, b: float32x4_t) -> float32x4_t { vmaxq_f32(a, b) }
        fn if_less(a: float32x4_t, b: float32x4_t, then: float32x4_t, otherwise: float32x4_t) -> float32x4_t {
            vbslq_f32(vcltq_f32(a, b), then, otherwise)
        }
        fn convert(a: int32x4_t) -> float32x4_t { vcvtq_f32_s32(a) }
        fn bits(a: float32x4_t) -> int32x4_t { vreinterpretq_s32_f32(a) }
        fn with_bits(a: int32x4_t) -> float32x4_t { vreinterpretq_f32_s32(a) }
        fn largest(a: float32x4_t) -> f32 { vmaxvq_f32(a) }
        fn sum(a: float32x4_t) -> f32 { vpadds_f32(vadd_f32(vget_low_f32(a), vget_high_f32(a))) }
        fn settle(a: float32x4_t) -> float32x4_t {
            let mut value = a;
            asm!("/* {0:v} */", inout(vreg) value, options(nomem, nostack, preserves_flags));
            value
        }
    }
}

/// Four signed weights in each lane. Needs [`Dot`]'s contract.
#[inline(always)]
unsafe fn centred<F: Format>(rows: Rows<Neon>, block: usize, quad: usize) -> int32x4_t {
    let offset = vdupq_n_u8(F::OFFSET as u8);
    let fields = vreinterpretq_u8_s32(F::fields(rows, block, quad));
    vreinterpretq_s32_u8(match &F::TABLE {
        Some(table) => vqtbl1q_u8(vsubq_u8(vld1q_u8(table.as_ptr()), offset), fields),
        None => vsubq_u8(fields, offset),
    })
}

/// Widening multiplies, which leave each product in its own lane until the block ends.
#[derive(Clone, Copy)]
struct Widening(());

quad_dot!(Widening, Isa::Neon, Neon, tile_tokens: 3, with_halves: 2,
    #[inline(always)]
    unsafe fn line<F: Format>(self, rows: Rows<Neon>, block: usize, line: usize) -> int32x4_t {
        centred::<F>(rows, block, line)
    }
);

impl QuadDot for Widening {
    /// The first two rows and the last two. Eight products of at most 32 × 127 fit 16-bit lanes; larger codes are
    /// widened at each step.
    type Sum = [int16x8_t; 2];
    type Half = *const i32;

    #[inline(always)]
    unsafe fn start(self, _: int32x4_t) -> Self::Sum {
        [vdupq_n_s16(0); 2]
    }

    #[inline(always)]
    unsafe fn half(self, codes: *const i8) -> *const i32 {
        codes.cast()
    }

    #[inline(always)]
    unsafe fn add_quad<F: Format>(self, sum: Self::Sum, line: int32x4_t, half: *const i32, quad: usize) -> Self::Sum {
        let (line, quad) = (vreinterpretq_s8_s32(line), vreinterpretq_s8_s32(vld1q_dup_s32(half.add(quad))));
        let [mut first, mut last] = sum;
        if F::LARGEST <= 32 {
            asm!(
                "smlal {first:v}.8h, {line:v}.8b, {quad:v}.8b",
                "smlal2 {last:v}.8h, {line:v}.16b, {quad:v}.16b",
                first = inout(vreg) first, last = inout(vreg) last, line = in(vreg) line, quad = in(vreg) quad,
                options(nomem, nostack, preserves_flags)
            );
        } else {
            asm!(
                "smull {low:v}.8h, {line:v}.8b, {quad:v}.8b",
                "smull2 {high:v}.8h, {line:v}.16b, {quad:v}.16b",
                "sadalp {first:v}.4s, {low:v}.8h",
                "sadalp {last:v}.4s, {high:v}.8h",
                first = inout(vreg) first, last = inout(vreg) last, line = in(vreg) line, quad = in(vreg) quad,
                low = out(vreg) _, high = out(vreg) _,
                options(nomem, nostack, preserves_flags)
            );
        }
        [first, last]
    }

    #[inline(always)]
    unsafe fn finish<F: Format>(self, [first, last]: Self::Sum) -> int32x4_t {
        if F::LARGEST <= 32 {
            vpaddq_s32(vpaddlq_s16(first), vpaddlq_s16(last))
        } else {
            vpaddq_s32(vreinterpretq_s32_s16(first), vreinterpretq_s32_s16(last))
        }
    }
}

#[derive(Clone, Copy)]
struct Sdot(());

quad_dot!(Sdot, Isa::Dotprod, Neon, tile_tokens: 4, with_halves: 3,
    #[inline(always)]
    unsafe fn line<F: Format>(self, rows: Rows<Neon>, block: usize, line: usize) -> int32x4_t {
        centred::<F>(rows, block, line)
    }
);

#[inline]
#[target_feature(enable = "dotprod")]
fn sdot<const QUAD: usize>(mut sum: int32x4_t, line: int32x4_t, half: int8x16_t) -> int32x4_t {
    // SAFETY: the instruction touches only these registers, and the function's feature provides it.
    unsafe {
        asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.4b[{3}]",
            inout(vreg) sum, in(vreg) line, in(vreg) half, const QUAD,
            options(nomem, nostack, preserves_flags)
        );
    }
    sum
}

impl QuadDot for Sdot {
    type Sum = int32x4_t;
    type Half = int8x16_t;

    #[inline(always)]
    unsafe fn start(self, _: int32x4_t) -> int32x4_t {
        vdupq_n_s32(0)
    }

    #[inline(always)]
    unsafe fn half(self, codes: *const i8) -> int8x16_t {
        vld1q_s8(codes)
    }

    #[inline(always)]
    unsafe fn add_quad<F: Format>(self, sum: int32x4_t, line: int32x4_t, half: int8x16_t, quad: usize) -> int32x4_t {
        match quad {
            0 => sdot::<0>(sum, line, half),
            1 => sdot::<1>(sum, line, half),
            2 => sdot::<2>(sum, line, half),
            _ => sdot::<3>(sum, line, half),
        }
    }

    #[inline(always)]
    unsafe fn finish<F: Format>(self, sum: int32x4_t) -> int32x4_t {
        sum
    }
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
    const TILE_TOKENS: [usize; 2] = [8, 4];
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
            if F::HALVES {
                sums = [[[vdupq_n_s64(0); 2]; R]; T];
            }
            let mut lines = [[vdupq_n_s32(0); 4]; R];
            each_vector!(r < R {
                unroll!(line in [0 1 2 3] {
                    lines[r][line] = weights.line(r, 4 * half + line);
                });
            });
            unroll!(pair in [0 1 2 3] below T.div_ceil(2), {
                // An odd token out is paired with itself.
                let first = vld1q_s64((*tokens.add(2 * pair)).codes[block].as_ptr().add(16 * half).cast());
                let second = tokens.add((2 * pair + 1).min(T - 1));
                let second = vld1q_s64((*second).codes[block].as_ptr().add(16 * half).cast());
                let eights = [vzip1q_s64(first, second), vzip2q_s64(first, second)];
                unroll!(eight in [0 1] {
                    each_vector!(r < R {
                        unroll!(two in [0 1] {
                            sums[pair][r][two] = smmla(sums[pair][r][two], eights[eight], lines[r][2 * eight + two]);
                        });
                    });
                });
            });
            if F::HALVES || half == 1 {
                each_vector!(r < R {
                    let scale = vreinterpretq_f32_s32(weights.scale(r, if F::HALVES { half } else { 0 }));
                    each_token!(t < T {
                        let [low, high] = sums[t / 2][r];
                        let sum = if t.is_multiple_of(2) { vzip1q_s64(low, high) } else { vzip2q_s64(low, high) };
                        terms[t][r] = scaled::<_, F>(Neon(()), vreinterpretq_s32_s64(sum), scale, half, terms[t][r]);
                    });
                });
            }
        });
        terms
    }
}
