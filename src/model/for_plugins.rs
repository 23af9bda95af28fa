//! Layers and the head as plugins are offered them. Each structure is taken apart with no `..`, so that a new field
//! does not compile until it is passed on or declined.

use std::ptr;

use super::blocks::LentBody;
use super::lending::{Declined, Lending};
use super::network::{Head, Network};
use super::sublayer::Sublayer;
use crate::offload::{Lent, abi};

const OTHER_SHAPE: Declined = "other parts than one mixer and one FFN";

pub fn head(network: &Network) -> Lent<'_, abi::Head> {
    // The host applies the scale and the cap to a device's logits.
    let Head { norm, matrix, scale: _, cap: _ } = &network.head;
    let mut lending = Lending::new(network.matrices());
    let head = abi::Head { norm: lending.norm(Some(norm)), matrix: lending.matrix(matrix) };
    lending.lender.finish(head)
}

/// The interface's layer is two sublayers: attention or a recurrence, and then a dense FFN.
pub fn layer(network: &Network, index: usize) -> Result<Lent<'_, abi::Layer>, Declined> {
    let mut lending = Lending::new(network.matrices());
    let parts = network.layers[index].iter().map(|part| sublayer(network, part, &mut lending));
    let parts: Vec<_> = parts.collect::<Result<_, _>>()?;
    let Ok([(mixer_norm, mixer), (ffn_norm, ffn)]) = <[_; 2]>::try_from(parts) else { return Err(OTHER_SHAPE) };
    let (attention, delta) = match mixer {
        LentBody::Attention(attention) => (attention, ptr::null()),
        LentBody::Delta(delta) => (ptr::null(), delta),
        LentBody::Ffn { .. } => return Err(OTHER_SHAPE),
    };
    let LentBody::Ffn { gate, up, down, activation } = ffn else { return Err(OTHER_SHAPE) };
    let layer = abi::Layer { attention, delta, mixer_norm, ffn_norm, gate, up, down, index: index as u32, activation };
    Ok(lending.lender.finish(layer))
}

fn sublayer<'a>(
    network: &Network,
    sublayer: &'a Sublayer,
    lending: &mut Lending<'a>,
) -> Result<(abi::Norm, LentBody), Declined> {
    let Sublayer { index, norm, body, output_norm, output_scale, residual_scale } = sublayer;
    if output_norm.is_some() {
        return Err("post norms");
    }
    if output_scale.is_some() || residual_scale.is_some() {
        return Err("a scale of their own");
    }
    if network.sublayers().any(|other| other.body.borrowed_state() == Some(*index)) {
        return Err("a shared KV cache");
    }
    let norm = norm.as_ref().ok_or("an input that is not normalised")?;
    Ok((lending.norm(Some(norm)), body.lend(lending)?))
}
