//! The dialects, and the paths at which each is answered. A dialect only translates: a body into a
//! [`Request`], and [`Event`](crate::Event)s into a reply.

use std::sync::Arc;

use axum::http::HeaderMap;
use serde_json::Value;

use super::error::{ApiError, ApiResult};
use super::fields::{Fields, unsupported};
use super::reply::Reply;
use super::responses::Store;
use super::{anthropic, llama_cpp, ollama, openai, responses, stamp, verbatim};
use crate::{Prompt, Request};

#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    OpenAi,
    Responses,
    Anthropic,
    Ollama,
    LlamaCpp,
}

impl Dialect {
    /// The one in which a client expects to be answered, even at a path that does not exist.
    pub fn of(path: &str, headers: &HeaderMap) -> Self {
        match path {
            "/infill" => Self::LlamaCpp,
            _ if path.starts_with("/api/") => Self::Ollama,
            _ if path.starts_with("/v1/responses") => Self::Responses,
            _ if path.starts_with("/v1/messages") => Self::Anthropic,
            _ if path.starts_with("/v1/models") && headers.contains_key("anthropic-version") => Self::Anthropic,
            _ => Self::OpenAi,
        }
    }

    pub fn error_body(self, error: &ApiError) -> Value {
        match self {
            Self::OpenAi | Self::Responses | Self::LlamaCpp => openai::error_body(error),
            Self::Anthropic => anthropic::error_body(error),
            Self::Ollama => ollama::error_body(error),
        }
    }

    /// A reply or a chunk as one line of JSON.
    pub fn write(self, reply: &Value) -> String {
        if matches!(self, Self::Anthropic | Self::Ollama) { verbatim::to_string(reply) } else { reply.to_string() }
    }

    /// The field that holds the conversation.
    pub fn conversation_field(self) -> &'static str {
        if self == Self::Responses { "input" } else { "messages" }
    }

    /// The field that holds the answer's schema.
    pub fn schema_field(self) -> &'static str {
        match self {
            Self::OpenAi => "response_format",
            Self::Responses => "text.format",
            Self::Anthropic => "output_config.format",
            Self::Ollama => "format",
            Self::LlamaCpp => "json_schema",
        }
    }
}

/// What a dialect makes of a body.
pub struct Question {
    /// With none, the model is only loaded.
    pub request: Option<Request>,
    /// If there are any, each in turn takes the place of the request's own.
    pub prompts: Vec<Prompt>,
    /// How many answers each prompt gets. They are numbered prompt by prompt, and each is called a choice.
    pub copies: usize,
    pub streams: bool,
    /// The bytes of text that the request has from earlier responses, and not from the body.
    pub recalled_bytes: usize,
    pub reply: Box<dyn Reply>,
}

impl Question {
    pub fn one(request: Request, streams: bool, reply: impl Reply + 'static) -> Self {
        Self {
            request: Some(request),
            prompts: Vec::new(),
            copies: 1,
            streams,
            recalled_bytes: 0,
            reply: Box::new(reply),
        }
    }

    pub fn choices(&self) -> usize {
        self.prompts.len().max(1) * self.copies
    }
}

/// A path at which a model writes.
#[derive(Clone, Copy, PartialEq)]
pub enum Endpoint {
    Chat,
    Completions,
    Responses,
    Messages,
    OllamaChat,
    OllamaGenerate,
    Infill,
}

impl Endpoint {
    pub const PATHS: [(&str, Self); 7] = [
        ("/v1/chat/completions", Self::Chat),
        ("/v1/completions", Self::Completions),
        ("/v1/responses", Self::Responses),
        ("/v1/messages", Self::Messages),
        ("/api/chat", Self::OllamaChat),
        ("/api/generate", Self::OllamaGenerate),
        ("/infill", Self::Infill),
    ];

    pub fn parse(self, fields: &mut Fields, store: &Arc<Store>) -> ApiResult<Question> {
        let mut question = match self {
            Self::Chat => openai::chat(fields),
            Self::Completions => openai::completion(fields),
            Self::Responses => responses::parse(fields, store),
            Self::Messages => anthropic::parse(fields),
            Self::OllamaChat => ollama::chat(fields),
            Self::OllamaGenerate => ollama::generate(fields),
            Self::Infill => llama_cpp::infill(fields),
        }?;
        unsupported::refuse(fields)?;
        question.request.iter_mut().for_each(stamp::remove);
        Ok(question)
    }
}
