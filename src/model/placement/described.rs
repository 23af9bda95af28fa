//! Sublayers and the head as plugins are offered them. Each structure is taken apart with no `..`, so that a new field
//! does not compile until it is passed on or declined.

use crate::model::lending::{Declined, Lending, LentBody};
use crate::model::network::{Head, Network};
use crate::model::sublayer::Sublayer;
use crate::offload::{Lent, abi, sublayers};

pub fn head(network: &Network) -> Result<Lent<'_, abi::Head>, Declined> {
    // The host applies the scale and the cap to a device's logits.
    let Head { norm, matrix, scale: _, cap: _ } = network.head.as_ref().ok_or("no matrix")?;
    let mut lending = Lending::new(network);
    let head = abi::Head { norm: lending.norm(Some(norm.as_ref().ok_or("no norm")?)), matrix: lending.matrix(matrix) };
    lending.finish(head)
}

pub fn layer(network: &Network, index: usize) -> Result<Vec<Lent<'_, sublayers::Sublayer>>, Declined> {
    network.layers[index].iter().map(|part| sublayer(network, part)).collect()
}

pub fn sublayer<'a>(network: &'a Network, sublayer: &'a Sublayer) -> Result<Lent<'a, sublayers::Sublayer>, Declined> {
    let Sublayer { index, stream_gate, norm, body, output_norm, output_scale, residual_scale, residual_norm } =
        sublayer;
    if stream_gate.is_some() {
        return Err("several residual streams");
    }
    if residual_norm.is_some() {
        return Err("a norm after the addition");
    }
    let mut lending = Lending::new(network);
    let LentBody { kind, body } = body.lend(&mut lending)?;
    let described = sublayers::Sublayer {
        body,
        kind,
        index: *index as u32,
        norm: lending.norm(norm.as_ref()),
        output_norm: lending.norm(output_norm.as_ref()),
        output_scale: output_scale.unwrap_or(1.0),
        residual_scale: residual_scale.unwrap_or(1.0),
    };
    lending.finish(described)
}
