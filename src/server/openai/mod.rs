//! OpenAI's chat and completions dialect, with the fields that llama.cpp, vLLM and ollama add to it. It only translates:
//! a body into a [`Request`](crate::Request), and [`Event`](crate::Event)s into a reply.

mod reply;
mod request;
mod sampling;
mod thinking;
mod tools;
mod trial;
mod unsupported;

pub use super::fields::UnknownFields;
pub use reply::Reply;
pub use request::parse;
pub use trial::RequestTrial;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Endpoint {
    Chat,
    Completions,
}

/// How the reply is to be given.
pub struct Manner {
    pub stream: bool,
    endpoint: Endpoint,
    stream_usage: bool,
    logprobs: bool,
    /// Whether the reasoning and its markers are left in the content.
    inline_reasoning: bool,
}
