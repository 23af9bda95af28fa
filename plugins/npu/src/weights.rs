//! Converts a matrix to int8 with one f16 scale a row.
//!
//! Groups of 32 would keep the file's values, but Intel's compiler turns them into blobs that are no smaller.

use half::f16;
use rayon::prelude::*;

use crate::spec::Matrix;
use crate::{Result, quant};

pub const FORM: &str = "int8 with an f16 scale for each row";

/// The size of the codes, row after row, followed by the scales.
pub fn converted_bytes(rows: usize, depth: usize) -> usize {
    rows * (depth + size_of::<f16>())
}

/// `out` may have room for more rows than the matrix has; those are left alone.
pub fn convert(matrix: &Matrix<'_>, out: &mut [u8]) -> Result<()> {
    let rows = out.len() / converted_bytes(1, matrix.depth);
    let (codes, scales) = out.split_at_mut(rows * matrix.depth);
    let sources = matrix.data.par_chunks_exact(matrix.ty.bytes_for(matrix.depth));
    sources.zip(codes.par_chunks_exact_mut(matrix.depth)).zip(scales.par_chunks_exact_mut(2)).try_for_each_init(
        || vec![0.0; matrix.depth],
        |values, ((source, codes), scale)| {
            quant::dequantize(matrix.ty, source, values);
            let bad = || format!("{:?} has a weight that is not finite or is huge; fetch the file again", matrix.name);
            scale.copy_from_slice(&round_row(values, codes).ok_or_else(bad)?.to_le_bytes());
            Ok(())
        },
    )
}

fn round_row(values: &[f32], codes: &mut [u8]) -> Option<f16> {
    // As integers, magnitudes keep their order and NaN is the largest.
    let largest = f32::from_bits(values.iter().map(|value| value.abs().to_bits()).max()?);
    if !(0.0..f16::MAX.to_f32()).contains(&largest) {
        return None;
    }
    // A device may flush a subnormal scale to zero.
    let scale = f16::from_f32(largest / 127.0).max(f16::MIN_POSITIVE);
    let inverse = 1.0 / scale.to_f32();
    for (code, value) in codes.iter_mut().zip(values) {
        *code = (value * inverse + 0.5f32.copysign(*value)) as i8 as u8;
    }
    Some(scale)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::quant::TensorType;

    fn converted(ty: TensorType, data: &[u8], rows: usize, room: usize) -> Result<Vec<u8>> {
        let mut out = vec![0; converted_bytes(room, 64)];
        convert(&Matrix { name: c"w", id: 0, ty, rows, depth: 64, data }, &mut out).map(|()| out)
    }

    #[test]
    fn each_weight_is_within_half_a_step() {
        let block_scales = [0.5f32, 0.01, 0.0, 0.0, 3e-4, 2e-3].map(f16::from_f32);
        let code = |index: usize| (index * 37 % 255) as i32 - 127;
        let blocks = block_scales.iter().enumerate().flat_map(|(block, scale)| {
            scale.to_le_bytes().into_iter().chain((0..32).map(move |at| code(32 * block + at) as u8))
        });
        let out = converted(TensorType::Q8_0, &Vec::from_iter(blocks), 3, 4).unwrap();
        let (codes, scales) = out.split_at(4 * 64);
        for (index, &stored) in codes.iter().enumerate() {
            let step = f16::from_le_bytes(scales.as_chunks().0[index / 64]).to_f32();
            let weight = block_scales.get(index / 32).map_or(0.0, |scale| scale.to_f32() * code(index) as f32);
            assert!((f32::from(stored as i8) * step - weight).abs() <= 0.501 * step, "weight {index}");
        }
        for row in [0, 2] {
            assert_eq!(codes[64 * row..][..64].iter().map(|&code| (code as i8).unsigned_abs()).max(), Some(127));
        }
    }

    #[test]
    fn weights_that_f16_cannot_hold_are_refused() {
        for bad in [f32::NAN, f32::NEG_INFINITY, 1e9] {
            let mut values = [1.0; 64];
            values[9] = bad;
            assert!(converted(TensorType::F32, bytemuck::cast_slice(&values), 1, 1).unwrap_err().contains("\"w\""));
        }
    }
}
