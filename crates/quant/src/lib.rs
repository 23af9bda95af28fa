//! The block formats of weights: their sizes, dequantisers and quantisers.

#[rustfmt::skip]
pub mod code_books;
mod dequantize;
mod fit;
mod iq3;
mod lanes;
mod low_bits;
mod quantize;
mod tensor_type;

pub use dequantize::{Dequantizer, IQ4_VALUES, MXFP4_VALUES, can_dequantize, dequantize};
pub use quantize::{largest_weight, quantize};
pub use tensor_type::{TensorType, dequantizer};

/// The little-endian f16 at `offset`.
fn f16_at(block: &[u8], offset: usize) -> f32 {
    half::f16::from_le_bytes([block[offset], block[offset + 1]]).to_f32()
}

/// The little-endian u32 at `offset`.
fn u32_at(block: &[u8], offset: usize) -> u32 {
    u32::from_le_bytes(std::array::from_fn(|index| block[offset + index]))
}
