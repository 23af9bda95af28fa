//! The CPU that this process runs on.

use serde::Serialize;
use widelane_kernels::{Isa, detected_features};

/// The CPU that this process runs on.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Host {
    /// Its name and model numbers.
    pub cpu: String,
    /// The features that matter to the kernels, as far as the operating system enables them.
    pub features: Vec<&'static str>,
    /// The instruction sets that it can run.
    pub isas: Vec<Isa>,
}

impl Host {
    /// Asks the CPU.
    pub fn detect() -> Self {
        Self { cpu: cpu_name(), features: detected_features(), isas: Isa::available() }
    }
}

#[cfg(target_arch = "x86_64")]
fn cpu_name() -> String {
    let cpuid = raw_cpuid::CpuId::new();
    let brand = cpuid.get_processor_brand_string();
    let (family, model) = cpuid.get_feature_info().map_or((0, 0), |info| (info.family_id(), info.model_id()));
    format!("{} (family {family}, model {model})", brand.as_ref().map_or("x86-64", |brand| brand.as_str().trim()))
}

#[cfg(not(target_arch = "x86_64"))]
fn cpu_name() -> String {
    let arch = std::env::consts::ARCH;
    widelane_base::os::cpu_identity().map_or_else(|| arch.to_owned(), |identity| format!("{arch} ({identity})"))
}
