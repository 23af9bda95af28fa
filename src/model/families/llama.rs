//! Llama, and the many models of its shape, such as Mistral and SmolLM2.

use super::{Family, common};
use crate::Result;
use crate::checkpoint::{Config, Conversion, Layout, ModelKeys};
use crate::cpu::Pairing;
use crate::model::description::Description;
use crate::model::keys::Keys;

pub(super) const FAMILY: Family = Family {
    architectures: &["llama"],
    describe,
    conversions: &[
        Conversion::new("llama", "llama", keys, tensors),
        Conversion::new("mistral", "llama", keys, tensors),
    ],
};

fn describe(keys: Keys<'_>) -> Result<Description> {
    common::stack(keys, |keys| common::layer(keys, common::attention(keys, Pairing::Adjacent)?))
}

fn keys(config: &Config) -> Result<ModelKeys> {
    ModelKeys::new(config, config.window(true))
}

pub(super) fn tensors(layout: &mut Layout<'_>) -> Result<()> {
    layout.stack(|layout, _| {
        layout.attention(Pairing::Adjacent)?;
        layout.feed_forward_norm("ffn_norm")?;
        layout.dense_ffn()
    })?;
    layout.rope_divisors();
    Ok(())
}
