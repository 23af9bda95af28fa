//! Finds the scale and offset with which a few integer codes best stand for a group of weights.
//!
//! A trial rounds the weights to a grid, then solves for the line through those codes by weighted least squares.
//! Trials differ in how far the grid reaches past the group's extremes, or stops short of them.

use super::lanes::{LANES, Lanes};

/// How many steps are added to the span of the grid in each trial.
const STRETCHES: [f32; 14] = [0.0, -1.3, -1.0, -0.8, -0.6, -0.45, -0.3, -0.15, 0.15, 0.3, 0.45, 0.6, 0.8, 1.0];

/// For each lane, weight ≈ `scale * code + offset`.
#[derive(Clone, Copy)]
pub(super) struct Line {
    pub scale: Lanes,
    pub offset: Lanes,
}

/// For each lane, the line with the least error of those offered; the first of equals.
pub(super) struct Best {
    pub line: Line,
    error: Lanes,
}

impl Best {
    /// `fallback` stays in a lane that is offered no finite error, such as one of zeros.
    #[inline(always)]
    pub fn new(fallback: Line) -> Self {
        Self { line: fallback, error: Lanes::splat(f32::INFINITY) }
    }

    #[inline(always)]
    pub fn offer(&mut self, line: Line, error: Lanes) {
        self.line.scale = error.if_below(self.error, line.scale, self.line.scale);
        self.line.offset = error.if_below(self.error, line.offset, self.line.offset);
        self.error = error.at_most(self.error);
    }
}

/// Eight groups of `LEN` weights, one group in each lane, to be given codes from `low` to `high`.
pub(super) struct Groups<const LEN: usize> {
    values: [Lanes; LEN],
    /// What a squared error costs at each weight. Large weights matter more to a model than small ones.
    costs: [Lanes; LEN],
    least: Lanes,
    greatest: Lanes,
    low: f32,
    high: f32,
}

impl<const LEN: usize> Groups<LEN> {
    #[inline(always)]
    pub fn new(weights: &[f32], low: f32, high: f32) -> Self {
        let weights = &weights[..LANES * LEN];
        let mut values = [Lanes::ZERO; LEN];
        let (mut squares, mut least, mut greatest) = (Lanes::ZERO, Lanes::ZERO, Lanes::splat(f32::MIN));
        for (index, value) in values.iter_mut().enumerate() {
            for lane in 0..LANES {
                value.0[lane] = weights[lane * LEN + index];
            }
            squares = squares + *value * *value;
            // `least` starts from 0, since the K formats cannot store a positive offset.
            (least, greatest) = (value.at_most(least), value.at_least(greatest));
        }
        let typical = (squares / LEN as f32).map(f32::sqrt);
        let mut costs = values;
        for cost in &mut costs {
            *cost = typical + cost.map(f32::abs);
        }
        Self { values, costs, least, greatest, low, high }
    }

    /// The best line through zero. The weight of greatest magnitude takes the longer, negative end of the codes.
    #[inline(always)]
    pub fn fit_scale(&self) -> Lanes {
        let peak = self.greatest.if_below(Lanes::ZERO - self.least, self.least, self.greatest);
        let per_peak = peak.inverse();
        let mut best = Best::new(Line { scale: peak / self.low, offset: Lanes::ZERO });
        for stretch in STRETCHES {
            let per_step = per_peak * (self.low - stretch);
            let (mut code_code, mut code_value) = (Lanes::ZERO, Lanes::ZERO);
            for (&value, &cost) in self.values.iter().zip(&self.costs) {
                let code = (value * per_step).nearest(self.low, self.high);
                code_code = code_code + cost * code * code;
                code_value = code_value + cost * code * value;
            }
            let scale = code_value / code_code;
            // The error, less the weighted sum of squares, which all trials share.
            best.offer(Line { scale, offset: Lanes::ZERO }, Lanes::ZERO - scale * code_value);
        }
        best.line.scale
    }

    /// The best line whose offset is at most zero, for codes that start at zero.
    #[inline(always)]
    pub fn fit_line(&self) -> Line {
        let (mut total_cost, mut total_value) = (Lanes::ZERO, Lanes::ZERO);
        for (&value, &cost) in self.values.iter().zip(&self.costs) {
            (total_cost, total_value) = (total_cost + cost, total_value + cost * value);
        }
        let span = self.greatest - self.least;
        let mut best = Best::new(Line { scale: span / self.high, offset: self.least });
        for stretch in STRETCHES {
            // Both ends of the grid move by half of the stretch.
            let step = span / (self.high + stretch);
            let trial = Line { scale: step, offset: self.least + step * (stretch / 2.0) };
            self.refit(trial, total_cost, total_value, &mut best);
        }
        for _ in 0..2 {
            self.refit(best.line, total_cost, total_value, &mut best);
        }
        best.line
    }

    /// Offers `best` the least-squares line through the codes that `trial` gives.
    #[inline(always)]
    fn refit(&self, trial: Line, total_cost: Lanes, total_value: Lanes, best: &mut Best) {
        let per_step = trial.scale.inverse();
        let (mut total_code, mut code_code, mut code_value) = (Lanes::ZERO, Lanes::ZERO, Lanes::ZERO);
        for (&value, &cost) in self.values.iter().zip(&self.costs) {
            let code = ((value - trial.offset) * per_step).nearest(self.low, self.high);
            total_code = total_code + cost * code;
            code_code = code_code + cost * code * code;
            code_value = code_value + cost * code * value;
        }
        // Where all codes are equal, the determinant is only rounding noise, and the offset is left at zero.
        let determinant = total_cost * code_code - total_code * total_code;
        let free_offset = (code_code * total_value - total_code * code_value) / determinant;
        let offset = (total_cost * code_code * 1e-5).if_below(determinant, free_offset, Lanes::ZERO);
        let offset = offset.at_most(Lanes::ZERO);
        let scale = (code_value - offset * total_code) / code_code;
        let explained = scale * code_value + offset * total_value;
        best.offer(Line { scale, offset }, Lanes::ZERO - explained);
    }

    /// The cost of giving each weight its nearest code on `line`.
    #[inline(always)]
    pub fn error(&self, line: Line) -> Lanes {
        let per_step = line.scale.inverse();
        let mut error = Lanes::ZERO;
        for (&value, &cost) in self.values.iter().zip(&self.costs) {
            let shifted = value - line.offset;
            let miss = (shifted * per_step).nearest(self.low, self.high) * line.scale - shifted;
            error = error + cost * miss * miss;
        }
        error
    }

    /// Writes each weight's nearest code on `line`, counted from `low`, in the weights' own order.
    #[inline(always)]
    pub fn write_codes(&self, line: Line, out: &mut [u8]) {
        let out = &mut out[..LANES * LEN];
        let per_step = line.scale.inverse();
        for (index, &value) in self.values.iter().enumerate() {
            // Adding 2^23 leaves a small integer in the low bits of the float.
            let code = ((value - line.offset) * per_step).nearest(self.low, self.high) + (8_388_608.0 - self.low);
            for lane in 0..LANES {
                out[lane * LEN + index] = code.0[lane].to_bits() as u8;
            }
        }
    }
}
