//! Everything that runs on the CPU: kernels, the choice among them, packing, threads, and safe drivers over all that.

mod activations;
mod attention;
mod buffer;
mod deal;
mod delta;
mod dispatch;
mod engine;
mod floats;
mod isa;
mod kernels;
mod kv;
mod layout;
mod limits;
mod matmul;
mod matrix;
mod pack;
mod pool;
mod profile;
mod recode;
mod sample;
#[cfg(test)]
mod tests;
mod threads;
mod timing_cache;

pub(crate) use activations::Activations;
pub(crate) use attention::{AttentionShape, Run};
pub(crate) use buffer::Buffer;
pub(crate) use delta::{DeltaInputs, DeltaShape, DeltaState};
pub use dispatch::{Choice, Timing};
pub(crate) use dispatch::{Dispatch, Operation};
pub(crate) use engine::Engine;
pub(crate) use floats::Floats;
pub use isa::{Host, Isa};
pub use kernels::Phase;
pub(crate) use kernels::{Activation, Pairing, Signature, exp, sigmoid, softplus};
pub(crate) use kv::{KvCache, PagePool};
pub use layout::KvType;
pub(crate) use layout::{BLOCK, HeadLayout, KV_BLOCK, MATRIX_TYPES};
pub use limits::Limits;
pub(crate) use matmul::Write;
pub(crate) use matrix::{Matrix, RowRange, pack_matrices};
pub use profile::{Profile, ProfileRow};
pub use sample::KernelTrial;
pub use threads::Threads;
