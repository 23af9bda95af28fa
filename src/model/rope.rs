//! Rotary position angles, with a file's frequency factors and linear or YaRN scaling.

use std::f64::consts::TAU;

use super::keys::Keys;
use crate::Result;

#[derive(Clone, Copy)]
pub struct RopeSpec {
    /// How many of a head's first values rotate.
    pub width: usize,
    /// Pair `i` turns by `base ^ (-2i / width)` radians a position, before any scaling.
    pub base: f64,
    /// Whether each frequency is divided by its entry in the file's `rope_freqs`, if there is one.
    pub divided: bool,
    pub scaling: Scaling,
    /// What cosines and sines are multiplied by.
    pub magnitude: f64,
}

#[derive(Clone, Copy)]
pub enum Scaling {
    /// Every frequency is divided by the factor.
    Linear { factor: f64 },
    /// Pairs that turn `often` times within the original context keep their frequency, or a `kept_share` of it. Those
    /// that turn `seldom` times are divided by the factor, and those between are blended.
    Yarn { factor: f64, original_context: f64, often: f64, seldom: f64, kept_share: f64 },
}

impl RopeSpec {
    /// The plain rope of heads of `head_size` values, from keys that end in `suffix`.
    pub fn unscaled(keys: Keys<'_>, head_size: usize, suffix: &str) -> Result<Self> {
        let width_key = format!("rope.dimension_count{suffix}");
        let width = keys.optional_size(&width_key)?.unwrap_or(head_size);
        if width > head_size || !width.is_multiple_of(2) {
            let problem = format!("is {width}, which is odd or over the head size, {head_size}");
            return Err(keys.bad_key(&width_key, &problem));
        }
        let base = keys.optional_number(&format!("rope.freq_base{suffix}"))?.unwrap_or(10_000.0).into();
        Ok(Self { width, base, divided: false, scaling: Scaling::Linear { factor: 1.0 }, magnitude: 1.0 })
    }

    /// The rope with whatever scaling the file asks for.
    pub fn scaled(keys: Keys<'_>, head_size: usize) -> Result<Self> {
        let unscaled = Self::unscaled(keys, head_size, "")?;
        let number = |key: &str| keys.optional_number(key).map(|value| value.map(f64::from));
        let factor = number("rope.scaling.factor")?.or(number("rope.scale_linear")?).unwrap_or(1.0);
        let mut magnitude = number("rope.scaling.attn_factor")?.unwrap_or(1.0);
        let scaling = match keys.optional::<&str>("rope.scaling.type")? {
            Some("none") => unscaled.scaling,
            Some("yarn") => {
                let original = keys.optional::<usize>("rope.scaling.original_context_length")?;
                let kept_share = keys.optional::<f32>("rope.scaling.yarn_ext_factor")?.filter(|share| *share >= 0.0);
                magnitude *= number("rope.scaling.yarn_attn_factor")?.unwrap_or(1.0 + 0.1 * libm::log(factor.max(1.0)));
                Scaling::Yarn {
                    factor,
                    original_context: original.or(keys.optional("context_length")?).unwrap_or(1) as f64,
                    often: number("rope.scaling.yarn_beta_fast")?.unwrap_or(32.0),
                    seldom: number("rope.scaling.yarn_beta_slow")?.unwrap_or(1.0),
                    kept_share: kept_share.map_or(1.0, f64::from),
                }
            }
            _ => Scaling::Linear { factor },
        };
        Ok(Self { divided: true, scaling, magnitude, ..unscaled })
    }
}

#[derive(PartialEq)]
pub struct Rope {
    /// Radians a position, for each pair.
    frequencies: Vec<f64>,
    magnitude: f64,
}

impl Rope {
    /// `divisors` is empty, or has one for each pair.
    pub fn new(spec: RopeSpec, divisors: &[f32]) -> Self {
        let RopeSpec { width, base, divided: _, scaling, magnitude } = spec;
        let frequency = |pair: usize| libm::pow(base, -2.0 * pair as f64 / width as f64);
        let mut frequencies: Vec<f64> = (0..width / 2).map(frequency).collect();
        frequencies.iter_mut().zip(divisors).for_each(|(frequency, &by)| *frequency /= f64::from(by));
        match scaling {
            Scaling::Linear { factor } => frequencies.iter_mut().for_each(|frequency| *frequency /= factor),
            Scaling::Yarn { factor, original_context, often, seldom, kept_share } => {
                let pairs = frequencies.len() as f64;
                let pair_that_turns =
                    |times: f64| pairs * libm::log(original_context / (times * TAU)) / libm::log(base);
                let first = pair_that_turns(often).floor().max(0.0);
                let span = (pair_that_turns(seldom).ceil().min(2.0 * pairs - 1.0) - first).max(0.001);
                for (pair, frequency) in frequencies.iter_mut().enumerate() {
                    let kept = (1.0 - ((pair as f64 - first) / span).clamp(0.0, 1.0)) * kept_share;
                    *frequency *= kept + (1.0 - kept) / factor;
                }
            }
        }
        Self { frequencies, magnitude }
    }

    /// For attention with no rope: one pair that never turns. Every plugin can follow that, whereas the interface does
    /// not oblige one to take a width of zero.
    pub fn still() -> Self {
        Self { frequencies: vec![0.0], magnitude: 1.0 }
    }

    /// How many values of a head rotate, which is also the length of a position's angles.
    pub fn width(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// Writes each pair's cosine, then each pair's sine.
    pub fn angles(&self, position: usize, out: &mut [f32]) {
        let (cosines, sines) = out.split_at_mut(self.frequencies.len());
        for ((frequency, cosine), sine) in self.frequencies.iter().zip(cosines).zip(sines) {
            let (sin, cos) = libm::sincos(position as f64 * frequency);
            (*cosine, *sine) = ((cos * self.magnitude) as f32, (sin * self.magnitude) as f32);
        }
    }
}
