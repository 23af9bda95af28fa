//! Embeddings and reranking. A request's inputs take their passes one at a time, in turn with all other work.

mod forms;

use std::sync::Arc;

use axum::http::StatusCode;
use axum::response::Response;

pub use self::forms::Form;
use self::forms::{Order, Source};
use super::body::{Size, TOKEN_BYTES, too_large_for_memory};
use super::error::{ApiError, ApiResult};
use super::fields::Fields;
use super::intake::{Intake, off_this_thread};
use super::models::Served;
use super::send::json_within;
use super::service::Service;
use crate::model::embedder::Input;
use crate::{Embedder, Error};

/// For each value of a result: the float, and its text in a string that grows.
const VALUE_BYTES: u64 = 32;
/// For each result, beside its values.
const RESULT_BYTES: u64 = 256;
/// Any request may hold this much for its tokens.
const LEAST_ROOM: u64 = 2 << 20;

pub async fn answer(service: &Service, form: Form, request: axum::extract::Request) -> ApiResult<Response> {
    let parse = move |fields: &mut Fields, size: Size| Ok((form.read(fields)?, size.while_tokenized_whole()));
    let (intake, order) = Intake::read(service, request, parse).await?;
    let model = intake.acquire_model(service).await?;
    let work = off_this_thread(move || {
        let inputs = inputs(&order, &model, intake.place.memory.bytes());
        let tokens: usize = inputs.iter().flatten().map(|input| input.ids.len()).sum();
        intake.place.keep_only(intake.size.bytes() + tokens as u64 * TOKEN_BYTES);
        Ok(Arc::new((inputs?, tokens, order, intake, model)))
    })
    .await?;
    let (inputs, tokens, order, intake, model) = &*work;

    let values = if order.query.is_some() { 1 } else { model.model.width() as u64 };
    let bytes = intake.size.bytes() + inputs.len() as u64 * (RESULT_BYTES + values * VALUE_BYTES);
    let memory = service.budget.replies.empty_lease();
    if !memory.try_grow(bytes, 0) {
        let (status, remedy) = match bytes > service.budget.replies.capacity() / 2 {
            true => (StatusCode::PAYLOAD_TOO_LARGE, "the reply would not fit in memory; send fewer inputs at once"),
            false => (StatusCode::TOO_MANY_REQUESTS, "the memory for replies is full; try again soon"),
        };
        return Err(ApiError::new(status, remedy).with_reason(remedy));
    }
    let mut results = Vec::new();
    while results.len() < inputs.len() {
        let (turn, work, done) =
            (Arc::clone(&model.embedding_turn).lock_owned().await, Arc::clone(&work), results.len());
        let pass = move || {
            let (_turn, (inputs, .., model)) = (turn, &*work);
            Ok(Embedder::new(&model.model)?.run_some(&inputs[done..])?)
        };
        results.extend(off_this_thread(pass).await?);
    }
    let cut = inputs.iter().filter(|input| input.was_cut).count();
    intake.line.set_outcome(format!("{tokens} tokens in {} inputs, {cut} cut", inputs.len()));
    off_this_thread(move || {
        let (inputs, _, order, intake, model) = &*work;
        let json = form.write(order, inputs, results, &model.name, intake.arrived.elapsed());
        memory.set(json.len() as u64);
        Ok(json_within(json, Arc::new(memory)))
    })
    .await
}

/// A query is repeated in each input, so their tokens can outgrow the body. They are kept within `room`.
fn inputs(order: &Order, served: &Served, room: u64) -> ApiResult<Vec<Input>> {
    let mut embedder = Embedder::new(&served.model).map_err(|error| ApiError::field("model", error))?;
    (embedder.cuts_long_inputs, embedder.most_tokens) = (order.cuts, embedder.most_tokens.min(served.preparer.context));
    if order.dimensions.is_some_and(|count| count == 0 || count > served.model.width()) {
        return Err(ApiError::field("dimensions", format!("give from 1 to {}", served.model.width())));
    }
    let mut bytes = 0;
    let prepare = |(index, source): (usize, &Source)| {
        let input = match (source, &order.query) {
            (Source::Text(text), Some(query)) => embedder.pair(query, text),
            (Source::Text(text), None) => embedder.text(text),
            (Source::Tokens(ids), _) => embedder.tokens(ids.clone(), 0),
        };
        let input = input.map_err(|error| match error {
            Error::ContextFull { needed, context } => {
                let problem = format!(
                    "item {index} has {needed} tokens or more, and this model's maximum context length is {context} \
                     tokens; split it, or set `truncate`"
                );
                ApiError::field(order.field, problem).with_code("context_length_exceeded").because("is too long")
            }
            Error::BadInput(problem) => ApiError::field(order.field, format!("item {index}: {problem}")),
            other => other.into(),
        })?;
        bytes += input.ids.len() as u64 * TOKEN_BYTES;
        if bytes > room.max(LEAST_ROOM) { Err(too_large_for_memory()) } else { Ok(input) }
    };
    order.sources.iter().enumerate().map(prepare).collect()
}
