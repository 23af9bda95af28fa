//! Instruction sets, and which of them this host has.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A family of kernels. Within an architecture, a later one is wider.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum), value(rename_all = "lower"))]
#[non_exhaustive]
pub enum Isa {
    /// Portable code, which defines the arithmetic.
    Scalar,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// 256-bit VNNI.
    AvxVnni,
    /// AVX-512 F, BW and VL with VNNI.
    Avx512Vnni,
    /// AArch64 with no dot product.
    Neon,
    /// NEON with `sdot`.
    Dotprod,
    /// NEON with `smmla`, for prefill.
    I8mm,
}

impl Isa {
    #[doc(hidden)]
    pub const ALL: [Self; 7] =
        [Self::Scalar, Self::Avx2, Self::AvxVnni, Self::Avx512Vnni, Self::Neon, Self::Dotprod, Self::I8mm];

    fn features(self) -> &'static [&'static str] {
        match self {
            Self::Scalar => &[],
            Self::Avx2 => &["avx2", "fma", "f16c"],
            Self::AvxVnni => &["avx2", "fma", "f16c", "avxvnni"],
            Self::Avx512Vnni => &["avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512vl", "avx512vnni"],
            Self::Neon => &["neon"],
            Self::Dotprod => &["neon", "dotprod"],
            Self::I8mm => &["neon", "dotprod", "i8mm"],
        }
    }

    /// The features that this instruction set needs and that the CPU, or the operating system, does not offer.
    #[doc(hidden)]
    #[inline]
    pub fn missing_features(self) -> Vec<&'static str> {
        let present = detected_features();
        self.features().iter().copied().filter(|feature| !present.contains(feature)).collect()
    }

    /// The instruction sets that this host can run, narrowest first.
    pub fn available() -> Vec<Self> {
        Self::ALL.into_iter().filter(|isa| isa.missing_features().is_empty()).collect()
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&format!("{self:?}").to_lowercase())
    }
}

macro_rules! detected {
    ($detect:ident: $($feature:tt)*) => {
        [$(($feature, std::arch::$detect!($feature))),*]
            .into_iter()
            .filter_map(|(name, present)| present.then_some(name))
            .collect()
    };
}

/// The features that matter to the kernels, as far as the operating system enables them.
pub fn detected_features() -> Vec<&'static str> {
    cfg_select! {
        target_arch = "x86_64" => detected!(is_x86_feature_detected:
            "sse4.2" "avx" "avx2" "fma" "f16c" "avxvnni" "avx512f" "avx512bw" "avx512vl" "avx512vnni"),
        target_arch = "aarch64" => detected!(is_aarch64_feature_detected: "neon" "dotprod" "i8mm"),
        _ => Vec::new(),
    }
}
