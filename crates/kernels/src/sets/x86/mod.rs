//! The instruction sets of x86-64.

#[macro_use]
mod narrow;

pub mod amx;
pub mod avx2;
pub mod avx512;
pub mod avx512vnni;
pub mod avxvnni;
mod ymm;
mod zmm;

/// The features that matter to the kernels, as far as the operating system enables them.
pub fn detected_features() -> Vec<&'static str> {
    let mut features: Vec<_> = detected!(is_x86_feature_detected:
        "sse4.2" "avx" "avx2" "fma" "f16c" "avxvnni" "avx512f" "avx512bw" "avx512vl" "avx512vnni");
    if *amx::ACCESS == amx::Access::Granted {
        features.extend(amx::FEATURES);
    }
    features
}

/// An instruction set that the CPU has, and that the operating system does not let this process use.
pub fn withheld_isa() -> Option<crate::Isa> {
    (*amx::ACCESS == amx::Access::Refused).then_some(crate::Isa::Amx)
}
