//! ollama's dialect.

mod models;
mod reply;
mod request;

use axum::http::StatusCode;
use serde_json::{Value, json};

pub use self::models::{running, show, tags};
pub use self::request::{chat, generate, keep_alive};
use super::error::ApiError;

/// Clients decide what they may send by comparing the version with ollama's own. This one has thinking, streamed calls,
/// logprobs and `/v1/responses`.
const VERSION_OF_THE_API: &str = "0.14.0";

pub fn error_body(error: &ApiError) -> Value {
    json!({ "error": error.message })
}

pub fn version() -> Value {
    json!({ "version": VERSION_OF_THE_API, "widelane": env!("CARGO_PKG_VERSION") })
}

pub fn no_pulling() -> ApiError {
    let remedy = "a request never starts a download; run `widelane pull` on the server's machine";
    ApiError::new(StatusCode::FORBIDDEN, remedy).with_reason(remedy)
}
