//! Eight floats that are worked on together.
//!
//! The quantisers give each group of weights its own lane, so no sum crosses lanes and the compiler can vectorise
//! without changing the order of any addition. Only correctly rounded operations are used, and none is fused, so every
//! machine computes the same bits.

use std::ops::{Add, Div, Mul, Sub};

pub(super) const LANES: usize = 8;

#[derive(Clone, Copy)]
pub(super) struct Lanes(pub [f32; LANES]);

impl Lanes {
    pub const ZERO: Self = Self([0.0; LANES]);

    #[inline(always)]
    pub fn splat(value: f32) -> Self {
        Self([value; LANES])
    }

    #[inline(always)]
    pub fn map(self, operation: impl Fn(f32) -> f32) -> Self {
        self.zip(self, |value, _| operation(value))
    }

    #[inline(always)]
    pub fn zip(mut self, other: Self, operation: impl Fn(f32, f32) -> f32) -> Self {
        for lane in 0..LANES {
            self.0[lane] = operation(self.0[lane], other.0[lane]);
        }
        self
    }

    /// `yes` in the lanes where `self < bound`, and `no` in the others.
    #[inline(always)]
    pub fn if_below(self, bound: Self, yes: Self, mut no: Self) -> Self {
        for lane in 0..LANES {
            no.0[lane] = if self.0[lane] < bound.0[lane] { yes.0[lane] } else { no.0[lane] };
        }
        no
    }

    /// `bound` where `self` is NaN.
    #[inline(always)]
    pub fn at_least(self, bound: Self) -> Self {
        bound.if_below(self, self, bound)
    }

    /// `bound` where `self` is NaN.
    #[inline(always)]
    pub fn at_most(self, bound: Self) -> Self {
        self.if_below(bound, self, bound)
    }

    /// The nearest integer from `low` to `high`.
    #[inline(always)]
    pub fn nearest(self, low: f32, high: f32) -> Self {
        // Floats from 2^23 to 2^24 are one apart, so the addition rounds. Baseline x86-64 has no other way to round.
        const SHIFT: f32 = 1.5 * (1 << 23) as f32;
        self.at_least(Self::splat(low)).at_most(Self::splat(high)) + SHIFT - SHIFT
    }

    /// The reciprocal, or 0 for a value too small to have a useful one.
    #[inline(always)]
    pub fn inverse(self) -> Self {
        Self::splat(1e-30).if_below(self.map(f32::abs), Self::splat(1.0) / self, Self::ZERO)
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident),*) => {$(
        impl $operator for Lanes {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                self.zip(other, f32::$method)
            }
        }

        impl $operator<f32> for Lanes {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: f32) -> Self {
                self.zip(Self::splat(other), f32::$method)
            }
        }
    )*};
}
operators!(Add add, Sub sub, Mul mul, Div div);
