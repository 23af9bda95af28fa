//! An answer as Anthropic's message, or as the events that build one.

use serde_json::{Value, json};

use crate::FinishReason;
use crate::generate::random_id;
use crate::server::error::ApiResult;
use crate::server::reply::{Reply, Summary, Update};
use crate::server::turn::{Change, Part, Turn};
use crate::server::verbatim;
use crate::text::Tokenizer;

/// Clients keep only reasoning that has a signature. Nothing checks it when it comes back.
const SIGNATURE: &str = "unsigned";

pub struct MessageReply {
    id: String,
    model: String,
    streams: bool,
    max_tokens: Option<usize>,
    turn: Turn,
    /// Until the end, it has only the prompt's length.
    summary: Summary,
}

impl MessageReply {
    pub fn new(streams: bool, max_tokens: Option<usize>) -> Self {
        let (id, turn) = (format!("msg_{}", random_id(24)), Turn::new(streams));
        Self { id, model: String::new(), streams, max_tokens, turn, summary: Summary::default() }
    }

    fn message(&self, content: Vec<Value>, stop_reason: Option<&str>) -> Value {
        json!({
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": stop_reason,
            "stop_sequence": self.stop_sequence(),
            "usage": self.usage(),
        })
    }

    /// Here the input does not include what was cached.
    fn usage(&self) -> Value {
        let usage = self.summary.usage;
        json!({
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.completion_tokens,
        })
    }

    fn stop_sequence(&self) -> Option<&str> {
        self.summary.stop_string.as_deref().filter(|_| self.summary.reason == FinishReason::Stop)
    }

    fn stop_reason(&self) -> &'static str {
        match self.summary.reason {
            FinishReason::ToolCalls => "tool_use",
            FinishReason::Length if self.max_tokens == Some(self.summary.usage.completion_tokens) => "max_tokens",
            FinishReason::Length => "model_context_window_exceeded",
            _ if self.stop_sequence().is_some() => "stop_sequence",
            _ => "end_turn",
        }
    }

    fn events(&self, (index, change): (usize, Change)) -> Vec<Value> {
        let part = &self.turn.parts[index];
        let delta = |delta: Value| json!({ "type": "content_block_delta", "index": index, "delta": delta });
        match (change, part) {
            (Change::Opened, _) => {
                let block = block(&part.emptied(), json!({}), "");
                vec![json!({ "type": "content_block_start", "index": index, "content_block": block })]
            }
            (Change::Grew(more), Part::Reasoning(_)) => {
                vec![delta(json!({ "type": "thinking_delta", "thinking": more }))]
            }
            (Change::Grew(more), Part::Text(_)) => vec![delta(json!({ "type": "text_delta", "text": more }))],
            (Change::Grew(more), Part::Call(_)) => {
                vec![delta(json!({ "type": "input_json_delta", "partial_json": more }))]
            }
            (Change::Closed, _) => {
                let signature = delta(json!({ "type": "signature_delta", "signature": SIGNATURE }));
                let signature = matches!(part, Part::Reasoning(_)).then_some(signature);
                signature.into_iter().chain([json!({ "type": "content_block_stop", "index": index })]).collect()
            }
        }
    }
}

fn block(part: &Part, input: Value, signature: &str) -> Value {
    match part {
        Part::Reasoning(text) => json!({ "type": "thinking", "thinking": text, "signature": signature }),
        Part::Text(text) => json!({ "type": "text", "text": text }),
        Part::Call(call) => json!({ "type": "tool_use", "id": call.id, "name": call.function.name, "input": input }),
    }
}

impl Reply for MessageReply {
    fn note_prompt(&mut self, prompt: &[u32], _: &Tokenizer) {
        self.summary.usage.prompt_tokens = prompt.len();
    }

    fn open(&mut self, model: &str) -> Vec<Value> {
        model.clone_into(&mut self.model);
        vec![json!({ "type": "message_start", "message": self.message(Vec::new(), None) })]
    }

    fn update(&mut self, update: Update) -> ApiResult<Vec<Value>> {
        let mut changes: Vec<_> = update.events.into_iter().flat_map(|event| self.turn.push(event)).collect();
        if let Some(summary) = update.summary {
            changes.extend(self.turn.end(summary.reason)?);
            self.summary = summary;
        }
        Ok(changes.into_iter().flat_map(|change| self.events(change)).collect())
    }

    fn heartbeat(&mut self) -> Option<Value> {
        Some(json!({ "type": "ping" }))
    }

    fn finish(&mut self) -> ApiResult<Vec<Value>> {
        if self.streams {
            let delta = json!({ "stop_reason": self.stop_reason(), "stop_sequence": self.stop_sequence() });
            let delta = json!({ "type": "message_delta", "delta": delta, "usage": self.usage() });
            return Ok(vec![delta, json!({ "type": "message_stop" })]);
        }
        let whole_block = |part: &Part| {
            let input = if let Part::Call(call) = part { verbatim::arguments(call)? } else { Value::Null };
            Ok(block(part, input, SIGNATURE))
        };
        let content = self.turn.parts.iter().map(whole_block).collect::<ApiResult<_>>()?;
        Ok(vec![self.message(content, Some(self.stop_reason()))])
    }
}
