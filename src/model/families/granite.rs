//! Granite 3 and the dense Granite 4, and Granite's mixtures: Llama's shape, with scales on the embeddings, the scores,
//! each body's output and the logits.

use serde::Deserialize;

use super::{Family, common};
use crate::Result;
use crate::checkpoint::{Config, Conversion, Layout, ModelKeys, Size, unsupported};
use crate::cpu::{Activation, Pairing};
use crate::model::blocks::{AttentionSpec, BodySpec, ExpertsSpec, FfnSpec};
use crate::model::description::Description;
use crate::model::keys::Keys;
use crate::model::sublayer::SublayerSpec;

pub(super) const FAMILY: Family = Family {
    architectures: &["granite", "granitemoe"],
    describe,
    conversions: &[
        Conversion {
            model_type: "granite",
            architecture: "granite",
            keys: dense_keys,
            tensors: |layout| tensors(layout, Layout::dense_ffn),
        },
        MIXTURE,
        Conversion { model_type: "granitemoeshared", ..MIXTURE },
    ],
};

const MIXTURE: Conversion = Conversion {
    model_type: "granitemoe",
    architecture: "granitemoe",
    keys: mixture_keys,
    tensors: |layout| tensors(layout, experts),
};

fn describe(keys: Keys<'_>) -> Result<Description> {
    let output_scale = keys.optional_number("residual_scale")?.filter(|&scale| scale != 1.0);
    // The converter borrows this key to say whether there is a rope at all.
    let has_rope = keys.optional("rope.scaling.finetuned")?.unwrap_or(true);
    let stack = common::stack(keys, |keys| {
        let plain = common::attention(keys, Pairing::Adjacent)?;
        let score_scale = keys.optional_number("attention.scale")?.unwrap_or(plain.score_scale);
        let attention = AttentionSpec { rope: plain.rope.filter(|_| has_rope), score_scale, ..plain };
        let bodies = [("attn_norm", BodySpec::Attention(attention)), ("ffn_norm", feed_forward(keys)?)];
        Ok(bodies.map(|(norm, body)| SublayerSpec { output_scale, ..SublayerSpec::new(norm, body) }).into())
    })?;
    Ok(Description {
        embedding_scale: keys.optional_number("embedding_scale")?,
        // The key holds a divisor.
        logit_scale: Some(1.0 / keys.number("logit_scale")?),
        ..stack
    })
}

fn feed_forward(keys: Keys<'_>) -> Result<BodySpec> {
    if !common::is_mixture(keys) {
        return FfnSpec::dense(keys, Activation::Silu).map(BodySpec::Ffn);
    }
    let shared = Some(FfnSpec::shared(keys, Activation::Silu)?).filter(|shared| shared.hidden.is_some());
    Ok(BodySpec::Experts(ExpertsSpec { shared, ..ExpertsSpec::read(keys, Activation::Silu)? }))
}

/// A scale that `config.json` leaves out is 1.
#[derive(Deserialize)]
struct Scales {
    attention_multiplier: Option<f32>,
    embedding_multiplier: Option<f32>,
    residual_multiplier: Option<f32>,
    logits_scaling: Option<f32>,
}

#[derive(Deserialize)]
struct Mixture {
    num_local_experts: Size,
    num_experts_per_tok: Size,
    intermediate_size: Size,
    /// Zero if there is no shared expert.
    #[serde(default)]
    shared_intermediate_size: u32,
}

fn dense_keys(config: &Config) -> Result<ModelKeys> {
    let (mut keys, scales) = (ModelKeys::new(config, None)?, config.part::<Scales>()?);
    for (key, scale) in [
        ("attention.scale", scales.attention_multiplier),
        ("embedding_scale", scales.embedding_multiplier),
        ("residual_scale", scales.residual_multiplier),
        ("logit_scale", scales.logits_scaling),
    ] {
        // In GGUF, zero stands for no scale.
        match scale.unwrap_or(1.0) {
            scale if scale.is_finite() && scale > 0.0 => keys.set(key, scale),
            scale => return Err(unsupported(format!("a model whose {key} would be {scale}"))),
        }
    }
    Ok(keys)
}

fn mixture_keys(config: &Config) -> Result<ModelKeys> {
    let (mut keys, mixture) = (dense_keys(config)?, config.part::<Mixture>()?);
    keys.set_size("expert_count", mixture.num_local_experts.get());
    keys.set_size("expert_used_count", mixture.num_experts_per_tok.get());
    if mixture.shared_intermediate_size > 0 {
        keys.set("expert_shared_feed_forward_length", mixture.shared_intermediate_size);
    }
    Ok(keys)
}

fn tensors<'a>(layout: &mut Layout<'a>, feed_forward: fn(&mut Layout<'a>) -> Result<()>) -> Result<()> {
    layout.stack(|layout, _| {
        layout.attention(Pairing::Adjacent)?;
        layout.feed_forward_norm("ffn_norm")?;
        feed_forward(layout)
    })
}

fn experts(layout: &mut Layout<'_>) -> Result<()> {
    let mixture: Mixture = layout.config.part()?;
    let (count, width) = (mixture.num_local_experts.get(), layout.config.hidden_size.get());
    layout.copy("block_sparse_moe.router.layer.weight", "ffn_gate_inp.weight", &[count, width])?;
    let names = ["block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"];
    layout.fused_ffn(names, "_exps", &[count], mixture.intermediate_size.get())?;
    if mixture.shared_intermediate_size > 0 {
        let names = ["shared_mlp.input_linear.weight", "shared_mlp.output_linear.weight"];
        layout.fused_ffn(names, "_shexp", &[], mixture.shared_intermediate_size as usize)?;
    }
    Ok(())
}
