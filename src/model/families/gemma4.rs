//! Gemma 4: sliding windows with a head size and a rope of their own, a norm after every body, and experts beside a
//! dense FFN.

use super::Family;
use super::common::{self, WINDOW};
use crate::Result;
use crate::cpu::{Activation, Mask, Pairing};
use crate::model::blocks::{AttentionSpec, BodySpec, BranchNormsSpec, Cache, ExpertsSpec, FfnSpec};
use crate::model::description::Description;
use crate::model::keys::Keys;
use crate::model::rope::RopeSpec;

pub(super) const FAMILY: Family = Family { architectures: &["gemma4"], describe, conversions: &[] };

fn describe(keys: Keys<'_>) -> Result<Description> {
    keys.accept(WINDOW);
    let stack = common::stack(keys, |keys| Ok(common::layer_with_post_norms(attention(keys)?, feed_forward(keys)?)))?;
    Ok(Description { embedding_scale: Some((stack.width as f32).sqrt()), ..stack })
}

fn attention(keys: Keys<'_>) -> Result<AttentionSpec> {
    let shape = if keys.for_layer("attention.sliding_window_pattern")?.unwrap_or(false) {
        let plain = AttentionSpec::read(keys, "_swa", Pairing::Halves)?;
        let rope = Some(RopeSpec::unscaled(keys, plain.head_size, "_swa")?);
        AttentionSpec { mask: Mask::Window(keys.size(WINDOW)?), rope, ..plain }
    } else {
        common::attention(keys, Pairing::Halves)?
    };
    let cache = if keys.has_tensor("attn_v") || keys.has_tensor("attn_qkv") { Cache::Own } else { Cache::OwnFromKeys };
    Ok(AttentionSpec { score_scale: 1.0, normalises_queries_and_keys: true, normalises_values: true, cache, ..shape })
}

fn feed_forward(keys: Keys<'_>) -> Result<BodySpec> {
    let dense = FfnSpec::dense(keys, Activation::Gelu)?;
    if !common::is_mixture(keys) {
        return Ok(BodySpec::Ffn(dense));
    }
    let norms = BranchNormsSpec {
        router: "ffn_gate_inp.scale",
        routed_input: "pre_ffw_norm_2",
        routed_output: "post_ffw_norm_2",
        shared_output: "post_ffw_norm_1",
    };
    let routed = ExpertsSpec::read(keys, Activation::Gelu)?;
    Ok(BodySpec::Experts(ExpertsSpec { shared: Some(dense), branch_norms: Some(norms), ..routed }))
}
