//! Inner loops. They neither allocate nor spawn.
//!
//! - [`formats`] has a record for each tensor type: how it is packed, and how it is unpacked.
//! - `loops` has the loops, written once over a trait of vector operations. A lane is an output row, so the width of a
//!   register cannot change the order of any sum.
//! - `sets` has the instruction sets. Each supplies its vector operations and its integer dot product, and instantiates
//!   the loops inside thin `#[target_feature]` entries.
//!
//! Everything below an entry must be `#[inline(always)]`: in a function that is not inlined, each intrinsic becomes a call.

// These functions are pointer arithmetic from end to end, under the one contract that each states.
#![allow(unsafe_op_in_unsafe_fn)]
// Register tiles are small arrays that several indices walk together, and unrolled indices are often 0 or 1.
#![allow(clippy::needless_range_loop, clippy::identity_op, clippy::erasing_op, clippy::absurd_extreme_comparisons)]
// The methods of a trait share the `# Safety` section of the trait.
#![allow(clippy::missing_safety_doc)]

#[macro_use]
mod unroll;
#[macro_use]
pub mod formats;

mod group;
mod job;
mod kv_block;
pub mod layout;
mod loops;
mod sets;

pub use group::Group;
pub use job::{MatmulFn, PanelJob, PanelRow, Phase, Signature};
pub use loops::ahead::{Prefetching, STREAMS, prefetch};
pub use loops::elementwise::{Activation, GroupPart, Pairing};
pub use loops::matrix_unit::MatrixUnit;
pub use loops::staged_tile::Staging;
pub use loops::{attention, convolution, recurrence};
pub use sets::scalar::{exp, matrix_unit_gemm, sigmoid, softplus};
pub use sets::{Isa, Job, KernelSet, Loops, MatmulKernel, TABLE, detected_features, set_up_thread, withheld_isa};
