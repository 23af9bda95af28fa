//! Events in OpenAI's shapes, whole or as a stream of chunks.

use std::time::SystemTime;

use axum::http::StatusCode;
use serde_json::{Map, Value, json};

use super::{Endpoint, Manner};
use crate::generate::random_id;
use crate::server::error::ApiError;
use crate::{Event, FinishReason, Logprobs, TokenLogprob, Usage};

/// After this many passes with nothing to show, as while a call is held back, a chat's stream gets an empty delta.
/// Clients' stall timers do not count the comments that keep a connection alive.
const MOST_SILENT_PASSES: usize = 16;

/// What has come since the last chunk, or for a whole reply since the start.
#[derive(Default)]
struct Unsent {
    text: String,
    reasoning: String,
    calls: Vec<CallPart>,
    /// With the characters of text before each token.
    logprobs: Vec<(Logprobs, usize)>,
    silent_passes: usize,
}

struct CallPart {
    index: usize,
    /// Its id and name, unless an earlier chunk had them.
    heading: Option<(String, String)>,
    arguments: String,
}

pub struct Reply {
    manner: Manner,
    id: String,
    model: String,
    created: u64,
    unsent: Unsent,
    calls: usize,
    /// Whether a stream has begun a call that came to nothing.
    has_broken_call: bool,
    characters: usize,
    end: Option<(FinishReason, Usage)>,
}

impl Reply {
    pub fn new(manner: Manner, model_name: &str) -> Self {
        Self {
            id: format!("{}-{}", if manner.endpoint == Endpoint::Chat { "chatcmpl" } else { "cmpl" }, random_id(24)),
            manner,
            model: model_name.to_owned(),
            created: SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs()),
            unsent: Unsent::default(),
            calls: 0,
            has_broken_call: false,
            characters: 0,
            end: None,
        }
    }

    pub fn push(&mut self, events: Vec<Event>) {
        for event in events {
            match event {
                Event::Text(text) => self.add_text(&text),
                Event::Reasoning(text) | Event::Markup(text) if self.manner.inline_reasoning => self.add_text(&text),
                Event::Reasoning(text) => self.unsent.reasoning += &text,
                Event::CallBegun { id, name } => {
                    let (index, heading) = (self.calls, Some((id, name)));
                    self.unsent.calls.push(CallPart { index, heading, arguments: String::new() });
                    self.calls += 1;
                }
                Event::Arguments(arguments) => match self.unsent.calls.last_mut() {
                    Some(call) => call.arguments += &arguments,
                    None => self.unsent.calls.push(CallPart { index: self.calls - 1, heading: None, arguments }),
                },
                Event::Logprobs(logprobs) => self.unsent.logprobs.push((logprobs, self.characters)),
                Event::End { reason, usage } => self.end = Some((reason, usage)),
                Event::CallAbandoned if self.manner.stream => self.has_broken_call = true,
                Event::CallAbandoned => drop(self.unsent.calls.pop()),
                Event::Progress => self.unsent.silent_passes += 1,
                Event::Markup(_) => {}
            }
        }
    }

    fn add_text(&mut self, text: &str) {
        self.characters += text.chars().count();
        self.unsent.text += text;
    }

    /// The chunk that opens a chat's stream.
    pub fn opening(&self) -> Option<Value> {
        let choice = json!({ "index": 0, "delta": { "role": "assistant", "content": "" }, "finish_reason": null });
        (self.manner.endpoint == Endpoint::Chat).then(|| self.envelope(vec![choice]))
    }

    /// A chunk with what has not been sent, if there is any.
    pub fn chunk(&mut self) -> Option<Value> {
        let Unsent { text, reasoning, calls, logprobs, silent_passes } = &self.unsent;
        let is_empty = text.is_empty() && reasoning.is_empty() && calls.is_empty() && logprobs.is_empty();
        if is_empty && *silent_passes < MOST_SILENT_PASSES {
            return None;
        }
        let choice = self.choice(None);
        Some(self.envelope(vec![choice]))
    }

    /// The whole reply, or a stream's last chunks, once [`Event::End`] has been pushed.
    pub fn finish(mut self) -> Vec<Value> {
        let (reason, usage) = self.end.unwrap_or((FinishReason::Cancelled, Usage::default()));
        let mut values: Vec<_> = self.manner.stream.then(|| self.chunk()).flatten().into_iter().collect();
        // Chunks cannot be taken back, and a client that saw an ordinary end would try to run the call.
        if self.has_broken_call && reason != FinishReason::Length {
            let error = ApiError::new(
                StatusCode::INTERNAL_SERVER_ERROR,
                "the model's tool call turned out malformed; try again",
            );
            values.push(error.with_code("malformed_tool_call").body());
            return values;
        }
        let choice = self.choice(Some(reason));
        values.push(self.envelope(vec![choice]));
        if self.manner.stream && self.manner.stream_usage {
            values.push(self.envelope(Vec::new()));
        }
        if let Some(last) = values.last_mut().filter(|_| !self.manner.stream || self.manner.stream_usage) {
            last["usage"] = json!({
                "prompt_tokens": usage.prompt_tokens,
                "completion_tokens": usage.completion_tokens,
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
                "prompt_tokens_details": { "cached_tokens": usage.cached_tokens },
            });
        }
        values
    }

    fn envelope(&self, choices: Vec<Value>) -> Value {
        let object = match self.manner.endpoint {
            Endpoint::Chat if self.manner.stream => "chat.completion.chunk",
            Endpoint::Chat => "chat.completion",
            Endpoint::Completions => "text_completion",
        };
        json!({ "id": self.id, "object": object, "created": self.created, "model": self.model, "choices": choices })
    }

    fn choice(&mut self, finish_reason: Option<FinishReason>) -> Value {
        let Unsent { text, reasoning, calls, logprobs, .. } = std::mem::take(&mut self.unsent);
        let has_logprobs = self.manner.logprobs && !(self.manner.stream && logprobs.is_empty());
        let mut choice = json!({ "index": 0, "logprobs": null, "finish_reason": finish_reason });
        if has_logprobs {
            choice["logprobs"] = match self.manner.endpoint {
                Endpoint::Chat => chat_logprobs(&logprobs),
                Endpoint::Completions => completion_logprobs(&logprobs),
            };
        }
        if self.manner.endpoint == Endpoint::Completions {
            choice["text"] = text.into();
            return choice;
        }
        let mut message = match self.manner.stream {
            true => json!({}),
            false => json!({ "role": "assistant", "content": calls.is_empty().then_some("") }),
        };
        for (name, text) in [("content", text), ("reasoning_content", reasoning)] {
            if !text.is_empty() {
                message[name] = text.into();
            }
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into_iter().map(|call| self.call(call)).collect();
        }
        choice[if self.manner.stream { "delta" } else { "message" }] = message;
        choice
    }

    fn call(&self, CallPart { index, heading, arguments }: CallPart) -> Value {
        let mut call = match heading {
            Some((id, name)) => {
                json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } })
            }
            None => json!({ "function": { "arguments": arguments } }),
        };
        if self.manner.stream {
            call["index"] = index.into();
        }
        call
    }
}

fn token_text(token: &TokenLogprob) -> String {
    String::from_utf8_lossy(&token.bytes).into_owned()
}

fn chat_logprobs(tokens: &[(Logprobs, usize)]) -> Value {
    let entry =
        |token: &TokenLogprob| json!({ "token": token_text(token), "logprob": token.logprob, "bytes": token.bytes });
    let with_rivals = |(token, _): &(Logprobs, usize)| {
        let mut chosen = entry(&token.chosen);
        chosen["top_logprobs"] = token.top.iter().map(entry).collect();
        chosen
    };
    json!({ "content": tokens.iter().map(with_rivals).collect::<Value>() })
}

fn completion_logprobs(tokens: &[(Logprobs, usize)]) -> Value {
    let rivals = |(token, _): &(Logprobs, usize)| {
        let mut rivals = Map::new();
        for rival in &token.top {
            // Parts of characters all read as U+FFFD, and the likeliest stands for them.
            rivals.entry(token_text(rival)).or_insert(rival.logprob.into());
        }
        rivals
    };
    json!({
        "tokens": tokens.iter().map(|(token, _)| token_text(&token.chosen)).collect::<Value>(),
        "token_logprobs": tokens.iter().map(|(token, _)| token.chosen.logprob).collect::<Value>(),
        "top_logprobs": tokens.iter().map(rivals).collect::<Value>(),
        "text_offset": tokens.iter().map(|&(_, offset)| offset).collect::<Value>(),
    })
}
