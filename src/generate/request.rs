//! What is asked of a model. The server's dialects and the command line only translate into this.

use serde_json::{Map, Value};

use super::Sampling;
use crate::text::Message;

/// What an answer follows.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Prompt {
    /// A conversation, which goes through the chat template. A control token's text in a message stays text.
    Messages(Vec<Message>),
    /// Text to be continued. A control token's text stays text.
    Text(String),
    /// Text to be continued, in which a control token's text is that token. Never use it for someone else's text.
    Markup(String),
    /// Token ids to be continued, with nothing added.
    Tokens(Vec<u32>),
    /// A gap to be filled, for a model of code that has the tokens for it. A control token's text stays text.
    Infill {
        /// The text before the gap.
        prefix: String,
        /// The text after it.
        suffix: String,
        /// The names and texts of other files for the model to see.
        files: Vec<(String, String)>,
    },
}

/// Whether the model calls a tool.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// It calls tools or answers, as it likes.
    #[default]
    Auto,
    /// It is not told of the tools.
    None,
    /// It must call one or more.
    Required,
    /// It must call the tool of this name.
    Named(String),
}

/// One question for [`Session::respond`](crate::Session::respond). Start from [`chat`](Self::chat) or
/// [`new`](Self::new), and set fields.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Request {
    /// What the answer follows. Tools, thinking and the template's settings need [`Prompt::Messages`].
    pub prompt: Prompt,
    /// The tools that the model may call, each as `{"type": "function", "function": {"name", "description",
    /// "parameters"}}`. With `"strict": true` in a function, its arguments are held to its parameters.
    pub tools: Vec<Value>,
    /// Whether the model calls one of them.
    pub tool_choice: ToolChoice,
    /// Whether one answer may hold several calls. True by default.
    pub parallel_calls: bool,
    /// A JSON schema that the answer's text follows. Reasoning and calls are free of it, and the model is not shown it.
    pub schema: Option<Value>,
    /// Whether a thinking model thinks before it answers. `None` leaves it to the template.
    pub thinking: Option<bool>,
    /// How hard it thinks, in the template's words, such as `low` or `high`.
    pub reasoning_effort: Option<String>,
    /// Further variables for the chat template.
    pub template_variables: Map<String, Value>,
    /// Whether the answer goes on from the end of the last message, which must be the assistant's. False by default.
    pub continue_final_message: bool,
    /// How each token is drawn.
    pub sampling: Sampling,
    /// The most tokens in the answer, reasoning included; by default, as many as the context holds.
    pub max_tokens: Option<usize>,
    /// The answer's text ends before the first of these. Reasoning and calls may mention them. One that holds a control
    /// token or a marker such as `</think>` ends the answer wherever it comes.
    pub stops: Vec<String>,
    /// Tokens that end the answer, besides the model's own.
    pub stop_tokens: Vec<u32>,
    /// If given, each token comes with its [`Logprobs`](crate::Logprobs) and with this many of the likeliest tokens.
    pub logprobs: Option<usize>,
    /// The same for each token of the prompt but the first, as [`Event::PromptLogprobs`](crate::Event::PromptLogprobs).
    /// The prompt is then read whole, whatever is cached, and the token that ends the answer has its `logprobs` too.
    pub prompt_logprobs: Option<usize>,
}

impl Request {
    /// A request with no tools, schema or limit, and with the model's own way of sampling.
    pub fn new(prompt: Prompt) -> Self {
        Self {
            prompt,
            tools: Vec::new(),
            tool_choice: ToolChoice::Auto,
            parallel_calls: true,
            schema: None,
            thinking: None,
            reasoning_effort: None,
            template_variables: Map::new(),
            continue_final_message: false,
            sampling: Sampling::default(),
            max_tokens: None,
            stops: Vec::new(),
            stop_tokens: Vec::new(),
            logprobs: None,
            prompt_logprobs: None,
        }
    }

    /// A request for the assistant's next turn in a conversation.
    pub fn chat(messages: impl Into<Vec<Message>>) -> Self {
        Self::new(Prompt::Messages(messages.into()))
    }
}
