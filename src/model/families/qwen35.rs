//! Qwen3.5, dense or with experts, and Qwen3-Next: most layers are Gated DeltaNet, and the rest are attention with a gate.

use super::{Family, common};
use crate::Result;
use crate::checkpoint::{Config, Conversion, DeltaSizes, ExpertSizes, Layout, ModelKeys};
use crate::cpu::Pairing;
use crate::model::blocks::{AttentionSpec, BodySpec, DeltaSpec};
use crate::model::description::Description;
use crate::model::drafting::DraftSpec;
use crate::model::keys::Keys;
use crate::model::sublayer::SublayerSpec;

pub(super) const FAMILY: Family = Family {
    architectures: &["qwen35", "qwen35moe", "qwen3next"],
    describe,
    conversions: &[
        Conversion::new("qwen3_5", "qwen35", |config| keys(config, None), |layout| tensors(layout, Layout::dense_ffn)),
        Conversion::new(
            "qwen3_5_moe",
            "qwen35moe",
            |config| keys(config, Some(config.part()?)),
            |layout| tensors(layout, experts),
        ),
        Conversion::new(
            "qwen3_next",
            "qwen3next",
            |config| keys(config, Some(config.part()?)),
            |layout| tensors(layout, experts),
        ),
    ],
};

fn describe(keys: Keys<'_>) -> Result<Description> {
    common::stack(keys, |keys| layer(keys, mixer(keys)?))
}

fn layer(keys: Keys<'_>, mixer: BodySpec) -> Result<Vec<SublayerSpec>> {
    let feed_forward = common::feed_forward(keys)?;
    Ok(vec![SublayerSpec::new("attn_norm", mixer), SublayerSpec::new("post_attention_norm", feed_forward)])
}

/// A quantiser may have left the block's tensors out, and its count in.
pub(super) fn has_draft_block(keys: Keys<'_>) -> Result<bool> {
    let first = common::draft_blocks(keys)?.next();
    Ok(first.is_some_and(|block| keys.of_layer(block).has_tensor("nextn.eh_proj")))
}

/// The first draft block, which makes every guess.
pub(super) fn describe_draft(keys: Keys<'_>, _model: Keys<'_>) -> Result<DraftSpec> {
    let first_block = common::draft_blocks(keys)?.start;
    let block = keys.of_layer(first_block);
    let if_there = |name| block.has_tensor(name).then_some(name);
    Ok(DraftSpec {
        width: keys.width()?,
        epsilon: keys.number(common::RMS_EPSILON)?,
        first_block,
        layers: vec![layer(block, BodySpec::Attention(attention(block)?))?],
        scope: Some(first_block),
        embedding: if_there("nextn.embed_tokens"),
        input_norms: Some(["nextn.enorm", "nextn.hnorm"]),
        join: "nextn.eh_proj",
        final_norm: if_there("nextn.shared_head_norm"),
        head: if_there("nextn.shared_head_head"),
        widen: None,
    })
}

pub(super) fn mixer(keys: Keys<'_>) -> Result<BodySpec> {
    let attends = keys.is_every(keys.optional_size("full_attention_interval")?.unwrap_or(4));
    if keys.for_layer("attention.recurrent_layers")?.unwrap_or(!attends) {
        let adjacent = !keys.optional("ssm.v_head_reordered")?.unwrap_or(keys.architecture != "qwen3next");
        return Ok(BodySpec::Delta(DeltaSpec { adjacent, ..DeltaSpec::read(keys)? }));
    }
    attention(keys).map(BodySpec::Attention)
}

fn attention(keys: Keys<'_>) -> Result<AttentionSpec> {
    let plain = common::attention(keys, Pairing::Halves)?;
    Ok(AttentionSpec { normalises_queries_and_keys: true, gates_output: true, ..plain })
}

fn keys(config: &Config, experts: Option<ExpertSizes>) -> Result<ModelKeys> {
    let mut keys = ModelKeys::with_rope_sections(config, config.window(false), 0.25)?;
    config.require("norm_topk_prob", true)?;
    experts.inspect(|experts| experts.add_to(&mut keys));
    DeltaSizes::read(config)?.add_to(&mut keys);
    Ok(keys)
}

fn tensors<'a>(layout: &mut Layout<'a>, feed_forward: fn(&mut Layout<'a>) -> Result<()>) -> Result<()> {
    let delta = DeltaSizes::read(layout.config)?;
    // These checkpoints store how far each gain is from 1.
    layout.adjust_gain = Some(|gain| gain + 1.0);
    layout.stack(|layout, layer| {
        if delta.is_recurrent(layer) {
            layout.delta_net(&delta)?;
        } else {
            layout.gated_attention()?;
            layout.head_norms()?;
        }
        layout.feed_forward_norm("post_attention_norm")?;
        feed_forward(layout)
    })
}

fn experts(layout: &mut Layout<'_>) -> Result<()> {
    let sizes = layout.config.part()?;
    layout.experts(&sizes)?;
    layout.gated_shared_expert(&sizes)
}
