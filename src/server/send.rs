//! Sending an answer: as one JSON object, or as a stream in its dialect's framing.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use super::answer::Answer;
use super::dialect::Dialect;
use super::error::ApiResult;
use super::intake::off_this_thread;
use crate::generate::Lease;

/// A whole reply that holds more memory than this is turned into JSON away from the thread that speaks HTTP.
const LARGE_REPLY: u64 = 4 << 20;

pub async fn whole(mut answer: Answer) -> ApiResult<Response> {
    answer.reply.open(&answer.model);
    while !answer.has_ended() {
        let delivery = answer.delivery().await;
        answer.take(delivery).await?;
    }
    let Answer { mut reply, unsent, dialect, .. } = answer;
    let mut json = move || Ok(dialect.write(&reply.finish()?.pop().unwrap_or_default()));
    let json = if unsent.bytes() > LARGE_REPLY { off_this_thread(json).await } else { json() }?;
    Ok(json_within(json, unsent))
}

/// A reply that `memory` covers until the client has read it.
pub fn json_within(json: String, memory: Arc<Lease>) -> Response {
    memory.set(json.capacity() as u64);
    let body = Bytes::from_owner(Unsent { json, _memory: memory });
    ([(header::CONTENT_TYPE, "application/json")], body).into_response()
}

struct Unsent {
    json: String,
    _memory: Arc<Lease>,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        self.json.as_bytes()
    }
}

/// `keep_alive` is the longest that the stream may be silent.
pub fn streamed(mut answer: Answer, keep_alive: Duration) -> Response {
    let dialect = answer.dialect;
    let opening = framed(dialect, answer.reply.open(&answer.model));
    let rest = stream::unfold(Some(answer), move |answer| async move {
        let mut answer = answer?;
        let last_chunks = match more_text(&mut answer, Instant::now() + keep_alive).await {
            Ok(Some(text)) => return Some((text, Some(answer))),
            Ok(None) => answer.reply.finish(),
            Err(error) => Err(error),
        };
        let last_chunks =
            last_chunks.unwrap_or_else(|error| vec![answer.reply.failure(&error, dialect.error_body(&error))]);
        let closing = if dialect == Dialect::OpenAi { "data: [DONE]\n\n" } else { "" };
        Some((framed(dialect, last_chunks) + closing, None))
    });
    let body = Body::from_stream(stream::iter([opening]).chain(rest).map(Ok::<_, Infallible>));
    let kind = if dialect == Dialect::Ollama { "application/x-ndjson" } else { "text/event-stream" };
    ([("content-type", kind), ("cache-control", "no-cache"), ("x-accel-buffering", "no")], body).into_response()
}

/// The next chunks, or a heartbeat if there are none by `deadline`. `None` once every choice has ended.
async fn more_text(answer: &mut Answer, deadline: Instant) -> ApiResult<Option<String>> {
    while !answer.has_ended() {
        let Ok(delivery) = timeout_at(deadline, answer.delivery()).await else {
            let heartbeat = answer.reply.heartbeat().map(|chunk| framed(answer.dialect, vec![chunk]));
            return Ok(Some(heartbeat.unwrap_or_else(|| ": keep-alive\n\n".to_owned())));
        };
        let chunks = answer.take(delivery).await?;
        if !chunks.is_empty() {
            return Ok(Some(framed(answer.dialect, chunks)));
        }
    }
    Ok(None)
}

fn framed(dialect: Dialect, chunks: Vec<Value>) -> String {
    let frame = |chunk: Value| {
        let (kind, line) = (chunk["type"].as_str().unwrap_or_default(), dialect.write(&chunk));
        match dialect {
            Dialect::OpenAi | Dialect::LlamaCpp => format!("data: {line}\n\n"),
            Dialect::Responses | Dialect::Anthropic => format!("event: {kind}\ndata: {line}\n\n"),
            Dialect::Ollama => line + "\n",
        }
    };
    chunks.into_iter().map(frame).collect()
}
