//! Finds everything in a file that this runtime cannot honour, so that one message lists it all.

use std::collections::BTreeMap;

use super::common::WINDOW;
use crate::Error;
use crate::cpu::MATRIX_TYPES;
use crate::gguf::Gguf;
use crate::model::keys::Keys;

/// Keys that change the result, each with the values at which it does not. A family honours one by reading it.
const TELLING_KEYS: [(&str, &[f32]); 15] = [
    ("attention.causal", &[1.0]),
    ("attention.clamp_kqv", &[0.0]),
    ("attention.max_alibi_bias", &[0.0]),
    ("attention.scale", &[0.0]),
    ("attention.temperature_scale", &[0.0]),
    ("attn_logit_softcapping", &[0.0]),
    ("embedding_scale", &[0.0, 1.0]),
    ("expert_gating_func", &[0.0, 1.0]),
    ("expert_group_count", &[0.0, 1.0]),
    ("expert_weights_norm", &[1.0]),
    ("expert_weights_scale", &[0.0, 1.0]),
    ("logit_scale", &[0.0, 1.0]),
    ("residual_scale", &[0.0, 1.0]),
    ("rope.scaling.alpha", &[0.0]),
    ("rope.scaling.yarn_log_multiplier", &[0.0]),
];

pub fn has_kernels_for(file: &Gguf) -> bool {
    file.tensors().iter().all(|tensor| MATRIX_TYPES.contains(&tensor.ty()))
}

/// Lists what is `lacking`, and the tensor types that have no kernels.
pub fn refusal(file: &Gguf, mut lacking: Vec<String>) -> Error {
    let mut types = BTreeMap::new();
    for tensor in file.tensors().iter().filter(|tensor| !MATRIX_TYPES.contains(&tensor.ty())) {
        types.entry(tensor.ty()).or_insert((0, tensor.name())).0 += 1;
    }
    lacking.extend(types.iter().map(|(ty, (count, first))| format!("the tensor type {ty} ({count}, such as {first})")));
    let remedy = if types.is_empty() { "" } else { ". Choose another quantisation, such as Q4_K_M" };
    Error::Unsupported(format!("{} needs what widelane lacks: {}{remedy}", file.path().display(), lacking.join("; ")))
}

/// The keys that would change the result, and that the family has not read.
pub fn ignored_keys(keys: Keys<'_>) -> Vec<String> {
    let metadata = keys.file.metadata();
    let is_ignored = |key: &str| metadata.get(&keys.full_key(key)).is_some() && !keys.was_read(key);
    let number = |key: &str| {
        let key = keys.full_key(key);
        let flag = || metadata.optional::<bool>(&key).ok().flatten().map(f32::from);
        metadata.optional::<f32>(&key).ok().flatten().or_else(flag)
    };
    let is_neutral = |key: &str, neutral: &[f32]| number(key).is_some_and(|value| neutral.contains(&value));
    let telling = TELLING_KEYS.into_iter().filter(|(key, neutral)| !is_neutral(key, neutral)).map(|(key, _)| key);
    let window_matters = number(WINDOW).is_some_and(|size| size > 0.0 && Some(size) < number("context_length"));
    let ignored = telling.chain(window_matters.then_some(WINDOW)).filter(|key| is_ignored(key));
    let mut found: Vec<String> = ignored.map(|key| format!("the key {}", keys.full_key(key))).collect();

    let scaling = keys.full_key("rope.scaling.type");
    if let Ok(Some(kind)) = metadata.optional::<&str>(&scaling)
        && !["none", "linear", "yarn"].contains(&kind)
        && !(kind == "longrope" && keys.has_tensor("rope_factors_long"))
    {
        found.push(format!("{scaling} `{kind}`"));
    }
    found
}
