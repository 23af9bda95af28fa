//! What passes read and write: buffers, the inputs of products, and the KV cache.

pub mod activations;
pub mod buffer;
pub mod kv;
pub mod mask;
pub mod pooled;
