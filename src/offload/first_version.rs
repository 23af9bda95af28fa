//! Sublayers as version 1 of the interface sees them: a layer is attention or a recurrence, and then a dense FFN. Each
//! structure is taken apart with no `..`, so that a new field does not compile until it is passed on or declined.

use std::ptr;

use super::{Lent, abi, sublayers};

/// A feature that version 1 has no words for.
type Declined = &'static str;

const OTHER_SHAPE: Declined = "other parts than one mixer and one FFN";

/// The result's pointers are valid for as long as `parts` lives.
pub fn layer(index: usize, parts: &[Lent<'_, sublayers::Sublayer>]) -> Result<abi::Layer, Declined> {
    parts.iter().try_for_each(|part| require_plain(&part.value))?;
    let [Lent { value: mixer, .. }, Lent { value: ffn, .. }] = parts else { return Err(OTHER_SHAPE) };
    let (attention, delta) = match mixer.kind {
        // SAFETY: a lent sublayer's body is valid, and of its kind.
        sublayers::BODY_ATTENTION => (ptr::from_ref(attention(unsafe { &*mixer.body.cast() })?), ptr::null()),
        sublayers::BODY_DELTA => (ptr::null(), mixer.body.cast()),
        _ => return Err(OTHER_SHAPE),
    };
    let sublayers::Ffn { gate, up, down, activation } = match ffn.kind {
        // SAFETY: as above.
        sublayers::BODY_FFN => unsafe { *ffn.body.cast() },
        sublayers::BODY_EXPERTS => return Err("experts"),
        _ => return Err(OTHER_SHAPE),
    };
    let (mixer_norm, ffn_norm) = (mixer.norm, ffn.norm);
    Ok(abi::Layer { attention, delta, mixer_norm, ffn_norm, gate, up, down, index: index as u32, activation })
}

fn require_plain(sublayer: &sublayers::Sublayer) -> Result<(), Declined> {
    let sublayers::Sublayer { norm, output_norm, output_scale, residual_scale, body: _, kind, index: _ } = *sublayer;
    if kind == sublayers::BODY_EXTENDED {
        Err("sinks, biases or scales on their matrices, or unusual experts or activations")
    } else if !output_norm.weights.is_null() {
        Err("post norms")
    } else if output_scale != 1.0 || residual_scale != 1.0 {
        Err("a scale of their own")
    } else if norm.weights.is_null() {
        Err("an input that is not normalised")
    } else {
        Ok(())
    }
}

fn attention(described: &sublayers::Attention) -> Result<&abi::Attention, Declined> {
    let sublayers::Attention { common, cache_of, value_epsilon } = described;
    if *cache_of != sublayers::OWN_CACHE {
        Err("a shared KV cache")
    } else if *value_epsilon != 0.0 {
        Err("normalised values")
    } else if common.value.rows == 0 {
        Err("keys that serve as values")
    } else {
        Ok(common)
    }
}
