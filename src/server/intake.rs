//! A request's way in, whatever it asks for: its body, its place in the queue, the memory to read it, and its model.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use tokio::sync::OwnedSemaphorePermit;

use super::body::{Body, Size, too_large_for_memory};
use super::dialect::Dialect;
use super::error::{ApiError, ApiResult};
use super::fields::Fields;
use super::log::Line;
use super::models::InUse;
use super::occupancy::{Occupancy, Occupied};
use super::ollama;
use super::service::Service;
use crate::generate::Lease;

/// After a preparation that may have taken this much, the heap's free pages are given back.
const LARGE_PREPARATION: u64 = 8 << 20;

/// What a request holds from the arrival of its body until its work is done. It goes along to other threads, so that
/// clients who leave cannot pile up work.
pub struct Place {
    _permit: OwnedSemaphorePermit,
    _connection: Occupied,
    /// For reading and preparing it, and then for what it keeps of that.
    pub memory: Lease,
}

impl Place {
    /// Ends the request's preparation, of which it keeps `bytes`.
    pub fn keep_only(&self, bytes: u64) {
        if self.memory.bytes() >= LARGE_PREPARATION {
            crate::heap::release_free_memory();
        }
        self.memory.set(bytes);
    }
}

/// A request that has been read.
pub struct Intake {
    pub dialect: Dialect,
    pub line: Line,
    pub arrived: Instant,
    pub size: Size,
    pub place: Place,
    /// The name that it gave.
    pub model: Option<String>,
    /// How long it wants the model to stay loaded afterwards.
    pub keep_loaded: Option<Duration>,
}

impl Intake {
    /// Receives a request, and has `parse` read its fields on another thread. Each step waits for the memory that it
    /// needs. `parse` also returns the bytes that the work will take beyond what the body's size shows.
    pub async fn read<T: Send + 'static>(
        service: &Service,
        request: axum::extract::Request,
        parse: impl Fn(&mut Fields, Size) -> ApiResult<(T, u64)> + Clone + Send + 'static,
    ) -> ApiResult<(Self, T)> {
        let (mut head, body) = request.into_parts();
        let dialect = Dialect::of(head.uri.path(), &head.headers);
        let occupancy: Occupancy = head.extensions.remove().expect("each connection adds its own");
        let line: Line = head.extensions.remove().expect("each request is given a line");
        line.set_outcome("the connection closed before the answer's end");

        let (body, arrived) = (Body::receive(service, body).await?, Instant::now());
        let (mut permit, mut connection) = (take_permit(service)?, occupancy.occupy());
        let (size, mut body) = match body.is_large() {
            true => off_this_thread(move || Ok((Size::of(&body), body))).await?,
            false => (Size::of(&body), body),
        };
        let (usual, mut borrowed_beyond) = (size.while_prepared(service.models.longest_prompt_bytes()), 0);
        loop {
            let memory = service.budget.preparing.borrow(usual.saturating_add(borrowed_beyond)).await;
            let place =
                Place { _permit: permit, _connection: connection, memory: memory.ok_or_else(too_large_for_memory)? };
            let (parse, unknown) = (parse.clone(), Arc::clone(&service.unknown_fields));
            let mut intake = Self { dialect, line: line.clone(), arrived, size, place, model: None, keep_loaded: None };
            let read = move || {
                let parsed = Fields::parse(&body.bytes).and_then(|mut fields| {
                    intake.read_model(&mut fields)?;
                    let parsed = parse(&mut fields, size)?;
                    fields.finish(&unknown);
                    Ok(parsed)
                });
                Ok((parsed.inspect_err(|_| intake.place.keep_only(0))?, intake, body))
            };
            let ((parsed, needed_beyond), intake, same_body) = off_this_thread(read).await?;
            if needed_beyond <= borrowed_beyond {
                return Ok((intake, parsed));
            }
            // Waiting for more while holding some could deadlock, so it gives all back and reads the body again.
            (permit, connection) = (intake.place._permit, intake.place._connection);
            (body, borrowed_beyond) = (same_body, needed_beyond);
        }
    }

    fn read_model(&mut self, fields: &mut Fields) -> ApiResult<()> {
        self.model = fields.take("model").and_then(|name| Some(name.as_str()?.to_owned()));
        if self.dialect == Dialect::Ollama {
            self.keep_loaded = ollama::keep_alive(fields)?;
        }
        Ok(())
    }

    /// The model that it names, once that is loaded.
    pub async fn acquire_model(&self, service: &Service) -> ApiResult<InUse> {
        service.models.acquire(self.model.as_deref(), self.keep_loaded).await
    }
}

fn take_permit(service: &Service) -> ApiResult<OwnedSemaphorePermit> {
    Arc::clone(&service.places).try_acquire_owned().map_err(|_| {
        ApiError::new(StatusCode::TOO_MANY_REQUESTS, "the queue is full; try again soon")
            .with_code("rate_limit_exceeded")
            .with_reason("the queue is full")
    })
}

/// Runs `work` on one of the threads that prepare requests. A panic in it is a 500.
pub async fn off_this_thread<T: Send + 'static>(work: impl FnOnce() -> ApiResult<T> + Send + 'static) -> ApiResult<T> {
    let panicked = "the work panicked: this is a bug in widelane; please report it";
    let outcome = tokio::task::spawn_blocking(work).await;
    outcome.map_err(|_| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, panicked).with_reason(panicked))?
}
