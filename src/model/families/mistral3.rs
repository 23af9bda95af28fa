//! Ministral 3, Devstral 2 and Mistral Small 3: Llama's shape, with queries that grow with their position.

use super::{Family, common, llama};
use crate::Result;
use crate::checkpoint::{Config, Conversion, ModelKeys};
use crate::cpu::Pairing;
use crate::model::blocks::AttentionSpec;
use crate::model::description::Description;
use crate::model::keys::Keys;
use crate::model::rope::QueryGrowth;

pub(super) const FAMILY: Family = Family {
    architectures: &["mistral3"],
    describe,
    conversions: &[
        Conversion::new("mistral3", "mistral3", keys, llama::tensors),
        Conversion::new("ministral3", "mistral3", keys, llama::tensors),
    ],
};

/// YaRN's magnitude is divided by what it would be at this strength.
const UNDONE_STRENGTH: &str = "rope.scaling.yarn_log_multiplier";

fn describe(keys: Keys<'_>) -> Result<Description> {
    let (mask, query_growth) = (common::mask(keys)?, QueryGrowth::read(keys)?);
    let undone = keys.optional_number(UNDONE_STRENGTH)?.map_or(0.0, f64::from);
    common::stack(keys, |keys| {
        let mut attention = AttentionSpec { mask, query_growth, ..common::attention(keys, Pairing::Adjacent)? };
        attention.rope.iter_mut().for_each(|rope| rope.magnitude /= rope.scaling.yarn_magnitude(undone));
        common::layer(keys, attention)
    })
}

fn keys(config: &Config) -> Result<ModelKeys> {
    let (mut keys, rope) = (ModelKeys::with_own_rope(config)?, &config.rope);
    rope.require_truncate(true)?;
    rope.require_mscale(1.0)?;
    rope.strength_on_whole_heads().into_iter().for_each(|strength| keys.set(UNDONE_STRENGTH, strength as f32));
    rope.llama_4_scaling_beta.into_iter().for_each(|rate| keys.set("attention.temperature_scale", rate));
    config.window(true).into_iter().for_each(|window| keys.set_size(common::WINDOW, window));
    Ok(keys)
}
