//! SmolLM3: Llama's shape, with no rope in every fourth layer.

use super::{Family, common};
use crate::Result;
use crate::checkpoint::{Config, Conversion, Layout, ModelKeys, unsupported};
use crate::cpu::Pairing;
use crate::model::blocks::AttentionSpec;
use crate::model::description::Description;
use crate::model::keys::Keys;

pub(super) const FAMILY: Family = Family {
    architectures: &["smollm3"],
    describe,
    conversions: &[Conversion::new("smollm3", "smollm3", keys, tensors)],
};

/// GGUF has no key for this.
const LAYERS_FOR_ONE_WITHOUT_ROPE: usize = 4;

fn describe(keys: Keys<'_>) -> Result<Description> {
    common::stack(keys, |keys| {
        let plain = common::attention(keys, Pairing::Adjacent)?;
        let rope = plain.rope.filter(|_| !keys.is_every(LAYERS_FOR_ONE_WITHOUT_ROPE));
        let score_scale = keys.optional_number("attention.scale")?.unwrap_or(plain.score_scale);
        common::layer(keys, AttentionSpec { rope, score_scale, ..plain })
    })
}

fn keys(config: &Config) -> Result<ModelKeys> {
    let has_rope = |layer: usize| !(layer + 1).is_multiple_of(LAYERS_FOR_ONE_WITHOUT_ROPE);
    // Despite its name, the list has a 1 for each layer that does rotate.
    let is_usual = match (config.field("no_rope_layers").as_array(), config.field("no_rope_layer_interval")) {
        (Some(list), _) => list.iter().enumerate().all(|(layer, flag)| *flag == u8::from(has_rope(layer))),
        (None, interval) => interval.is_null() || *interval == LAYERS_FOR_ONE_WITHOUT_ROPE,
    };
    if !is_usual {
        return Err(unsupported("a model whose no_rope_layers are not every fourth"));
    }
    ModelKeys::new(config, config.window(false))
}

fn tensors(layout: &mut Layout<'_>) -> Result<()> {
    layout.stack(|layout, _| {
        layout.attention(Pairing::Adjacent)?;
        layout.feed_forward_norm("ffn_norm")?;
        layout.dense_ffn()
    })
}
