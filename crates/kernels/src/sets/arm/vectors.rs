//! The vector operations of NEON. There are 32 registers, and eight span a panel.

use std::arch::aarch64::*;
use std::arch::asm;

use crate::formats::{Format, Rows};
use crate::loops::lanes::Lanes;
use crate::{Isa, Prefetching};

#[derive(Clone, Copy)]
pub struct Neon(pub(super) ());

impl Lanes for Neon {
    const ISA: Isa = Isa::Neon;
    const PREFETCHING: Prefetching = Prefetching::FourStreams;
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

/// Four signed weights in each lane.
///
/// # Safety
/// As for [`Format::codes`].
#[inline(always)]
pub unsafe fn centred<F: Format>(rows: Rows<Neon>, block: usize, quad: usize) -> int32x4_t {
    let offset = vdupq_n_u8(F::OFFSET as u8);
    let fields = vreinterpretq_u8_s32(F::fields(rows, block, quad));
    vreinterpretq_s32_u8(match &F::TABLE {
        Some(table) => vqtbl1q_u8(vsubq_u8(vld1q_u8(table.as_ptr()), offset), fields),
        None => vsubq_u8(fields, offset),
    })
}
