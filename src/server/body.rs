//! Receiving a request's body within the limits of time and memory, and sizing up the work that it will take.

use std::time::Duration;

use axum::body::{BodyDataStream, Bytes, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::time::{Instant, timeout};

use super::dialect::Question;
use super::error::{ApiError, ApiResult};
use super::service::Service;
use super::stopping::Phase;
use crate::Prompt;
use crate::generate::Lease;

/// This much is read before any room is asked for, so that a client must really send to hold some.
const FIRST_BYTES: usize = 16 << 10;
/// The longest that a body may take to come, and the longest that it may wait for room.
const BODY_TIME: Duration = Duration::from_secs(60);
/// The longest silence from an upload that others are waiting for.
const SHORT_SILENCE: Duration = Duration::from_secs(3);
/// For each byte: the parsed text, and its copies while a template renders it.
const COPIES_OF_TEXT: u64 = 8;
/// For each byte of a word while it is merged into tokens.
const MERGING_BYTES: u64 = 24;
/// For each JSON value, as a tree and in its copies.
const VALUE_BYTES: u64 = 300;
/// What any request holds: its sampler, its parser, and a grammar of an ordinary size.
const REQUEST_BYTES: u64 = 128 << 10;
/// For each token of a prompt, as the list of them grows.
pub const TOKEN_BYTES: u64 = 8;

pub struct Body {
    pub bytes: Vec<u8>,
    lease: Option<Lease>,
}

impl Body {
    pub async fn receive(service: &Service, source: axum::body::Body) -> ApiResult<Self> {
        let limit = service.options.body_bytes;
        let declared = source.size_hint().exact().map(|bytes| usize::try_from(bytes).unwrap_or(usize::MAX));
        let most = limit.min((service.budget.bodies.largest() as usize).max(FIRST_BYTES));
        let check = |bytes: usize| match bytes {
            _ if bytes > limit => Err(over_the_limit(limit)),
            _ if bytes > most => Err(too_large_for_memory()),
            _ => Ok(()),
        };
        check(declared.unwrap_or(0))?;
        let mut upload = Upload { service, chunks: source.into_data_stream(), deadline: Instant::now() + BODY_TIME };
        let mut body = Self { bytes: Vec::new(), lease: None };
        while let Some(chunk) = upload.next_chunk(body.lease.as_ref()).await? {
            let received = body.bytes.len() + chunk.len();
            check(received)?;
            if received > FIRST_BYTES && body.lease.is_none() {
                body.lease = Some(upload.wait_for_room(declared.unwrap_or(most)).await?);
                body.bytes.reserve_exact(declared.unwrap_or(most) - body.bytes.len());
            }
            body.bytes.extend_from_slice(&chunk);
        }
        Ok(body)
    }

    /// Whether looking at each byte would hold up the thread that speaks HTTP.
    pub fn is_large(&self) -> bool {
        self.lease.is_some()
    }
}

struct Upload<'a> {
    service: &'a Service,
    chunks: BodyDataStream,
    deadline: Instant,
}

impl Upload<'_> {
    async fn next_chunk(&mut self, lease: Option<&Lease>) -> ApiResult<Option<Bytes>> {
        let (silent_since, patience) = (Instant::now(), self.service.options.idle_timeout);
        while Instant::now() < self.deadline {
            if let Ok(chunk) = timeout(SHORT_SILENCE.min(patience), self.chunks.next()).await {
                let broken = |_| ApiError::new(StatusCode::BAD_REQUEST, "the body was cut short, or is malformed");
                return chunk.transpose().map_err(|error| broken(error).with_reason("the body was cut short"));
            }
            let in_the_way = lease.is_some_and(Lease::is_wanted) || self.service.switch.has_reached(Phase::Stopping);
            if in_the_way || silent_since.elapsed() >= patience {
                break;
            }
        }
        let late = "the body did not come in time";
        Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, late).with_reason(late))
    }

    /// Meanwhile nothing is read, so the rest of the body stays with the client.
    async fn wait_for_room(&mut self, bytes: usize) -> ApiResult<Lease> {
        let lease = timeout(BODY_TIME, self.service.budget.bodies.borrow(bytes as u64)).await.map_err(|_| {
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, "too many large requests are arriving; try again soon")
                .with_code("rate_limit_exceeded")
                .with_reason("there was no room for the body")
        })?;
        self.deadline = Instant::now() + BODY_TIME;
        lease.ok_or_else(too_large_for_memory)
    }
}

fn over_the_limit(limit: usize) -> ApiError {
    let message = format!("the body is over {limit} bytes; shorten it or raise --max-body");
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message).with_reason("the body is over --max-body")
}

pub fn too_large_for_memory() -> ApiError {
    let message = "the request is too large for the server's memory; shorten it, or give the server more";
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message).with_reason("the request is too large for the memory")
}

/// What a body holds. It need not be valid JSON.
#[derive(Clone, Copy)]
pub struct Size {
    bytes: u64,
    values: u64,
}

impl Size {
    pub fn of(body: &Body) -> Self {
        // Each value but the outermost follows a bracket, a comma or a colon.
        let (mut values, mut in_string, mut escaped) = (1, false, false);
        for byte in &body.bytes {
            match byte {
                _ if escaped => escaped = false,
                b'"' => in_string = !in_string,
                b'\\' => escaped = in_string,
                b'[' | b'{' | b',' | b':' if !in_string => values += 1,
                _ => {}
            }
        }
        Self { bytes: body.bytes.len() as u64, values }
    }

    /// The most memory that parsing, rendering and tokenizing take. No word of over `longest_prompt` bytes is merged.
    pub fn while_prepared(&self, longest_prompt: u64) -> u64 {
        let text = self.bytes * COPIES_OF_TEXT + self.bytes.min(longest_prompt) * MERGING_BYTES;
        REQUEST_BYTES + text + self.values * VALUE_BYTES
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// What it takes beyond that to tokenize all of the text, however long, and to write out the ids.
    pub fn while_tokenized_whole(&self) -> u64 {
        self.bytes * (MERGING_BYTES + 2 * TOKEN_BYTES)
    }

    /// What it takes beyond that to prepare more answers than one, and text that was not in the body.
    pub fn beyond_one_answer(&self, question: &Question) -> u64 {
        let recalled = question.recalled_bytes as u64 * (COPIES_OF_TEXT + MERGING_BYTES);
        let copies_of_prompts = (question.copies as u64 - 1) * self.bytes * TOKEN_BYTES;
        (question.choices() as u64 - 1) * self.of_settings(question) + copies_of_prompts + recalled
    }

    /// What the question keeps until it is answered, besides its prompts' tokens.
    pub fn once_prepared(&self, question: &Question) -> u64 {
        self.bytes + question.recalled_bytes as u64 + question.choices() as u64 * self.of_settings(question)
    }

    /// What each answer holds of the request's options, tools and schemas.
    fn of_settings(&self, question: &Question) -> u64 {
        // A prompt that was given as ids accounts for as many values.
        let ids = |prompt: &Prompt| if let Prompt::Tokens(ids) = prompt { ids.len() as u64 } else { 0 };
        let other_values = self.values.saturating_sub(question.prompts.iter().map(ids).sum());
        let has_schema = question.request.as_ref().is_some_and(|request| request.schema.is_some());
        REQUEST_BYTES + other_values * VALUE_BYTES + if has_schema { self.bytes } else { 0 }
    }
}
