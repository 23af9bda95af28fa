//! Tensor types, and the size of a matrix on the device and in the host's panels.

use widelane_quant::TensorType::{self, *};

use crate::arguments::{GROUP, TILE_ROWS};
use crate::driver::Address;
use crate::{Failure, Result, abi};

pub const PANEL_ROWS: usize = 2 * TILE_ROWS;
/// Of everything that is placed within an allocation.
pub const ALIGNMENT: usize = 256;

/// Each type that has kernels, and the bytes that a tile has for a row.
const TYPES: [(TensorType, usize); 28] = [
    (Q4_K, 144),
    (Q5_K, 176),
    (Q6_K, 210),
    (Q3_K, 114),
    (Q2_K, 84),
    (Q8_0, 272),
    (Q4_0, 144),
    (Q4_1, 160),
    (Q5_0, 176),
    (Q5_1, 192),
    (IQ4_NL, 144),
    (IQ4_XS, 144),
    (IQ3_S, 112),
    (IQ3_XXS, 98),
    (IQ2_S, 82),
    (IQ2_XS, 80),
    (IQ2_XXS, 66),
    (IQ1_M, 64),
    (IQ1_S, 50),
    (TQ2_0, 66),
    (TQ1_0, 64),
    (Q2_0, 80),
    (Q1_0, 36),
    (MXFP4, 144),
    (NVFP4, 144),
    (F16, 512),
    (BF16, 512),
    (F32, 1024),
];

/// A tensor type that has kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Type(usize);

impl Type {
    pub fn all() -> impl Iterator<Item = Self> {
        (0..TYPES.len()).map(Self)
    }

    pub fn in_file(self) -> TensorType {
        TYPES[self.0].0
    }

    pub fn is_float(self) -> bool {
        self.in_file().block_len() == 1
    }

    pub fn tile_bytes(self) -> usize {
        TILE_ROWS * TYPES[self.0].1
    }

    /// What a panel in the host's memory has for this many values of each row.
    pub fn panel_bytes(self, values: usize) -> usize {
        PANEL_ROWS * self.in_file().bytes_for(values)
    }
}

#[derive(Clone, Copy)]
pub struct Matrix {
    pub id: u32,
    pub ty: Type,
    pub rows: usize,
    pub depth: usize,
    /// For weights that move, an offset from where they are put.
    pub tiles: Address,
    /// For each expert, what its products are multiplied by, and what is then added to them. Either may be 0.
    pub scales: Address,
    pub bias: Address,
}

impl Matrix {
    pub fn of(matrix: &abi::Matrix) -> Result<Self> {
        let ty = Type::all().find(|ty| ty.in_file().id() == matrix.r#type);
        let ty =
            ty.ok_or_else(|| Failure(abi::DECLINED, format!("it has no kernels for tensor type {}", matrix.r#type)))?;
        Ok(Self {
            id: matrix.id,
            ty,
            rows: matrix.rows as usize,
            depth: matrix.depth as usize,
            tiles: 0,
            scales: 0,
            bias: 0,
        })
    }

    pub fn panels(&self) -> usize {
        self.rows.div_ceil(PANEL_ROWS)
    }

    /// One panel in the host's memory.
    pub fn panel_bytes(&self) -> usize {
        self.ty.panel_bytes(self.depth)
    }

    /// The same rows on the device.
    pub fn tiled_panel_bytes(&self) -> usize {
        2 * self.depth.div_ceil(GROUP) * self.ty.tile_bytes()
    }

    pub fn bytes(&self) -> usize {
        (self.panels() * self.tiled_panel_bytes()).next_multiple_of(ALIGNMENT)
    }

    pub fn multiply_adds(&self) -> usize {
        self.rows * self.depth
    }
}
