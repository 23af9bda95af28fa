//! The instruction sets. Each has a module that declares its [`KernelSet`], and nothing outside knows one from another.

#[macro_use]
mod entries;

#[cfg(target_arch = "aarch64")]
mod arm;
mod isa;
pub mod scalar;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::sync::LazyLock;

use widelane_quant::TensorType;

#[cfg(target_arch = "aarch64")]
pub use self::arm::detected_features;
pub use self::isa::Isa;
#[cfg(target_arch = "x86_64")]
pub use self::x86::{detected_features, withheld_isa};
use crate::formats::is_float;
use crate::loops::{attention, convolution, elementwise, recurrence};
use crate::{Activation, MatmulFn, Pairing, Phase, Prefetching};

/// Every instruction set's kernels in this build, narrowest first.
pub static TABLE: &[&KernelSet] = cfg_select! {
    target_arch = "x86_64" => &[
        &scalar::KERNELS,
        &x86::avx2::KERNELS,
        &x86::avxvnni::KERNELS,
        &x86::avx512::KERNELS,
        &x86::avx512vnni::KERNELS,
        &x86::amx::KERNELS,
    ],
    target_arch = "aarch64" => &[&scalar::KERNELS, &arm::neon::KERNELS, &arm::dotprod::KERNELS, &arm::i8mm::KERNELS],
    _ => &[&scalar::KERNELS],
};

/// Other architectures have only the scalar kernels, which need no feature.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
pub fn detected_features() -> Vec<&'static str> {
    Vec::new()
}

/// Only x86-64 has an instruction set that a process must ask for.
#[cfg(not(target_arch = "x86_64"))]
pub fn withheld_isa() -> Option<Isa> {
    None
}

/// All that is particular to one instruction set.
pub struct KernelSet {
    pub isa: Isa,
    /// What the host must have, by the names in [`detected_features`].
    pub features: &'static [&'static str],
    /// The jobs to which its instructions add something; the others are left to a narrower set. This is stated apart
    /// from the kernels below, so that a missing kernel is noticed.
    pub jobs: &'static [Job],
    pub prefetching: Prefetching,
    /// Puts the calling thread into the state that the kernels need. It must be cheap where that is already so.
    /// Calling it is sound on a host that has the `features`.
    pub set_up_thread: Option<unsafe fn()>,
    pub matmuls: &'static [&'static [MatmulKernel]],
    pub loops: Option<Loops>,
}

impl KernelSet {
    /// The features that the set needs and that the CPU, or the operating system, does not offer.
    pub fn missing_features(&self) -> Vec<&'static str> {
        let present = detected_features();
        self.features.iter().copied().filter(|feature| !present.contains(feature)).collect()
    }

    /// It is `const` so that one set can call another's kernel with no search at run time.
    pub const fn matmul(&self, ty: TensorType, phase: Phase) -> Option<MatmulFn> {
        let mut lists = self.matmuls;
        while let &[mut rows, ref other_lists @ ..] = lists {
            while let [row, other_rows @ ..] = rows {
                if row.ty.id() == ty.id() && row.phase as u8 == phase as u8 {
                    return Some(row.run);
                }
                rows = other_rows;
            }
            lists = other_lists;
        }
        None
    }
}

/// A kind of work for which a set has kernels either for all types or for none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Job {
    /// Quantised weights by one token.
    Matvec,
    /// Quantised weights by several tokens.
    Gemm,
    /// Float weights in either phase, and the float [`Loops`].
    Floats,
}

impl Job {
    pub fn of_matmul(ty: TensorType, phase: Phase) -> Self {
        match phase {
            _ if is_float(ty) => Self::Floats,
            Phase::Decode => Self::Matvec,
            Phase::Prefill => Self::Gemm,
        }
    }
}

/// Readies the calling thread for every kernel that the host can run. Other code on the thread may undo that, so a
/// thread that is only borrowed needs it each time.
pub fn set_up_thread() {
    static HOOKS: LazyLock<Vec<unsafe fn()>> = LazyLock::new(|| {
        TABLE.iter().filter(|set| set.missing_features().is_empty()).filter_map(|set| set.set_up_thread).collect()
    });
    for hook in HOOKS.iter() {
        // SAFETY: the host has the features of the hook's set.
        unsafe { hook() };
    }
}

/// One row of the kernel table.
#[derive(Clone, Copy)]
pub struct MatmulKernel {
    pub ty: TensorType,
    pub phase: Phase,
    pub run: MatmulFn,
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
    pub activate: unsafe fn(Activation, &mut [f32]),
    pub centre: unsafe fn(&mut [f32]),
    pub rotate: unsafe fn(Pairing, &mut [f32], &[f32]),
    pub finish_logits: unsafe fn(&mut [f32], Option<f32>) -> (bool, Isa),
    pub attend_block: unsafe fn(&attention::BlockJob<'_>, &mut attention::Scores, attention::Partials<'_>) -> Isa,
    pub merge_block: unsafe fn(attention::Partials<'_>, attention::Partials<'_>, usize),
    pub score_panel: unsafe fn(&[f32], &[f32], &mut [crate::PanelRow]) -> Isa,
    pub convolve: unsafe fn(&convolution::ConvolutionJob<'_>, &mut [f32]) -> Isa,
    pub delta_rule: unsafe fn(&recurrence::RuleJob, &mut [f32]) -> Isa,
    pub state_scan: unsafe fn(&recurrence::RuleJob, f32, &mut [f32]) -> Isa,
}
