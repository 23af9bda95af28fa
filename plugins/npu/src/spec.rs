//! The layers and heads that the plugin takes, read from the interface's raw descriptions.

use std::ffi::CStr;
use std::ops::Range;
use std::slice;

use crate::quant::TensorType;
use crate::{Result, abi, quant};

#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub name: &'a CStr,
    pub id: u32,
    pub ty: TensorType,
    pub rows: usize,
    pub depth: usize,
    pub data: &'a [u8],
}

impl Matrix<'_> {
    pub fn part(self, rows: Range<usize>) -> Self {
        let stride = self.ty.bytes_for(self.depth);
        Self { rows: rows.len(), data: &self.data[rows.start * stride..rows.end * stride], ..self }
    }

    /// # Safety
    /// `raw` is as the header describes, for as long as the result is used.
    unsafe fn read(raw: &abi::Matrix) -> Result<Self> {
        let ty = TensorType::from_id(raw.r#type).filter(|&ty| quant::can_dequantize(ty));
        let ty = ty.ok_or_else(|| format!("the NPU plugin cannot convert tensor type {}", raw.r#type))?;
        // SAFETY: as the caller promises.
        let (name, data) =
            unsafe { (CStr::from_ptr(raw.name), slice::from_raw_parts(raw.data.cast(), raw.bytes as usize)) };
        Ok(Self { name, id: raw.id, ty, rows: raw.rows as usize, depth: raw.depth as usize, data })
    }
}

#[derive(Clone, Copy)]
pub struct Norm<'a> {
    pub weights: &'a [f32],
    pub epsilon: f32,
}

impl Norm<'_> {
    /// # Safety
    /// The weights are null or `len` values.
    unsafe fn read(raw: &abi::Norm, len: usize) -> Option<Self> {
        // SAFETY: as the caller promises.
        unsafe { optional(raw.weights, len) }.map(|weights| Self { weights, epsilon: raw.epsilon })
    }
}

/// # Safety
/// `values` is null or `len` values.
unsafe fn optional<'a>(values: *const f32, len: usize) -> Option<&'a [f32]> {
    // SAFETY: as the caller promises.
    (!values.is_null()).then(|| unsafe { slice::from_raw_parts(values, len) })
}

/// Layers of one shape share their scratch and their attention graphs.
#[derive(Clone, Copy, PartialEq)]
pub struct Shape {
    pub width: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub gated: bool,
}

#[derive(Clone, Copy)]
pub struct Rope {
    pub index: usize,
    pub rotated: usize,
    pub adjacent: bool,
}

impl Rope {
    /// The places in a head of each pair's two values.
    pub fn pairs(self) -> impl Iterator<Item = [usize; 2]> {
        let count = self.rotated / 2;
        (0..count).map(move |pair| if self.adjacent { [2 * pair, 2 * pair + 1] } else { [pair, pair + count] })
    }
}

/// What makes queries, keys or values.
pub struct Projection<'a> {
    pub matrix: Matrix<'a>,
    pub bias: Option<&'a [f32]>,
    pub norm: Option<Norm<'a>>,
}

pub struct Layer<'a> {
    pub shape: Shape,
    pub rope: Rope,
    pub scale: f32,
    pub mixer_norm: Option<Norm<'a>>,
    pub query: Projection<'a>,
    pub key: Projection<'a>,
    pub value: Projection<'a>,
    pub output: Matrix<'a>,
    pub ffn_norm: Option<Norm<'a>>,
    pub gate: Matrix<'a>,
    pub up: Matrix<'a>,
    pub down: Matrix<'a>,
}

impl<'a> Layer<'a> {
    /// An error is the reason to decline the layer.
    ///
    /// # Safety
    /// `raw` is as the header describes, for as long as the result is used.
    pub unsafe fn read(raw: &'a abi::Layer) -> Result<Self> {
        // SAFETY: as the caller promises; each length is the header's.
        unsafe {
            let attention = raw.attention.as_ref().ok_or("the NPU plugin takes no delta layers")?;
            if attention.window != 0 || raw.activation != abi::SILU {
                return Err("the NPU plugin takes no layers with a sliding window or GELU".into());
            }
            let [width, heads, kv_heads, head_size, index, rotated] = [
                raw.up.depth,
                attention.heads,
                attention.kv_heads,
                attention.head_size,
                attention.rope,
                attention.rotated,
            ]
            .map(|size| size as usize);
            let projection = |matrix, bias, norm: Option<&abi::Norm>| {
                let norm = norm.and_then(|norm| Norm::read(norm, head_size));
                Matrix::read(matrix).map(|matrix| Projection { matrix, bias: optional(bias, matrix.rows), norm })
            };
            Ok(Self {
                shape: Shape { width, heads, kv_heads, head_size, gated: attention.gated != 0 },
                rope: Rope { index, rotated, adjacent: attention.pairing == abi::PAIR_ADJACENT },
                scale: attention.scale,
                mixer_norm: Norm::read(&raw.mixer_norm, width),
                query: projection(&attention.query, attention.query_bias, Some(&attention.query_norm))?,
                key: projection(&attention.key, attention.key_bias, Some(&attention.key_norm))?,
                value: projection(&attention.value, attention.value_bias, None)?,
                output: Matrix::read(&attention.output)?,
                ffn_norm: Norm::read(&raw.ffn_norm, width),
                gate: Matrix::read(&raw.gate)?,
                up: Matrix::read(&raw.up)?,
                down: Matrix::read(&raw.down)?,
            })
        }
    }

    pub fn matrices(&self) -> [Matrix<'a>; 7] {
        [self.query.matrix, self.key.matrix, self.value.matrix, self.output, self.gate, self.up, self.down]
    }
}

pub struct Head<'a> {
    pub norm: Option<Norm<'a>>,
    pub matrix: Matrix<'a>,
}

impl<'a> Head<'a> {
    /// # Safety
    /// As for [`Layer::read`].
    pub unsafe fn read(raw: &'a abi::Head) -> Result<Self> {
        // SAFETY: as the caller promises.
        unsafe {
            Ok(Self { norm: Norm::read(&raw.norm, raw.matrix.depth as usize), matrix: Matrix::read(&raw.matrix)? })
        }
    }
}
