//! How weights and the KV cache lie in memory.
//!
//! A matrix is cut into panels of 32 rows. For each of the file's blocks along the depth, a panel holds the 32 rows'
//! blocks interleaved field by field: the field at byte `o` of row `r`'s block is at `32 * o + r * size`, where `size`
//! is 4 for a word of codes and 2 for an f16. So a lane of a register is a row, a panel is read front to back, and a
//! weight takes the bits that it takes in the file.
//!
//! Within those bits, five types have their codes rearranged, so that each block of 32 values has words of its own and
//! one short loop unpacks them all. Q4_K takes Q4_0's form. The five- and six-bit types are [`Splice`]d.

use std::ops::Range;

use widelane_quant::TensorType::{self, *};

pub const PANEL_ROWS: usize = 32;
/// Values under one activation scale.
pub const BLOCK: usize = 32;
/// Values whose terms are summed before they join the total.
pub const GROUP: usize = 256;
pub const GROUP_BLOCKS: usize = GROUP / BLOCK;
/// Positions whose attention is worked out before it is merged.
pub const KV_BLOCK: usize = 64;
pub const CACHE_LINE: usize = 64;
/// The largest offsets that weights' codes carry: in types that scale whole blocks, and in those that scale halves.
pub const BLOCK_OFFSET: i32 = 128;
pub const HALF_OFFSET: i32 = 32;

/// The types that have matrix kernels.
pub const MATRIX_TYPES: [TensorType; 18] =
    [F32, F16, BF16, Q8_0, Q6_K, Q5_K, Q5_1, Q5_0, Q4_K, Q4_1, Q4_0, IQ4_NL, IQ4_XS, MXFP4, Q3_K, IQ3_S, IQ3_XXS, Q2_K];

/// The 16 integers that the IQ3 code books are made of, with their signs.
pub const IQ3_S_VALUES: [i8; 16] = [-15, -13, -11, -9, -7, -5, -3, -1, 1, 3, 5, 7, 9, 11, 13, 15];
pub const IQ3_XXS_VALUES: [i8; 16] = [-62, -52, -44, -36, -28, -20, -12, -4, 4, 12, 20, 28, 36, 44, 52, 62];

/// A quad (four codes, one in each byte) as the exclusive or of some words, each shifted right, with the bits above a
/// code's width then cleared. The first quads are the words' own low bits, and the others are made of the spare high
/// ones. Packing sets those so that whatever else the shifts bring in cancels, which saves a mask for each part.
pub type Splice = &'static [(usize, usize)];

/// A block's eight quads, in five words.
pub const FIVE_BIT_QUADS: [Splice; 8] = [
    &[(0, 0)],
    &[(1, 0)],
    &[(2, 0)],
    &[(3, 0)],
    &[(4, 0)],
    &[(0, 3), (1, 5)],
    &[(2, 3), (3, 5)],
    &[(4, 3), (1, 7), (3, 6)],
];
/// Half a block's four quads, in three words.
pub const SIX_BIT_QUADS: [Splice; 4] = [&[(0, 0)], &[(1, 0)], &[(2, 0)], &[(0, 2), (1, 4), (2, 6)]];

#[inline]
pub const fn is_float(ty: TensorType) -> bool {
    ty.block_len() == 1
}

/// The type whose blocks a panel of `ty` holds. Code books do not suit SIMD lanes, so IQ3 is widened, with no loss.
#[inline]
pub const fn stored_type(ty: TensorType) -> TensorType {
    if matches!(ty, IQ3_S | IQ3_XXS) { IQ4_XS } else { ty }
}

/// The bytes of a stored block that are interleaved as words. The rest are f16s, or MXFP4's one exponent.
#[inline]
pub const fn word_bytes(stored: TensorType) -> Range<usize> {
    let all = stored.block_bytes();
    match stored {
        F32 => 0..all,
        MXFP4 => 1..all,
        F16 | BF16 | Q4_0 | Q5_0 | Q8_0 | IQ4_NL => 2..all,
        Q3_K | Q6_K => 0..all - 2,
        Q2_K => 0..all - 4,
        _ => 4..all,
    }
}

#[inline]
pub const fn row_bytes(ty: TensorType, depth: usize) -> usize {
    depth / ty.block_len() * ty.block_bytes()
}

#[inline]
pub const fn panel_bytes(ty: TensorType, depth: usize) -> usize {
    PANEL_ROWS * row_bytes(stored_type(ty), depth)
}

/// How keys and values are kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum KvType {
    /// Half precision.
    #[default]
    F16,
    /// Eight bits, with a scale for each head at each position.
    Q8,
}

/// One KV head's block of 64 positions: two panels of keys (a row is a position), then panels of values (a row is a
/// channel), then for `Q8` the 64 keys' and the 64 values' f32 scales.
#[derive(Clone, Copy, Debug)]
pub struct HeadLayout {
    pub ty: KvType,
    pub size: usize,
}

impl HeadLayout {
    #[inline]
    pub fn element_bytes(self) -> usize {
        if self.ty == KvType::F16 { 2 } else { 1 }
    }

    #[inline]
    pub fn padded_size(self) -> usize {
        self.size.next_multiple_of(PANEL_ROWS)
    }

    #[inline]
    pub fn values_offset(self) -> usize {
        KV_BLOCK * self.size * self.element_bytes()
    }

    #[inline]
    pub fn scales_offset(self) -> usize {
        self.values_offset() + KV_BLOCK * self.padded_size() * self.element_bytes()
    }

    #[inline]
    pub fn bytes(self) -> usize {
        self.scales_offset() + if self.ty == KvType::Q8 { 2 * KV_BLOCK * size_of::<f32>() } else { 0 }
    }
}
