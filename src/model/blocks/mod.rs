//! The bodies that sublayers are made of, a file to each, and the states and steps that several share.

mod attention;
mod body;
mod cache_state;
mod delta;
mod experts;
mod ffn;
mod fixed_state;
mod latent;
mod mamba;
mod ngrams;
mod per_layer;
mod places;
mod recurrent;
mod short_convolution;
mod sparse;

pub use attention::{AttentionSpec, Cache};
pub use body::{Body, Output, Routed, Site};
pub use delta::DeltaSpec;
pub use experts::{BranchNormsSpec, ExpertsSpec};
pub use ffn::FfnSpec;
pub use latent::LatentSpec;
pub use mamba::MambaSpec;
pub use ngrams::NgramsSpec;
pub use per_layer::{PerLayerEmbedding, PerLayerInputSpec};
pub use places::{Places, PlacesSpec};
pub use short_convolution::ShortConvolutionSpec;
pub use sparse::SparseSpec;

use super::loader::Loader;
use crate::Result;

/// The list of bodies.
pub enum BodySpec {
    Attention(AttentionSpec),
    Sparse(SparseSpec),
    Latent(LatentSpec),
    Delta(DeltaSpec),
    Mamba(MambaSpec),
    ShortConvolution(ShortConvolutionSpec),
    Ffn(FfnSpec),
    Experts(ExpertsSpec),
    PerLayerInput(PerLayerInputSpec),
    Ngrams(NgramsSpec),
}

impl BodySpec {
    pub fn load(self, loader: &mut Loader<'_>) -> Result<Box<dyn Body>> {
        Ok(match self {
            Self::Attention(spec) => Box::new(spec.load(loader)?),
            Self::Sparse(spec) => spec.load(loader)?,
            Self::Latent(spec) => Box::new(spec.load(loader)?),
            Self::Delta(spec) => Box::new(spec.load(loader)?),
            Self::Mamba(spec) => Box::new(spec.load(loader)?),
            Self::ShortConvolution(spec) => Box::new(spec.load(loader)?),
            Self::Ffn(spec) => Box::new(spec.load(loader, loader.width, 1)?),
            Self::Experts(spec) => Box::new(spec.load(loader)?),
            Self::PerLayerInput(spec) => Box::new(spec.load(loader)?),
            Self::Ngrams(spec) => Box::new(spec.load(loader)?),
        })
    }
}
