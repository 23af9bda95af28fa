//! The float types, whose blocks are one value each.

use super::FloatField;
use crate::loops::lanes::Lanes;

/// A stored number that f32 holds exactly.
pub trait Element {
    const BYTES: usize;

    /// # Safety
    /// `L::COUNT` elements must be readable at `at`.
    unsafe fn read<L: Lanes>(lanes: L, at: *const u8) -> L::Float;
}

macro_rules! element {
    ($name:ident, $bytes:literal, |$lanes:ident, $at:ident| $body:expr) => {
        impl Element for $name {
            const BYTES: usize = $bytes;

            #[inline(always)]
            unsafe fn read<L: Lanes>($lanes: L, $at: *const u8) -> L::Float {
                $body
            }
        }
    };
}

record! { F32 { words: 0..4, floats: &[FloatField::BF16(2)] } }
element!(F32, 4, |lanes, at| lanes.read_f32(at.cast()));

record! { F16 {} }
element!(F16, 2, |lanes, at| lanes.read_f16(at));

record! { BF16 { floats: &[FloatField::BF16(0)] } }
element!(BF16, 2, |lanes, at| lanes.with_bits(lanes.shift_left(lanes.read_u16(at), 16)));

/// The codes of an eight-bit KV cache. No weights have this type.
pub struct I8;
element!(I8, 1, |lanes, at| lanes.convert(lanes.read_i8(at)));
