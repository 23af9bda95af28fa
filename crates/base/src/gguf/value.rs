//! Metadata values, and their conversions to and from Rust's types.

use std::fmt;

/// Calls `$callback!` with the variant, Rust type and GGUF type id of each kind of value but the array.
macro_rules! with_scalars {
    ($callback:ident) => {
        $callback! {
            U8 u8 0, I8 i8 1, U16 u16 2, I16 i16 3, U32 u32 4, I32 i32 5, F32 f32 6, Bool bool 7, String String 8,
            U64 u64 10, I64 i64 11, F64 f64 12
        }
    };
}
pub(super) use with_scalars;

/// The GGUF type id of an array.
pub(super) const ARRAY_ID: u32 = 9;

macro_rules! define_values {
    ($($variant:ident $rust:ident $id:literal),*) => {
        /// One metadata value, in the width that the file gives it.
        #[derive(Clone, Debug, PartialEq)]
        pub enum Value {
            $(#[doc = concat!("One `", stringify!($rust), "`.")] $variant($rust),)*
            /// Many values of one type.
            Array(Array),
        }

        /// A list of metadata values of one type.
        #[derive(Clone, Debug, PartialEq)]
        pub enum Array {
            $(#[doc = concat!("Each item is one `", stringify!($rust), "`.")] $variant(Vec<$rust>),)*
            /// Each item is an array.
            Nested(Vec<Array>),
        }

        impl Array {
            /// The number of items.
            pub fn len(&self) -> usize {
                match self {
                    $(Self::$variant(items) => items.len(),)*
                    Self::Nested(items) => items.len(),
                }
            }

            /// A copy of the item at `index`.
            pub fn get(&self, index: usize) -> Option<Value> {
                match self {
                    $(Self::$variant(items) => items.get(index).cloned().map(Value::$variant),)*
                    Self::Nested(items) => items.get(index).cloned().map(Value::Array),
                }
            }
        }

        /// A scalar is shown whole; an array by its type and length, as `[f32; 49152]`.
        impl fmt::Display for Value {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$variant(value) => value.fmt(f),)*
                    $(Self::Array(Array::$variant(items)) => write!(f, "[{}; {}]", stringify!($rust), items.len()),)*
                    Self::Array(Array::Nested(items)) => write!(f, "[array; {}]", items.len()),
                }
            }
        }

        $(
            impl From<$rust> for Value {
                fn from(value: $rust) -> Self {
                    Self::$variant(value)
                }
            }

            impl From<Vec<$rust>> for Value {
                fn from(items: Vec<$rust>) -> Self {
                    Self::Array(Array::$variant(items))
                }
            }
        )*
    };
}
with_scalars!(define_values);

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::String(text.to_owned())
    }
}

impl Array {
    /// Whether there are no items.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A copy of each item.
    pub fn iter(&self) -> impl Iterator<Item = Value> {
        (0..).map_while(|index| self.get(index))
    }
}

impl Value {
    fn integer(&self) -> Option<i128> {
        match *self {
            Self::U8(value) => Some(value.into()),
            Self::I8(value) => Some(value.into()),
            Self::U16(value) => Some(value.into()),
            Self::I16(value) => Some(value.into()),
            Self::U32(value) => Some(value.into()),
            Self::I32(value) => Some(value.into()),
            Self::U64(value) => Some(value.into()),
            Self::I64(value) => Some(value.into()),
            _ => None,
        }
    }
}

/// A type that a [`Value`] can be read as. Writers disagree on widths, so any number converts if it fits.
pub trait FromValue<'a>: Sized {
    /// What an error message calls this type.
    const EXPECTED: &'static str;

    /// The converted value, or `None` if it is of another kind or does not fit.
    fn from_value(value: &'a Value) -> Option<Self>;
}

macro_rules! from_value {
    ($($rust:ty, $one:literal, $many:literal, $convert:expr;)*) => {$(
        impl FromValue<'_> for $rust {
            const EXPECTED: &'static str = $one;

            fn from_value(value: &Value) -> Option<Self> {
                $convert(value)
            }
        }

        impl FromValue<'_> for Vec<$rust> {
            const EXPECTED: &'static str = $many;

            fn from_value(value: &Value) -> Option<Self> {
                let Value::Array(array) = value else { return None };
                array.iter().map(|item| $convert(&item)).collect()
            }
        }
    )*};
}

from_value! {
    usize, "a non-negative integer", "an array of non-negative integers", integer;
    u64, "an unsigned 64-bit integer", "an array of unsigned 64-bit integers", integer;
    u32, "an unsigned 32-bit integer", "an array of unsigned 32-bit integers", integer;
    i32, "a 32-bit integer", "an array of 32-bit integers", integer;
    f32, "a number", "an array of numbers", float;
    bool, "true or false", "an array of booleans", boolean;
}

fn integer<T: TryFrom<i128>>(value: &Value) -> Option<T> {
    value.integer()?.try_into().ok()
}

fn float(value: &Value) -> Option<f32> {
    match *value {
        Value::F32(number) => Some(number),
        Value::F64(number) => Some(number as f32),
        _ => value.integer().map(|number| number as f32),
    }
}

fn boolean(value: &Value) -> Option<bool> {
    match *value {
        Value::Bool(flag) => Some(flag),
        _ => value.integer().filter(|number| matches!(number, 0 | 1)).map(|number| number == 1),
    }
}

impl<'a> FromValue<'a> for &'a str {
    const EXPECTED: &'static str = "a string";

    fn from_value(value: &'a Value) -> Option<Self> {
        let Value::String(text) = value else { return None };
        Some(text)
    }
}

impl<'a> FromValue<'a> for Vec<&'a str> {
    const EXPECTED: &'static str = "an array of strings";

    fn from_value(value: &'a Value) -> Option<Self> {
        let Value::Array(Array::String(items)) = value else { return None };
        Some(items.iter().map(String::as_str).collect())
    }
}
