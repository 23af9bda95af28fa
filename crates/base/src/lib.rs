//! What the rest of widelane stands on: its error type, GGUF files, and the operating system.

mod error;
pub mod gguf;
pub mod os;

pub use error::{Error, Result};
