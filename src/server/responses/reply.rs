//! An answer as a response, or as the events that build one.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::items::Item;
use super::store::{Store, Stored};
use super::tools::Origin;
use crate::generate::random_id;
use crate::server::clock;
use crate::server::error::{ApiError, ApiResult};
use crate::server::fields::logprobs;
use crate::server::reply::{Reply, Summary, Update};
use crate::server::turn::{Change, Part, Turn};
use crate::text::Message;
use crate::{Event, FinishReason};

pub struct ResponseReply {
    key: String,
    model: String,
    created: u64,
    streams: bool,
    /// The request's fields that a response repeats.
    settings: Map<String, Value>,
    origins: HashMap<String, Origin>,
    /// Where it is to be stored, and the conversation that it answers.
    to_store: Option<(Arc<Store>, Vec<Message>)>,
    turn: Turn,
    /// Those of each part of text, by its index.
    logprobs: HashMap<usize, Vec<Value>>,
    /// Those of tokens whose text has not come yet.
    new_logprobs: Vec<Value>,
    summary: Option<Summary>,
    events_sent: usize,
}

impl ResponseReply {
    pub fn new(
        streams: bool,
        settings: Map<String, Value>,
        origins: HashMap<String, Origin>,
        to_store: Option<(Arc<Store>, Vec<Message>)>,
    ) -> Self {
        Self {
            key: random_id(24),
            model: String::new(),
            created: clock::now(),
            streams,
            settings,
            origins,
            to_store,
            turn: Turn::new(streams),
            logprobs: HashMap::new(),
            new_logprobs: Vec::new(),
            summary: None,
            events_sent: 0,
        }
    }

    fn item(&self, index: usize) -> Item<'_> {
        let part = &self.turn.parts[index];
        let origin = if let Part::Call(call) = part { self.origins.get(&call.function.name) } else { None };
        Item { key: &self.key, index, part, origin, logprobs: self.logprobs.get(&index).map_or(&[], Vec::as_slice) }
    }

    /// That of the response, and of its last item.
    fn status(&self) -> &'static str {
        match &self.summary {
            None => "in_progress",
            Some(summary) if summary.reason == FinishReason::Length => "incomplete",
            Some(_) => "completed",
        }
    }

    fn response(&self) -> Value {
        let (status, count) = (self.status(), self.turn.parts.len());
        let output =
            (0..count).map(|index| self.item(index).to_json(if index + 1 < count { "completed" } else { status }));
        let usage = self.summary.as_ref().map(|Summary { usage, .. }| {
            json!({
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": { "cached_tokens": usage.cached_tokens, "cache_write_tokens": 0 },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": { "reasoning_tokens": usage.reasoning_tokens },
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            })
        });
        let mut response = json!({
            "id": format!("resp_{}", self.key),
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "error": null,
            "incomplete_details": (status == "incomplete").then(|| json!({ "reason": "max_output_tokens" })),
            "output": output.collect::<Value>(),
            "usage": usage,
            "truncation": "disabled",
        });
        self.settings.iter().for_each(|(name, value)| response[name] = value.clone());
        response
    }

    fn numbered(&mut self, mut event: Value) -> Value {
        event["sequence_number"] = self.events_sent.into();
        self.events_sent += 1;
        event
    }

    fn state_event(&mut self, state: &str, response: Value) -> Value {
        self.numbered(json!({ "type": format!("response.{state}"), "response": response }))
    }

    fn push(&mut self, event: Event) -> Vec<Value> {
        let is_text = matches!(event, Event::Text(_));
        let new_logprobs = match &event {
            Event::Logprobs(token) => {
                self.new_logprobs.push(logprobs::to_json(token));
                return Vec::new();
            }
            Event::Progress => return Vec::new(),
            // Only text has a place for them.
            _ => std::mem::take(&mut self.new_logprobs),
        };
        let changes = self.turn.push(event);
        if is_text {
            self.logprobs.entry(self.turn.parts.len() - 1).or_default().extend_from_slice(&new_logprobs);
        }
        changes.into_iter().flat_map(|change| self.events(change, &new_logprobs, "completed")).collect()
    }

    fn events(&mut self, (index, change): (usize, Change), new_logprobs: &[Value], status: &str) -> Vec<Value> {
        self.item(index).events(change, new_logprobs, status).into_iter().map(|event| self.numbered(event)).collect()
    }
}

impl Reply for ResponseReply {
    fn open(&mut self, model: &str) -> Vec<Value> {
        model.clone_into(&mut self.model);
        ["created", "in_progress"].map(|state| self.state_event(state, self.response())).into()
    }

    fn update(&mut self, update: Update) -> ApiResult<Vec<Value>> {
        let mut events: Vec<_> = update.events.into_iter().flat_map(|event| self.push(event)).collect();
        if let Some(summary) = update.summary {
            let closing = self.turn.end(summary.reason)?;
            self.summary = Some(summary);
            events.extend(closing.into_iter().flat_map(|change| self.events(change, &[], self.status())));
        }
        Ok(events)
    }

    /// Codex gives up on a stream that has had no event for five minutes, and does not count comments.
    fn heartbeat(&mut self) -> Option<Value> {
        Some(self.state_event("in_progress", self.response()))
    }

    fn finish(&mut self) -> ApiResult<Vec<Value>> {
        let response = self.response();
        if let Some((store, conversation)) = self.to_store.take() {
            let mut parts = std::mem::take(&mut self.turn.parts);
            parts.truncate(parts.len() - usize::from(self.turn.has_broken_call()));
            store.insert(Stored { key: self.key.clone(), conversation, parts, json: response.to_string().into() });
        }
        Ok(vec![if self.streams { self.state_event(self.status(), response) } else { response }])
    }

    fn failure(&mut self, error: &ApiError, _: Value) -> Value {
        let mut response = self.response();
        response["status"] = "failed".into();
        // The codes here are a closed list, unlike those of other errors.
        response["error"] = json!({ "code": "server_error", "message": error.message });
        self.state_event("failed", response)
    }
}
