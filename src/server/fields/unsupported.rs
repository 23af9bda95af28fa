//! Fields that are known and not read: those that cannot change an answer, and those that ask for what is not here.

use serde_json::Value;

use crate::server::error::{ApiError, ApiResult};
use crate::server::fields::Fields;

/// These cannot change an answer, or only tune something that is refused below unless it is off.
const HARMLESS: [&str; 28] = [
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "cache_prompt",
    "id_slot",
    "n_cache_reuse",
    "n_keep",
    "timings_per_token",
    "return_progress",
    "keep_alive",
    "priority",
    "request_id",
    "mirostat_tau",
    "mirostat_eta",
    "xtc_threshold",
    "dynatemp_exponent",
    "dry_base",
    "dry_allowed_length",
    "dry_penalty_last_n",
    "dry_sequence_breakers",
    "length_penalty",
    "early_stopping",
];

/// Each field, and as JSON the values with which it asks for nothing. An endpoint that has one takes it first.
const UNSUPPORTED: [(&str, &[&str]); 36] = [
    // OpenAI
    ("n", &["1"]),
    ("best_of", &["1"]),
    ("echo", &["false"]),
    ("suffix", &[r#""""#]),
    ("modalities", &[r#"["text"]"#]),
    ("audio", &[]),
    ("functions", &["[]"]),
    ("function_call", &[r#""none""#, r#""auto""#]),
    ("web_search_options", &[]),
    // llama.cpp
    ("n_cmpl", &["1"]),
    ("n_probs", &["0"]),
    ("grammar", &[r#""""#]),
    ("lora", &["[]"]),
    ("mirostat", &["0"]),
    ("typical_p", &["1"]),
    ("tfs_z", &["1"]),
    ("top_a", &["0"]),
    ("top_n_sigma", &["-1", "0"]),
    ("xtc_probability", &["0"]),
    ("dry_multiplier", &["0"]),
    ("dynatemp_range", &["0"]),
    ("adaptive_target", &["-1"]),
    ("min_keep", &["0", "1"]),
    // vLLM
    ("guided_regex", &[r#""""#]),
    ("guided_choice", &["[]"]),
    ("guided_grammar", &[r#""""#]),
    ("use_beam_search", &["false"]),
    ("min_tokens", &["0"]),
    ("bad_words", &["[]"]),
    ("allowed_token_ids", &[]),
    ("prompt_logprobs", &[]),
    ("truncate_prompt_tokens", &[]),
    ("include_stop_str_in_output", &["false"]),
    ("skip_special_tokens", &["true"]),
    ("chat_template", &[r#""""#]),
    ("documents", &["[]"]),
];

/// Takes all of these fields. An answer that ignored one would not be the one that was asked for, so that is an error.
pub fn refuse(fields: &mut Fields) -> ApiResult<()> {
    fields.ignore(&HARMLESS);
    if fields.take("images").is_some_and(|images| images != Value::Array(Vec::new())) {
        return Err(ApiError::not_text("images"));
    }
    refuse_each(fields, &UNSUPPORTED)
}

/// Takes each of these fields, and refuses it unless it has one of the values beside it.
pub fn refuse_each(fields: &mut Fields, unsupported: &[(&str, &[&str])]) -> ApiResult<()> {
    for &(name, neutrals) in unsupported {
        let Some(value) = fields.take(name) else { continue };
        if !neutrals.iter().any(|neutral| is_written_as(&value, neutral)) {
            let remedy =
                neutrals.first().map_or("leave it out".to_owned(), |neutral| format!("it can only be {neutral}"));
            return Err(ApiError::unsupported(name, &remedy));
        }
    }
    Ok(())
}

/// `1.0` is the same number as `1`.
fn is_written_as(value: &Value, json: &str) -> bool {
    match value.as_f64() {
        Some(number) => json.parse() == Ok(number),
        None => serde_json::from_str::<Value>(json).is_ok_and(|neutral| neutral == *value),
    }
}
