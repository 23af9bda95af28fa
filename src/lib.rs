//! A CPU-first runtime for GGUF language models. For one file and one sequence of tokens, the logits are the same, bit
//! for bit, on every instruction set, thread count and batch size.
//!
//! [`Model`] holds the weights and the threads, and a [`Session`] is one conversation with it:
//!
//! ```no_run
#![doc = include_str!("../examples/answer.rs")]
//! ```
//!
//! [`Batch`] answers many requests at once, and [`Embedder`] gives embeddings and relevance scores. For logits of several
//! sequences in one pass, use [`Model::forward`] with a [`Step`] for each.
//!
//! The default features are `server`, for the module of that name, and `cli`, for the program.

// Some of the engine serves the server alone. The default build still finds what nothing uses.
#![cfg_attr(not(feature = "server"), allow(dead_code, unused_imports))]

mod abilities;
mod batch;
mod checkpoint;
mod generate;
mod heap;
pub mod import;
#[cfg(all(windows, target_env = "gnu"))]
mod mingw;
mod model;
mod offload;
#[cfg(feature = "server")]
pub mod server;
pub mod text;

pub use batch::Batch;
#[doc(hidden)]
pub use cpu::KernelTrial;
pub use cpu::{Isa, KvType};
pub use generate::{
    Answer, EngineOptions, Event, FinishReason, GenerateOptions, Logprobs, Prompt, Request, Sampler, SamplerOptions,
    Sampling, Session, TokenLogprob, ToolChoice, Usage,
};
pub use model::{Embedder, LoadOptions, Logits, Model, Sequence, Step, report};
pub use offload::{HeadPlacement, OffloadOptions};
use widelane_base::os;
pub use widelane_base::{Error, Result, gguf};
use widelane_cpu as cpu;
use widelane_quant as quant;
