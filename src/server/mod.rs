//! OpenAI's API over HTTP.
//!
//! One thread speaks HTTP, a pool renders and tokenizes prompts, and one thread runs every answer through the model.

mod error;
mod fields;
mod metrics;
mod openai;
mod reply;
mod request;
mod routes;
mod service;
mod signals;
mod worker;

use std::net::TcpListener;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use axum::serve::ListenerExt;
use tokio::sync::{Semaphore, oneshot};

#[doc(hidden)]
pub use self::openai::RequestTrial;
use self::service::Service;
use crate::generate::Engine;
use crate::report::MemoryNeed;
use crate::{EngineOptions, Error, Model, Result};

/// The most tokens of prompts in a pass. Arrivals and departures are noticed between passes.
const LONGEST_CHUNK: usize = 256;

/// Options for [`serve`]. Start from the default and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServerOptions {
    /// The model's name in replies; by default, that of its file.
    pub name: Option<String>,
    /// The bearer token that every request but `/health` must have.
    pub api_key: Option<String>,
    /// How many answers are written at once. Default 8.
    pub parallel: usize,
    /// How many more requests may wait; the next gets 429. Default 64.
    pub queue: usize,
    /// The largest body; a larger gets 413. Default 8 MiB.
    pub body_bytes: usize,
    /// How long a stream may be silent before a comment is sent. Default 5 seconds.
    pub keep_alive: Duration,
    /// How long answers may go on once the server has been told to stop. Default 30 seconds.
    pub grace: Duration,
    /// Caches and speculation.
    pub engine: EngineOptions,
}

impl Default for ServerOptions {
    fn default() -> Self {
        Self {
            name: None,
            api_key: None,
            parallel: 8,
            queue: 64,
            body_bytes: crate::text::MAX_PROMPT_BYTES,
            keep_alive: Duration::from_secs(5),
            grace: Duration::from_secs(30),
            engine: EngineOptions::default(),
        }
    }
}

/// Answers requests on `listener` until SIGTERM or Ctrl-C. It then takes no more, and returns when those that it has are
/// answered, the time of grace is over, or a second signal comes. `draft` is a smaller model to speculate with.
pub fn serve(model: Arc<Model>, draft: Option<&Model>, listener: TcpListener, options: &ServerOptions) -> Result<()> {
    let places = options.parallel.saturating_add(options.queue);
    if options.parallel == 0 || places > Semaphore::MAX_PERMITS {
        return Err(Error::BadInput(format!("cannot serve {} and queue {} requests", options.parallel, options.queue)));
    }
    let mut engine = Engine::new(&model, draft, &options.engine)?;
    engine.chunk = engine.chunk.min(LONGEST_CHUNK);
    warn_of_memory(&model, options.parallel)?;
    let (jobs, arrivals) = mpsc::channel();
    let service = Arc::new(Service::new(Arc::clone(&model), options, jobs)?);
    let metrics = Arc::clone(&service.metrics);
    let failed = |source| Error::Io { context: "cannot run the server".to_owned(), source };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(failed)?;

    std::thread::scope(|scope| {
        let (alive, died) = oneshot::channel::<()>();
        let model = &*model;
        let worker = scope.spawn(move || {
            let _alive = alive;
            worker::run(model, engine, &arrivals, options.parallel, &metrics);
        });
        let served = runtime.block_on(async {
            tokio::select! {
                served = listen(listener, service) => served,
                _ = died => Ok(()),
            }
        });
        // This drops every connection and the sender of jobs, upon which the worker ends.
        drop(runtime);
        worker.join().map_err(|_| failed(std::io::Error::other("the thread that runs the model failed")))?;
        served.map_err(failed)
    })
}

async fn listen(listener: TcpListener, service: Arc<Service>) -> std::io::Result<()> {
    listener.set_nonblocking(true)?;
    let (address, grace) = (listener.local_addr()?, service.options.grace);
    if !address.ip().is_loopback() && service.options.api_key.is_none() {
        tracing::warn!("anyone who can reach {address} can use the model; set --api-key");
    }
    // Without this, a token can wait for the acknowledgement of the one before it.
    let listener = tokio::net::TcpListener::from_std(listener)?.tap_io(|connection| drop(connection.set_nodelay(true)));
    let (close, closed) = oneshot::channel::<()>();
    let server = axum::serve(listener, routes::router(service)).with_graceful_shutdown(async { drop(closed.await) });
    let mut signal = signals::stop_signals()?;
    let stopping = async {
        signal().await;
        tracing::info!("stopping when the answers in progress are done; stop again to cut them off");
        drop(close);
        let _ = tokio::time::timeout(grace, signal()).await;
        tracing::warn!("cutting off the requests that are still open");
    };
    tracing::info!("listening on http://{address}");
    tokio::select! {
        served = server.into_future() => served,
        () = stopping => Ok(()),
    }
}

fn warn_of_memory(model: &Model, parallel: usize) -> Result<()> {
    let mut options = model.options().clone();
    options.context = Some(model.context());
    let needed = MemoryNeed::of(model.file(), &options)?.state.saturating_mul(parallel as u64);
    if let Some(free) = crate::os::free_memory().filter(|&free| needed > free) {
        tracing::warn!(
            "{parallel} conversations of {} tokens would take {} MB, and {} MB is free; lower --context or --parallel \
             if they can be that long",
            model.context(),
            needed / 1_000_000,
            free / 1_000_000
        );
    }
    Ok(())
}
