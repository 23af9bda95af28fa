//! Reading and writing GGUF files.
//!
//! [`Gguf::open`] maps a file and checks every length and offset in it, so the bytes of each [`Tensor`] can be used
//! with no further check. [`Writer`] streams a new file, which appears whole or not at all.

mod file;
mod header;
mod mapping;
mod metadata;
#[doc(hidden)]
pub mod split;
mod tensor;
mod value;
mod writer;

pub use file::Gguf;
pub use metadata::Metadata;
pub use tensor::{Tensor, TensorInfo};
pub use value::{Array, FromValue, Value};
pub use widelane_quant::TensorType;
pub use writer::Writer;

const MAGIC: &[u8; 4] = b"GGUF";
