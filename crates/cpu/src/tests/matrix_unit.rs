//! A software model of AMX's registers, on which any host can run the loops that are written for them.

use std::cell::RefCell;

use widelane_base::gguf::TensorType;
use widelane_kernels::{MATRIX_UNIT_SHAPES as SHAPES, MatmulFn, MatrixUnit, matrix_unit_gemm};

const MOST_ROWS: usize = 16;
const MOST_ROW_BYTES: usize = 64;

thread_local! {
    /// They start as garbage, as real ones hold whatever was last left in them.
    static REGISTERS: RefCell<[[[u8; MOST_ROW_BYTES]; MOST_ROWS]; 8]> =
        const { RefCell::new([[[0x5a; MOST_ROW_BYTES]; MOST_ROWS]; 8]) };
}

/// AMX's GEMM on the model, if it takes this type and this many tokens.
pub fn modelled_gemm(ty: TensorType, tokens: usize) -> Option<MatmulFn> {
    matrix_unit_gemm::<Model>(ty).filter(|_| tokens >= MOST_ROWS)
}

/// It moves the same bytes as the hardware, so guard pages catch what they would there, and it panics where the
/// hardware would fault.
struct Model;

impl MatrixUnit for Model {
    unsafe fn load(register: usize, at: *const u8, stride: usize) {
        let (rows, bytes) = SHAPES[register];
        REGISTERS.with_borrow_mut(|registers| {
            for (index, row) in registers[register][..rows].iter_mut().enumerate() {
                // SAFETY: the trait's contract.
                row[..bytes].copy_from_slice(unsafe { std::slice::from_raw_parts(at.add(index * stride), bytes) });
            }
        });
    }

    unsafe fn clear(sums: usize) {
        REGISTERS.with_borrow_mut(|registers| registers[sums] = [[0; MOST_ROW_BYTES]; MOST_ROWS]);
    }

    unsafe fn multiply(sums: usize, tokens: usize, weights: usize) {
        let [(rows, sum_bytes), (token_rows, depth), (quads, weight_bytes)] =
            [sums, tokens, weights].map(|r| SHAPES[r]);
        assert!(rows == token_rows && depth == 4 * quads && sum_bytes == weight_bytes, "the shapes do not agree");
        REGISTERS.with_borrow_mut(|registers| {
            let [sums, tokens, weights] = registers.get_disjoint_mut([sums, tokens, weights]).expect("three registers");
            for (sums, token) in sums[..rows].iter_mut().zip(tokens) {
                for (column, sum) in sums[..sum_bytes].as_chunks_mut::<4>().0.iter_mut().enumerate() {
                    let signed = |byte: u8| i32::from(byte as i8);
                    let product = |k: usize| signed(token[k]) * signed(weights[k / 4][4 * column + k % 4]);
                    *sum = i32::from_ne_bytes(*sum).wrapping_add((0..depth).map(product).sum()).to_ne_bytes();
                }
            }
        });
    }

    unsafe fn store(sums: usize, at: *mut u8, stride: usize) {
        let (rows, bytes) = SHAPES[sums];
        REGISTERS.with_borrow(|registers| {
            for (index, row) in registers[sums][..rows].iter().enumerate() {
                // SAFETY: the trait's contract.
                unsafe { at.add(index * stride).copy_from(row[..bytes].as_ptr(), bytes) };
            }
        });
    }
}
