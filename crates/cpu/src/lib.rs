//! Running widelane's kernels: the choice among them, packed weights, threads, and safe drivers over all that.

mod dispatch;
mod drivers;
mod measure;
mod memory;
#[cfg(test)]
mod tests;
mod threads;
mod weights;

pub use dispatch::host::Host;
pub use dispatch::trials::KernelTrial;
pub use dispatch::{Choice, Dispatch, Operation, Timing};
pub use drivers::attention::{AttentionShape, Run};
pub use drivers::cpu::Cpu;
pub use drivers::floats::Floats;
pub use drivers::matmul::{BAND_ROWS, Write};
pub use drivers::recurrence::{Convolution, Heads, Recurrence, RecurrenceInputs, Rule};
pub use drivers::selection::{Selection, Sparsity};
pub use measure::limits::Limits;
pub use measure::profile::{Profile, ProfileRow};
pub use memory::activations::{Activations, Forms};
pub use memory::buffer::Buffer;
pub use memory::kv::{KvCache, PagePool};
pub use memory::mask::Mask;
pub use memory::pooled::PooledKeys;
pub use threads::Threads;
pub use weights::matrix::{Matrix, RowRange};
pub use weights::store::Packed;
pub use widelane_kernels::attention::LONGEST_LATENT;
pub use widelane_kernels::formats::MATRIX_TYPES;
pub use widelane_kernels::layout::{BLOCK, HeadLayout, KV_BLOCK, KvType};
pub use widelane_kernels::{Activation, Isa, Pairing, Phase, Signature, exp, sigmoid, softplus};
