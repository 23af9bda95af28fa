//! A request's whole way with no socket and no forward pass, for the fuzz target.

use serde_json::Value;

use super::{Endpoint, Reply, UnknownFields, parse};
use crate::Model;
use crate::generate::{Prepared, Preparer};
use crate::server::error::ApiResult;
use crate::text::ChatTemplate;

/// It is public only for `tests/fuzz`, and may change in any release.
#[doc(hidden)]
pub struct RequestTrial<'m> {
    model: &'m Model,
    preparer: Preparer,
    unknown: UnknownFields,
}

impl<'m> RequestTrial<'m> {
    /// A trial of requests to `model`, with `template` in place of its own.
    pub fn new(model: &'m Model, template: ChatTemplate) -> Self {
        Self { model, preparer: Preparer::new(model, Some(template)), unknown: UnknownFields::default() }
    }

    /// The reply to `body` if `next_logits` were the model, or else the status and the reason that would be logged.
    pub fn answer(
        &self,
        chat: bool,
        body: &[u8],
        next_logits: impl FnMut() -> Vec<f32>,
    ) -> Result<Vec<Value>, (u16, String)> {
        let endpoint = if chat { Endpoint::Chat } else { Endpoint::Completions };
        self.reply(endpoint, body, next_logits).map_err(|error| (error.status().as_u16(), error.reason().to_owned()))
    }

    fn reply(
        &self,
        endpoint: Endpoint,
        body: &[u8],
        mut next_logits: impl FnMut() -> Vec<f32>,
    ) -> ApiResult<Vec<Value>> {
        let (request, manner) = parse(endpoint, body, &self.unknown)?;
        let Prepared { mut generator, mut reader } = self.preparer.prepare(self.model, &request)?;
        let (streams, mut reply, mut values) = (manner.stream, Reply::new(manner, "trial"), Vec::new());
        let reason = loop {
            generator.write(self.model.tokenizer()?, &next_logits());
            reply.push(reader.read(std::mem::take(&mut generator.pieces)));
            values.extend(streams.then(|| reply.chunk()).flatten());
            if let Some(ending) = generator.ending.take() {
                break ending?;
            }
        };
        reply.push(reader.finish(reason, 0)?);
        values.extend(reply.finish());
        Ok(values)
    }
}
