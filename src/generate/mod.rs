//! From logits to answers. One [`Scheduler`] advances any number of [`Stream`]s; a [`Session`] drives it with one.

mod budget;
mod cache;
mod constraint;
mod disk;
mod drawers;
mod event;
mod generator;
mod guess;
mod infill;
mod options;
mod panics;
mod prepare;
mod reader;
mod request;
mod sampler;
mod sampling;
mod scheduler;
mod schema;
mod session;
mod stream;
mod transcript;

pub(crate) use budget::{Account, Budget, Contexts, Lease, RequestLimits, Share};
pub(crate) use constraint::Grammars;
pub(crate) use drawers::Drawers;
pub use event::{Event, FinishReason, Logprobs, TokenLogprob, Usage};
pub use generator::GenerateOptions;
pub(crate) use generator::{Generator, Piece};
pub(crate) use infill::InfillMarkers;
pub use options::EngineOptions;
pub(crate) use panics::catching_panics;
pub(crate) use prepare::{Prepared, Preparer, Refusal, Subject};
pub(crate) use reader::EventReader;
pub use request::{Prompt, Request, ToolChoice};
pub use sampler::{Sampler, SamplerOptions};
pub use sampling::Sampling;
pub(crate) use scheduler::Scheduler;
pub(crate) use schema::{Schema, SchemaAllowance, on_grammar_stack};
pub use session::{Answer, Session};
pub(crate) use stream::{Stream, Work};
pub(crate) use transcript::random_id;

/// How many tokens the two start with in common.
fn common_prefix(first: &[u32], second: &[u32]) -> usize {
    first.iter().zip(second).take_while(|(first, second)| first == second).count()
}
