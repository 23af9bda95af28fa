//! Granite 3 and 4, dense or with experts: Llama's shape, with scales on the embeddings, the scores, each body's output
//! and the logits. In the hybrids, most layers have Mamba-2 in place of attention.

use serde::Deserialize;

use super::{Family, common};
use crate::Result;
use crate::checkpoint::{Config, Conversion, Fields, Layout, MambaSizes, ModelKeys, Size, unsupported};
use crate::cpu::{Activation, Pairing};
use crate::model::blocks::{AttentionSpec, BodySpec, ExpertsSpec, FfnSpec, MambaSpec};
use crate::model::description::Description;
use crate::model::keys::Keys;
use crate::model::sublayer::SublayerSpec;

pub(super) const FAMILY: Family = Family {
    architectures: &["granite", "granitemoe", "granitehybrid"],
    describe,
    conversions: &[
        Conversion::new("granite", "granite", dense_keys, |layout| tensors(layout, Layout::dense_ffn)),
        MIXTURE,
        Conversion { model_type: "granitemoeshared", ..MIXTURE },
        Conversion {
            adapt: adapt_hybrid,
            ..Conversion::new("granitemoehybrid", "granitehybrid", hybrid_keys, hybrid_tensors)
        },
    ],
};

const MIXTURE: Conversion =
    Conversion::new("granitemoe", "granitemoe", mixture_keys, |layout| tensors(layout, experts));

const SHARED_FFN: [&str; 2] = ["shared_mlp.input_linear.weight", "shared_mlp.output_linear.weight"];
const MAMBA_LAYERS: [&str; 2] = ["mamba", "linear_attention"];

fn describe(keys: Keys<'_>) -> Result<Description> {
    let output_scale = keys.optional_number("residual_scale")?.filter(|&scale| scale != 1.0);
    // The converter borrows this key to say whether there is a rope at all.
    let has_rope = keys.optional("rope.scaling.finetuned")?.unwrap_or(true);
    let score_scale = keys.optional_number("attention.scale")?;
    let stack = common::stack(keys, |keys| {
        let mixer = match keys.has_tensor("ssm_in") {
            true => BodySpec::Mamba(MambaSpec::read(keys)?),
            false => {
                let plain = common::attention(keys, Pairing::Adjacent)?;
                let (rope, score_scale) = (plain.rope.filter(|_| has_rope), score_scale.unwrap_or(plain.score_scale));
                BodySpec::Attention(AttentionSpec { rope, score_scale, ..plain })
            }
        };
        let bodies = [("attn_norm", mixer), ("ffn_norm", feed_forward(keys)?)];
        Ok(bodies.map(|(norm, body)| SublayerSpec { output_scale, ..SublayerSpec::new(norm, body) }).into())
    })?;
    Ok(Description {
        embedding_scale: keys.optional_number("embedding_scale")?,
        // The key holds a divisor.
        logit_scale: match keys.architecture {
            "granitehybrid" => keys.optional_number("logit_scale")?.map(f32::recip),
            _ => Some(keys.number("logit_scale")?.recip()),
        },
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
        layout.fused_ffn(SHARED_FFN, "_shexp", &[], mixture.shared_intermediate_size as usize)?;
    }
    Ok(())
}

/// A hybrid with no experts keeps its FFN as the shared one.
fn adapt_hybrid(fields: &mut Fields) {
    if fields.0["num_local_experts"] == 0 {
        fields.remove("num_local_experts");
        fields.remove("intermediate_size");
        fields.alias("intermediate_size", "shared_intermediate_size");
    }
}

fn hybrid_keys(config: &Config) -> Result<ModelKeys> {
    let mut keys = if config.field("num_local_experts").is_null() { dense_keys(config) } else { mixture_keys(config) }?;
    MambaSizes::read(config)?.add_to(&mut keys);
    let recurs = config.layers_of_kind("layer_types", &MAMBA_LAYERS)?;
    keys.set_by_layer("attention.head_count_kv", config.kv_heads(), recurs.iter().map(|recurs| !recurs));
    keys.set("rope.scaling.finetuned", config.field("position_embedding_type") == "rope");
    Ok(keys)
}

fn hybrid_tensors(layout: &mut Layout<'_>) -> Result<()> {
    let config = layout.config;
    let (sizes, recurs) = (MambaSizes::read(config)?, config.layers_of_kind("layer_types", &MAMBA_LAYERS)?);
    layout.stack(|layout, layer| {
        if recurs[layer] { layout.mamba(&sizes) } else { layout.attention(Pairing::Adjacent) }?;
        layout.feed_forward_norm("ffn_norm")?;
        match config.field("num_local_experts").is_null() {
            true => layout.fused_ffn(SHARED_FFN, "", &[], config.feed_forward_width()?),
            false => experts(layout),
        }
    })
}
