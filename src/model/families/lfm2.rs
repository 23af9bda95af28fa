//! LFM2, dense or with experts: most layers have a gated short convolution in place of attention.

use serde::Deserialize;

use super::{Family, common};
use crate::Result;
use crate::checkpoint::{Config, Conversion, ExpertSizes, Fields, Layout, ModelKeys, RoutingRule, Size};
use crate::cpu::{Activation, Pairing};
use crate::model::blocks::{AttentionSpec, BodySpec, ExpertsSpec, ShortConvolutionSpec};
use crate::model::description::Description;
use crate::model::keys::Keys;
use crate::model::router::{RouterSpec, Shares};
use crate::model::sublayer::SublayerSpec;

pub(super) const FAMILY: Family = Family {
    architectures: &["lfm2", "lfm2moe"],
    describe,
    conversions: &[DENSE, Conversion { model_type: "lfm2_moe", architecture: "lfm2moe", keys: mixture_keys, ..DENSE }],
};

const DENSE: Conversion = Conversion { adapt, ..Conversion::new("lfm2", "lfm2", dense_keys, tensors) };
/// Despite its name, it comes after the last layer.
const FINAL_NORM: &str = "token_embd_norm";

fn describe(keys: Keys<'_>) -> Result<Description> {
    let mask = common::mask(keys)?;
    let stack = common::stack(keys, |keys| {
        let mixer = if keys.has_tensor("shortconv.conv") {
            BodySpec::ShortConvolution(ShortConvolutionSpec { taps: keys.size("shortconv.l_cache")? })
        } else {
            let plain = common::attention(keys, Pairing::Halves)?;
            BodySpec::Attention(AttentionSpec { mask, normalises_queries_and_keys: true, ..plain })
        };
        let feed_forward = if common::is_mixture(keys) {
            let router = RouterSpec::from_keys(keys, Shares::Sigmoid, true)?;
            BodySpec::Experts(ExpertsSpec { router, ..ExpertsSpec::read(keys, Activation::Silu)? })
        } else {
            common::feed_forward(keys)?
        };
        Ok(vec![SublayerSpec::new("attn_norm", mixer), SublayerSpec::new("ffn_norm", feed_forward)])
    })?;
    Ok(Description { final_norm: Some(FINAL_NORM), ..stack })
}

#[derive(Deserialize)]
struct Sizes {
    #[serde(rename = "conv_L_cache")]
    taps: Size,
    num_dense_layers: Option<usize>,
}

fn adapt(fields: &mut Fields) {
    fields.alias("rms_norm_eps", "norm_eps");
    fields.default_to("scoring_func", "sigmoid");
    fields.default_to("norm_topk_prob", true);
    let number = |name: &str| fields.0[name].as_f64();
    if let (Some(listed), Some(layers)) = (fields.0["full_attn_idxs"].as_array(), number("num_hidden_layers")) {
        let kind = |layer: u16| if listed.contains(&layer.into()) { "full_attention" } else { "conv" };
        let kinds = Vec::from_iter((0..layers as u16).map(kind));
        fields.default_to("layer_types", kinds);
    }
    // The dense models give a width from which the real one is worked out.
    let number = |name: &str| fields.0[name].as_f64();
    let Some(mut width) = number("block_ff_dim").or(number("intermediate_size")) else { return };
    if fields.0["block_auto_adjust_ff_dim"] == true {
        width = (2.0 * width / 3.0).floor();
        if let (Some(factor), Some(multiple)) = (number("block_ffn_dim_multiplier"), number("block_multiple_of")) {
            width = ((factor * width).floor() / multiple).ceil() * multiple;
        }
    }
    fields.0["intermediate_size"] = (width as u64).into();
}

fn dense_keys(config: &Config) -> Result<ModelKeys> {
    let mut keys = ModelKeys::new(config, None)?;
    keys.set_size("shortconv.l_cache", config.part::<Sizes>()?.taps.get());
    let convolves = config.layers_of_kind("layer_types", &["conv"])?;
    keys.set_by_layer("attention.head_count_kv", config.kv_heads(), convolves.iter().map(|convolves| !convolves));
    Ok(keys)
}

fn mixture_keys(config: &Config) -> Result<ModelKeys> {
    let mut keys = dense_keys(config)?;
    config.part::<ExpertSizes>()?.add_to(&mut keys);
    config.part::<RoutingRule>()?.add_to(&mut keys);
    keys.set_size("leading_dense_block_count", config.part::<Sizes>()?.num_dense_layers.unwrap_or(0));
    Ok(keys)
}

fn tensors(layout: &mut Layout<'_>) -> Result<()> {
    layout.final_norm = FINAL_NORM;
    layout.rename(&[
        ("embedding_norm", "norm"),
        ("operator_norm", "input_layernorm"),
        ("ffn_norm", "post_attention_layernorm"),
        ("self_attn.out_proj", "self_attn.o_proj"),
        ("q_layernorm", "q_norm"),
        ("k_layernorm", "k_norm"),
        ("feed_forward.", "mlp."),
        ("expert_bias", "gate.e_score_correction_bias"),
        (".w1.", ".gate_proj."),
        (".w2.", ".down_proj."),
        (".w3.", ".up_proj."),
    ]);
    let (config, hidden) = (layout.config, layout.hidden);
    let (sizes, convolves) = (config.part::<Sizes>()?, config.layers_of_kind("layer_types", &["conv"])?);
    layout.stack(|layout, layer| {
        if convolves[layer] {
            layout.matrix("conv.in_proj", "shortconv.in_proj", [3 * hidden, hidden])?;
            layout.convolution("conv.conv", "shortconv.conv", hidden, sizes.taps.get())?;
            layout.matrix("conv.out_proj", "shortconv.out_proj", [hidden, hidden])?;
        } else {
            layout.attention(Pairing::Halves)?;
            layout.head_norms()?;
        }
        layout.feed_forward_norm("ffn_norm")?;
        if layout.has("mlp.gate.weight") { layout.experts(&config.part()?) } else { layout.dense_ffn() }
    })
}
