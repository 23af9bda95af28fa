//! `generation_config.json`: where answers end, and how the model's makers would sample.

use serde_json::Value as Json;

use super::{Checkpoint, Config};
use crate::Result;
use crate::gguf::Metadata;

pub const GENERATION: &str = "generation_config.json";

/// Each number that has a key in GGUF.
const SAMPLING: [(&str, &str); 4] =
    [("temperature", "temp"), ("top_p", "top_p"), ("min_p", "min_p"), ("repetition_penalty", "penalty_repeat")];

pub(super) fn write_keys(checkpoint: &Checkpoint, config: &Config, metadata: &mut Metadata) -> Result<()> {
    let settings: Json = checkpoint.optional_json(GENERATION)?.unwrap_or_default();
    for (field, key) in SAMPLING {
        if let Some(number) = settings[field].as_f64() {
            metadata.insert(format!("general.sampling.{key}"), number as f32);
        }
    }
    if let Some(count) = settings["top_k"].as_i64().and_then(|count| i32::try_from(count).ok()) {
        metadata.insert("general.sampling.top_k", count);
    }

    let ends = token_ids(&[&settings["eos_token_id"], config.field("eos_token_id")], config);
    let suppressed = token_ids(&[&settings["suppress_tokens"]], config);
    for (key, ids) in [("eos_token_ids", ends), ("suppress_tokens", suppressed)] {
        if !ids.is_empty() {
            metadata.insert(format!("tokenizer.ggml.{key}"), ids);
        }
    }
    Ok(())
}

/// The distinct ids in `fields`, each of which is one id or a list. An id that has no embedding is never drawn anyway.
fn token_ids(fields: &[&Json], config: &Config) -> Vec<i32> {
    let items = fields.iter().flat_map(|field| field.as_array().map_or(std::slice::from_ref(*field), Vec::as_slice));
    let known = items.filter_map(Json::as_u64).filter(|&id| id < config.vocab_size.get() as u64);
    let mut ids: Vec<i32> = known.map(|id| id as i32).collect();
    ids.sort_unstable();
    ids.dedup();
    ids
}
