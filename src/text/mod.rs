//! Tokenizers, chat templates, streamed text, and tool calls and reasoning in what a model writes.

mod added;
pub(crate) mod calls;
mod jinja;
mod merge;
mod message;
mod namespace;
mod patterns;
mod prompt;
mod python;
mod reply;
mod scheme;
mod split;
mod stream;
mod template;
mod tokenizer;
mod vocabulary;
mod word_piece;

pub use message::{FunctionCall, Message, Role, ToolCall};
pub use prompt::{MAX_PROMPT_BYTES, prompt_from_bytes};
pub(crate) use python::strftime;
pub(crate) use reply::{Parsed, ReasoningForm, harmony};
pub use reply::{ReplyParser, ReplyPart};
pub use stream::TextStream;
pub use template::{ChatOptions, ChatTemplate};
pub use tokenizer::Tokenizer;
pub(crate) use word_piece::separator as word_piece_separator;
