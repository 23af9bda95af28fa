//! The names of the instruction sets, and which of them this host has.

use std::cmp::Ordering;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{KernelSet, TABLE};

/// A family of kernels. Within an architecture, a greater one is wider.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
    // Programs may have stored these numbers, so new variants go last. `ALL` gives the order.
    /// AVX-512 F, BW and VL without VNNI.
    Avx512,
    /// The AMX matrix unit beside AVX-512 with VNNI, for prefill.
    Amx,
}

impl Isa {
    #[doc(hidden)]
    pub const ALL: [Self; 9] = [
        Self::Scalar,
        Self::Avx2,
        Self::AvxVnni,
        Self::Avx512,
        Self::Avx512Vnni,
        Self::Amx,
        Self::Neon,
        Self::Dotprod,
        Self::I8mm,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Scalar => "scalar",
            Self::Avx2 => "avx2",
            Self::AvxVnni => "avxvnni",
            Self::Avx512 => "avx512",
            Self::Avx512Vnni => "avx512vnni",
            Self::Amx => "amx",
            Self::Neon => "neon",
            Self::Dotprod => "dotprod",
            Self::I8mm => "i8mm",
        }
    }

    /// Its kernels, unless it belongs to another architecture.
    #[doc(hidden)]
    pub fn kernels(self) -> Option<&'static KernelSet> {
        TABLE.iter().copied().find(|set| set.isa == self)
    }

    /// What this host lacks of the instruction set: some features, or the whole of it on another architecture.
    #[doc(hidden)]
    pub fn missing_features(self) -> Vec<&'static str> {
        self.kernels().map_or_else(|| vec![self.name()], KernelSet::missing_features)
    }

    /// The instruction sets that this host can run, narrowest first.
    pub fn available() -> Vec<Self> {
        Self::ALL.into_iter().filter(|isa| isa.missing_features().is_empty()).collect()
    }
}

impl Ord for Isa {
    fn cmp(&self, other: &Self) -> Ordering {
        let rank = |isa| Self::ALL.iter().position(|listed| listed == isa);
        rank(self).cmp(&rank(other))
    }
}

impl PartialOrd for Isa {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(self.name())
    }
}
