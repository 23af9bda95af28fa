//! A software model of AMX's registers, on which any host can run the loops that are written for them.

use std::cell::RefCell;

use widelane_base::gguf::TensorType;
use widelane_kernels::{MatmulFn, MatrixUnit, matrix_unit_gemm};

const ROWS: usize = 16;
const ROW_BYTES: usize = 64;

thread_local! {
    /// They start as garbage, as real ones hold whatever was last left in them.
    static REGISTERS: RefCell<[[[u8; ROW_BYTES]; ROWS]; 8]> =
        const { RefCell::new([[[0x5a; ROW_BYTES]; ROWS]; 8]) };
}

/// AMX's GEMM on the model, if it takes this type and this many tokens.
pub fn modelled_gemm(ty: TensorType, tokens: usize) -> Option<MatmulFn> {
    matrix_unit_gemm::<Model>(ty).filter(|_| tokens.is_multiple_of(ROWS))
}

/// It moves the same bytes as the hardware, so guard pages catch what they would there, and it panics where the
/// hardware would fault.
struct Model;

impl MatrixUnit for Model {
    unsafe fn load(register: usize, at: *const u8, stride: usize) {
        REGISTERS.with_borrow_mut(|registers| {
            for (index, row) in registers[register].iter_mut().enumerate() {
                // SAFETY: the trait's contract.
                row.copy_from_slice(unsafe { std::slice::from_raw_parts(at.add(index * stride), ROW_BYTES) });
            }
        });
    }

    unsafe fn clear(sums: usize) {
        REGISTERS.with_borrow_mut(|registers| registers[sums] = [[0; ROW_BYTES]; ROWS]);
    }

    unsafe fn multiply(sums: usize, tokens: usize, weights: usize) {
        REGISTERS.with_borrow_mut(|registers| {
            let [sums, tokens, weights] = registers.get_disjoint_mut([sums, tokens, weights]).expect("three registers");
            for (sums, token) in sums.iter_mut().zip(tokens) {
                for (column, sum) in sums.as_chunks_mut::<4>().0.iter_mut().enumerate() {
                    let signed = |byte: u8| i32::from(byte as i8);
                    let product = |k: usize| signed(token[k]) * signed(weights[k / 4][4 * column + k % 4]);
                    *sum = i32::from_ne_bytes(*sum).wrapping_add((0..ROW_BYTES).map(product).sum()).to_ne_bytes();
                }
            }
        });
    }

    unsafe fn store(sums: usize, at: *mut u8, stride: usize) {
        REGISTERS.with_borrow(|registers| {
            for (index, row) in registers[sums].iter().enumerate() {
                // SAFETY: the trait's contract.
                unsafe { at.add(index * stride).copy_from(row.as_ptr(), ROW_BYTES) };
            }
        });
    }
}
