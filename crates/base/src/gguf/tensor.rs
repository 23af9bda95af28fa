//! A tensor's description, and its bytes in a mapped file.

use std::ops::Range;
use std::sync::Arc;

use super::TensorType;
use super::mapping::Mapping;
use crate::{Error, Result};

/// The most dimensions that ggml gives a tensor.
pub(super) const MAX_DIMS: usize = 4;

/// The name, shape and type of a tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorInfo {
    #[doc(hidden)]
    pub name: String,
    #[doc(hidden)]
    pub dims: Vec<usize>,
    #[doc(hidden)]
    pub ty: TensorType,
}

impl TensorInfo {
    /// Describes a tensor. `dims` starts with the length of a row.
    pub fn new(name: impl Into<String>, dims: &[usize], ty: TensorType) -> Self {
        Self { name: name.into(), dims: dims.to_vec(), ty }
    }

    /// A tensor whose data is in memory.
    #[doc(hidden)]
    pub fn with_bytes(self, bytes: Vec<u8>) -> Result<Tensor> {
        assert_eq!(self.byte_len()?, bytes.len());
        Ok(Tensor { info: self, range: 0..bytes.len(), mapping: Arc::new(Mapping::in_memory(&bytes)) })
    }

    /// The size of the tensor's data, or why no such tensor can exist.
    pub(super) fn byte_len(&self) -> Result<usize> {
        let Self { name, dims, ty } = self;
        let refuse = |why: &str| Error::BadModel(format!("tensor {name} has the shape {dims:?}, {why}"));
        if dims.is_empty() || dims.len() > MAX_DIMS || dims.contains(&0) {
            return Err(refuse(&format!("but must have 1 to {MAX_DIMS} dimensions, none of them 0")));
        }
        if !dims[0].is_multiple_of(ty.block_len()) {
            return Err(refuse(&format!("but a row of {ty} must be a multiple of {} values", ty.block_len())));
        }
        dims.iter()
            .try_fold(1usize, |values, &dim| values.checked_mul(dim))
            .and_then(|values| (values / ty.block_len()).checked_mul(ty.block_bytes()))
            .ok_or_else(|| refuse("which is too large to address"))
    }
}

/// A tensor in an open file. A clone shares the file's mapping, and keeps it alive.
#[derive(Clone, Debug)]
pub struct Tensor {
    pub(super) info: TensorInfo,
    pub(super) mapping: Arc<Mapping>,
    /// Where the data lies in the mapping; checked when the file was opened.
    pub(super) range: Range<usize>,
}

impl Tensor {
    /// The name, such as `blk.0.attn_q.weight`.
    pub fn name(&self) -> &str {
        &self.info.name
    }

    /// One to four dimensions, none of them 0. The length of a row comes first.
    pub fn dims(&self) -> &[usize] {
        &self.info.dims
    }

    /// The same data under other dimensions.
    #[doc(hidden)]
    pub fn reshaped(&self, dims: &[usize]) -> Result<Self> {
        let info = TensorInfo::new(self.name(), dims, self.ty());
        assert_eq!(info.byte_len()?, self.range.len());
        Ok(Self { info, ..self.clone() })
    }

    /// How the values are stored.
    pub fn ty(&self) -> TensorType {
        self.info.ty
    }

    /// The data, row after row, aligned to at least 8 bytes. Pages are read from the file as they are touched.
    pub fn bytes(&self) -> &[u8] {
        &self.mapping.bytes()[self.range.clone()]
    }

    /// Asks the system to drop the pages of `range`, a part of [`bytes`](Self::bytes), from the resident set.
    /// The bytes stay readable.
    pub fn release(&self, range: Range<usize>) {
        self.mapping.release(self.in_file(range));
    }

    /// Asks the system to start reading the pages of `range`, a part of [`bytes`](Self::bytes).
    #[doc(hidden)]
    pub fn request(&self, range: Range<usize>) {
        self.mapping.request(self.in_file(range));
    }

    fn in_file(&self, range: Range<usize>) -> Range<usize> {
        let place = |offset: usize| self.range.start + offset.min(self.range.len());
        place(range.start)..place(range.end)
    }

    /// Copies the data at `offset` into `out` with a system call, so that no page joins the resident set.
    pub fn read_at(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        if offset.checked_add(out.len()).is_none_or(|end| end > self.range.len()) {
            let (count, name, size) = (out.len(), self.name(), self.range.len());
            return Err(Error::BadInput(format!("cannot read {count} bytes at {offset} of {name}, which has {size}")));
        }
        self.mapping.read_at(self.range.start + offset, out)
    }
}
