//! DeepSeek V2 and V3, GLM-4.7-Flash and Kimi K2: latent attention, and experts in groups beside a shared one.

use serde::Deserialize;

use super::{Family, common};
use crate::Result;
use crate::checkpoint::{Config, Conversion, ExpertSizes, Fields, Layout, ModelKeys, RoutingRule, Size};
use crate::cpu::Activation;
use crate::model::blocks::{BodySpec, ExpertsSpec, FfnSpec, LatentSpec};
use crate::model::description::Description;
use crate::model::keys::Keys;
use crate::model::router::{RouterSpec, Shares};
use crate::model::sublayer::SublayerSpec;

pub(super) const FAMILY: Family = Family {
    architectures: &["deepseek2"],
    describe,
    conversions: &[
        THIRD,
        Conversion { model_type: "glm4_moe_lite", ..THIRD },
        Conversion { model_type: "deepseek_v2", adapt: adapt_second, ..THIRD },
    ],
};

const THIRD: Conversion = Conversion { adapt, ..Conversion::new("deepseek_v3", "deepseek2", keys, tensors) };
/// A tenth of the strength at which YaRN lengthens all of each head, and not just the part that rotates.
const WHOLE_HEAD_STRENGTH: &str = "rope.scaling.yarn_log_multiplier";

fn describe(keys: Keys<'_>) -> Result<Description> {
    let mut attention = LatentSpec::read(keys)?;
    if let Some(tenth) = keys.optional_number(WHOLE_HEAD_STRENGTH)? {
        let scaling = attention.rope.scaling;
        attention.rope.magnitude /= scaling.yarn_magnitude(1.0);
        attention.score_scale *= scaling.yarn_magnitude(10.0 * f64::from(tenth)).powi(2) as f32;
    }
    // A model with no mixture may still have these keys.
    ["expert_gating_func", "expert_group_count", "expert_weights_norm", "expert_weights_scale"]
        .into_iter()
        .for_each(|key| keys.accept(key));
    common::stack(keys, |keys| {
        let attention = SublayerSpec::new("attn_norm", BodySpec::Latent(attention));
        Ok(vec![attention, SublayerSpec::new("ffn_norm", feed_forward(keys)?)])
    })
}

fn feed_forward(keys: Keys<'_>) -> Result<BodySpec> {
    if !common::is_mixture(keys) {
        return common::feed_forward(keys);
    }
    // Early files of GLM-4.7-Flash do not name their rule. Only sigmoid routers have preferences.
    let shares = if keys.has_tensor("exp_probs_b.bias") { Shares::Sigmoid } else { Shares::Softmax };
    let router = RouterSpec::from_keys(keys, shares, false)?;
    let shared = keys.has_tensor("ffn_down_shexp").then(|| FfnSpec::shared(keys, Activation::Silu)).transpose()?;
    Ok(BodySpec::Experts(ExpertsSpec { router, shared, ..ExpertsSpec::read(keys, Activation::Silu)? }))
}

#[derive(Deserialize)]
struct Sizes {
    q_lora_rank: Option<Size>,
    kv_lora_rank: Size,
    qk_nope_head_dim: Size,
    qk_rope_head_dim: Size,
    v_head_dim: Size,
    #[serde(default)]
    n_shared_experts: u16,
    #[serde(default)]
    first_k_dense_replace: usize,
}

fn adapt(fields: &mut Fields) {
    // The rope takes its width from here.
    fields.remove("head_dim");
    fields.alias("head_dim", "qk_rope_head_dim");
    fields.default_to("scoring_func", "sigmoid");
    fields.default_to("norm_topk_prob", true);
}

fn adapt_second(fields: &mut Fields) {
    fields.default_to("scoring_func", "softmax");
    fields.default_to("norm_topk_prob", false);
    if fields.0["topk_method"] != "group_limited_greedy" {
        fields.remove("n_group");
        fields.remove("topk_group");
    }
    adapt(fields);
}

fn keys(config: &Config) -> Result<ModelKeys> {
    config.require("rope_interleave", true)?;
    let (mut keys, sizes) = (ModelKeys::with_own_rope(config)?, config.part::<Sizes>()?);
    config.rope.require_truncate(true)?;
    if let Some(strength) = config.rope.strength_on_whole_heads() {
        config.rope.require_mscale(strength)?;
        keys.set(WHOLE_HEAD_STRENGTH, (0.1 * strength) as f32);
    }
    let (latent, rotated) = (sizes.kv_lora_rank.get(), sizes.qk_rope_head_dim.get());
    keys.set_size("attention.head_count_kv", 1);
    keys.set_size("attention.kv_lora_rank", latent);
    keys.set_size("attention.key_length", latent + rotated);
    keys.set_size("attention.value_length", latent);
    keys.set_size("attention.key_length_mla", sizes.qk_nope_head_dim.get() + rotated);
    keys.set_size("attention.value_length_mla", sizes.v_head_dim.get());
    sizes.q_lora_rank.into_iter().for_each(|rank| keys.set_size("attention.q_lora_rank", rank.get()));
    keys.set_size("leading_dense_block_count", sizes.first_k_dense_replace);
    keys.set_size("expert_shared_count", sizes.n_shared_experts.into());
    config.part::<ExpertSizes>()?.add_to(&mut keys);
    config.part::<RoutingRule>()?.add_to(&mut keys);
    Ok(keys)
}

fn tensors(layout: &mut Layout<'_>) -> Result<()> {
    let (sizes, experts) = (layout.config.part::<Sizes>()?, layout.config.part::<ExpertSizes>()?);
    layout.drop_draft_layers();
    layout.stack(|layout, _| {
        attention(layout, &sizes)?;
        layout.feed_forward_norm("ffn_norm")?;
        if !layout.has("mlp.gate.weight") {
            return layout.dense_ffn();
        }
        layout.experts(&experts)?;
        match usize::from(sizes.n_shared_experts) * experts.moe_intermediate_size.get() {
            0 => Ok(()),
            width => layout.ffn("mlp.shared_experts", "_shexp", width),
        }
    })
}

fn attention(layout: &mut Layout<'_>, sizes: &Sizes) -> Result<()> {
    let (hidden, heads, latent) = (layout.hidden, layout.config.num_attention_heads.get(), sizes.kv_lora_rank.get());
    let (still, rotated, value) = (sizes.qk_nope_head_dim.get(), sizes.qk_rope_head_dim.get(), sizes.v_head_dim.get());
    let queries = heads * (still + rotated);
    if let Some(rank) = sizes.q_lora_rank.map(Size::get) {
        layout.matrix("self_attn.q_a_proj", "attn_q_a", [rank, hidden])?;
        layout.norm("self_attn.q_a_layernorm", "attn_q_a_norm", rank)?;
        layout.matrix("self_attn.q_b_proj", "attn_q_b", [queries, rank])?;
    } else {
        layout.matrix("self_attn.q_proj", "attn_q", [queries, hidden])?;
    }
    layout.matrix("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa", [latent + rotated, hidden])?;
    layout.norm("self_attn.kv_a_layernorm", "attn_kv_a_norm", latent)?;

    // Each head has its key rows and then its value rows. GGUF has them apart, and the former transposed.
    let rows = still + value;
    let joined = layout.take("self_attn.kv_b_proj.weight", &[heads * rows, latent])?;
    let keys =
        joined.clone().scatter([heads, latent, still], move |head, row, key| (head * rows + key) * latent + row)?;
    layout.push("attn_k_b.weight", keys, None);
    let values = joined.gather(latent, move |row| row / value * rows + still + row % value);
    layout.push("attn_v_b.weight", values.reshape(&[heads, value, latent]), None);
    layout.matrix("self_attn.o_proj", "attn_output", [hidden, heads * value])
}
