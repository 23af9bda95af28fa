//! Qwen3.8-Flash-Next: Qwen3.5's layers between several residual streams, with sparse attention and n-gram embeddings.

use std::cell::Cell;

use super::{Family, common, qwen35};
use crate::Result;
use crate::cpu::Activation;
use crate::model::blocks::{BodySpec, DeltaSpec, NgramsSpec, SparseSpec};
use crate::model::description::Description;
use crate::model::keys::Keys;
use crate::model::streams::{GateSpec, StreamsSpec};
use crate::model::sublayer::SublayerSpec;

pub(super) const FAMILY: Family = Family { architectures: &["qwen4exp"], describe, conversions: &[] };

fn describe(keys: Keys<'_>) -> Result<Description> {
    let streams =
        StreamsSpec { count: keys.size("hyper_connection.count")?, rank: keys.size("hyper_connection.low_rank")? };
    let with_ngrams = keys.optional::<Vec<usize>>("ple.layers")?.unwrap_or_default();
    if with_ngrams.len() > 1 {
        return Err(keys.bad_key("ple.layers", "lists several layers, and the file has the hashes of one"));
    }
    let gated = |name, body| SublayerSpec { stream_gate: Some(GateSpec { name, streams }), ..SublayerSpec::bare(body) };
    let lacks_groups = Cell::new(false);
    let stack = common::stack_with(keys, None, |keys| {
        keys.tensor("hc_attn_norm")?;
        let mixer = match qwen35::mixer(keys)? {
            BodySpec::Delta(delta) => BodySpec::Delta(DeltaSpec { output_gate: Activation::Sigmoid, ..delta }),
            BodySpec::Attention(attention) => {
                let sparse = SparseSpec::read(keys, attention)?;
                lacks_groups.set(lacks_groups.get() || sparse.is_dense());
                BodySpec::Sparse(sparse)
            }
            other => other,
        };
        let ngrams = with_ngrams.iter().find(|&&layer| Some(layer) == keys.layer());
        let ngrams = ngrams.map(|_| NgramsSpec::read(keys.of_model(), streams.count)).transpose()?;
        let ngrams = ngrams.map(|ngrams| SublayerSpec::bare(BodySpec::Ngrams(ngrams)));
        Ok(ngrams.into_iter().chain([gated("hc_attn", mixer), gated("hc_ffn", common::feed_forward(keys)?)]).collect())
    })?;
    if lacks_groups.get() {
        tracing::warn!(
            "{} is 0 for some attention, which therefore sees every position; past the indexer's budget the logits are \
             not the original's, so convert the model again",
            keys.full_key("attention.compress_ratios")
        );
    }
    Ok(Description { final_gate: Some(GateSpec { name: "output_hc", streams }), final_norm: None, ..stack })
}
