//! Qwen2 and Qwen2.5: Llama's shape, with biases on Q, K and V.

use super::{Family, common};
use crate::Result;
use crate::checkpoint::{Config, Conversion, Layout, ModelKeys};
use crate::cpu::Pairing;
use crate::model::blocks::AttentionSpec;
use crate::model::description::Description;
use crate::model::keys::Keys;

pub(super) const FAMILY: Family =
    Family { architectures: &["qwen2"], describe, conversions: &[Conversion::new("qwen2", "qwen2", keys, tensors)] };

fn describe(keys: Keys<'_>) -> Result<Description> {
    common::stack(keys, |keys| {
        common::layer(keys, AttentionSpec { needs_biases: true, ..common::attention(keys, Pairing::Halves)? })
    })
}

fn keys(config: &Config) -> Result<ModelKeys> {
    ModelKeys::new(config, config.window(false))
}

fn tensors(layout: &mut Layout<'_>) -> Result<()> {
    layout.stack(|layout, _| {
        layout.attention(Pairing::Halves)?;
        layout.feed_forward_norm("ffn_norm")?;
        layout.dense_ffn()
    })
}
