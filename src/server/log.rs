//! The log's line for each request. It holds fixed words and numbers, and nothing that a client wrote.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use axum::extract::Request;
use axum::http::StatusCode;

const METHODS: [&str; 7] = ["GET", "POST", "OPTIONS", "HEAD", "PUT", "PATCH", "DELETE"];
/// The parts of a path that are logged as they are: the server's own, and those that other servers' clients try.
const PATH_WORDS: &str = "api chat completions count_tokens detokenize embed embeddings generate health infill \
    input_tokens kernels messages metrics models page props ps pull rerank responses show tags tokenize tokenizer_info v1 \
    v2 version";
const MOST_PATH_PARTS: usize = 5;

/// The line is written when the last clone is dropped, which for a stream is at its end.
#[derive(Clone)]
pub struct Line(Arc<Mutex<Fields>>);

struct Fields {
    request: String,
    /// Whether it is of the kind that a monitor sends every few seconds.
    routine: bool,
    arrived: Instant,
    status: Option<StatusCode>,
    outcome: Option<String>,
}

impl Line {
    pub fn new(request: &Request) -> Self {
        let (method, path) = (request.method().as_str(), request.uri().path());
        let method = if METHODS.contains(&method) { method } else { "*" };
        let known = |part: &str| part.is_empty() || PATH_WORDS.split(' ').any(|word| word == part);
        let parts = path.splitn(MOST_PATH_PARTS, '/').map(|part| if known(part) { part } else { "*" });
        Self(Arc::new(Mutex::new(Fields {
            request: format!("{method} {}", parts.collect::<Vec<_>>().join("/")),
            routine: matches!(path, "/health" | "/metrics" | "/api/ps" | "/api/version") || super::page::has(path),
            arrived: Instant::now(),
            status: None,
            outcome: None,
        })))
    }

    fn fields(&self) -> MutexGuard<'_, Fields> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set_status(&self, status: StatusCode) {
        self.fields().status = Some(status);
    }

    /// Says what became of the request, in place of what was said before.
    pub fn set_outcome(&self, outcome: impl Into<String>) {
        self.fields().outcome = Some(outcome.into());
    }
}

impl Drop for Fields {
    fn drop(&mut self) {
        let status = self.status.as_ref().map_or("closed", StatusCode::as_str);
        let outcome = self.outcome.as_ref().map(|outcome| format!(": {outcome}")).unwrap_or_default();
        let line = format!("{} {status} in {:.2} s{outcome}", self.request, self.arrived.elapsed().as_secs_f64());
        match self.status {
            Some(StatusCode::INTERNAL_SERVER_ERROR) => tracing::warn!("{line}"),
            Some(StatusCode::OK) if self.routine => tracing::debug!("{line}"),
            _ => tracing::info!("{line}"),
        }
    }
}
