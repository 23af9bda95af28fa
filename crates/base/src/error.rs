//! The project's one error type.

use std::path::Path;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation failed. Each message gives the cause and, where there is one, the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The operating system refused a read or a write.
    #[error("{context}: {source}")]
    Io {
        /// What was being done, and to which file.
        context: String,
        /// The system's error.
        source: std::io::Error,
    },
    /// A model file is damaged or contradicts itself.
    #[error("{0}")]
    BadModel(String),
    /// A model or an option needs something that this build or this host lacks.
    #[error("{0}")]
    Unsupported(String),
    /// A prompt or an option is invalid, or past a limit.
    #[error("{0}")]
    BadInput(String),
    /// The tokens do not fit in the context.
    #[error("{needed} tokens do not fit in a context of {context}; shorten the prompt or raise --context")]
    ContextFull {
        /// How many positions were asked for.
        needed: usize,
        /// How many there are.
        context: usize,
    },
    /// A model could not be fetched.
    #[error("{0}")]
    Download(String),
    /// A plugin or its device failed.
    #[error("{0}")]
    Device(String),
}

impl Error {
    /// For `map_err`: says "cannot `verb` `path`" before the system's message.
    #[doc(hidden)]
    pub fn io(verb: &str, path: &Path) -> impl FnOnce(std::io::Error) -> Self {
        move |source| Self::Io { context: format!("cannot {verb} {}", path.display()), source }
    }
}
