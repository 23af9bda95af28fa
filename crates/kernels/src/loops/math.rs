//! Transcendental functions, as fixed sequences of IEEE operations that any device can repeat.

use super::lanes::Lanes;

/// Adding this to a small float leaves its nearest integer, ties to even, in the low bits.
pub const ROUNDER: f32 = 12_582_912.0;

/// e^x within 3e-7, relatively. It is 0 below -64, which keeps softmax weights clear of subnormals, and saturates at 88.
#[inline(always)]
pub fn exp<L: Lanes>(lanes: L, x: L::Float) -> L::Float {
    let ceiling = lanes.float(88.0);
    exp_below_ceiling(lanes, lanes.if_less(ceiling, x, ceiling, x))
}

/// [`exp`] of a value that is known to be at most 88.
#[inline(always)]
pub fn exp_below_ceiling<L: Lanes>(lanes: L, x: L::Float) -> L::Float {
    exps_below_ceiling(lanes, [x])[0]
}

/// [`exp_below_ceiling`] of up to four registers, in step, so that each hides the others' latency.
#[inline(always)]
pub fn exps_below_ceiling<L: Lanes, const N: usize>(lanes: L, x: [L::Float; N]) -> [L::Float; N] {
    let (mut powers, mut rests, mut series) = (x, x, [lanes.float(1.0 / 720.0); N]);
    each_vector!(i < N {
        // x = n ln 2 + r, with ln 2 in two parts so that r is accurate.
        let rounded = lanes.fma(x[i], lanes.float(std::f32::consts::LOG2_E), lanes.float(ROUNDER + 127.0));
        let n = lanes.sub(rounded, lanes.float(ROUNDER + 127.0));
        rests[i] = lanes.fma(n, lanes.float(-1.428_606_8e-6), lanes.fma(n, lanes.float(-0.693_145_75), x[i]));
        powers[i] = lanes.with_bits(lanes.shift_left(lanes.bits(rounded), 23));
    });
    unroll!(term in [0 1 2 3 4 5] {
        let coefficient = lanes.float([1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0][term]);
        each_vector!(i < N { series[i] = lanes.settle(lanes.fma(series[i], rests[i], coefficient)) });
    });
    each_vector!(i < N {
        series[i] = lanes.if_less(x[i], lanes.float(-64.0), lanes.float(0.0), lanes.mul(series[i], powers[i]));
    });
    series
}

/// `numerator / (1 + e^-x)`.
#[inline(always)]
pub fn times_sigmoid<L: Lanes>(lanes: L, numerator: L::Float, x: L::Float) -> L::Float {
    lanes.div(numerator, lanes.add(lanes.float(1.0), exp(lanes, lanes.sub(lanes.float(0.0), x))))
}

/// GELU in its tanh form, written as x sigmoid(2u).
#[inline(always)]
pub fn gelu<L: Lanes>(lanes: L, x: L::Float) -> L::Float {
    let slope = lanes.fma(lanes.mul(x, x), lanes.float(0.071_354_814), lanes.float(1.595_769_2));
    times_sigmoid(lanes, x, lanes.mul(x, slope))
}

/// x Φ(x), with the normal distribution's tail from formula 26.2.17 of Abramowitz and Stegun, which is within 8e-8.
#[inline(always)]
pub fn exact_gelu<L: Lanes>(lanes: L, x: L::Float) -> L::Float {
    let one = lanes.float(1.0);
    let magnitude = lanes.with_bits(lanes.and(lanes.bits(x), lanes.int(i32::MAX)));
    let t = lanes.div(one, lanes.fma(magnitude, lanes.float(0.231_641_9), one));
    // The formula's coefficients, divided by √2π.
    let mut series = lanes.float(0.530_702_7);
    unroll!(term in [0 1 2 3] {
        series = lanes.fma(series, t, lanes.float([-0.726_576, 0.710_706_9, -0.142_248_37, 0.127_414_8][term]));
    });
    let density = exp_below_ceiling(lanes, lanes.mul(lanes.mul(x, x), lanes.float(-0.5)));
    let tail = lanes.mul(lanes.mul(series, t), density);
    lanes.mul(x, lanes.if_less(x, lanes.float(0.0), tail, lanes.sub(one, tail)))
}
