//! The bodies that sublayers are made of. Each file has one body's description, its weights, its step, its state, and
//! what plugins are told of it.

mod attention;
mod body;
mod delta;
mod experts;
mod ffn;
mod per_layer;

pub use attention::{AttentionSpec, Cache};
pub use body::{Body, Output, Routed, Site};
pub use delta::DeltaSpec;
pub use experts::{BranchNormsSpec, ExpertsSpec};
pub use ffn::FfnSpec;
pub use per_layer::{PerLayerEmbedding, PerLayerInputSpec};

use super::loader::Loader;
use crate::Result;

/// The list of bodies.
pub enum BodySpec {
    Attention(AttentionSpec),
    Delta(DeltaSpec),
    Ffn(FfnSpec),
    Experts(ExpertsSpec),
    PerLayerInput(PerLayerInputSpec),
}

impl BodySpec {
    pub fn load(self, loader: &mut Loader<'_>) -> Result<Box<dyn Body>> {
        Ok(match self {
            Self::Attention(spec) => Box::new(spec.load(loader)?),
            Self::Delta(spec) => Box::new(spec.load(loader)?),
            Self::Ffn(spec) => Box::new(spec.load(loader, 1)?),
            Self::Experts(spec) => Box::new(spec.load(loader)?),
            Self::PerLayerInput(spec) => Box::new(spec.load(loader)?),
        })
    }
}
