//! Inner loops. They neither allocate nor spawn.
//!
//! The loops are written once over [`lanes::Lanes`], where a lane is an output row, so the width of a register cannot
//! change the order of any sum. Each instruction set supplies its vector operations and its integer dot product, and
//! instantiates the loops inside thin `#[target_feature]` entries. Everything below an entry must be
//! `#[inline(always)]`: in a function that is not inlined, each intrinsic becomes a call.

// These functions are pointer arithmetic from end to end, under the one contract that each states.
#![allow(unsafe_op_in_unsafe_fn)]
// Register tiles are small arrays that several indices walk together, and unrolled indices are often 0 or 1.
#![allow(clippy::needless_range_loop, clippy::identity_op, clippy::erasing_op, clippy::absurd_extreme_comparisons)]

#[macro_use]
mod entries;

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod scalar;

mod ahead;
pub mod attention;
pub mod delta;
mod dot;
mod elementwise;
mod float_matmul;
mod formats;
mod group;
mod integer_matmul;
mod isa;
mod kv_block;
mod lanes;
pub mod layout;
mod math;
mod pack;
mod packed_tile;
mod recode;
mod staged_tile;
mod tile;

pub use ahead::{STREAMS, prefetch, reads_one_stream};
pub use elementwise::{Activation, GroupPart, Pairing};
pub use group::Group;
pub use isa::{Isa, detected_features};
pub use pack::pack_panel;
pub use scalar::{exp, sigmoid, softplus};
pub use staged_tile::Staging;

use self::ahead::Ahead;
use self::layout::PANEL_ROWS;
use widelane_quant::TensorType;

/// Every instruction set's kernels in this build, narrowest first.
pub static TABLE: &[&KernelSet] = &[
    &scalar::KERNELS,
    #[cfg(target_arch = "x86_64")]
    &avx2::KERNELS,
    #[cfg(target_arch = "x86_64")]
    &avx2::VNNI_KERNELS,
    #[cfg(target_arch = "x86_64")]
    &avx512::KERNELS,
    #[cfg(target_arch = "aarch64")]
    &neon::KERNELS,
    #[cfg(target_arch = "aarch64")]
    &neon::DOTPROD_KERNELS,
    #[cfg(target_arch = "aarch64")]
    &neon::I8MM_KERNELS,
];

type TableRows = &'static [MatmulKernel];

/// The kernels of one instruction set.
pub struct KernelSet {
    pub isa: Isa,
    pub matmuls: &'static [TableRows],
    /// Absent where the instruction set adds only integer instructions.
    pub loops: Option<Loops>,
}

/// The two shapes of a matrix kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// Several tokens at once, by a GEMM.
    Prefill,
    /// One token, by a matvec.
    Decode,
}

impl Phase {
    #[doc(hidden)]
    pub const ALL: [Self; 2] = [Self::Prefill, Self::Decode];

    #[doc(hidden)]
    #[inline]
    pub fn of_batch(tokens: usize) -> Self {
        if tokens == 1 { Self::Decode } else { Self::Prefill }
    }
}

impl std::fmt::Display for Phase {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.pad(if *self == Self::Prefill { "prefill" } else { "decode" })
    }
}

/// One row of the kernel table.
#[derive(Clone, Copy)]
pub struct MatmulKernel {
    pub ty: TensorType,
    pub phase: Phase,
    pub run: MatmulFn,
}

/// Multiplies the job's panels by its tokens, overwriting a row of `out` for each pair, and returns its own identity.
///
/// The caller guarantees the instruction set, the job's pointers, one token for a decode kernel, and more for a
/// prefill kernel.
pub type MatmulFn = unsafe fn(&PanelJob, *mut PanelRow, &mut Staging) -> Signature;

/// What a kernel says of itself. The dispatch report counts these, not the table's labels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signature {
    pub isa: Isa,
    pub phase: Phase,
}

/// One token's outputs for one panel.
pub type PanelRow = [f32; PANEL_ROWS];

/// Packed panels and the tokens to multiply by them.
#[derive(Clone, Copy)]
pub struct PanelJob {
    pub panel: *const u8,
    /// One, or [`STREAMS`] that start `panel_stride` bytes apart and are read side by side.
    pub panels: usize,
    pub panel_stride: usize,
    /// Values in a row; a multiple of 32.
    pub depth: usize,
    pub tokens: usize,
    /// For quantised weights: token `t`'s group `g` is at `g * group_stride + t`.
    pub groups: *const Group,
    pub group_stride: usize,
    /// For float weights: `depth` values for each token.
    pub floats: *const f32,
}

impl PanelJob {
    #[inline(always)]
    fn panel(&self, index: usize) -> *const u8 {
        self.panel.wrapping_add(index * self.panel_stride)
    }

    /// The memory from `offset` on in each panel, and in the panels that follow them.
    #[inline(always)]
    fn ahead(&self, isa: Isa, offset: usize, step: usize) -> Ahead {
        const BETWEEN_REQUESTS: usize = 3072;
        let start = |panel| self.panel(panel).wrapping_add(offset);
        if reads_one_stream(isa) {
            let place = |index: usize| start(0).wrapping_add(index * BETWEEN_REQUESTS);
            Ahead::repeated([place(0), place(1), place(2)])
        } else if self.panels == STREAMS {
            Ahead::of_each([start(0), start(1), start(2), start(3)])
        } else {
            Ahead::of(start(0), step)
        }
    }
}

/// The float loops of one instruction set. Calling one is sound on a host that has the instruction set, provided
/// that any raw pointer in its job is as the job's type describes.
#[derive(Clone, Copy)]
pub struct Loops {
    pub quantize: unsafe fn(&[f32], &mut elementwise::GroupPart<'_>),
    pub sum_of_squares: unsafe fn(&[f32]) -> f32,
    pub scale: unsafe fn(&mut [f32], f32, Option<&[f32]>),
    pub add_scaled: unsafe fn(&mut [f32], &[f32], f32),
    pub gate: unsafe fn(Activation, &mut [f32], &[f32]),
    pub rotate: unsafe fn(Pairing, &mut [f32], &[f32]),
    pub finish_logits: unsafe fn(&mut [f32], Option<f32>) -> (bool, Isa),
    pub attend_block: unsafe fn(&attention::BlockJob<'_>, &mut attention::Scores, attention::Partials<'_>) -> Isa,
    pub merge_block: unsafe fn(attention::Partials<'_>, attention::Partials<'_>, usize),
    pub convolve: unsafe fn(&delta::ConvolutionJob<'_>, &mut [f32]) -> Isa,
    pub delta_rule: unsafe fn(&delta::RuleJob, &mut [f32]) -> Isa,
}
