//! The tensor types that have matrix kernels.
//!
//! Each is one `record!`, which says how the type is packed and unpacked. The record
//! takes the block's size and the reference dequantiser from the type's row in `widelane-quant`, which plugins use
//! without the kernels. To add a type, write its record and name it in `with_matrix_types!`. Every list of types, the
//! packer and each instruction set's rows follow from that.

// The types are named as in GGUF.
#![allow(non_camel_case_types, clippy::upper_case_acronyms)]

/// The one list of types. Calls the macro `$then` with `$arguments`, the float types and the quantised types.
macro_rules! with_matrix_types {
    ($then:ident!($($arguments:tt)*)) => {
        $then! {
            $($arguments)*
            [F32 F16 BF16]
            [
                Q8_0 Q6_K Q5_K Q5_1 Q5_0 Q4_K Q4_1 Q4_0 IQ4_NL IQ4_XS MXFP4 Q3_K IQ3_S IQ3_XXS Q2_K
                NVFP4 IQ2_S IQ2_XS IQ2_XXS IQ1_M IQ1_S TQ2_0 TQ1_0 Q2_0 Q1_0
            ]
        }
    };
}

/// Declares a type: the fields of its [`MatrixType`] and then, if it is quantised, the constants and the methods of
/// its [`Format`]. Every argument of a method but the first is a `usize`. A type that must be expanded before it is read
/// ends with the function that does so.
macro_rules! record {
    ($(#[$doc:meta])* $name:ident { $($field:ident: $value:expr),* $(,)? }) => {
        $(#[$doc])*
        pub struct $name;

        impl $crate::formats::Recorded for $name {
            const RECORD: $crate::formats::MatrixType = $crate::formats::MatrixType {
                $($field: $value,)*
                ..$crate::formats::MatrixType::of(widelane_quant::TensorType::$name)
            };
        }
    };
    (
        $(#[$doc:meta])* $name:ident $fields:tt
        $(const $constant:ident: $ty:ty = $value:expr;)*
        $(fn $method:ident($rows:ident $(, $argument:ident)*) -> $out:ident $body:block)*
        $(expand($stored:ident, $expanded:ident) $expansion:block)?
    ) => {
        record!($(#[$doc])* $name $fields);

        impl $crate::formats::Format for $name {
            $(const $constant: $ty = $value;)*
            $(
                #[inline(always)]
                unsafe fn $method<L: Lanes>($rows: Rows<L> $(, $argument: usize)*) -> L::$out $body
            )*
            $(
                const EXPANDS: bool = true;

                #[inline(always)]
                unsafe fn expand<L: Lanes>($stored: Rows<L>, $expanded: $crate::formats::Expanded<L>) $expansion
            )?
        }

        const _: () = $crate::formats::check_fit::<$name>();
    };
}

mod book;
mod code_books;
mod expanded;
mod floats;
mod format;
mod k_quants;
mod linear;
mod pack;
mod rows;
mod splice;
mod tables;
mod ternary;

use std::ops::Range;

use widelane_quant::{Dequantizer, TensorType, dequantizer};

pub use self::code_books::*;
pub use self::expanded::{Expanded, Room};
pub use self::floats::*;
pub use self::format::{Blocks, Format};
pub use self::k_quants::*;
pub use self::linear::*;
use self::pack::Recode;
pub use self::pack::pack_panel;
pub use self::rows::Rows;
pub use self::tables::*;
pub use self::ternary::*;
use crate::layout::{BLOCK, GROUP, PANEL_ROWS};

/// What is known of a type at run time.
pub struct MatrixType {
    /// It gives the length and the size of the file's blocks.
    pub ty: TensorType,
    /// The definition of the type, to which the kernels are held.
    pub dequantize: Dequantizer,
    /// The floats in one of the file's blocks. Random trials keep them finite, and any other bits are valid.
    pub floats: &'static [FloatField],
    /// The bytes of a stored block that are interleaved as words.
    words: Range<usize>,
    /// The size of each field before and after the words.
    other_field_bytes: usize,
    recode: Option<Recode>,
}

/// A float in a block, by its offset.
#[derive(Clone, Copy)]
pub enum FloatField {
    F16(usize),
    /// Also the upper half of an f32.
    BF16(usize),
    /// One byte that is the exponent field of an f32.
    Exponent(usize),
}

impl MatrixType {
    /// What a record starts from: a block that is an f16 and then words, and is packed as it is.
    const fn of(ty: TensorType) -> Self {
        Self {
            ty,
            dequantize: dequantizer(ty).expect("a type needs a dequantiser before it can have kernels"),
            floats: &[FloatField::F16(0)],
            words: 2..ty.block_bytes(),
            other_field_bytes: 2,
            recode: None,
        }
    }
}

/// A type that has a record.
pub trait Recorded {
    const RECORD: MatrixType;
}

/// All that the kernels assume of the length of a quantised type's blocks, checked when its record is compiled.
const fn check_fit<F: Format>() {
    let length = F::RECORD.ty.block_len();
    assert!(length.is_multiple_of(BLOCK), "a row must end where a block of activations does");
    assert!(GROUP.is_multiple_of(length), "a group must be made of whole blocks of the file");
    let needs_whole_groups = F::TWO_LEVELS || F::EXPANDS || !matches!(F::BLOCKS, Blocks::Alike);
    assert!(!needs_whole_groups || !has_short_groups(F::RECORD.ty), "this unpacker takes a block to be a group");
}

/// Whether a row of `ty` may end within a group.
#[inline]
pub const fn has_short_groups(ty: TensorType) -> bool {
    ty.block_len() < GROUP
}

macro_rules! lists {
    ([$($float:ident)*] [$($quantised:ident)*]) => {
        /// The types that have matrix kernels.
        pub const MATRIX_TYPES: [TensorType; [$(TensorType::$float,)* $(TensorType::$quantised,)*].len()] =
            [$(TensorType::$float,)* $(TensorType::$quantised,)*];

        /// The record of `ty`, if it has matrix kernels.
        #[inline]
        pub const fn matrix_type(ty: TensorType) -> Option<&'static MatrixType> {
            match ty {
                $(TensorType::$float => Some(&$float::RECORD),)*
                $(TensorType::$quantised => Some(&$quantised::RECORD),)*
                _ => None,
            }
        }

        /// Whether `ty` is multiplied by floats, rather than by rounded activations.
        #[inline]
        pub const fn is_float(ty: TensorType) -> bool {
            matches!(ty, $(TensorType::$float)|*)
        }
    };
}

with_matrix_types!(lists!());

/// The size of a panel whose rows have `depth` values.
#[inline]
pub fn panel_bytes(ty: TensorType, depth: usize) -> usize {
    PANEL_ROWS * ty.bytes_for(depth)
}
