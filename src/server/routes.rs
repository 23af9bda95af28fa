//! The paths.

use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::answer::Answer;
use super::dialect::{Dialect, Endpoint};
use super::error::{ApiError, ApiResult};
use super::intake::off_this_thread;
use super::models::{Entry, InUse, Models};
use super::service::Service;
use super::stopping::Phase;
use super::{anthropic, embeddings, guard, ollama, openai, page, send, tokens};

type Shared = State<Arc<Service>>;

pub fn router(service: Arc<Service>) -> Router {
    let mut router = page::routes();
    for (path, endpoint) in Endpoint::PATHS {
        router = router.route(path, post(move |service, request| answer(service, endpoint, request)));
    }
    for (path, endpoint) in
        [("/v1/messages/count_tokens", Endpoint::Messages), ("/v1/responses/input_tokens", Endpoint::Responses)]
    {
        let count =
            move |State(service): Shared, request| async move { tokens::count(&service, endpoint, request).await };
        router = router.route(path, post(count));
    }
    for (path, form) in embeddings::Form::PATHS {
        let embed =
            move |State(service): Shared, request| async move { embeddings::answer(&service, form, request).await };
        router = router.route(path, post(embed));
    }
    router
        .route("/v1/responses/{id}", get(stored_response).delete(forget_response))
        .route("/tokenize", post(async |State(service): Shared, request| tokens::tokenize(&service, request).await))
        .route("/detokenize", post(async |State(service): Shared, request| tokens::detokenize(&service, request).await))
        .route("/tokenizer_info", get(tokenizer_info))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/api/tags", get(async |State(service): Shared| ollama::tags(&service).await.map(Json)))
        .route("/api/ps", get(async |State(service): Shared| ollama::running(&service).await.map(Json)))
        .route(
            "/api/show",
            post(async |State(service): Shared, request| ollama::show(&service, request).await.map(Json)),
        )
        .route("/api/version", get(async || Json(ollama::version())))
        .route("/api/pull", post(async || ollama::no_pulling()))
        .route("/kernels", get(kernels))
        .route("/health", get(async || Json(json!({ "status": "ok" }))))
        .route("/metrics", get(metrics))
        .fallback(async |uri: Uri| {
            let message = format!("there is nothing at {}", uri.path());
            ApiError::new(StatusCode::NOT_FOUND, message).with_reason("there is no such path")
        })
        .method_not_allowed_fallback(async || {
            let remedy = "use POST to send a body, and GET for the rest";
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, remedy).with_reason(remedy)
        })
        .layer(middleware::from_fn_with_state(Arc::clone(&service), unless_cut_off))
        .layer(middleware::from_fn_with_state(Arc::clone(&service), guard::admit))
        .layer(middleware::from_fn_with_state(Arc::clone(&service), guard::record))
        .with_state(service)
}

/// Ends any request that has no response yet when the time of grace is over.
async fn unless_cut_off(State(service): Shared, request: Request, next: middleware::Next) -> Response {
    tokio::select! {
        response = next.run(request) => response,
        () = service.switch.reaches(Phase::CuttingOff) => ApiError::stopping().into_response(),
    }
}

async fn answer(State(service): Shared, endpoint: Endpoint, request: Request) -> ApiResult<Response> {
    let answer = Answer::start(&service, endpoint, request).await?;
    if answer.streams { Ok(send::streamed(answer, service.options.keep_alive)) } else { send::whole(answer).await }
}

async fn stored_response(State(service): Shared, Path(id): Path<String>) -> ApiResult<impl IntoResponse> {
    Ok(([(header::CONTENT_TYPE, "application/json")], service.store.response(&id)?.json.clone()))
}

async fn forget_response(State(service): Shared, Path(id): Path<String>) -> ApiResult<Json<Value>> {
    service.store.forget(&id)?;
    Ok(Json(json!({ "id": id, "object": "response", "deleted": true })))
}

async fn models(State(service): Shared, uri: Uri, headers: HeaderMap) -> ApiResult<Json<Value>> {
    let dialect = Dialect::of(uri.path(), &headers);
    let models: Vec<_> = service.models.list().await?.iter().map(|entry| describe(&service, entry, dialect)).collect();
    Ok(Json(match dialect {
        Dialect::Anthropic => anthropic::page_of(models),
        _ => json!({ "object": "list", "data": models }),
    }))
}

async fn model(
    State(service): Shared,
    Path(name): Path<String>,
    uri: Uri,
    headers: HeaderMap,
) -> ApiResult<Json<Value>> {
    let entry = service.models.find(Some(&name)).await?;
    if matches!(service.models, Models::One(_)) && name != entry.name {
        let message = format!("the only model is {}", entry.name);
        return Err(ApiError::new(StatusCode::NOT_FOUND, message).with_code("model_not_found"));
    }
    Ok(Json(describe(&service, &entry, Dialect::of(uri.path(), &headers))))
}

/// A model's context is known only while it is loaded.
fn describe(service: &Service, entry: &Entry, dialect: Dialect) -> Value {
    let context = service.models.loaded().iter().find(|loaded| loaded.entry.name == entry.name).map(|it| it.context);
    if dialect == Dialect::Anthropic { anthropic::model(entry, context) } else { openai::model(entry, context) }
}

/// The model that `?model=` names, for a path that takes no body.
async fn queried_model(service: &Service, uri: &Uri) -> ApiResult<InUse> {
    let name = uri.query().unwrap_or_default().split('&').find_map(|pair| pair.strip_prefix("model="));
    service.models.acquire(name.map(|name| percent_decode_str(name).decode_utf8_lossy()).as_deref(), None).await
}

async fn tokenizer_info(State(service): Shared, uri: Uri) -> ApiResult<Json<Value>> {
    tokens::tokenizer_info(&*queried_model(&service, &uri).await?).map(Json)
}

async fn kernels(State(service): Shared, uri: Uri) -> ApiResult<Json<Value>> {
    let model = queried_model(&service, &uri).await?;
    off_this_thread(move || model.kernels().map(Json)).await
}

async fn metrics(State(service): Shared) -> impl IntoResponse {
    let (budget, mut counts) = (&service.budget, service.metrics.lock());
    counts.request_bytes = (budget.bodies.lent() + budget.preparing.lent() + budget.replies.lent()) as usize;
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], counts.to_string())
}
