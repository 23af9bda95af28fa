//! Nemotron-H, Nemotron Nano 2 and Nemotron 3: each layer has one body, which is Mamba-2, attention with no rope, or an
//! FFN or experts with a squared ReLU and no gate.

use serde::Deserialize;

use super::{Family, common};
use crate::Result;
use crate::checkpoint::{Config, Conversion, ExpertSizes, Fields, Layout, MambaSizes, ModelKeys, RoutingRule, Size};
use crate::cpu::{Activation, Pairing};
use crate::model::blocks::{AttentionSpec, BodySpec, ExpertsSpec, FfnSpec, MambaSpec};
use crate::model::description::Description;
use crate::model::keys::Keys;
use crate::model::router::{RouterSpec, Shares};
use crate::model::sublayer::SublayerSpec;

pub(super) const FAMILY: Family = Family {
    architectures: &["nemotron_h", "nemotron_h_moe"],
    describe,
    conversions: &[Conversion { adapt, ..Conversion::new("nemotron_h", "nemotron_h", keys, tensors) }],
};

const KINDS: &str = "layers_block_type";

fn describe(keys: Keys<'_>) -> Result<Description> {
    // The converter takes a model for a mixture if its configuration has the fields, whether or not it has experts.
    ["expert_group_count", "expert_weights_norm", "expert_weights_scale"].into_iter().for_each(|key| keys.accept(key));
    common::stack(keys, |keys| Ok(vec![SublayerSpec::new("attn_norm", body(keys)?)]))
}

fn body(keys: Keys<'_>) -> Result<BodySpec> {
    let ungated = |spec: Result<FfnSpec>| spec.map(|spec| FfnSpec { gated: false, ..spec });
    Ok(if keys.has_tensor("ssm_in") {
        BodySpec::Mamba(MambaSpec::read(keys)?)
    } else if keys.has_tensor("attn_output") {
        BodySpec::Attention(AttentionSpec::read(keys, "", Pairing::Adjacent)?)
    } else if common::is_mixture(keys) {
        BodySpec::Experts(ExpertsSpec {
            router: RouterSpec::from_keys(keys, Shares::Sigmoid, false)?,
            routed: ungated(FfnSpec::routed(keys, Activation::SquaredRelu))?,
            narrowed: keys.optional_size("moe_latent_size")?,
            shared: Some(ungated(FfnSpec::shared(keys, Activation::SquaredRelu))?),
            shared_gate: None,
            branch_norms: None,
        })
    } else {
        BodySpec::Ffn(ungated(FfnSpec::dense(keys, Activation::SquaredRelu))?)
    })
}

#[derive(Deserialize)]
struct SharedExpert {
    moe_shared_expert_intermediate_size: Size,
}

/// What each layer is. A layer that is none of these has a dense FFN.
struct Kinds {
    recurs: Vec<bool>,
    attends: Vec<bool>,
    routes: Vec<bool>,
}

impl Kinds {
    fn read(config: &Config) -> Result<Self> {
        Ok(Self {
            recurs: config.layers_of_kind(KINDS, &["M", "mamba", "linear_attention"])?,
            attends: config.layers_of_kind(KINDS, &["*", "attention", "full_attention"])?,
            routes: config.layers_of_kind(KINDS, &["E", "moe"])?,
        })
    }
}

fn adapt(fields: &mut Fields) {
    for (usual, own) in [
        ("rms_norm_eps", "layer_norm_epsilon"),
        ("head_dim", "attention_head_dim"),
        ("mamba_n_heads", "mamba_num_heads"),
        ("mamba_d_head", "mamba_head_dim"),
        ("mamba_n_groups", "n_groups"),
        ("mamba_d_state", "ssm_state_size"),
        ("mamba_d_conv", "conv_kernel"),
    ] {
        fields.alias(usual, own);
    }
    fields.default_to("scoring_func", "sigmoid");
    // Older files give the layers as a string with a character for each.
    if let Some(pattern) = fields.0["hybrid_override_pattern"].as_str() {
        fields.default_to(KINDS, Vec::from_iter(pattern.chars().map(String::from)));
    }
    if let Some(kinds) = fields.0[KINDS].as_array() {
        fields.default_to("num_hidden_layers", kinds.len());
    }
}

fn keys(config: &Config) -> Result<ModelKeys> {
    config.require("mlp_hidden_act", "relu2")?;
    config.require("mamba_hidden_act", "silu")?;
    let (mut keys, Kinds { recurs, attends, routes }) = (ModelKeys::with_own_rope(config)?, Kinds::read(config)?);
    MambaSizes::read(config)?.add_to(&mut keys);
    keys.set("attention.layer_norm_epsilon", config.rms_norm_eps);
    let mut width = config.feed_forward_width();
    if routes.contains(&true) {
        let (experts, shared) = (config.part::<ExpertSizes>()?, config.part::<SharedExpert>()?);
        keys.architecture = Some("nemotron_h_moe");
        experts.add_to(&mut keys);
        config.part::<RoutingRule>()?.add_to(&mut keys);
        keys.set_size("expert_shared_feed_forward_length", shared.moe_shared_expert_intermediate_size.get());
        width = Ok(experts.moe_intermediate_size.get());
    }
    keys.set_by_layer("feed_forward_length", width?, recurs.iter().zip(&attends).map(|(a, b)| !a && !b));
    keys.set_by_layer("attention.head_count_kv", config.kv_heads(), attends);
    Ok(keys)
}

fn tensors(layout: &mut Layout<'_>) -> Result<()> {
    let (config, kinds) = (layout.config, Kinds::read(layout.config)?);
    layout.gated = false;
    layout.rename(&[("embeddings.", "embed_tokens."), ("norm_f.", "norm.")]);
    layout.stack_with_first_norm("norm", |layout, layer| {
        let body = if kinds.recurs[layer] {
            "mamba"
        } else if kinds.attends[layer] {
            "self_attn"
        } else {
            "mlp"
        };
        layout.rename(&[(&format!("layers.{layer}.mixer."), &format!("layers.{layer}.{body}."))]);
        match body {
            "mamba" => layout.mamba(&MambaSizes::read(config)?),
            "self_attn" => layout.attention(Pairing::Adjacent),
            _ if !kinds.routes[layer] => layout.dense_ffn(),
            _ => {
                layout.experts(&config.part()?)?;
                let width = config.part::<SharedExpert>()?.moe_shared_expert_intermediate_size;
                layout.ffn("mlp.shared_experts", "_shexp", width.get())
            }
        }
    })
}
