//! From logits to answers. One [`Engine`] advances any number of [`Stream`]s; a [`Session`] drives it with one.

mod cache;
mod constraint;
mod disk;
mod draft;
mod engine;
mod event;
mod generator;
mod prepare;
mod reader;
mod request;
mod sampler;
mod sampling;
mod schema;
mod session;
mod speculation;
mod stream;
mod transcript;

pub(crate) use constraint::Grammars;
pub(crate) use engine::Engine;
pub use engine::EngineOptions;
pub use event::{Event, FinishReason, Logprobs, TokenLogprob, Usage};
pub use generator::GenerateOptions;
pub(crate) use generator::Generator as Writer;
pub(crate) use generator::{Generator, Piece};
pub(crate) use prepare::{Prepared, Preparer, Refusal, Subject};
pub(crate) use reader::EventReader;
pub use request::{Prompt, Request, ToolChoice};
pub use sampler::{Sampler, SamplerOptions};
pub use sampling::Sampling;
pub(crate) use schema::{Schema, on_grammar_stack};
pub use session::{Answer, Session};
pub(crate) use stream::{Stream, Work};
pub(crate) use transcript::random_id;

/// How many tokens the two start with in common.
fn common_prefix(first: &[u32], second: &[u32]) -> usize {
    first.iter().zip(second).take_while(|(first, second)| first == second).count()
}
