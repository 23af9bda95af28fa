//! Phi-3 and Phi-4: Llama's shape with fused matrices, a rope on part of each head, and LongRoPE.

use super::{Family, common};
use crate::Result;
use crate::checkpoint::{Config, Conversion, Layout, ModelKeys, unsupported};
use crate::cpu::Pairing;
use crate::model::blocks::AttentionSpec;
use crate::model::description::Description;
use crate::model::keys::Keys;

pub(super) const FAMILY: Family =
    Family { architectures: &["phi3"], describe, conversions: &[Conversion::new("phi3", "phi3", keys, tensors)] };

fn describe(keys: Keys<'_>) -> Result<Description> {
    let mask = common::mask(keys)?;
    common::stack(keys, |keys| common::layer(keys, AttentionSpec { mask, ..common::attention(keys, Pairing::Halves)? }))
}

fn keys(config: &Config) -> Result<ModelKeys> {
    let (mut keys, rope) = (ModelKeys::with_own_rope(config)?, &config.rope);
    if !rope.is_long_rope() {
        rope.require_common()?;
    } else if rope.short_factor.is_none() || rope.long_factor.is_none() {
        return Err(unsupported("LongRoPE without its short_factor and long_factor"));
    }
    let original = rope.original_max_position_embeddings;
    keys.set("rope.scaling.original_context_length", original.unwrap_or(config.max_position_embeddings.get() as u32));
    keys.set_size(common::WINDOW, config.window(true).unwrap_or(0));
    Ok(keys)
}

fn tensors(layout: &mut Layout<'_>) -> Result<()> {
    let (config, hidden) = (layout.config, layout.hidden);
    let (queries, keys) = (config.num_attention_heads.get() * config.head_dim(), config.kv_heads() * config.head_dim());
    let width = config.feed_forward_width()?;
    layout.stack(|layout, _| {
        layout.matrix("self_attn.qkv_proj", "attn_qkv", [queries + 2 * keys, hidden])?;
        layout.matrix("self_attn.o_proj", "attn_output", [hidden, queries])?;
        layout.feed_forward_norm("ffn_norm")?;
        layout.matrix("mlp.gate_up_proj", "ffn_up", [2 * width, hidden])?;
        layout.matrix("mlp.down_proj", "ffn_down", [hidden, width])
    })?;
    for (length, factors) in [("long", &config.rope.long_factor), ("short", &config.rope.short_factor)] {
        if let Some(factors) = factors.clone().filter(|_| config.rope.is_long_rope()) {
            layout.constants(&format!("rope_factors_{length}.weight"), factors);
        }
    }
    Ok(())
}
