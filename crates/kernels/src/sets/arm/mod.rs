//! The instruction sets of AArch64. All multiply signed bytes, so codes are centred as they are unpacked.

pub mod dotprod;
pub mod i8mm;
pub mod neon;
mod vectors;

/// The features that matter to the kernels, as far as the operating system enables them.
pub fn detected_features() -> Vec<&'static str> {
    detected!(is_aarch64_feature_detected: "neon" "dotprod" "i8mm")
}
