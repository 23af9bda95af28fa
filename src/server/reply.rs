//! What a dialect does to word an answer, whole or as a stream of chunks.

use std::time::Duration;

use serde_json::Value;

use super::error::{ApiError, ApiResult};
use crate::text::Tokenizer;
use crate::{Event, FinishReason, Usage};

/// The methods are called in this order. Chunks that they return for a reply that is not streamed are dropped.
pub trait Reply: Send {
    /// Shows it the prompt of each choice in turn.
    fn note_prompt(&mut self, _prompt: &[u32], _tokenizer: &Tokenizer) {}

    /// Names the model that answers, and returns a stream's first chunks.
    fn open(&mut self, model: &str) -> Vec<Value>;

    fn update(&mut self, update: Update) -> ApiResult<Vec<Value>>;

    /// A chunk that says nothing, for a stream that has been silent. With `None`, a comment is sent.
    fn heartbeat(&mut self) -> Option<Value> {
        None
    }

    /// The whole reply, or a stream's last chunks, once every choice has ended.
    fn finish(&mut self) -> ApiResult<Vec<Value>>;

    /// The chunk that ends a stream which has failed, given the error's usual `body`.
    fn failure(&mut self, _error: &ApiError, body: Value) -> Value {
        body
    }
}

/// More of one choice.
pub struct Update {
    pub choice: usize,
    pub events: Vec<Event>,
    /// Its tokens so far.
    pub written: usize,
    /// In its last update.
    pub summary: Option<Summary>,
}

/// How a choice ended.
#[derive(Clone)]
pub struct Summary {
    pub reason: FinishReason,
    pub usage: Usage,
    pub stop_string: Option<String>,
    pub times: Times,
}

#[derive(Clone, Copy, Default)]
pub struct Times {
    /// From the request's arrival, for its model and its turn.
    pub waiting: Duration,
    pub reading: Duration,
    pub writing: Duration,
}

impl Default for Summary {
    fn default() -> Self {
        Self { reason: FinishReason::Cancelled, usage: Usage::default(), stop_string: None, times: Times::default() }
    }
}
