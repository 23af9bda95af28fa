//! An answer in ollama's shapes. A whole reply is the same as a stream's last line, with all the text in it.

use serde_json::{Value, json};

use crate::server::clock;
use crate::server::error::ApiResult;
use crate::server::fields::logprobs;
use crate::server::reply::{Reply, Summary, Times, Update};
use crate::server::turn::{Part, Turn};
use crate::server::verbatim;
use crate::{Event, FinishReason};

pub struct OllamaReply {
    model: String,
    is_chat: bool,
    streams: bool,
    /// Whether a request with no prompt unloads the model.
    unloads: bool,
    /// What has not been sent. A call is sent whole, so even a stream can take one back.
    unsent: Turn,
    logprobs: Vec<Value>,
    calls_sent: usize,
    written: usize,
    summary: Option<Summary>,
}

impl OllamaReply {
    pub fn new(is_chat: bool, streams: bool, unloads: bool) -> Self {
        let (model, unsent, logprobs) = (String::new(), Turn::new(false), Vec::new());
        Self { model, is_chat, streams, unloads, unsent, logprobs, calls_sent: 0, written: 0, summary: None }
    }

    /// A line with the first `count` of the parts that have not been sent.
    fn line(&mut self, count: usize) -> ApiResult<Value> {
        let (mut text, mut thinking, mut calls) = (String::new(), String::new(), Vec::new());
        for part in self.unsent.parts.drain(..count) {
            match part {
                Part::Reasoning(more) => thinking += &more,
                Part::Text(more) => text += &more,
                Part::Call(call) => {
                    let (index, arguments) = (self.calls_sent + calls.len(), verbatim::arguments(&call)?);
                    let function = json!({ "index": index, "name": call.function.name, "arguments": arguments });
                    calls.push(json!({ "id": call.id, "function": function }));
                }
            }
        }
        self.calls_sent += calls.len();
        let mut line = json!({ "model": self.model, "created_at": clock::timestamp(clock::now()) });
        let message = if self.is_chat {
            line["message"] = json!({ "role": "assistant", "content": text });
            &mut line["message"]
        } else {
            line["response"] = text.into();
            &mut line
        };
        if !thinking.is_empty() {
            message["thinking"] = thinking.into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        if !self.logprobs.is_empty() {
            line["logprobs"] = std::mem::take(&mut self.logprobs).into();
        }
        // ollama gives the count only at the end. In each line, it lets a client show the speed as it goes.
        (line["done"], line["eval_count"]) = (false.into(), self.written.into());
        Ok(line)
    }
}

impl Reply for OllamaReply {
    fn open(&mut self, model: &str) -> Vec<Value> {
        model.clone_into(&mut self.model);
        Vec::new()
    }

    fn update(&mut self, update: Update) -> ApiResult<Vec<Value>> {
        for event in update.events {
            match event {
                Event::Logprobs(token) => self.logprobs.push(logprobs::to_json(&token)),
                event => drop(self.unsent.push(event)),
            }
        }
        (self.written, self.summary) = (update.written, update.summary);
        let is_in_a_call = self.summary.is_none() && matches!(self.unsent.parts.last(), Some(Part::Call(_)));
        let certain = self.unsent.parts.len() - usize::from(is_in_a_call);
        Ok(if self.streams && certain > 0 { vec![self.line(certain)?] } else { Vec::new() })
    }

    /// A stream of JSON has no comments.
    fn heartbeat(&mut self) -> Option<Value> {
        self.line(0).ok()
    }

    fn finish(&mut self) -> ApiResult<Vec<Value>> {
        let mut line = self.line(self.unsent.parts.len())?;
        line["done"] = true.into();
        let Some(Summary { reason, usage, times: Times { waiting, reading, writing }, .. }) = self.summary else {
            line["done_reason"] = if self.unloads { "unload" } else { "load" }.into();
            return Ok(vec![line]);
        };
        line["done_reason"] = if reason == FinishReason::Length { "length" } else { "stop" }.into();
        line["prompt_eval_count"] = usage.prompt_tokens.into();
        for (name, time) in
            [("total", waiting + reading + writing), ("load", waiting), ("prompt_eval", reading), ("eval", writing)]
        {
            line[format!("{name}_duration")] = (time.as_nanos() as u64).into();
        }
        Ok(vec![line])
    }
}
