//! An answer as it is written. The server's dialects and the command line only translate from this.

use crate::text::Tokenizer;

/// The next part of an answer. Joined up, the parts are the same however the model's tokens cut them.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// More of what a thinking model writes before its answer.
    Reasoning(String),
    /// More of the answer.
    Text(String),
    /// The markers and white space around the reasoning. With them, `Reasoning` and `Text` join up to the output as the
    /// model wrote it. A request with tools has none.
    Markup(String),
    /// The model calls a tool.
    #[non_exhaustive]
    CallBegun {
        /// What the result will quote as its `tool_call_id`.
        id: String,
        /// The tool's name.
        name: String,
    },
    /// More of the JSON object that holds the last call's arguments.
    Arguments(String),
    /// The last call was cut off or turned out malformed, and must not be run. What the model wrote follows as `Text`.
    CallAbandoned,
    /// The probabilities at one token, if they were asked for. They come before the token's text.
    Logprobs(Logprobs),
    /// The probabilities at the prompt's next token, from its second on, if they were asked for.
    PromptLogprobs(Logprobs),
    /// A pass through the model gave nothing to show, as while a long prompt is read. It is a chance to break off.
    Progress,
    /// The last event.
    #[non_exhaustive]
    End {
        /// Why the answer ended.
        reason: FinishReason,
        /// How many tokens it took.
        usage: Usage,
    },
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FinishReason {
    /// The model ended it, or a stop string came.
    Stop,
    /// It reached `max_tokens` or the end of the context.
    Length,
    /// The caller broke off.
    Cancelled,
    /// The model ended it after calling tools, and waits for their results.
    ToolCalls,
}

/// The tokens that a request took.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The whole prompt's.
    pub prompt_tokens: usize,
    /// Those of the prompt that did not have to be read.
    pub cached_tokens: usize,
    /// Those that the model wrote, reasoning included, without the one that ends generation.
    pub completion_tokens: usize,
    /// Those of them up to the end of the reasoning.
    pub reasoning_tokens: usize,
}

/// The model's own probabilities at one token, before any bias, schema or temperature.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Logprobs {
    /// The token that was drawn.
    pub chosen: TokenLogprob,
    /// The likeliest tokens, likeliest first.
    pub top: Vec<TokenLogprob>,
}

/// A token and its probability.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TokenLogprob {
    /// The token's id.
    pub id: u32,
    /// Its bytes, which may be part of a character.
    pub bytes: Vec<u8>,
    /// The natural logarithm of its probability.
    pub logprob: f32,
}

impl Logprobs {
    pub(super) fn new(tokenizer: &Tokenizer, logits: &[f32], chosen: u32, count: usize) -> Self {
        let best = logits.iter().copied().fold(f32::MIN, f32::max);
        let total = libm::log(logits.iter().map(|logit| f64::from(libm::expf(logit - best))).sum());
        let entry = |id: u32| TokenLogprob {
            id,
            bytes: tokenizer.token_bytes(id).to_vec(),
            logprob: (f64::from(logits[id as usize] - best) - total) as f32,
        };
        let mut top: Vec<u32> = Vec::new();
        for (id, &logit) in (0..).zip(logits) {
            if top.len() < count || top.last().is_some_and(|&last| logit > logits[last as usize]) {
                top.insert(top.partition_point(|&other| logits[other as usize] >= logit), id);
                top.truncate(count);
            }
        }
        Self { chosen: entry(chosen), top: top.into_iter().map(entry).collect() }
    }
}
