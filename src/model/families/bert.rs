//! BERT and Nomic's version of it: encoders with a layer norm after each addition. BERT learns its positions and has a
//! plain GELU FFN; Nomic's has a rope and a gated one.

use super::{Family, common};
use crate::Result;
use crate::checkpoint::{Config, Conversion, Fields, Layout, ModelKeys, Size, unsupported};
use crate::cpu::{Activation, Mask, Pairing};
use crate::model::blocks::{AttentionSpec, BodySpec, FfnSpec, PlacesSpec};
use crate::model::description::Description;
use crate::model::keys::Keys;
use crate::model::sublayer::SublayerSpec;
use crate::text::word_piece_separator;

pub(super) const FAMILY: Family = Family {
    architectures: &["bert", "nomic-bert"],
    describe,
    conversions: &[
        Conversion { adapt, ..Conversion::new("bert", "bert", keys, tensors) },
        Conversion { adapt: adapt_nomic, ..Conversion::new("nomic_bert", "nomic-bert", nomic_keys, nomic_tensors) },
    ],
};

fn describe(keys: Keys<'_>) -> Result<Description> {
    let is_nomic = keys.architecture == "nomic-bert";
    if keys.optional("attention.causal")? == Some(true) {
        return Err(keys.bad_key("attention.causal", "is true, but this architecture is an encoder"));
    }
    let stack = common::stack(keys, |keys| {
        let (attention, ffn) = match is_nomic {
            true => (common::attention(keys, Pairing::Halves)?, FfnSpec::dense(keys, Activation::Silu)?),
            false => (
                AttentionSpec::read(keys, "", Pairing::Halves)?,
                FfnSpec { gated: false, ..FfnSpec::dense(keys, Activation::ExactGelu)? },
            ),
        };
        let before = |body, norm| SublayerSpec { residual_norm: Some(norm), ..SublayerSpec::bare(body) };
        Ok(vec![
            before(BodySpec::Attention(AttentionSpec { mask: Mask::TwoWay, ..attention }), "attn_output_norm"),
            before(BodySpec::Ffn(ffn), "layer_output_norm"),
        ])
    })?;
    let places = PlacesSpec { learns_positions: !is_nomic, separator: word_piece_separator(keys.file.metadata())? };
    Ok(Description { has_layer_norms: true, places: Some(places), final_norm: None, ..stack })
}

fn adapt(fields: &mut Fields) {
    fields.alias("rms_norm_eps", "layer_norm_eps");
    fields.default_to("rms_norm_eps", 1e-12);
    fields.default_to("type_vocab_size", 2);
    fields.alias("activation_function", "hidden_act");
    fields.remove("hidden_act");
}

fn adapt_nomic(fields: &mut Fields) {
    for (usual, own) in [
        ("hidden_size", "n_embd"),
        ("intermediate_size", "n_inner"),
        ("num_attention_heads", "n_head"),
        ("num_hidden_layers", "n_layer"),
        ("rms_norm_eps", "layer_norm_epsilon"),
        ("rope_theta", "rotary_emb_base"),
        // Its `n_positions` is reached only by a scaling that depends on the input's length.
        ("max_position_embeddings", "max_trained_positions"),
    ] {
        fields.alias(usual, own);
    }
    fields.default_to("max_position_embeddings", 2048);
    fields.default_to("rope_theta", 1000);
    adapt(fields);
}

fn encoder_keys(config: &Config) -> Result<ModelKeys> {
    let mut keys = ModelKeys::new(config, None)?;
    keys.set("attention.layer_norm_epsilon", config.rms_norm_eps);
    keys.set("attention.causal", false);
    Ok(keys)
}

fn keys(config: &Config) -> Result<ModelKeys> {
    config.require("activation_function", "gelu")?;
    config.require("position_embedding_type", "absolute")?;
    config.require("is_decoder", false)?;
    encoder_keys(config)
}

fn nomic_keys(config: &Config) -> Result<ModelKeys> {
    if config.field("activation_function") != "swiglu" {
        config.require("activation_function", "silu")?;
    }
    if config.field("rotary_emb_fraction").as_f64().is_some_and(|share| share != 1.0) {
        return Err(unsupported("a Nomic model that rotates only part of each head"));
    }
    ["causal", "prenorm", "rotary_emb_interleaved"].into_iter().try_for_each(|name| config.require(name, false))?;
    config.require("moe_every_n_layers", 0)?;
    encoder_keys(config)
}

#[derive(serde::Deserialize)]
struct Texts {
    type_vocab_size: Size,
}

fn embeddings(layout: &mut Layout<'_>) -> Result<()> {
    let (config, width) = (layout.config, layout.hidden);
    layout.rename(&[("bert.", ""), (".gamma", ".weight"), (".beta", ".bias"), ("emb_ln", "embeddings.LayerNorm")]);
    // The heads of training are of no use here.
    layout.leave_out(&["embeddings.position_ids", "embeddings.token_type_ids", "cls."]);
    layout.copy("embeddings.word_embeddings.weight", "token_embd.weight", &[config.vocab_size.get(), width])?;
    let texts = config.part::<Texts>()?.type_vocab_size.get();
    layout.copy("embeddings.token_type_embeddings.weight", "token_types.weight", &[texts, width])?;
    layout.layer_norm("embeddings.LayerNorm", "token_embd_norm")
}

fn tensors(layout: &mut Layout<'_>) -> Result<()> {
    let (config, width, hidden) = (layout.config, layout.hidden, layout.config.feed_forward_width()?);
    embeddings(layout)?;
    let positions = [config.max_position_embeddings.get(), width];
    layout.copy("embeddings.position_embeddings.weight", "position_embd.weight", &positions)?;
    layout.rename(&[("encoder.layer.", "layers.")]);
    layout.each_layer(|layout, _| {
        for (from, to) in [("self.query", "q"), ("self.key", "k"), ("self.value", "v"), ("output.dense", "output")] {
            layout.matrix(&format!("attention.{from}"), &format!("attn_{to}"), [width, width])?;
        }
        layout.layer_norm("attention.output.LayerNorm", "attn_output_norm")?;
        layout.matrix("intermediate.dense", "ffn_up", [hidden, width])?;
        layout.matrix("output.dense", "ffn_down", [width, hidden])?;
        layout.layer_norm("output.LayerNorm", "layer_output_norm")
    })?;
    if layout.has("classifier.weight") {
        let labels = config.field("id2label").as_object().map_or(2, |labels| labels.len());
        layout.matrix("pooler.dense", "cls", [width, width])?;
        layout.matrix("classifier", "cls.output", [labels, width])?;
    }
    layout.leave_out(&["pooler."]);
    Ok(())
}

fn nomic_tensors(layout: &mut Layout<'_>) -> Result<()> {
    let (width, hidden) = (layout.hidden, layout.config.feed_forward_width()?);
    embeddings(layout)?;
    layout.rename(&[("encoder.layers.", "layers.")]);
    layout.leave_out(&["pooler."]);
    layout.each_layer(|layout, _| {
        layout.matrix("attn.Wqkv", "attn_qkv", [3 * width, width])?;
        layout.matrix("attn.out_proj", "attn_output", [width, width])?;
        layout.layer_norm("norm1", "attn_output_norm")?;
        layout.matrix("mlp.fc11", "ffn_up", [hidden, width])?;
        layout.matrix("mlp.fc12", "ffn_gate", [hidden, width])?;
        layout.matrix("mlp.fc2", "ffn_down", [width, hidden])?;
        layout.layer_norm("norm2", "layer_output_norm")
    })
}
