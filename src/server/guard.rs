//! What every request goes through on its way to a path and back: the key, the origin, the log and the counts.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use sha2::{Digest, Sha256};

use super::dialect::Dialect;
use super::error::ApiError;
use super::log::Line;
use super::origins::{self, Caller};
use super::page;
use super::service::Service;

/// Logs and counts a request, and words its error in its dialect.
pub async fn record(State(service): State<Arc<Service>>, mut request: Request, next: Next) -> Response {
    let (line, dialect) = (Line::new(&request), Dialect::of(request.uri().path(), request.headers()));
    request.extensions_mut().insert(line.clone());
    let mut response = next.run(request).await;
    line.set_status(response.status());
    if let Some(error) = response.extensions_mut().remove::<ApiError>() {
        line.set_outcome(error.reason());
        response.headers_mut().remove(header::CONTENT_LENGTH);
        *response.body_mut() = dialect.error_body(&error).to_string().into();
    }
    *service.metrics.lock().responses.entry(response.status().as_u16()).or_default() += 1;
    response
}

/// Refuses a request that lacks the key, or a foreign page where there is no key to keep it out.
pub async fn admit(State(service): State<Arc<Service>>, request: Request, next: Next) -> Response {
    let (headers, key, path) = (request.headers(), service.options.api_key.as_deref(), request.uri().path());
    let is_preflight = request.method() == Method::OPTIONS && headers.contains_key(header::ORIGIN);
    // The page is the same in every copy of the program, and asks for the key itself.
    let (caller, is_public) = (service.origins.caller(headers), path == "/health" || page::has(path));
    let mut response = match caller {
        Caller::AllowedPage(_) if is_preflight => origins::preflight(headers),
        Caller::ForeignPage if is_preflight || (key.is_none() && !is_public) => foreign_page().into_response(),
        _ if is_public || key.is_none_or(|key| has_key(headers, key)) => next.run(request).await,
        _ => ApiError::new(StatusCode::UNAUTHORIZED, "send the server's API key as a bearer token, or as x-api-key")
            .with_code("invalid_api_key")
            .with_reason("the API key is missing or wrong")
            .into_response(),
    };
    if let Caller::AllowedPage(origin) = caller {
        origins::share_with(origin, &mut response);
    }
    response
}

fn has_key(headers: &HeaderMap, key: &str) -> bool {
    let text = |name| headers.get(name)?.to_str().ok();
    let authorization = text("authorization").and_then(|value| value.split_once(' '));
    let bearer = authorization.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key);
    // Comparing digests tells nothing of the key by the time that it takes.
    bearer.into_iter().chain(text("x-api-key")).any(|given| Sha256::digest(given.trim()) == Sha256::digest(key))
}

fn foreign_page() -> ApiError {
    let reason = "the request is from another site's page, which needs --allow-origin";
    ApiError::new(StatusCode::FORBIDDEN, reason).with_code("origin_not_allowed").with_reason(reason)
}
