//! A request's way to the model's thread, and its answer's way back. Nothing here depends on the dialect.

use std::sync::Arc;
use std::time::Instant;

use axum::http::StatusCode;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::body::{Body, Size, too_large_for_memory};
use super::error::{ApiError, ApiResult};
use super::log::Line;
use super::occupancy::Occupancy;
use super::service::Service;
use super::stopping::Phase;
use super::worker::{Client, Delivery, Ending, Job, Place};
use crate::generate::{EventReader, Lease, Prepared};
use crate::{Event, FinishReason, Request};

/// After a preparation that may have taken this much, the heap's free pages are given back.
const LARGE_PREPARATION: u64 = 8 << 20;

/// What a dialect makes of a body.
pub struct Parsed<M> {
    pub request: Request,
    pub streams: bool,
    /// Whatever else it needs to word the reply.
    pub manner: M,
}

/// An answer that has been queued. When the client leaves this is dropped, and the worker sees that nobody receives.
pub struct Answer {
    service: Arc<Service>,
    line: Line,
    deliveries: UnboundedReceiver<Delivery>,
    /// Until the answer has ended.
    reader: Option<EventReader>,
    prompt_tokens: usize,
    streams: bool,
    /// Whether the finished answer must be checked against a schema, which can be slow.
    has_grammar: bool,
    /// Covers what has been written and not yet sent.
    pub unsent: Arc<Lease>,
}

impl Answer {
    /// Receives a request, has `parse` read it, prepares it and queues it. Each step waits for the memory that it needs.
    pub async fn start<M: Send + 'static>(
        service: &Arc<Service>,
        request: axum::extract::Request,
        parse: impl FnOnce(&[u8]) -> ApiResult<Parsed<M>> + Send + 'static,
    ) -> ApiResult<(Self, M)> {
        tokio::select! {
            started = Self::queue(service, request, parse) => started,
            () = service.switch.reaches(Phase::CuttingOff) => Err(ApiError::stopping()),
        }
    }

    async fn queue<M: Send + 'static>(
        service: &Arc<Service>,
        request: axum::extract::Request,
        parse: impl FnOnce(&[u8]) -> ApiResult<Parsed<M>> + Send + 'static,
    ) -> ApiResult<(Self, M)> {
        let (mut head, body) = request.into_parts();
        let occupancy: Occupancy = head.extensions.remove().expect("each connection adds its own");
        let line: Line = head.extensions.remove().expect("each request is given a line");
        line.set_outcome("the connection closed before the answer's end");

        let (body, arrived) = (Body::receive(service, body).await?, Instant::now());
        let place = take_place(service, &occupancy)?;
        let (Prepared { generator, reader }, streams, manner, place) = prepare(service, body, place, parse).await?;

        let ((sender, deliveries), unsent) = (unbounded_channel(), Arc::new(service.budget.replies.empty_lease()));
        let (prompt_tokens, has_grammar) = (generator.prompt().len(), generator.constraint.is_some());
        let token_bytes = unsent_token_bytes(streams, generator.top_logprobs);
        let client = Client { deliveries: sender, arrived, place, unsent: Arc::clone(&unsent), token_bytes };
        service.jobs.send(Job { generator, client }).map_err(|_| ApiError::stopping())?;
        let (service, reader) = (Arc::clone(service), Some(reader));
        Ok((Self { service, line, deliveries, reader, prompt_tokens, streams, has_grammar, unsent }, manner))
    }

    pub fn streams(&self) -> bool {
        self.streams
    }

    pub fn has_ended(&self) -> bool {
        self.reader.is_none()
    }

    /// The next events, the last of which is [`Event::End`]. An error ends the answer too.
    pub async fn next(&mut self) -> ApiResult<Vec<Event>> {
        self.receive().await.inspect_err(|error| self.line.set_outcome(error.reason()))
    }

    async fn receive(&mut self) -> ApiResult<Vec<Event>> {
        let delivery = tokio::select! {
            biased;
            () = self.service.switch.reaches(Phase::CuttingOff) => None,
            delivery = self.deliveries.recv() => delivery,
        };
        match (delivery, self.reader.take()) {
            (Some(Delivery::Pieces { pieces, bytes }), Some(reader)) => {
                if self.streams {
                    self.unsent.shrink(bytes);
                }
                Ok(self.reader.insert(reader).read(pieces))
            }
            (Some(Delivery::End(ending)), Some(reader)) => self.finish(reader, ending).await,
            _ => Err(ApiError::stopping()),
        }
    }

    async fn finish(&self, reader: EventReader, Ending { reason, written, work }: Ending) -> ApiResult<Vec<Event>> {
        let (reason, read, cached) = (reason?, self.prompt_tokens, work.cached);
        let ended = if reason == FinishReason::Length { "to the limit" } else { "to the end" };
        self.line.set_outcome(format!("{read} tokens in the prompt, {cached} cached, {written} written {ended}"));
        let last_events = move || Ok(reader.finish(reason, cached)?);
        if self.has_grammar { off_this_thread(last_events).await } else { last_events() }
    }
}

fn take_place(service: &Service, occupancy: &Occupancy) -> ApiResult<Place> {
    let permit = Arc::clone(&service.places).try_acquire_owned().map_err(|_| {
        ApiError::new(StatusCode::TOO_MANY_REQUESTS, "the queue is full; try again soon")
            .with_code("rate_limit_exceeded")
            .with_reason("the queue is full")
    })?;
    Ok(Place { _permit: permit, _connection: occupancy.occupy(), memory: None })
}

/// Waits for the memory to parse, render and tokenize, and does so. The place goes along, so that clients who leave
/// cannot pile up work.
async fn prepare<M: Send + 'static>(
    service: &Service,
    body: Body,
    mut place: Place,
    parse: impl FnOnce(&[u8]) -> ApiResult<Parsed<M>> + Send + 'static,
) -> ApiResult<(Prepared, bool, M, Place)> {
    let (size, body) = match body.is_large() {
        true => off_this_thread(move || Ok((Size::of(&body), body))).await?,
        false => (Size::of(&body), body),
    };
    let served = Arc::clone(&service.served);
    let bytes = size.while_prepared(served.longest_prompt_bytes);
    let memory = service.budget.preparing.borrow(bytes).await.ok_or_else(too_large_for_memory)?;
    off_this_thread(move || {
        let parsed = parse(&body.bytes);
        drop(body);
        let outcome = parsed.and_then(|Parsed { request, streams, manner }| {
            Ok((served.preparer.prepare(&served.model, &request)?, streams, manner))
        });
        if bytes >= LARGE_PREPARATION {
            crate::heap::release_free_memory();
        }
        let (prepared, streams, manner) = outcome?;
        memory.set(size.once_prepared(prepared.generator.prompt().len()));
        place.memory = Some(memory);
        Ok((prepared, streams, manner, place))
    })
    .await
}

/// Runs `work` on one of the threads that prepare requests. A panic in it is a 500.
pub async fn off_this_thread<T: Send + 'static>(work: impl FnOnce() -> ApiResult<T> + Send + 'static) -> ApiResult<T> {
    let panicked = "the work panicked: this is a bug in widelane; please report it";
    let outcome = tokio::task::spawn_blocking(work).await;
    outcome.map_err(|_| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, panicked).with_reason(panicked))?
}

/// The memory of one token that has not been sent. A whole reply's probabilities are all built as JSON at once.
fn unsent_token_bytes(streams: bool, top_logprobs: Option<usize>) -> u64 {
    let (token, probability) = if streams { (512, 100) } else { (64, 1200) };
    token + probability * top_logprobs.map_or(0, |rivals| 1 + rivals as u64)
}
