//! The table of ggml's tensor types.

use std::fmt;

use crate::dequantize::{self, Dequantizer};

macro_rules! tensor_types {
    ($($name:ident = $id:literal, $block_len:literal, $block_bytes:literal $(, $how:ident $expand:ident)?;)*) => {
        /// How a tensor's values are stored: in blocks of [`block_len`](Self::block_len) along each row.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[allow(non_camel_case_types)]
        #[non_exhaustive]
        pub enum TensorType {
            $(#[doc = concat!($block_len, " values in ", $block_bytes, " bytes.")] $name = $id,)*
        }

        impl TensorType {
            /// The type that a file calls `id`, if ggml defines one.
            pub const fn from_id(id: u32) -> Option<Self> {
                match id {
                    $($id => Some(Self::$name),)*
                    _ => None,
                }
            }

            /// The number of values in one block.
            #[inline]
            pub const fn block_len(self) -> usize {
                match self {
                    $(Self::$name => $block_len,)*
                }
            }

            /// The size of one block.
            #[inline]
            pub const fn block_bytes(self) -> usize {
                match self {
                    $(Self::$name => $block_bytes,)*
                }
            }

            /// The name that ggml gives the type, such as `Q4_K`.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$name => stringify!($name),)*
                }
            }
        }

        /// The reference dequantiser of `ty`, if it has one.
        pub const fn dequantizer(ty: TensorType) -> Option<Dequantizer> {
            match ty {
                $(TensorType::$name => row_dequantizer!($block_len, $block_bytes $(, $how $expand)?),)*
            }
        }
    };
}

/// A row names a function that expands `each` block, whose sizes must then be the row's, or `all` blocks at once.
macro_rules! row_dequantizer {
    ($block_len:literal, $block_bytes:literal) => {
        None
    };
    ($block_len:literal, $block_bytes:literal, all $expand:ident) => {
        Some(dequantize::$expand)
    };
    ($block_len:literal, $block_bytes:literal, each $expand:ident) => {
        Some(|bytes, out| dequantize::each_block::<$block_bytes, $block_len>(bytes, out, dequantize::$expand))
    };
}

// The name, the number in a file, the values and the bytes in a block, and the dequantiser.
tensor_types! {
    F32 = 0, 1, 4, each f32;
    F16 = 1, 1, 2, all f16;
    Q4_0 = 2, 32, 18, each q4_0;
    Q4_1 = 3, 32, 20, each q4_1;
    Q5_0 = 6, 32, 22, each q5_0;
    Q5_1 = 7, 32, 24, each q5_1;
    Q8_0 = 8, 32, 34, each q8_0;
    Q8_1 = 9, 32, 36;
    Q2_K = 10, 256, 84, each q2_k;
    Q3_K = 11, 256, 110, each q3_k;
    Q4_K = 12, 256, 144, each q4_k;
    Q5_K = 13, 256, 176, each q5_k;
    Q6_K = 14, 256, 210, each q6_k;
    Q8_K = 15, 256, 292;
    IQ2_XXS = 16, 256, 66, each iq2_xxs;
    IQ2_XS = 17, 256, 74, each iq2_xs;
    IQ3_XXS = 18, 256, 98, each iq3_xxs;
    IQ1_S = 19, 256, 50, each iq1_s;
    IQ4_NL = 20, 32, 18, each iq4_nl;
    IQ3_S = 21, 256, 110, each iq3_s;
    IQ2_S = 22, 256, 82, each iq2_s;
    IQ4_XS = 23, 256, 136, each iq4_xs;
    I8 = 24, 1, 1;
    I16 = 25, 1, 2;
    I32 = 26, 1, 4;
    I64 = 27, 1, 8;
    F64 = 28, 1, 8;
    IQ1_M = 29, 256, 56, each iq1_m;
    BF16 = 30, 1, 2, each bf16;
    TQ1_0 = 34, 256, 54, each tq1_0;
    TQ2_0 = 35, 256, 66, each tq2_0;
    MXFP4 = 39, 32, 17, each mxfp4;
    NVFP4 = 40, 64, 36, each nvfp4;
    Q1_0 = 41, 128, 18, each q1_0;
    Q2_0 = 42, 64, 18, each q2_0;
}

impl TensorType {
    /// The number that stands for this type in a file.
    pub const fn id(self) -> u32 {
        self as u32
    }

    /// The size of `values` values, which must be a whole number of blocks.
    #[inline]
    pub const fn bytes_for(self, values: usize) -> usize {
        values / self.block_len() * self.block_bytes()
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
