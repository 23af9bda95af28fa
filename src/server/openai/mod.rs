//! OpenAI's chat and completions dialect, with the fields that llama.cpp, vLLM and ollama add to it.

mod choice;
mod reply;
mod request;

use axum::http::StatusCode;
use serde_json::{Value, json};

pub use self::request::{chat, completion};
use super::error::ApiError;
use super::models::Entry;

/// How the reply is to be given.
#[derive(Clone, Copy)]
struct Manner {
    is_chat: bool,
    stream: bool,
    stream_usage: bool,
    logprobs: bool,
    /// Whether the reasoning and its markers are left in the content.
    inline_reasoning: bool,
}

pub fn error_body(error: &ApiError) -> Value {
    let kind = match error.status() {
        StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
        status if status.is_server_error() => "server_error",
        _ => "invalid_request_error",
    };
    json!({ "error": { "message": error.message, "type": kind, "param": error.param, "code": error.code } })
}

pub fn model(entry: &Entry, context: Option<usize>) -> Value {
    let (id, created) = (&entry.name, entry.modified());
    json!({ "id": id, "object": "model", "created": created, "owned_by": "widelane", "max_model_len": context })
}
