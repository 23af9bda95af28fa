//! A reply in OpenAI's shapes, whole or as a stream of chunks.

use serde_json::{Value, json};

use super::Manner;
use super::choice::Choice;
use crate::generate::random_id;
use crate::server::clock;
use crate::server::error::{ApiError, ApiResult};
use crate::server::reply::{Reply, Summary, Update};
use crate::text::Tokenizer;
use crate::{FinishReason, Usage};

pub struct Completion {
    manner: Manner,
    id: String,
    model: String,
    created: u64,
    copies: usize,
    /// If the prompts are to be echoed, the text of each that was given as text.
    echoes: Option<Vec<Option<String>>>,
    choices: Vec<(Choice, Summary)>,
}

impl Completion {
    pub(super) fn new(manner: Manner, copies: usize, echoes: Option<Vec<Option<String>>>) -> Self {
        let id = format!("{}-{}", if manner.is_chat { "chatcmpl" } else { "cmpl" }, random_id(24));
        Self { manner, id, model: String::new(), created: clock::now(), copies, echoes, choices: Vec::new() }
    }

    fn envelope(&self, choices: Vec<Value>) -> Value {
        let object = match self.manner.is_chat {
            true if self.manner.stream => "chat.completion.chunk",
            true => "chat.completion",
            false => "text_completion",
        };
        let mut envelope = json!({ "id": self.id, "object": object, "created": self.created, "model": self.model });
        envelope["choices"] = choices.into();
        envelope
    }

    /// A prompt counts once, however many choices it has.
    fn usage(&self) -> Value {
        let sum = |step: usize, count: fn(&Usage) -> usize| -> usize {
            self.choices.iter().step_by(step).map(|(_, summary)| count(&summary.usage)).sum()
        };
        let (prompt, written) =
            (sum(self.copies, |usage| usage.prompt_tokens), sum(1, |usage| usage.completion_tokens));
        json!({
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": { "cached_tokens": sum(self.copies, |usage| usage.cached_tokens) },
            "completion_tokens_details": { "reasoning_tokens": sum(1, |usage| usage.reasoning_tokens) },
        })
    }
}

impl Reply for Completion {
    fn note_prompt(&mut self, prompt: &[u32], tokenizer: &Tokenizer) {
        let index = self.choices.len();
        let mut choice = Choice::new(self.manner, index);
        if let Some(echoes) = &self.echoes {
            choice.echo(echoes[index / self.copies].as_deref(), prompt, tokenizer);
        }
        self.choices.push((choice, Summary::default()));
    }

    fn open(&mut self, model: &str) -> Vec<Value> {
        model.clone_into(&mut self.model);
        let role =
            |index| json!({ "index": index, "delta": { "role": "assistant", "content": "" }, "finish_reason": null });
        (0..self.choices.len()).filter(|_| self.manner.is_chat).map(|index| self.envelope(vec![role(index)])).collect()
    }

    fn update(&mut self, Update { choice, events, summary, .. }: Update) -> ApiResult<Vec<Value>> {
        let ((choice, kept_summary), mut parts) = (&mut self.choices[choice], Vec::new());
        events.into_iter().for_each(|event| choice.push(event));
        if self.manner.stream && choice.is_worth_a_chunk() {
            parts.push(choice.take(None));
        }
        if let Some(summary) = summary {
            if choice.has_broken_call && summary.reason != FinishReason::Length {
                return Err(ApiError::malformed_call());
            }
            parts.extend(self.manner.stream.then(|| choice.take(Some(summary.reason))));
            *kept_summary = summary;
        }
        Ok(parts.into_iter().map(|part| self.envelope(vec![part])).collect())
    }

    fn finish(&mut self) -> ApiResult<Vec<Value>> {
        let choices = match self.manner {
            Manner { stream: true, stream_usage: false, .. } => return Ok(Vec::new()),
            Manner { stream: true, .. } => Vec::new(),
            _ => self.choices.iter_mut().map(|(choice, summary)| choice.take(Some(summary.reason))).collect(),
        };
        let mut last = self.envelope(choices);
        last["usage"] = self.usage();
        Ok(vec![last])
    }
}
