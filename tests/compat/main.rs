//! Compiles only while the library has every public item of every recorded release. See docs/compatibility.md.
//!
//! Each release's `api.rs` is written by `tools/record_release.py`, in terms of the macros here. None of it is run.

// Nothing here is called, a release may not need every macro, and the recorded code is not meant to be good style.
#![allow(deprecated, unused, clippy::all)]

use std::collections::BTreeSet;

/// A value of any type, for the type checker.
fn any<T>() -> T {
    unreachable!("the checks are compiled, and never run")
}

/// Type-checks statements, given some generic parameters.
macro_rules! check {
    ([$($parameters:tt)*] $($statements:tt)*) => {
        const _: () = {
            fn check<$($parameters)*>() {
                $($statements)*;
            }
        };
    };
}

/// The function has this signature.
macro_rules! signature {
    ([$($parameters:tt)*] $function:expr => fn($($input:ty),*) -> $output:ty) => {
        const _: () = {
            // As arguments, the inputs bring in the bounds that their references imply.
            fn check<$($parameters)*>($(_: $input),*) {
                let _: fn($($input),*) -> $output = $function;
            }
        };
    };
}

/// The expression has this very type. The `Option` rules out a coercion.
macro_rules! exactly {
    ($value:expr, $type:ty) => {
        match Some($value) {
            found => {
                let _: Option<$type> = found;
            }
        }
    };
}

/// The type has these traits.
macro_rules! implements {
    ([$($parameters:tt)*] $type:ty: $($bounds:tt)*) => {
        const _: () = {
            fn check<$($parameters)*>() -> impl $($bounds)* {
                any::<$type>()
            }
        };
    };
}

/// An expression for one field of an enum's variant.
macro_rules! field_of {
    ($type:ty, $variant:path, $field:tt) => {
        match any::<$type>() {
            $variant { $field: field, .. } => field,
            _ => any(),
        }
    };
}

/// An expression of a type that has no public path: the one that stands as `$inner` in the type of `$value`.
macro_rules! within {
    ($value:expr, $inner:ident, $outer:ty) => {{
        fn inner_of<$inner>(_: $outer) -> $inner {
            any()
        }
        inner_of($value)
    }};
}

/// The numbers that a cast of each variant gives.
macro_rules! discriminants {
    ($type:ty: $($variant:ident = $number:literal),*) => {
        $(const _: () = assert!(<$type>::$variant as isize == $number);)*
    };
}

/// Takes in the record of each release, and tests that none in the folder is left out.
macro_rules! releases {
    ($($version:literal,)*) => {
        $(const _: () = include!(concat!($version, "/api.rs"));)*

        #[test]
        fn every_recorded_release_is_compiled() {
            let entries = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/compat")).unwrap();
            let folders = entries.map(Result::unwrap).filter(|entry| entry.path().is_dir());
            let recorded: BTreeSet<_> = folders.map(|entry| entry.file_name().into_string().unwrap()).collect();
            assert_eq!(recorded, BTreeSet::from([$($version.to_owned()),*]));
        }
    };
}

releases! {
    "0.1.0",
}
