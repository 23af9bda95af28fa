//! How a server is set up.

use std::path::PathBuf;
use std::time::Duration;

use crate::text::ChatTemplate;
use crate::{EngineOptions, LoadOptions};

/// Options for [`serve`](super::serve) and [`Server::start`](super::Server::start). Start from the default and set
/// fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServerOptions {
    /// The model's name in replies; by default, that of its file.
    pub name: Option<String>,
    /// A template in place of the one in the model's file.
    pub chat_template: Option<ChatTemplate>,
    /// The key that every request must have, except for `/health` and the chat page's own files.
    pub api_key: Option<String>,
    /// The origins, such as `https://example.com`, of web pages that may call the server, besides those of localhost.
    /// `*` is every page.
    pub allowed_origins: Vec<String>,
    /// How many answers are written at once. Default 8.
    pub parallel: usize,
    /// How many more requests may wait; the next gets 429. Default 64.
    pub queue: usize,
    /// The largest body; a larger gets 413. Default 8 MiB.
    pub body_bytes: usize,
    /// How long a stream may be silent before a comment is sent. Default 5 seconds.
    pub keep_alive: Duration,
    /// How long a client may take to send a request's headers, or more of its body, or to read more of its reply,
    /// before its connection is closed. Default 30 seconds.
    pub idle_timeout: Duration,
    /// How long answers may go on once the server has been told to stop. Default 30 seconds.
    pub grace: Duration,
    /// Whether a [`Server`](super::Server) takes the process's handlers for SIGTERM and Ctrl-C, and stops on them. False
    /// by default. [`serve`](super::serve) always does.
    pub stop_on_signals: bool,
    /// Caches and speculation.
    pub engine: EngineOptions,
}

impl Default for ServerOptions {
    fn default() -> Self {
        Self {
            name: None,
            chat_template: None,
            api_key: None,
            allowed_origins: Vec::new(),
            parallel: 8,
            queue: 64,
            body_bytes: crate::text::MAX_PROMPT_BYTES,
            keep_alive: Duration::from_secs(5),
            idle_timeout: Duration::from_secs(30),
            grace: Duration::from_secs(30),
            stop_on_signals: false,
            engine: EngineOptions::default(),
        }
    }
}

/// Options for [`Server::start_on_demand`](super::Server::start_on_demand). Start from the default and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OnDemandOptions {
    /// How each model is loaded. The limit on memory is for the whole server, and the context is the most that any
    /// model gets.
    pub load: LoadOptions,
    /// The GGUF file for requests that name no model. It need not be in the cache.
    pub default_model: Option<PathBuf>,
    /// How long a model stays loaded with no request. Default 5 minutes.
    pub unload_after: Duration,
}

impl Default for OnDemandOptions {
    fn default() -> Self {
        Self { load: LoadOptions::default(), default_model: None, unload_after: Duration::from_secs(300) }
    }
}
