//! The fields that ask for probabilities, and the form that most dialects give them in.

use serde_json::{Value, json};

use super::{Fields, read};
use crate::server::error::{ApiError, ApiResult};
use crate::{Logprobs, TokenLogprob};

const MOST_RIVALS: usize = 20;

/// From the flag `logprobs` and the count `top_logprobs`.
pub fn take(fields: &mut Fields) -> ApiResult<Option<usize>> {
    match (fields.optional("logprobs")?, rivals("top_logprobs", fields.take("top_logprobs"))?) {
        (Some(true), count) => Ok(Some(count.unwrap_or(0))),
        (_, None | Some(0)) => Ok(None),
        _ => Err(ApiError::field("top_logprobs", "set logprobs to true as well")),
    }
}

pub fn rivals(name: &str, count: Option<Value>) -> ApiResult<Option<usize>> {
    match count.map(|count| read(name, count)).transpose()? {
        Some(count) if count > MOST_RIVALS => Err(ApiError::field(name, format!("at most {MOST_RIVALS}"))),
        count => Ok(count),
    }
}

pub fn token_text(token: &TokenLogprob) -> String {
    String::from_utf8_lossy(&token.bytes).into_owned()
}

/// One token and its rivals.
pub fn to_json(logprobs: &Logprobs) -> Value {
    let entry =
        |token: &TokenLogprob| json!({ "token": token_text(token), "logprob": token.logprob, "bytes": token.bytes });
    let mut chosen = entry(&logprobs.chosen);
    chosen["top_logprobs"] = logprobs.top.iter().map(entry).collect();
    chosen
}
