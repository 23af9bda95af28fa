//! Turning a panic into the error of one request.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::{Error, Result};

/// Runs `work`. If it panics, the caller must discard whatever it was changing.
pub(crate) fn catching_panics<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    // A panic's message may quote a prompt, so it is left to the panic hook.
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| {
        let source = std::io::Error::other("this is a bug in widelane; please report it");
        Err(Error::Io { context: "the work panicked".to_owned(), source })
    })
}
