//! The reference kernels, which define the arithmetic. The float loops are the shared ones with a single lane.

use widelane_quant::TensorType;

use crate::formats::{Format, Room, Rows};
use crate::layout::{BLOCK, GROUP, GROUP_BLOCKS, PANEL_ROWS};
use crate::loops::ahead::Lookahead;
use crate::loops::lanes::Lanes;
use crate::loops::math;
use crate::loops::matrix_unit::{self, MatrixUnit, Sweeps};
use crate::loops::tile::{Tile, blocks_in_group, group_factors, scaled_sum};
use crate::{Isa, MatmulFn, PanelJob, PanelRow, Phase, Prefetching, Signature, Staging};

kernel_set! {
    isa: Scalar,
    features: [],
    lanes: Scalar,
    jobs: [Matvec, Gemm, Floats],
    matvec: multiply(Scalar, 1),
    gemm: multiply(Scalar, 1),
    floats: Scalar,
}

/// # Safety
/// As for a [`MatmulFn`](crate::MatmulFn).
unsafe fn multiply<F: Format, L, const R: usize>(_: L, job: &PanelJob, out: *mut PanelRow, _: &mut Staging) {
    for panel in 0..job.panels {
        let out = std::slice::from_raw_parts_mut(out.add(panel * job.tokens), job.tokens);
        multiply_panel::<F>(job, job.panel(panel), out);
    }
}

/// # Safety
/// `panel` must be one of the panels of a valid `job`.
unsafe fn multiply_panel<F: Format>(job: &PanelJob, panel: *const u8, out: &mut [PanelRow]) {
    let mut room = Room::new();
    out.fill([0.0; PANEL_ROWS]);
    for index in 0..job.depth.div_ceil(GROUP) {
        let blocks = blocks_in_group::<F>(job.depth, index * GROUP);
        let tokens = std::slice::from_raw_parts(job.groups.add(index * job.group_stride), job.tokens);
        let (_, group) = room.fetch::<F, _>(Scalar(()), panel, index);
        for row in 0..PANEL_ROWS {
            let rows = Rows { lanes: Scalar(()), group, row };
            let mut weights = [[0_i16; BLOCK]; GROUP_BLOCKS];
            let (mut scales, mut mins) = ([[0.0; 2]; GROUP_BLOCKS], [[0.0; 2]; GROUP_BLOCKS]);
            for block in 0..blocks {
                for (quad, weights) in weights[block].as_chunks_mut::<4>().0.iter_mut().enumerate() {
                    *weights = F::codes(rows, block, quad).to_le_bytes().map(|code| i16::from(code) - F::OFFSET as i16);
                }
                for half in 0..F::SCALES_IN_BLOCK {
                    scales[block][half] = F::float_scale(rows, block, half);
                    mins[block][half] = if F::HAS_MINS { F::min(rows, block, half) } else { 0.0 };
                }
            }
            let (factor, min_factor) = group_factors::<_, F>(rows);

            for (token, out) in tokens.iter().zip(out.iter_mut()) {
                let (mut sum, mut min_sum) = (0.0_f32, 0.0_f32);
                for block in 0..blocks {
                    let span = BLOCK / F::SCALES_IN_BLOCK;
                    let mut term = 0.0;
                    for half in 0..F::SCALES_IN_BLOCK {
                        let pairs = weights[block].iter().zip(&token.codes[block]).skip(half * span).take(span);
                        let products: i32 = pairs.map(|(&weight, &code)| i32::from(weight) * i32::from(code)).sum();
                        term += products as f32 * scales[block][half];
                        if F::HAS_MINS {
                            min_sum = mins[block][half].mul_add(scaled_sum::<F>(token, block, half), min_sum);
                        }
                    }
                    sum = term.mul_add(token.scales[block], sum);
                }
                out[row] = factor.mul_add(sum, out[row]);
                if F::HAS_MINS {
                    out[row] = min_factor.mul_add(min_sum, out[row]);
                }
            }
        }
    }
}

/// The GEMM for a matrix unit `U`, with single lanes as its vectors, so that a model of the unit can run it on any host.
/// The kernel needs a multiple of [`SIDE`](matrix_unit::SIDE) tokens, and a thread that is fit for `U`.
pub fn matrix_unit_gemm<U: MatrixUnit>(ty: TensorType) -> Option<MatmulFn> {
    struct Modelled<U>(U);

    impl<U: MatrixUnit> Sweeps for Modelled<U> {
        type Unit = U;

        unsafe fn sweep<const HALVES: bool, const HAS_MINS: bool, const SHORT_SCALES: bool>(
            tile: Tile,
            count: usize,
            staging: &Staging,
            ahead: &mut Lookahead,
        ) {
            let lanes = Scalar(());
            matrix_unit::sweep::<U, _, { matrix_unit::SIDE }, HALVES, HAS_MINS, SHORT_SCALES>(
                lanes, tile, count, staging, ahead,
            );
        }
    }

    unsafe fn gemm<U: MatrixUnit, F: Format>(job: &PanelJob, out: *mut PanelRow, staging: &mut Staging) -> Signature {
        matrix_unit::gemm::<F, Scalar, Modelled<U>>(Scalar(()), job, out, staging);
        Signature { isa: Isa::Scalar, phase: Phase::Prefill }
    }

    macro_rules! by_type {
        ($floats:tt [$($name:ident)*]) => {
            match ty {
                $(TensorType::$name => Some(gemm::<U, crate::formats::$name>),)*
                _ => None,
            }
        };
    }
    with_matrix_types!(by_type!())
}

#[inline]
pub fn exp(x: f32) -> f32 {
    math::exp(Scalar(()), x)
}

#[inline]
pub fn sigmoid(x: f32) -> f32 {
    math::times_sigmoid(Scalar(()), 1.0, x)
}

/// ln(1 + e^x), as `max(x, 0) + 2 atanh(z)` with `z = e / (2 + e)` and `e = e^-|x|`. Nothing is fused.
#[inline]
pub fn softplus(x: f32) -> f32 {
    let small = exp(-x.abs());
    let z = small / (2.0 + small);
    let series = [13.0, 11.0, 9.0, 7.0, 5.0, 3.0, 1.0].iter().fold(0.0, |sum, odd| sum * (z * z) + 2.0 / odd);
    x.max(0.0) + z * series
}

#[derive(Clone, Copy)]
struct Scalar(());

macro_rules! plain_ops {
    ($(fn $name:ident($($arg:ident: $ty:ty),*) -> $out:ty $body:block)*) => {
        $(#[inline(always)] fn $name(self, $($arg: $ty),*) -> $out $body)*
    };
}

impl Lanes for Scalar {
    const ISA: Isa = Isa::Scalar;
    const PREFETCHING: Prefetching = Prefetching::FourStreams;
    const COUNT: usize = 1;
    type Int = i32;
    type Float = f32;

    memory_ops! {
        fn read(at: *const u8) -> i32 { at.cast::<i32>().read_unaligned() }
        fn write(at: *mut u8, value: i32) -> () { at.cast::<i32>().write_unaligned(value) }
        fn read_i8(at: *const u8) -> i32 { i32::from(*at as i8) }
        fn read_u16(at: *const u8) -> i32 { i32::from(at.cast::<u16>().read_unaligned()) }
        fn read_f16(at: *const u8) -> f32 { at.cast::<half::f16>().read_unaligned().to_f32_const() }
        fn write_i8(at: *mut i8, value: i32) -> () { *at = value as i8 }
    }

    plain_ops! {
        fn int(value: i32) -> i32 { value }
        fn and(a: i32, b: i32) -> i32 { a & b }
        fn or(a: i32, b: i32) -> i32 { a | b }
        fn xor(a: i32, b: i32) -> i32 { a ^ b }
        fn add_int(a: i32, b: i32) -> i32 { a.wrapping_add(b) }
        fn max_int(a: i32, b: i32) -> i32 { a.max(b) }
        fn shift_left(a: i32, bits: usize) -> i32 { a << bits }
        fn shift_right(a: i32, bits: usize) -> i32 { (a as u32 >> bits) as i32 }
        fn shift_right_signed(a: i32, bits: usize) -> i32 { a >> bits }
        fn look_up(table: &[u8; 16], indices: i32) -> i32 {
            i32::from_le_bytes(indices.to_le_bytes().map(|index| table[usize::from(index)]))
        }
        fn largest_int(a: i32) -> i32 { a }
        fn float(value: f32) -> f32 { value }
        fn add(a: f32, b: f32) -> f32 { a + b }
        fn sub(a: f32, b: f32) -> f32 { a - b }
        fn mul(a: f32, b: f32) -> f32 { a * b }
        fn div(a: f32, b: f32) -> f32 { a / b }
        fn fma(a: f32, b: f32, c: f32) -> f32 { a.mul_add(b, c) }
        fn max(a: f32, b: f32) -> f32 { a.max(b) }
        fn if_less(a: f32, b: f32, then: f32, otherwise: f32) -> f32 { if a < b { then } else { otherwise } }
        fn convert(a: i32) -> f32 { a as f32 }
        fn bits(a: f32) -> i32 { a.to_bits() as i32 }
        fn with_bits(a: i32) -> f32 { f32::from_bits(a as u32) }
        fn largest(a: f32) -> f32 { a }
        fn sum(a: f32) -> f32 { a }
        fn settle(a: f32) -> f32 { a }
    }
}
