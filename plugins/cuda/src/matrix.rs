//! Tensor types, and the size of a matrix on the device and in the host's panels.

use widelane_quant::TensorType::{self, *};

use crate::arguments::{GROUP, TILE_ROWS};
use crate::driver::Address;
use crate::{Failure, Result, abi};

pub const PANEL_ROWS: usize = 2 * TILE_ROWS;
/// Of everything that is placed within an allocation.
pub const ALIGNMENT: usize = 256;

/// Each type that has kernels, the bytes that a tile has for a row, and the type whose blocks the host's panels hold.
const TYPES: [(TensorType, usize, TensorType); 18] = [
    (Q4_K, 144, Q4_K),
    (Q5_K, 176, Q5_K),
    (Q6_K, 210, Q6_K),
    (Q3_K, 114, Q3_K),
    (Q2_K, 84, Q2_K),
    (Q8_0, 272, Q8_0),
    (Q4_0, 144, Q4_0),
    (Q4_1, 160, Q4_1),
    (Q5_0, 176, Q5_0),
    (Q5_1, 192, Q5_1),
    (IQ4_NL, 144, IQ4_NL),
    (IQ4_XS, 144, IQ4_XS),
    (IQ3_S, 144, IQ4_XS),
    (IQ3_XXS, 144, IQ4_XS),
    (MXFP4, 144, MXFP4),
    (F16, 512, F16),
    (BF16, 512, BF16),
    (F32, 1024, F32),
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
        PANEL_ROWS * TYPES[self.0].2.bytes_for(values)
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
}

impl Matrix {
    pub fn of(matrix: &abi::Matrix) -> Result<Self> {
        let ty = Type::all().find(|ty| ty.in_file().id() == matrix.r#type);
        let ty =
            ty.ok_or_else(|| Failure(abi::DECLINED, format!("it has no kernels for tensor type {}", matrix.r#type)))?;
        Ok(Self { id: matrix.id, ty, rows: matrix.rows as usize, depth: matrix.depth as usize, tiles: 0 })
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
