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
    pub divisors: Divisors,
    pub scaling: Scaling,
    /// What cosines and sines are multiplied by.
    pub magnitude: f64,
}

/// The tensor by whose entries the frequencies are divided.
#[derive(Clone, Copy)]
pub enum Divisors {
    None,
    /// `rope_freqs`, if the file has it.
    Optional,
    /// LongRoPE's short factors if the user asks for a context within the `original` one, and else its long factors.
    ByContext {
        original: usize,
    },
}

#[derive(Clone, Copy)]
pub enum Scaling {
    /// Every frequency is divided by the factor.
    Linear { factor: f64 },
    /// Pairs that turn `often` times within the original context keep their frequency, or a `kept_share` of it. Those
    /// that turn `seldom` times are divided by the factor, and those between are blended. With `whole_pairs`, the blend is
    /// widened to start and end on a pair.
    Yarn { factor: f64, original_context: f64, often: f64, seldom: f64, kept_share: f64, whole_pairs: bool },
}

impl Scaling {
    /// By how much YaRN lengthens queries and keys, at this strength. It is 1 for any other scaling.
    pub fn yarn_magnitude(self, strength: f64) -> f64 {
        match self {
            Self::Yarn { factor, .. } => 1.0 + 0.1 * strength * libm::log(factor.max(1.0)),
            Self::Linear { .. } => 1.0,
        }
    }
}

/// Queries that grow with their position, by `1 + rate * ln(1 + whole periods before it)`.
#[derive(Clone, Copy)]
pub struct QueryGrowth {
    rate: f64,
    period: usize,
}

impl QueryGrowth {
    pub fn read(keys: Keys<'_>) -> Result<Option<Self>> {
        let Some(rate) = keys.optional_number("attention.temperature_scale")? else { return Ok(None) };
        let period = match keys.optional_size("attention.temperature_length")? {
            Some(period) => period,
            None => keys.size("rope.scaling.original_context_length")?,
        };
        Ok(Some(Self { rate: rate.into(), period }))
    }

    pub fn at(self, position: usize) -> f32 {
        (1.0 + self.rate * libm::log((1 + position / self.period) as f64)) as f32
    }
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
        Ok(Self { width, base, divisors: Divisors::None, scaling: Scaling::Linear { factor: 1.0 }, magnitude: 1.0 })
    }

    /// The rope with whatever scaling the file asks for.
    pub fn scaled(keys: Keys<'_>, head_size: usize) -> Result<Self> {
        let unscaled = Self::unscaled(keys, head_size, "")?;
        let number = |key: &str| keys.optional_number(key).map(|value| value.map(f64::from));
        let factor = number("rope.scaling.factor")?.or(number("rope.scale_linear")?).unwrap_or(1.0);
        let scaling = match keys.optional::<&str>("rope.scaling.type")? {
            Some("none") => unscaled.scaling,
            Some("yarn") => {
                let original = keys.optional::<usize>("rope.scaling.original_context_length")?;
                let kept_share = keys.optional::<f32>("rope.scaling.yarn_ext_factor")?.filter(|share| *share >= 0.0);
                Scaling::Yarn {
                    factor,
                    original_context: original.or(keys.optional("context_length")?).unwrap_or(1) as f64,
                    often: number("rope.scaling.yarn_beta_fast")?.unwrap_or(32.0),
                    seldom: number("rope.scaling.yarn_beta_slow")?.unwrap_or(1.0),
                    kept_share: kept_share.map_or(1.0, f64::from),
                    whole_pairs: true,
                }
            }
            _ => Scaling::Linear { factor },
        };
        let magnitude = match number("rope.scaling.attn_factor")? {
            None if is_first_releases_yarn(keys) => keys.number(YARN_MAGNITUDE)?.into(),
            factor => factor.unwrap_or(1.0) * scaling.yarn_magnitude(1.0),
        };
        let divisors = match keys.of_model().has_tensor("rope_factors_long") {
            true => Divisors::ByContext { original: keys.size("rope.scaling.original_context_length")? },
            false => Divisors::Optional,
        };
        Ok(Self { divisors, scaling, magnitude, ..unscaled })
    }
}

const YARN_MAGNITUDE: &str = "rope.scaling.yarn_attn_factor";

/// Whether release 0.1.0 converted the file, and so put the checkpoint's `attention_factor` under this key. Only it wrote
/// the key before `general.name`. llama.cpp's converter fills the key from a field that transformers does not read.
fn is_first_releases_yarn(keys: Keys<'_>) -> bool {
    let place = |key: &str| keys.file.metadata().iter().position(|(other, _)| other == key);
    place(&keys.full_key(YARN_MAGNITUDE)).is_some_and(|at| Some(at) < place("general.name"))
}

#[derive(Clone, PartialEq)]
pub struct Rope {
    /// Radians a position, for each pair.
    frequencies: Vec<f64>,
    magnitude: f64,
}

impl Rope {
    /// `divisors` is empty, or has one for each pair.
    pub fn new(spec: RopeSpec, divisors: &[f32]) -> Self {
        let RopeSpec { width, base, divisors: _, scaling, magnitude } = spec;
        let frequency = |pair: usize| libm::pow(base, -2.0 * pair as f64 / width as f64);
        let mut frequencies: Vec<f64> = (0..width / 2).map(frequency).collect();
        frequencies.iter_mut().zip(divisors).for_each(|(frequency, &by)| *frequency /= f64::from(by));
        match scaling {
            Scaling::Linear { factor } => frequencies.iter_mut().for_each(|frequency| *frequency /= factor),
            Scaling::Yarn { factor, original_context, often, seldom, kept_share, whole_pairs } => {
                let pairs = frequencies.len() as f64;
                let pair_that_turns =
                    |times: f64| pairs * libm::log(original_context / (times * TAU)) / libm::log(base);
                let (first, last) = (pair_that_turns(often), pair_that_turns(seldom));
                let (first, last) = if whole_pairs { (first.floor(), last.ceil()) } else { (first, last) };
                let first = first.max(0.0);
                let span = (last.min(2.0 * pairs - 1.0) - first).max(0.001);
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
