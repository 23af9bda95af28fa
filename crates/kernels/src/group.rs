//! Activations as the integer kernels read them.

use bytemuck::{Pod, Zeroable};

use crate::layout::{BLOCK, GROUP_BLOCKS};

/// 256 values of one token, in blocks of 32, with the sums that the weights' offsets and mins call for.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Group {
    pub codes: [[i8; BLOCK]; GROUP_BLOCKS],
    pub scales: [f32; GROUP_BLOCKS],
    /// The scale times the sum of the codes.
    pub scaled_sums: [f32; GROUP_BLOCKS],
    pub half_pair_sums: [[[i16; 2]; 2]; GROUP_BLOCKS],
    /// The sums of the codes at 4i and 4i + 1, and at 4i + 2 and 4i + 3: what each 16-bit lane of AVX2 meets.
    pub pair_sums: [[i16; 2]; GROUP_BLOCKS],
    /// Minus `BLOCK_OFFSET` times the sum of the codes: what cancels that offset in a weight's codes.
    pub offset_sums: [i32; GROUP_BLOCKS],
    pub half_scaled_sums: [[f32; 2]; GROUP_BLOCKS],
    /// The same for each half, and `HALF_OFFSET`.
    pub half_offset_sums: [[i32; 2]; GROUP_BLOCKS],
    /// `QUARTER_OFFSET` times the pair sums of each eight codes.
    pub quarter_offset_sums: [[[i16; 2]; 4]; GROUP_BLOCKS],
}
