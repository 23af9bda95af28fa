//! One of a reply's choices.

use serde_json::{Map, Value, json};

use super::Manner;
use crate::server::fields::logprobs::{self, token_text};
use crate::text::Tokenizer;
use crate::{Event, FinishReason, Logprobs};

/// After this many passes with nothing to show, as while a call is held back, a chat's stream gets an empty delta.
/// Clients' stall timers do not count the comments that keep a connection alive.
const MOST_SILENT_PASSES: usize = 16;

/// What has come since the last chunk, or for a whole reply since the start.
#[derive(Default)]
struct Unsent {
    text: String,
    reasoning: String,
    calls: Vec<CallPart>,
    /// An echoed prompt's first token, which has no probability.
    first_token: Option<String>,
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

pub struct Choice {
    manner: Manner,
    index: usize,
    unsent: Unsent,
    calls: usize,
    /// Whether a stream has begun a call that came to nothing.
    pub has_broken_call: bool,
    characters: usize,
    /// Where an echoed prompt's next token begins. It starts below zero by what the tokenizer put before the text.
    prompt_offset: isize,
}

impl Choice {
    pub fn new(manner: Manner, index: usize) -> Self {
        let unsent = Unsent::default();
        Self { manner, index, unsent, calls: 0, has_broken_call: false, characters: 0, prompt_offset: 0 }
    }

    /// Begins the text with the prompt, which was `given` as text or else as these ids.
    pub fn echo(&mut self, given: Option<&str>, prompt: &[u32], tokenizer: &Tokenizer) {
        let decoded = tokenizer.decode(prompt);
        self.add_text(given.unwrap_or(&decoded));
        if self.manner.logprobs {
            let added = decoded.chars().count().saturating_sub(self.characters);
            self.prompt_offset = characters_begun(tokenizer.token_bytes(prompt[0])) - added as isize;
            self.unsent.first_token = Some(tokenizer.decode(&prompt[..1]));
        }
    }

    pub fn push(&mut self, event: Event) {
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
            Event::PromptLogprobs(logprobs) => {
                let offset = self.prompt_offset.try_into().unwrap_or(0);
                self.prompt_offset += characters_begun(&logprobs.chosen.bytes);
                self.unsent.logprobs.push((logprobs, offset));
            }
            Event::CallAbandoned if self.manner.stream => self.has_broken_call = true,
            Event::CallAbandoned => drop(self.unsent.calls.pop()),
            Event::Progress => self.unsent.silent_passes += 1,
            Event::Markup(_) | Event::End { .. } => {}
        }
    }

    fn add_text(&mut self, text: &str) {
        self.characters += text.chars().count();
        self.unsent.text += text;
    }

    pub fn is_worth_a_chunk(&self) -> bool {
        let Unsent { text, reasoning, calls, first_token, logprobs, silent_passes } = &self.unsent;
        let has_logprobs = first_token.is_some() || !logprobs.is_empty();
        !text.is_empty()
            || !reasoning.is_empty()
            || !calls.is_empty()
            || has_logprobs
            || *silent_passes >= MOST_SILENT_PASSES
    }

    /// All that has not been sent.
    pub fn take(&mut self, finish_reason: Option<FinishReason>) -> Value {
        let Unsent { text, reasoning, calls, first_token, logprobs, .. } = std::mem::take(&mut self.unsent);
        let mut choice = json!({ "index": self.index, "logprobs": null, "finish_reason": finish_reason });
        if self.manner.logprobs && !(self.manner.stream && logprobs.is_empty() && first_token.is_none()) {
            choice["logprobs"] = match self.manner.is_chat {
                true => {
                    json!({ "content": logprobs.iter().map(|(token, _)| logprobs::to_json(token)).collect::<Value>() })
                }
                false => completion_logprobs(first_token, &logprobs),
            };
        }
        if !self.manner.is_chat {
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

/// Each byte of UTF-8 begins a character unless it is `10xxxxxx`.
fn characters_begun(bytes: &[u8]) -> isize {
    bytes.iter().filter(|&&byte| byte >> 6 != 0b10).count() as isize
}

fn completion_logprobs(first_token: Option<String>, tokens: &[(Logprobs, usize)]) -> Value {
    let first = first_token.map(|text| [text.into(), Value::Null, Value::Null, 0.into()]);
    let rest = tokens.iter().map(|(token, offset)| {
        let mut rivals = Map::new();
        for rival in &token.top {
            // Parts of characters all read as U+FFFD, and the likeliest stands for them.
            rivals.entry(token_text(rival)).or_insert(rival.logprob.into());
        }
        [token_text(&token.chosen).into(), token.chosen.logprob.into(), rivals.into(), (*offset).into()]
    });
    let mut columns = ["tokens", "token_logprobs", "top_logprobs", "text_offset"].map(|name| (name, Vec::new()));
    for row in first.into_iter().chain(rest) {
        columns.iter_mut().zip(row).for_each(|((_, column), value): (_, Value)| column.push(value));
    }
    columns.into_iter().collect()
}
