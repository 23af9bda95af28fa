//! A request's whole way with no socket and no forward pass, for the fuzz target.

use std::sync::Arc;

use axum::http::HeaderMap;

use super::answer::{conclude, prepare};
use super::dialect::{Dialect, Endpoint};
use super::error::ApiResult;
use super::fields::Fields;
use super::ollama;
use super::reply::Update;
use super::responses::Store;
use crate::Model;
use crate::generate::{Account, Prepared, Preparer};
use crate::text::ChatTemplate;

const STORE_BYTES: u64 = 1 << 20;

/// It is public only for `tests/fuzz`, and may change in any release.
#[doc(hidden)]
pub struct RequestTrial<'m> {
    model: &'m Model,
    preparer: Preparer,
    store: Arc<Store>,
}

impl<'m> RequestTrial<'m> {
    /// A trial of requests to `model`, with `template` in place of its own.
    pub fn new(model: &'m Model, template: ChatTemplate) -> Self {
        let store = Arc::new(Store::within(&Account::new(STORE_BYTES)));
        Self { model, preparer: Preparer::new(model, Some(template)), store }
    }

    /// The JSON of the reply to `body` at `path` if `next_logits` were the model, or else the status and the reason that would be
    /// logged.
    pub fn answer(
        &self,
        path: &str,
        body: &[u8],
        next_logits: impl FnMut() -> Vec<f32>,
    ) -> Result<Vec<String>, (u16, String)> {
        self.reply(path, body, next_logits).map_err(|error| (error.status().as_u16(), error.reason().to_owned()))
    }

    fn reply(&self, path: &str, body: &[u8], mut next_logits: impl FnMut() -> Vec<f32>) -> ApiResult<Vec<String>> {
        let (_, endpoint) = Endpoint::PATHS.into_iter().find(|&(its, _)| its == path).expect("a path that is answered");
        let (dialect, tokenizer) = (Dialect::of(path, &HeaderMap::new()), self.model.tokenizer()?);
        let mut fields = Fields::parse(body)?;
        if dialect == Dialect::Ollama {
            ollama::keep_alive(&fields)?;
        }
        let mut question = endpoint.parse(&mut fields, &self.store)?;
        let choices = prepare(&mut question, self.model, &self.preparer, dialect)?;
        let (reply, mut chunks) = (&mut question.reply, Vec::new());
        chunks.extend(reply.open("trial"));
        for (choice, Prepared { mut generator, mut reader }) in choices.into_iter().enumerate() {
            if generator.prompt_logprobs.is_some() {
                let logits = next_logits();
                (0..generator.prompt().len()).for_each(|position| generator.score(tokenizer, position, &logits));
            }
            let reason = loop {
                generator.write(tokenizer, &next_logits());
                let (events, written) = (reader.read(std::mem::take(&mut generator.pieces)), reader.written());
                chunks.extend(reply.update(Update { choice, events, written, summary: None })?);
                if let Some(ending) = generator.ending.take() {
                    break ending?;
                }
            };
            let mut summary = conclude(reader, reason, 0, dialect)?;
            summary.stop_string = generator.stop_string().map(str::to_owned);
            let written = generator.written();
            chunks.extend(reply.update(Update { choice, events: Vec::new(), written, summary: Some(summary) })?);
        }
        chunks.retain(|_| question.streams);
        chunks.extend(reply.finish()?);
        Ok(chunks.iter().map(|chunk| dialect.write(chunk)).collect())
    }
}
