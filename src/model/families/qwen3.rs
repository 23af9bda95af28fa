//! Qwen3, dense or with experts: each query head and key head is normalised. Qwen3-VL reads text in the same way, since
//! the sections of its rope differ only for images.

use super::{Family, common};
use crate::Result;
use crate::checkpoint::{Config, Conversion, ExpertSizes, Layout, ModelKeys, unsupported};
use crate::cpu::{Mask, Pairing};
use crate::model::blocks::AttentionSpec;
use crate::model::description::Description;
use crate::model::keys::Keys;

pub(super) const FAMILY: Family = Family {
    architectures: &["qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"],
    describe,
    conversions: &[
        DENSE,
        MIXTURE,
        Conversion { model_type: "qwen3_vl", architecture: "qwen3vl", ..DENSE },
        Conversion {
            model_type: "qwen3_vl_moe",
            architecture: "qwen3vlmoe",
            adapt: |fields| fields.default_to("norm_topk_prob", true),
            ..MIXTURE
        },
    ],
};

const DENSE: Conversion = Conversion::new("qwen3", "qwen3", dense_keys, |layout| tensors(layout, Layout::dense_ffn));
const MIXTURE: Conversion = Conversion::new("qwen3_moe", "qwen3moe", mixture_keys, |layout| {
    tensors(layout, |layout| layout.experts(&layout.config.part()?))
});

fn describe(keys: Keys<'_>) -> Result<Description> {
    // Some embedders are this model, trained on with attention both ways.
    let mask = if keys.optional("attention.causal")?.unwrap_or(true) { Mask::Causal } else { Mask::TwoWay };
    common::stack(keys, |keys| {
        let plain = common::attention(keys, Pairing::Halves)?;
        common::layer(keys, AttentionSpec { mask, normalises_queries_and_keys: true, ..plain })
    })
}

fn dense_keys(config: &Config) -> Result<ModelKeys> {
    if config.field("model_type").as_str().is_some_and(|name| name.starts_with("qwen3_vl")) {
        return ModelKeys::with_rope_sections(config, None, 1.0);
    }
    ModelKeys::new(config, config.window(false))
}

fn mixture_keys(config: &Config) -> Result<ModelKeys> {
    let mut keys = dense_keys(config)?;
    config.part::<ExpertSizes>()?.add_to(&mut keys);
    if config.field("norm_topk_prob") != true {
        return Err(unsupported("a model whose norm_topk_prob is not true"));
    }
    Ok(keys)
}

fn tensors<'a>(layout: &mut Layout<'a>, feed_forward: fn(&mut Layout<'a>) -> Result<()>) -> Result<()> {
    layout.stack(|layout, _| {
        layout.attention(Pairing::Halves)?;
        layout.head_norms()?;
        layout.feed_forward_norm("ffn_norm")?;
        feed_forward(layout)
    })
}
