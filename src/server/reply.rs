//! An answer in OpenAI's shapes, whole or as a stream of chunks.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::error::ApiResult;
use super::request::{Endpoint, Manner};
use super::service::{Service, unix_time};
use super::worker::Ending;
use crate::generate::{Logprobs, Piece};
use crate::text::{ReplyParser, ReplyPart};

/// What has been written since the last chunk, or for a whole reply since the start.
#[derive(Default)]
struct Unsent {
    text: String,
    reasoning: String,
    calls: Vec<Value>,
    /// With the characters of text before each token.
    logprobs: Vec<(Logprobs, usize)>,
}

pub struct Reply {
    service: Arc<Service>,
    manner: Manner,
    id: String,
    created: u64,
    unsent: Unsent,
    calls: usize,
    characters: usize,
}

/// Mistral's templates insist on nine letters or digits for a call's id.
fn random_id(len: usize) -> String {
    let (digits, random) = (b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789", RandomState::new());
    (0..len).map(|index| char::from(digits[random.hash_one(index) as usize % digits.len()])).collect()
}

impl Reply {
    pub fn new(service: Arc<Service>, manner: Manner) -> Self {
        let id = format!("{}-{}", if manner.endpoint == Endpoint::Chat { "chatcmpl" } else { "cmpl" }, random_id(24));
        Self { service, manner, id, created: unix_time(), unsent: Unsent::default(), calls: 0, characters: 0 }
    }

    pub fn push(&mut self, pieces: Vec<Piece>) {
        for piece in pieces {
            self.unsent.logprobs.extend(piece.logprobs.map(|logprobs| (logprobs, self.characters)));
            self.characters += piece.text.chars().count();
            let parts = self.manner.parser.push(&piece.text);
            self.add(parts);
        }
    }

    fn add(&mut self, parts: Vec<ReplyPart>) {
        for part in parts {
            match part {
                ReplyPart::Text(text) => self.unsent.text += &text,
                ReplyPart::Reasoning(text) => self.unsent.reasoning += &text,
                ReplyPart::Call(_) if self.calls == self.manner.most_calls => {}
                ReplyPart::Call(function) => {
                    let mut call = json!({ "id": random_id(9), "type": "function", "function": function });
                    if self.manner.stream {
                        call["index"] = self.calls.into();
                    }
                    self.unsent.calls.push(call);
                    self.calls += 1;
                }
            }
        }
    }

    /// The chunk that opens a chat's stream.
    pub fn opening(&self) -> Option<Value> {
        let choice = json!({ "index": 0, "delta": { "role": "assistant", "content": "" }, "finish_reason": null });
        (self.manner.endpoint == Endpoint::Chat).then(|| self.envelope(vec![choice]))
    }

    /// A chunk with what has not been sent, if there is any.
    pub fn chunk(&mut self) -> Option<Value> {
        let Unsent { text, reasoning, calls, logprobs } = &self.unsent;
        if text.is_empty() && reasoning.is_empty() && calls.is_empty() && logprobs.is_empty() {
            return None;
        }
        let choice = self.choice(Value::Null);
        Some(self.envelope(vec![choice]))
    }

    /// The whole reply, or a stream's last chunks.
    pub fn finish(&mut self, ending: Ending) -> ApiResult<Vec<Value>> {
        let reason = ending.reason?;
        let parser = std::mem::replace(&mut self.manner.parser, ReplyParser::new("", &[], ""));
        self.add(parser.finish());
        let called = self.calls > 0 && reason == crate::FinishReason::Stop;
        let (read, written, work) = (self.manner.prompt_tokens, ending.written, ending.work);
        let usage = json!({
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": { "cached_tokens": work.cached },
        });
        let mut values: Vec<_> = self.manner.stream.then(|| self.chunk()).flatten().into_iter().collect();
        let choice = self.choice(if called { json!("tool_calls") } else { json!(reason) });
        values.push(self.envelope(vec![choice]));
        if self.manner.stream && self.manner.stream_usage {
            values.push(self.envelope(Vec::new()));
        }
        if let Some(last) = values.last_mut().filter(|_| !self.manner.stream || self.manner.stream_usage) {
            last["usage"] = usage;
        }
        Ok(values)
    }

    fn envelope(&self, choices: Vec<Value>) -> Value {
        let object = match self.manner.endpoint {
            Endpoint::Chat if self.manner.stream => "chat.completion.chunk",
            Endpoint::Chat => "chat.completion",
            Endpoint::Completions => "text_completion",
        };
        json!({ "id": self.id, "object": object, "created": self.created, "model": self.service.name, "choices": choices })
    }

    fn choice(&mut self, finish_reason: Value) -> Value {
        let Unsent { text, reasoning, calls, logprobs } = std::mem::take(&mut self.unsent);
        let has_logprobs = self.manner.logprobs && !(self.manner.stream && logprobs.is_empty());
        let logprobs = has_logprobs.then(|| self.logprobs(&logprobs));
        let mut choice = json!({ "index": 0, "logprobs": logprobs, "finish_reason": finish_reason });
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
            message["tool_calls"] = calls.into();
        }
        choice[if self.manner.stream { "delta" } else { "message" }] = message;
        choice
    }

    fn logprobs(&self, tokens: &[(Logprobs, usize)]) -> Value {
        let bytes = |id| self.service.model.tokenizer().map_or(&[][..], |tokenizer| tokenizer.token_bytes(id));
        let text = |id| String::from_utf8_lossy(bytes(id)).into_owned();
        let each = |field: &dyn Fn(&Logprobs) -> Value| tokens.iter().map(|token| field(&token.0)).collect::<Value>();
        if self.manner.endpoint == Endpoint::Chat {
            let entry =
                |&(id, logprob): &(u32, f32)| json!({ "token": text(id), "logprob": logprob, "bytes": bytes(id) });
            let with_rivals = |token: &Logprobs| {
                let mut chosen = entry(&token.chosen);
                chosen["top_logprobs"] = token.top.iter().map(entry).collect();
                chosen
            };
            return json!({ "content": each(&with_rivals) });
        }
        let rivals = |token: &Logprobs| {
            let mut rivals = Map::new();
            for &(id, logprob) in &token.top {
                // Parts of characters all read as U+FFFD, and the likeliest stands for them.
                rivals.entry(text(id)).or_insert(logprob.into());
            }
            rivals.into()
        };
        json!({
            "tokens": each(&|token| text(token.chosen.0).into()),
            "token_logprobs": each(&|token| token.chosen.1.into()),
            "top_logprobs": each(&rivals),
            "text_offset": tokens.iter().map(|token| token.1).collect::<Value>(),
        })
    }
}
