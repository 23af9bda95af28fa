//! The settings of rotary position embeddings in `config.json`, as GGUF stores them.

use std::f64::consts::TAU;

use serde::Deserialize;
use serde_json::{Map, Value as Json};

use super::unsupported;
use crate::Result;
use crate::gguf::Value;

#[derive(Default, Deserialize)]
pub struct Rope {
    rope_type: Option<String>,
    /// The older name of `rope_type`. Many files have both.
    #[serde(rename = "type")]
    old_type: Option<String>,
    rope_theta: Option<f64>,
    pub partial_rotary_factor: Option<f64>,
    factor: Option<f64>,
    pub original_max_position_embeddings: Option<u32>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    attention_factor: Option<f32>,
    beta_fast: Option<f32>,
    beta_slow: Option<f32>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
    truncate: Option<bool>,
    pub llama_4_scaling_beta: Option<f32>,
    pub short_factor: Option<Vec<f32>>,
    pub long_factor: Option<Vec<f32>>,
    mrope_section: Option<[i32; 3]>,
}

impl Rope {
    /// Older files spread the settings over the top level and `rope_scaling`; newer ones have `rope_parameters`.
    pub(super) fn read(config: &Json) -> serde_json::Result<Self> {
        let mut fields = Map::new();
        for key in ["rope_theta", "partial_rotary_factor", "original_max_position_embeddings"] {
            fields.insert(key.into(), config[key].clone());
        }
        for group in ["rope_parameters", "rope_scaling"] {
            fields.extend(config[group].as_object().cloned().unwrap_or_default());
        }
        serde_json::from_value(Json::Object(fields))
    }

    fn kind(&self) -> &str {
        self.rope_type.as_deref().or(self.old_type.as_deref()).unwrap_or("default")
    }

    fn base(&self) -> f64 {
        self.rope_theta.unwrap_or(10_000.0)
    }

    /// The strength at which YaRN lengthens all of a head, in the families that do so.
    pub fn strength_on_whole_heads(&self) -> Option<f64> {
        self.mscale_all_dim.filter(|&strength| strength != 0.0 && self.kind() == "yarn")
    }

    /// Fails unless `mscale` is the one that GGUF implies, for it has no key.
    pub fn require_mscale(&self, implied: f64) -> Result<()> {
        let is_implied = self.strength_on_whole_heads().is_none() || self.mscale == Some(implied);
        if is_implied { Ok(()) } else { Err(unsupported(format!("YaRN whose mscale is not {implied}"))) }
    }

    /// Fails if a setting needs a family that knows it.
    pub fn require_common(&self) -> Result<()> {
        if self.strength_on_whole_heads().is_some() {
            return Err(unsupported("YaRN with mscale_all_dim on this architecture"));
        }
        self.require_truncate(true)
    }

    /// Fails for a YaRN whose `truncate` is not the architecture's, since GGUF has no key for it, and for LongRoPE.
    pub fn require_truncate(&self, truncates: bool) -> Result<()> {
        if self.kind() == "yarn" && self.truncate.unwrap_or(true) != truncates {
            return Err(unsupported(format!("YaRN whose truncate is not {truncates} on this architecture")));
        }
        if self.is_long_rope() {
            return Err(unsupported("rope scaling of the type longrope on this architecture"));
        }
        Ok(())
    }

    pub fn is_long_rope(&self) -> bool {
        matches!(self.kind(), "longrope" | "su")
    }

    /// What LongRoPE multiplies its cosines and sines by.
    fn long_rope_magnitude(&self, context: usize) -> f32 {
        let original = self.original_max_position_embeddings.map_or(context as f64, f64::from);
        let stretch = self.factor.unwrap_or(context as f64 / original).max(1.0);
        self.attention_factor.unwrap_or((1.0 + libm::log(stretch) / libm::log(original)).sqrt() as f32)
    }

    /// The keys, without the architecture's prefix. `sectioned` is for models that can also place images.
    pub(super) fn keys(&self, context: usize, sectioned: bool) -> Result<Vec<(&'static str, Value)>> {
        let mut keys = vec![("rope.freq_base", Value::F32(self.base() as f32))];
        if sectioned {
            let [time, height, width] = self.mrope_section.unwrap_or([11, 11, 10]);
            keys.push(("rope.dimension_sections", vec![time, height, width, 0].into()));
        }
        let kind = self.kind();
        match (kind, self.factor) {
            // Dynamic scaling starts only past the model's own context.
            ("default" | "llama3" | "dynamic", _) => return Ok(keys),
            _ if self.is_long_rope() => {
                keys.push(("rope.scaling.attn_factor", self.long_rope_magnitude(context).into()))
            }
            ("linear" | "yarn", Some(factor)) => {
                keys.extend([("rope.scaling.type", kind.into()), ("rope.scaling.factor", Value::F32(factor as f32))]);
            }
            ("linear" | "yarn", None) => return Err(unsupported(format!("{kind} rope scaling with no factor"))),
            _ => return Err(unsupported(format!("rope scaling of the type {kind}"))),
        }
        if kind == "yarn" {
            let usual_magnitude = 1.0 + 0.1 * libm::log(self.factor.unwrap_or(1.0).max(1.0));
            let original_context = self.original_max_position_embeddings.unwrap_or(context as u32);
            keys.push(("rope.scaling.original_context_length", original_context.into()));
            let optional = [
                ("rope.scaling.attn_factor", self.attention_factor.map(|given| given / usual_magnitude as f32)),
                ("rope.scaling.yarn_beta_fast", self.beta_fast),
                ("rope.scaling.yarn_beta_slow", self.beta_slow),
            ];
            keys.extend(optional.into_iter().filter_map(|(key, value)| Some((key, value?.into()))));
        }
        Ok(keys)
    }

    /// For Llama 3's scaling, what each of the `dims / 2` frequencies is divided by: `factor` for those that turn
    /// few times in the original context, 1 for those that turn often, and a blend between.
    pub fn frequency_divisors(&self, dims: usize) -> Option<Vec<f32>> {
        let context = f64::from(self.original_max_position_embeddings.unwrap_or(8192));
        let (few, often) = (self.low_freq_factor.unwrap_or(1.0), self.high_freq_factor.unwrap_or(4.0));
        let divisor = |pair: usize| {
            let turns = context / (TAU * libm::pow(self.base(), (2 * pair) as f64 / dims as f64));
            let unscaled_share = ((turns - few) / (often - few)).clamp(0.0, 1.0);
            (1.0 / (unscaled_share + (1.0 - unscaled_share) / self.factor.unwrap_or(8.0))) as f32
        };
        (self.kind() == "llama3").then(|| (0..dims / 2).map(divisor).collect())
    }
}
