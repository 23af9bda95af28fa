//! gpt-oss: attention with sinks, a window in every other layer, and experts with biases and a clamped SwiGLU.

use serde::Deserialize;

use super::{Family, common};
use crate::Result;
use crate::checkpoint::{Config, Conversion, Fields, Layout, ModelKeys, Size};
use crate::cpu::{Activation, Mask, Pairing};
use crate::model::blocks::{AttentionSpec, BodySpec, ExpertsSpec};
use crate::model::description::Description;
use crate::model::keys::Keys;
use crate::model::rope::Scaling;
use crate::model::sublayer::SublayerSpec;

pub(super) const FAMILY: Family = Family {
    architectures: &["gpt-oss"],
    describe,
    conversions: &[Conversion { adapt, ..Conversion::new("gpt_oss", "gpt-oss", keys, tensors) }],
};

const LAYERS_FOR_ONE_FULL: usize = 2;

fn describe(keys: Keys<'_>) -> Result<Description> {
    let window = Mask::Window(keys.size(common::WINDOW)?);
    common::stack(keys, |keys| {
        let mask = if keys.slides(LAYERS_FOR_ONE_FULL)? { window } else { Mask::Causal };
        let mut attention = AttentionSpec { mask, has_sinks: true, ..common::attention(keys, Pairing::Halves)? };
        // GGUF has no key for this, and llama.cpp rounds.
        if let Some(Scaling::Yarn { whole_pairs, .. }) = attention.rope.as_mut().map(|rope| &mut rope.scaling) {
            *whole_pairs = false;
        }
        Ok(vec![
            SublayerSpec::new("attn_norm", BodySpec::Attention(attention)),
            SublayerSpec::new("post_attention_norm", BodySpec::Experts(ExpertsSpec::read(keys, Activation::Clamped)?)),
        ])
    })
}

#[derive(Deserialize)]
struct Mixture {
    num_local_experts: Size,
    num_experts_per_tok: Size,
}

fn adapt(fields: &mut Fields) {
    if fields.0["quantization_config"]["quant_method"] == "mxfp4" {
        fields.remove("quantization_config");
    }
}

fn keys(config: &Config) -> Result<ModelKeys> {
    config.require("swiglu_limit", 7.0)?;
    config.rope.require_truncate(false)?;
    let (mut keys, mixture) = (ModelKeys::with_own_rope(config)?, config.part::<Mixture>()?);
    keys.set_size("expert_count", mixture.num_local_experts.get());
    keys.set_size("expert_used_count", mixture.num_experts_per_tok.get());
    keys.set_size("expert_feed_forward_length", config.feed_forward_width()?);
    keys.set_size(common::WINDOW, config.window(true).unwrap_or(0));
    if !config.field("layer_types").is_null() {
        keys.set("attention.sliding_window_pattern", config.layers_of_kind("layer_types", &["sliding_attention"])?);
    }
    Ok(keys)
}

fn tensors(layout: &mut Layout<'_>) -> Result<()> {
    let (config, hidden) = (layout.config, layout.hidden);
    let (count, width) = (config.part::<Mixture>()?.num_local_experts.get(), config.feed_forward_width()?);
    layout.stack(|layout, _| {
        layout.attention(Pairing::Halves)?;
        layout.copy("self_attn.sinks", "attn_sinks.weight", &[config.num_attention_heads.get()])?;
        layout.feed_forward_norm("post_attention_norm")?;
        layout.matrix("mlp.router", "ffn_gate_inp", [count, hidden])?;
        // The rows of the gate and of the up matrix alternate.
        match layout.has_mxfp4_experts() {
            true => layout.mxfp4_experts([count, width])?,
            false => layout.transposed_experts([count, width], |half, row| 2 * row + half)?,
        }
        let biases = layout.take("mlp.experts.gate_up_proj_bias", &[count, 2 * width])?;
        for (half, role) in ["gate", "up"].into_iter().enumerate() {
            let bias =
                biases.clone().scatter([1, count, width], move |_, expert, row| 2 * (expert * width + row) + half)?;
            layout.push(&format!("ffn_{role}_exps.bias"), bias.reshape(&[count, width]), None);
        }
        layout.copy("mlp.experts.down_proj_bias", "ffn_down_exps.bias", &[count, hidden])
    })
}
