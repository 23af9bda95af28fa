//! Gemma 4: sliding windows with a head size and a rope of their own, a norm after every body, and experts beside a
//! dense FFN.

use super::Family;
use super::common::{self, WINDOW};
use crate::cpu::{Activation, Mask, Pairing};
use crate::model::blocks::{AttentionSpec, BodySpec, BranchNormsSpec, Cache, ExpertsSpec, FfnSpec};
use crate::model::description::Description;
use crate::model::drafting::DraftSpec;
use crate::model::keys::Keys;
use crate::model::rope::RopeSpec;
use crate::{Error, Result};

pub(super) const FAMILY: Family = Family { architectures: &["gemma4"], describe, conversions: &[] };
pub(super) const ASSISTANT: &str = "gemma4-assistant";

fn describe(keys: Keys<'_>) -> Result<Description> {
    keys.accept(WINDOW);
    let stack = common::stack(keys, |keys| Ok(common::layer_with_post_norms(attention(keys)?, feed_forward(keys)?)))?;
    Ok(Description { embedding_scale: Some((stack.width as f32).sqrt()), ..stack })
}

/// A narrow stack whose layers have only queries, and read the last caches of the `model`.
pub(super) fn describe_assistant(keys: Keys<'_>, model: Keys<'_>) -> Result<DraftSpec> {
    let models_layers = describe(model)?.layers;
    let layer = |keys: Keys<'_>| {
        keys.tensor("attn_norm")?;
        let mut sublayers = common::layer_with_post_norms(attention(keys)?, feed_forward(keys)?);
        common::scale_output(keys, &mut sublayers);
        let path = keys.file.path().display();
        let misfit = || Error::BadInput(format!("the heads or the window of {path} are not this model's"));
        common::share_caches(&mut sublayers, &models_layers).map(|()| sublayers).ok_or_else(misfit)
    };
    Ok(DraftSpec {
        width: keys.width()?,
        epsilon: keys.number(common::RMS_EPSILON)?,
        first_block: 0,
        layers: (0..keys.size("block_count")?).map(|index| layer(keys.of_layer(index))).collect::<Result<_>>()?,
        scope: None,
        embedding: None,
        input_norms: None,
        join: "nextn.pre_projection",
        final_norm: Some("output_norm"),
        head: Some("token_embd"),
        widen: Some("nextn.post_projection"),
    })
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
