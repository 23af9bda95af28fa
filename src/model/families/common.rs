//! What GGUF means in the same way for every family.

use std::ops::Range;

use crate::Result;
use crate::cpu::{Activation, Mask, Pairing};
use crate::model::blocks::{AttentionSpec, BodySpec, Cache, ExpertsSpec, FfnSpec, PerLayerInputSpec};
use crate::model::description::Description;
use crate::model::keys::Keys;
use crate::model::rope::RopeSpec;
use crate::model::sublayer::SublayerSpec;

pub const RMS_EPSILON: &str = "attention.layer_norm_rms_epsilon";
pub const WINDOW: &str = "attention.sliding_window";

/// A model whose layers are what `layer` makes of each one's keys, with what any file may add to them: draft blocks,
/// shared caches, per-layer embeddings, a scale after each layer, and a cap on the logits.
pub fn stack(keys: Keys<'_>, layer: impl Fn(Keys<'_>) -> Result<Vec<SublayerSpec>>) -> Result<Description> {
    stack_with(keys, keys.optional_size("embedding_length_per_layer_input")?, layer)
}

/// As [`stack`], for a family in which the key of per-layer embeddings means something else.
pub fn stack_with(
    keys: Keys<'_>,
    per_layer_embedding: Option<usize>,
    layer: impl Fn(Keys<'_>) -> Result<Vec<SublayerSpec>>,
) -> Result<Description> {
    let draft_blocks = draft_blocks(keys)?;
    let count = draft_blocks.start;
    let sharing = keys.optional_size("attention.shared_kv_layers")?.unwrap_or(0);
    if count <= sharing {
        return Err(keys.bad_key("block_count", "leaves no layer but draft blocks and those that share a cache"));
    }

    let mut layers: Vec<Vec<SublayerSpec>> = Vec::new();
    for index in 0..count {
        let keys = keys.of_layer(index);
        let mut sublayers = layer(keys)?;
        // A false count stops here, at the first layer that is not there, rather than be described to its end.
        let mut norms = sublayers.iter().filter_map(|sublayer| sublayer.norm.or(sublayer.residual_norm));
        norms.try_for_each(|norm| keys.tensor(norm).map(drop))?;
        if index >= count - sharing {
            share_caches(&mut sublayers, &layers)
                .ok_or_else(|| keys.bad(format_args!("layer {index} has no earlier layer whose cache it can share")))?;
        }
        sublayers.extend(per_layer_embedding.map(|size| per_layer_input(size, index)));
        scale_output(keys, &mut sublayers);
        layers.push(sublayers);
    }
    let context = keys.optional::<u32>("context_length")?.filter(|&context| context > 0);
    Ok(Description {
        width: keys.width()?,
        trained_context: context.ok_or_else(|| keys.missing("context_length"))? as usize,
        epsilon: match keys.optional_number("attention.layer_norm_epsilon")? {
            Some(epsilon) => keys.optional_number(RMS_EPSILON)?.unwrap_or(epsilon),
            None => keys.number(RMS_EPSILON)?,
        },
        has_layer_norms: false,
        places: None,
        embedding_scale: None,
        per_layer_embedding,
        layers,
        draft_blocks,
        final_gate: None,
        final_norm: Some("output_norm"),
        logit_scale: None,
        logit_cap: keys.optional_number("final_logit_softcapping")?,
    })
}

pub fn draft_blocks(keys: Keys<'_>) -> Result<Range<usize>> {
    let blocks = keys.size("block_count")?;
    Ok(blocks.saturating_sub(keys.optional_size("nextn_predict_layers")?.unwrap_or(0))..blocks)
}

/// Scales the residual after a layer, if the file says so.
pub fn scale_output(keys: Keys<'_>, sublayers: &mut [SublayerSpec]) {
    if let Some(last) = sublayers.last_mut() {
        last.residual_scale = Some("layer_output_scale").filter(|name| keys.has_tensor(name));
    }
}

/// Makes attention read the cache of the last earlier attention with the same mask, which must have its shape too.
pub fn share_caches(sublayers: &mut [SublayerSpec], earlier: &[Vec<SublayerSpec>]) -> Option<()> {
    for sublayer in sublayers {
        let BodySpec::Attention(reader) = &mut sublayer.body else { continue };
        let alike = earlier.iter().flatten().enumerate().filter_map(|(index, other)| match &other.body {
            BodySpec::Attention(other) if other.mask == reader.mask => Some((index, other)),
            _ => None,
        });
        let (index, owner) = alike.last()?;
        if (owner.kv_heads, owner.head_size) != (reader.kv_heads, reader.head_size) {
            return None;
        }
        reader.cache = match owner.cache {
            shared @ Cache::SharedWith { .. } => shared,
            Cache::Own | Cache::OwnFromKeys => Cache::SharedWith { sublayer: index },
        };
    }
    Some(())
}

fn per_layer_input(size: usize, layer: usize) -> SublayerSpec {
    let body = BodySpec::PerLayerInput(PerLayerInputSpec { size, layer });
    SublayerSpec { output_norm: Some("post_norm"), ..SublayerSpec::bare(body) }
}

/// Causal attention with the file's rope.
pub fn attention(keys: Keys<'_>, pairing: Pairing) -> Result<AttentionSpec> {
    let plain = AttentionSpec::read(keys, "", pairing)?;
    Ok(AttentionSpec { rope: Some(RopeSpec::scaled(keys, plain.head_size)?), ..plain })
}

/// A window in every layer, if the file gives one that is shorter than the context.
pub fn mask(keys: Keys<'_>) -> Result<Mask> {
    let context = keys.optional::<usize>("context_length")?;
    let window = keys.optional::<usize>(WINDOW)?.filter(|&window| window > 0 && Some(window) < context);
    Ok(window.map_or(Mask::Causal, Mask::Window))
}

/// A layer of Gemma's, which has a norm after each body too.
pub fn layer_with_post_norms(attention: AttentionSpec, feed_forward: BodySpec) -> Vec<SublayerSpec> {
    let between = |before, body, after| SublayerSpec { output_norm: Some(after), ..SublayerSpec::new(before, body) };
    vec![
        between("attn_norm", BodySpec::Attention(attention), "post_attention_norm"),
        between("ffn_norm", feed_forward, "post_ffw_norm"),
    ]
}

/// A layer has experts when the file has a router for it, so a mixture differs from its dense twin only in name.
pub fn is_mixture(keys: Keys<'_>) -> bool {
    keys.has_tensor("ffn_gate_inp")
}

/// A SiLU FFN; or experts, with a shared one if the file has a gate for it.
pub fn feed_forward(keys: Keys<'_>) -> Result<BodySpec> {
    if !is_mixture(keys) {
        return FfnSpec::dense(keys, Activation::Silu).map(BodySpec::Ffn);
    }
    let shared_gate = Some("ffn_gate_inp_shexp").filter(|name| keys.has_tensor(name));
    let shared = shared_gate.map(|_| FfnSpec::shared(keys, Activation::Silu)).transpose()?;
    Ok(BodySpec::Experts(ExpertsSpec { shared, shared_gate, ..ExpertsSpec::read(keys, Activation::Silu)? }))
}

/// The usual layer: `attention`, then [`feed_forward`].
pub fn layer(keys: Keys<'_>, attention: AttentionSpec) -> Result<Vec<SublayerSpec>> {
    Ok(vec![
        SublayerSpec::new("attn_norm", BodySpec::Attention(attention)),
        SublayerSpec::new("ffn_norm", feed_forward(keys)?),
    ])
}
