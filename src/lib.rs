//! A CPU-first runtime for GGUF language models. For one file and one sequence of tokens, the logits are the same, bit
//! for bit, on every instruction set, thread count and batch size.
//!
//! [`Model`] holds the weights and the threads, and a [`Session`] is one conversation with it:
//!
//! ```no_run
#![doc = include_str!("../examples/answer.rs")]
//! ```
//!
//! To run several sequences in one batch, use [`Model::forward`] with a [`Step`] for each.

mod generate;
pub mod import;
mod model;
mod offload;
pub mod server;
pub mod text;

#[doc(hidden)]
pub use cpu::KernelTrial;
pub use cpu::{Isa, KvType};
pub use generate::{Answer, EngineOptions, FinishReason, GenerateOptions, Sampler, SamplerOptions, Session};
pub use model::{LoadOptions, Logits, Model, Sequence, Step, report};
pub use offload::{HeadPlacement, OffloadOptions};
use widelane_base::os;
pub use widelane_base::{Error, Result, gguf};
use widelane_cpu as cpu;
use widelane_quant as quant;
