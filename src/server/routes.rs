//! The paths, and what is checked before a request reaches any of them.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use axum::middleware::{self, Next};
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::answer::{Answer, Parsed, off_this_thread};
use super::error::{ApiError, ApiResult, Reason};
use super::log::Line;
use super::openai::{self, Endpoint, Reply};
use super::origins::{self, Caller};
use super::service::Service;
use crate::generate::Lease;

/// A whole reply that holds more memory than this is turned into JSON away from the thread that speaks HTTP.
const LARGE_REPLY: u64 = 4 << 20;

type Shared = State<Arc<Service>>;

pub fn router(service: Arc<Service>) -> Router {
    Router::new()
        .route("/v1/chat/completions", post(|service, request| complete(service, Endpoint::Chat, request)))
        .route("/v1/completions", post(|service, request| complete(service, Endpoint::Completions, request)))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/health", get(async || Json(json!({ "status": "ok" }))))
        .route("/metrics", get(metrics))
        .fallback(async |uri: Uri| {
            let message = format!("there is nothing at {}", uri.path());
            ApiError::new(StatusCode::NOT_FOUND, message).with_reason("there is no such path")
        })
        .method_not_allowed_fallback(async || {
            let remedy = "use POST for completions, and GET for the rest";
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, remedy).with_reason(remedy)
        })
        .layer(middleware::from_fn_with_state(Arc::clone(&service), guard))
        .layer(middleware::from_fn_with_state(Arc::clone(&service), log_and_count))
        .with_state(service)
}

async fn log_and_count(State(service): Shared, mut request: Request, next: Next) -> Response {
    let line = Line::new(&request);
    request.extensions_mut().insert(line.clone());
    let mut response = next.run(request).await;
    line.set_status(response.status());
    if let Some(Reason(reason)) = response.extensions_mut().remove() {
        line.set_outcome(reason);
    }
    *service.metrics.lock().responses.entry(response.status().as_u16()).or_default() += 1;
    response
}

/// Refuses a request that lacks the key, or a foreign page where there is no key to keep it out.
async fn guard(State(service): Shared, request: Request, next: Next) -> Response {
    let (headers, key) = (request.headers(), service.options.api_key.as_deref());
    let is_preflight = request.method() == Method::OPTIONS && headers.contains_key(header::ORIGIN);
    let (caller, is_health) = (service.origins.caller(headers), request.uri().path() == "/health");
    let mut response = match caller {
        Caller::AllowedPage(_) if is_preflight => origins::preflight(headers),
        Caller::ForeignPage if is_preflight || (key.is_none() && !is_health) => foreign_page().into_response(),
        _ if is_health || key.is_none_or(|key| bears_key(headers, key)) => next.run(request).await,
        _ => ApiError::new(StatusCode::UNAUTHORIZED, "send the server's API key as a bearer token")
            .with_code("invalid_api_key")
            .with_reason("the API key is missing or wrong")
            .into_response(),
    };
    if let Caller::AllowedPage(origin) = caller {
        origins::share_with(origin, &mut response);
    }
    response
}

fn bears_key(headers: &HeaderMap, key: &str) -> bool {
    let given = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let given = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key.trim());
    // Comparing digests tells nothing of the key by the time that it takes.
    given.is_some_and(|given| Sha256::digest(given) == Sha256::digest(key))
}

fn foreign_page() -> ApiError {
    let reason = "the request is from another site's page, which needs --allow-origin";
    ApiError::new(StatusCode::FORBIDDEN, reason).with_code("origin_not_allowed").with_reason(reason)
}

async fn models(State(service): Shared) -> Json<Value> {
    Json(json!({ "object": "list", "data": [service.served.description()] }))
}

async fn model(State(service): Shared, Path(name): Path<String>) -> ApiResult<Json<Value>> {
    if name == service.served.name {
        return Ok(Json(service.served.description()));
    }
    let message = format!("the only model is {}", service.served.name);
    Err(ApiError::new(StatusCode::NOT_FOUND, message).with_code("model_not_found"))
}

async fn metrics(State(service): Shared) -> impl IntoResponse {
    let (budget, mut counts) = (&service.budget, service.metrics.lock());
    counts.request_bytes = (budget.bodies.lent() + budget.preparing.lent() + budget.replies.lent()) as usize;
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], counts.to_string())
}

async fn complete(State(service): Shared, endpoint: Endpoint, request: Request) -> ApiResult<Response> {
    let unknown = Arc::clone(&service.unknown_fields);
    let parse = move |body: &[u8]| {
        let (request, manner) = openai::parse(endpoint, body, &unknown)?;
        Ok(Parsed { request, streams: manner.stream, manner })
    };
    let (answer, manner) = Answer::start(&service, request, parse).await?;
    let reply = Reply::new(manner, &service.served.name);
    if answer.streams() {
        return Ok(streamed_reply(answer, reply, service.options.keep_alive));
    }
    whole_reply(answer, reply).await
}

async fn whole_reply(mut answer: Answer, mut reply: Reply) -> ApiResult<Response> {
    while !answer.has_ended() {
        reply.push(answer.next().await?);
    }
    let json = move || Ok(reply.finish().pop().unwrap_or_default().to_string());
    let json = if answer.unsent.bytes() > LARGE_REPLY { off_this_thread(json).await } else { json() }?;
    answer.unsent.set(json.capacity() as u64);
    let body = Bytes::from_owner(Unsent { json, _memory: Arc::clone(&answer.unsent) });
    Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response())
}

/// A reply that stays in the budget until the client has read it.
struct Unsent {
    json: String,
    _memory: Arc<Lease>,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        self.json.as_bytes()
    }
}

fn streamed_reply(answer: Answer, reply: Reply, keep_alive: Duration) -> Response {
    let opening = reply.opening();
    let chunks = stream::unfold(Some((answer, reply)), |state| async {
        let (mut answer, mut reply) = state?;
        match answer.next().await {
            Ok(events) => reply.push(events),
            Err(error) => return Some((vec![error.body()], None)),
        }
        if answer.has_ended() {
            return Some((reply.finish(), None));
        }
        Some((Vec::from_iter(reply.chunk()), Some((answer, reply))))
    });
    let data = stream::iter(opening).chain(chunks.flat_map(stream::iter)).map(|chunk| chunk.to_string());
    let data = data.chain(stream::iter(["[DONE]".to_owned()]));
    let events = Sse::new(data.map(|data| Ok::<_, Infallible>(sse::Event::default().data(data))));
    let events = events.keep_alive(KeepAlive::new().interval(keep_alive).text("keep-alive"));
    ([("x-accel-buffering", "no")], events).into_response()
}
