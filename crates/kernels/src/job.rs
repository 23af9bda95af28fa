//! What a matrix kernel is given, and what it returns.

use crate::layout::PANEL_ROWS;
use crate::{Group, Isa, Staging};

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

/// Multiplies the job's panels by its tokens, overwriting a row of `out` for each pair, and returns its own identity.
///
/// # Safety
/// - The host must have the kernel's instruction set, and this thread must be [set up](crate::set_up_thread).
/// - The job's pointers must be as [`PanelJob`] describes them, with panels of the kernel's type.
/// - A decode kernel must be given one token, and a prefill kernel more.
/// - `out` must be writable for `panels * tokens` rows.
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
    /// One, or [`STREAMS`](crate::STREAMS) that start `panel_stride` bytes apart and are read side by side.
    pub panels: usize,
    pub panel_stride: usize,
    /// Values in a row; a multiple of [`BLOCK`](crate::layout::BLOCK), and whole blocks of the type.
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
    pub(crate) fn panel(&self, index: usize) -> *const u8 {
        self.panel.wrapping_add(index * self.panel_stride)
    }
}
