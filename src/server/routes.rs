//! The paths, and what is checked before a request reaches the model.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, FromRequest, Path, Request, State};
use axum::http::{StatusCode, Uri, header};
use axum::middleware::{self, Next};
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::error::{ApiError, ApiResult};
use super::reply::Reply;
use super::request::{self, Endpoint};
use super::service::Service;
use super::worker::{Client, Event, Job};

const BODY_TIME: Duration = Duration::from_secs(60);

type Shared = State<Arc<Service>>;

pub fn router(service: Arc<Service>) -> Router {
    Router::new()
        .route("/v1/chat/completions", post(|service, request| answer(service, Endpoint::Chat, request)))
        .route("/v1/completions", post(|service, request| answer(service, Endpoint::Completions, request)))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/health", get(async || Json(json!({ "status": "ok" }))))
        .route("/metrics", get(metrics))
        .fallback(async |uri: Uri| ApiError::new(StatusCode::NOT_FOUND, format!("there is nothing at {}", uri.path())))
        .method_not_allowed_fallback(async || {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "use POST for completions, and GET for the rest")
        })
        .layer(DefaultBodyLimit::max(service.options.body_bytes))
        .layer(middleware::from_fn_with_state(Arc::clone(&service), authorize_and_count))
        .with_state(service)
}

async fn authorize_and_count(State(service): Shared, request: Request, next: Next) -> Response {
    let given = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let given = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key.trim());
    // Comparing digests tells nothing of the key by the time that it takes.
    let right = |key| given.is_some_and(|given| Sha256::digest(given) == Sha256::digest(key));
    let response = if request.uri().path() == "/health" || service.options.api_key.as_ref().is_none_or(right) {
        next.run(request).await
    } else {
        let error = ApiError::new(StatusCode::UNAUTHORIZED, "send the server's API key as a bearer token");
        error.with_code("invalid_api_key").into_response()
    };
    *service.metrics.lock().responses.entry(response.status().as_u16()).or_default() += 1;
    response
}

async fn models(State(service): Shared) -> Json<Value> {
    Json(json!({ "object": "list", "data": [service.description()] }))
}

async fn model(State(service): Shared, Path(name): Path<String>) -> ApiResult<Json<Value>> {
    if name == service.name {
        return Ok(Json(service.description()));
    }
    Err(ApiError::new(StatusCode::NOT_FOUND, format!("the only model is {}", service.name))
        .with_code("model_not_found"))
}

async fn metrics(State(service): Shared) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], service.metrics.lock().to_string())
}

async fn read_body(request: Request, limit: usize) -> ApiResult<Bytes> {
    match tokio::time::timeout(BODY_TIME, Bytes::from_request(request, &())).await {
        Ok(Ok(body)) => Ok(body),
        Ok(Err(refusal)) if refusal.status() == StatusCode::PAYLOAD_TOO_LARGE => Err(ApiError::new(
            refusal.status(),
            format!("the body is over {limit} bytes; shorten it or raise --max-body"),
        )),
        Ok(Err(refusal)) => Err(ApiError::new(refusal.status(), refusal.body_text())),
        Err(_) => Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, format!("the body did not come in {BODY_TIME:?}"))),
    }
}

/// When the client leaves, this future or its stream is dropped, and with it the receiver that the worker watches.
async fn answer(State(service): Shared, endpoint: Endpoint, request: Request) -> ApiResult<Response> {
    let (body, arrived) = (read_body(request, service.options.body_bytes).await?, Instant::now());
    let place = Arc::clone(&service.places).try_acquire_owned().map_err(|_| {
        ApiError::new(StatusCode::TOO_MANY_REQUESTS, "the queue is full; try again soon")
            .with_code("rate_limit_exceeded")
    })?;
    let shared = Arc::clone(&service);
    // The place goes along, so that clients who leave cannot pile up work.
    let preparing = tokio::task::spawn_blocking(move || (request::prepare(&shared, endpoint, &body), place));
    let internal = |_| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "the request could not be prepared");
    let (prepared, place) = preparing.await.map_err(internal)?;
    let ((writer, manner), (sender, mut events)) = (prepared?, unbounded_channel());
    let job = Job { writer, client: Client { events: sender, arrived, place } };
    service.jobs.send(job).map_err(|_| ApiError::stopping())?;

    let (streams, keep_alive) = (manner.stream, service.options.keep_alive);
    let mut reply = Reply::new(service, manner);
    if streams {
        return Ok(stream_reply(reply, events, keep_alive));
    }
    loop {
        match events.recv().await.ok_or_else(ApiError::stopping)? {
            Event::Pieces(pieces) => reply.push(pieces),
            Event::End(ending) => return Ok(Json(reply.finish(ending)?.pop()).into_response()),
        }
    }
}

fn stream_reply(reply: Reply, events: UnboundedReceiver<Event>, keep_alive: Duration) -> Response {
    let opening = reply.opening();
    let chunks = stream::unfold(Some((reply, events)), |state| async {
        let (mut reply, mut events) = state?;
        let last = match events.recv().await {
            Some(Event::Pieces(pieces)) => {
                reply.push(pieces);
                return Some((Vec::from_iter(reply.chunk()), Some((reply, events))));
            }
            Some(Event::End(ending)) => reply.finish(ending),
            None => Err(ApiError::stopping()),
        };
        Some((last.unwrap_or_else(|error| vec![error.body()]), None))
    });
    let data = stream::iter(opening).chain(chunks.flat_map(stream::iter)).map(|chunk| chunk.to_string());
    let data = data.chain(stream::iter(["[DONE]".to_owned()]));
    let events = Sse::new(data.map(|data| Ok::<_, Infallible>(sse::Event::default().data(data))));
    let events = events.keep_alive(KeepAlive::new().interval(keep_alive).text("keep-alive"));
    ([("x-accel-buffering", "no")], events).into_response()
}
