//! Gemma 3: five sliding windows, with a rope of their own, to each full layer; and a norm after every body.

use super::{Family, common};
use crate::Result;
use crate::checkpoint::{Config, Conversion, Fields, Layout, ModelKeys};
use crate::cpu::{Activation, Mask, Pairing};
use crate::model::blocks::{AttentionSpec, BodySpec, FfnSpec};
use crate::model::description::Description;
use crate::model::keys::Keys;
use crate::model::rope::RopeSpec;

pub(super) const FAMILY: Family = Family {
    architectures: &["gemma3"],
    describe,
    conversions: &[Conversion { adapt, ..Conversion::new("gemma3", "gemma3", keys, tensors) }],
};

const LAYERS_FOR_ONE_FULL: usize = 6;
/// The 27B model divides its scores by another size than its heads', and llama.cpp's files do not say so.
const LAYERS_OF_27B: usize = 62;

fn describe(keys: Keys<'_>) -> Result<Description> {
    let stack = common::stack(keys, |keys| {
        let feed_forward = BodySpec::Ffn(FfnSpec::dense(keys, Activation::Gelu)?);
        Ok(common::layer_with_post_norms(attention(keys)?, feed_forward))
    })?;
    Ok(Description { embedding_scale: Some((stack.width as f32).sqrt()), ..stack })
}

fn attention(keys: Keys<'_>) -> Result<AttentionSpec> {
    let mut spec = common::attention(keys, Pairing::Halves)?;
    if let Some(window) = keys.optional_size(common::WINDOW)?
        && keys.slides(LAYERS_FOR_ONE_FULL)?
    {
        (spec.mask, spec.rope) = (Mask::Window(window), Some(RopeSpec::unscaled(keys, spec.head_size, "_swa")?));
    }
    let is_27b = keys.of_model().size("block_count")? == LAYERS_OF_27B;
    let implied_scale = if is_27b { 1.0 / ((keys.width()? / spec.heads) as f32).sqrt() } else { spec.score_scale };
    let score_scale = keys.optional_number("attention.scale")?.unwrap_or(implied_scale);
    Ok(AttentionSpec { score_scale, normalises_queries_and_keys: true, ..spec })
}

/// The published files give only the fields that differ from transformers' defaults.
fn adapt(fields: &mut Fields) {
    let sizes = [
        ("vocab_size", 262_208),
        ("num_attention_heads", 8),
        ("num_key_value_heads", 4),
        ("head_dim", 256),
        ("max_position_embeddings", 131_072),
        ("sliding_window", 4096),
        ("query_pre_attn_scalar", 256),
    ];
    sizes.into_iter().for_each(|(name, size)| fields.default_to(name, size));
    fields.default_to("rms_norm_eps", 1e-6);
    fields.default_to("rope_theta", 1e6);
    fields.alias("sliding_window_pattern", "_sliding_window_pattern");
    let ropes = fields.0["rope_parameters"].clone();
    if let Some(full) = ropes.get("full_attention") {
        fields.0["rope_parameters"] = full.clone();
        fields.0["rope_local_base_freq"] = ropes["sliding_attention"]["rope_theta"].clone();
    }
}

fn keys(config: &Config) -> Result<ModelKeys> {
    const PATTERN: &str = "attention.sliding_window_pattern";
    config.require("hidden_activation", "gelu_pytorch_tanh")?;
    config.require("attn_logit_softcapping", ())?;
    config.require("use_bidirectional_attention", false)?;
    let (mut keys, number) = (ModelKeys::new(config, None)?, |name| config.field(name).as_f64());
    keys.set_size(common::WINDOW, config.window(true).unwrap_or(0));
    if !config.field("layer_types").is_null() {
        keys.set(PATTERN, config.layers_of_kind("layer_types", &["sliding_attention"])?);
    } else if let Some(period) = number("sliding_window_pattern") {
        keys.set_size(PATTERN, period as usize);
    }
    let numbers = [
        ("rope.freq_base_swa", number("rope_local_base_freq")),
        ("attention.scale", number("query_pre_attn_scalar").map(|size| size.sqrt().recip())),
        ("final_logit_softcapping", number("final_logit_softcapping")),
    ];
    for (key, value) in numbers {
        value.into_iter().for_each(|value| keys.set(key, value as f32));
    }
    Ok(keys)
}

fn tensors(layout: &mut Layout<'_>) -> Result<()> {
    // These checkpoints store how far each gain is from 1.
    layout.adjust_gain = Some(|gain| gain + 1.0);
    layout.stack(|layout, _| {
        layout.attention(Pairing::Halves)?;
        layout.head_norms()?;
        layout.feed_forward_norm("post_attention_norm")?;
        layout.norm("pre_feedforward_layernorm", "ffn_norm", layout.hidden)?;
        layout.norm("post_feedforward_layernorm", "post_ffw_norm", layout.hidden)?;
        layout.dense_ffn()
    })
}
