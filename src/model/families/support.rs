//! Finds everything in a file that this runtime cannot honour, so that one message lists it all.

use std::collections::BTreeMap;

use super::common::WINDOW;
use crate::Error;
use crate::cpu::MATRIX_TYPES;
use crate::gguf::{FromValue, Gguf, Value};
use crate::model::keys::Keys;
use crate::model::ollama::TRANSLATED;

/// Names, between commas, the keys that the user knows to be harmless.
const IGNORE_VARIABLE: &str = "WIDELANE_IGNORE_KEYS";

/// Keys that change the result, each with the value besides zero at which it does not.
const NEUTRAL_VALUES: [(&str, f32); 8] = [
    ("attention.causal", 1.0),
    ("embedding_scale", 1.0),
    ("expert_gating_func", 1.0),
    ("expert_group_count", 1.0),
    ("expert_weights_norm", 1.0),
    ("expert_weights_scale", 1.0),
    ("logit_scale", 1.0),
    ("residual_scale", 1.0),
];
/// Of those, the ones that zero does change.
const ON_BY_DEFAULT: [&str; 2] = ["attention.causal", "expert_weights_norm"];

/// The starts of the keys that do no harm where a family leaves them unread. Most give the sizes of parts that the file
/// then lacks, or that its tensors give too; a tensor that nothing takes is an error of its own.
const HARMLESS: [&str; 41] = [
    "attention.head_count",
    "attention.key_length",
    "attention.layer_norm_",
    "attention.q_lora_rank",
    "attention.recurrent_layers",
    "attention.sliding_window_pattern",
    "attention.temperature_length",
    "attention.value_length",
    "audio.",
    "classifier.",
    "deepstack_mapping",
    "expert_count",
    "expert_feed_forward_length",
    "expert_group_used_count",
    "expert_shared_",
    "expert_used_count",
    "feed_forward_length",
    "full_attention_interval",
    "leading_dense_block_count",
    "mm.",
    "moe_latent_size",
    "mrope_sections",
    "n_deepstack_layers",
    "pooling_type",
    "rope.dimension_",
    "rope.freq_base",
    "rope.mrope_",
    "rope.scale_linear",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "rope.scaling.yarn_attn_factor",
    "rope.scaling.yarn_beta_",
    "rope.scaling.yarn_ext_factor",
    "shortconv.l_cache",
    "ssm.conv_kernel",
    "ssm.group_count",
    "ssm.inner_size",
    "ssm.state_size",
    "ssm.time_step_rank",
    "vision.",
    "vocab_size",
];

/// Keys under these say where a file came from, or belong to its tokenizer.
const DESCRIPTIVE: [&str; 6] = ["general.", "tokenizer.", "quantize.", "split.", "training.", "clip."];
/// A key of another project's that has one of these in its name says that the weights have been transformed.
const TRANSFORMS: [&str; 5] = ["hadamard", "rotat", "transform.", "permut", "smooth"];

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

enum Verdict {
    Harmless,
    Doubtful,
    Telling,
}

fn number(value: &Value) -> Option<f32> {
    f32::from_value(value).or_else(|| bool::from_value(value).map(f32::from))
}

/// `key` has lost its architecture's prefix.
fn judge_own(keys: Keys<'_>, key: &str, value: &Value) -> Verdict {
    let neutral = NEUTRAL_VALUES.iter().find(|(name, _)| *name == key).map(|(_, value)| *value);
    let is_neutral = |value: &Value| {
        number(value).is_some_and(|number| Some(number) == neutral || number == 0.0 && !ON_BY_DEFAULT.contains(&key))
    };
    let context = keys.file.metadata().get(&keys.full_key("context_length")).and_then(number);
    let is_harmless = match value {
        _ if HARMLESS.iter().any(|start| key.starts_with(start)) || key.ends_with("_token_id") => true,
        _ if key == WINDOW && number(value) >= context => true,
        Value::Array(list) => (0..list.len()).all(|index| list.get(index).is_some_and(|item| is_neutral(&item))),
        Value::String(text) => ["none", "silu", "Meta AI original pth"].contains(&text.as_str()),
        _ => is_neutral(value),
    };
    match keys.file.metadata().get(TRANSLATED) {
        _ if is_harmless => Verdict::Harmless,
        Some(_) => Verdict::Doubtful,
        None => Verdict::Telling,
    }
}

fn judge_foreign(key: &str, value: &Value) -> Verdict {
    match value {
        _ if DESCRIPTIVE.iter().any(|start| key.starts_with(start)) => Verdict::Harmless,
        _ if TRANSFORMS.iter().any(|word| key.contains(word)) => Verdict::Telling,
        // Those who publish files add their names and dates.
        Value::String(_) => Verdict::Harmless,
        _ => Verdict::Doubtful,
    }
}

/// The keys that may change the result, and that the family has not read. Any key of the architecture's is taken to do
/// so unless it is known not to.
pub fn ignored_keys(keys: Keys<'_>) -> Vec<String> {
    let (metadata, prefix) = (keys.file.metadata(), keys.full_key(""));
    let waived = std::env::var(IGNORE_VARIABLE).unwrap_or_default();
    let mut found = Vec::new();
    for (key, value) in metadata.iter().filter(|(key, _)| !waived.split(',').any(|waived| waived == *key)) {
        let verdict = match key.strip_prefix(&prefix) {
            Some(own) if keys.was_read(own) => Verdict::Harmless,
            Some(own) => judge_own(keys, own, value),
            None => judge_foreign(key, value),
        };
        match verdict {
            Verdict::Harmless => {}
            Verdict::Doubtful => {
                tracing::warn!("the file has the key {key}, which widelane does not know and leaves out")
            }
            Verdict::Telling => found.push(format!("the key {key}")),
        }
    }
    if let Some(last) = found.last_mut() {
        *last += &format!(" (name a key in {IGNORE_VARIABLE} to run without it)");
    }

    let scaling = keys.full_key("rope.scaling.type");
    if let Ok(Some(kind)) = metadata.optional::<&str>(&scaling)
        && !["none", "linear", "yarn"].contains(&kind)
        && !(kind == "longrope" && keys.has_tensor("rope_factors_long"))
    {
        found.push(format!("{scaling} `{kind}`"));
    }
    found
}
