//! A model on its way into a GGUF file.

use crate::Result;
use crate::gguf::{Metadata, TensorInfo};

/// A model with GGUF's keys, names and shapes, whose weights have not been read yet.
pub struct Source {
    pub metadata: Metadata,
    pub tensors: Vec<SourceTensor>,
}

/// Fills a buffer with a tensor's stored bytes from an offset.
pub type ReadAt = Box<dyn Fn(usize, &mut [u8]) -> Result<()> + Sync>;

pub struct SourceTensor {
    pub info: TensorInfo,
    pub read_at: ReadAt,
    /// Applied to each value, where GGUF stores a function of the original weight.
    pub adjust: Option<fn(f32) -> f32>,
    /// Whether it was trained in its quantised type, which no other type would improve on.
    pub keeps_type: bool,
}
