//! Anthropic's Messages dialect.

mod conversation;
mod reply;
mod request;

use serde_json::{Value, json};

pub use self::request::parse;
use super::clock::timestamp;
use super::error::ApiError;
use super::models::Entry;

pub fn error_body(error: &ApiError) -> Value {
    let kind = match error.status().as_u16() {
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        503 => "overloaded_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    let message = match error.overflow {
        // These are the words by which Claude Code knows to shorten a conversation.
        Some((needed, context)) => format!("prompt is too long: {needed} tokens > {context} maximum"),
        None => error.message.clone(),
    };
    json!({ "type": "error", "error": { "type": kind, "message": message } })
}

pub fn model(entry: &Entry, context: Option<usize>) -> Value {
    json!({
        "type": "model",
        "id": entry.name,
        "display_name": entry.name,
        "created_at": timestamp(entry.modified()),
        "lifecycle": "active",
        "max_input_tokens": context,
    })
}

/// A list that is all on its first page.
pub fn page_of(models: Vec<Value>) -> Value {
    let [first, last] = [models.first(), models.last()].map(|model| model.map(|model| &model["id"]));
    json!({ "data": models, "has_more": false, "first_id": first, "last_id": last })
}
