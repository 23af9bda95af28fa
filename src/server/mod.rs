//! OpenAI's, Anthropic's and ollama's APIs over HTTP.
//!
//! One thread speaks HTTP, a few render and tokenize prompts, and one for each model runs its answers. [`serve`] runs a
//! server until a signal comes, and [`Server`] is a handle to one that runs in the background.

// Connections.
mod connections;
mod occupancy;
mod origins;
mod socket;

// A request's way through.
mod answer;
mod body;
mod fields;
mod guard;
mod intake;
mod routes;
mod send;
mod worker;

// The dialects, and what they have in common.
mod anthropic;
mod clock;
mod dialect;
mod embeddings;
mod error;
mod llama_cpp;
mod ollama;
mod openai;
mod page;
mod reply;
mod responses;
mod stamp;
mod tokens;
mod trial;
mod turn;
mod verbatim;

// The server as a whole.
mod handle;
mod log;
mod metrics;
mod models;
mod options;
mod service;
mod stopping;

use std::io;
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Runtime;
use tokio::sync::oneshot;

pub use self::handle::Server;
pub use self::options::{OnDemandOptions, ServerOptions};
use self::service::{Service, Source};
use self::stopping::{Phase, Switch};
#[doc(hidden)]
pub use self::trial::RequestTrial;
use crate::{Error, Model, Result};

/// Answers requests on `listener` until SIGTERM or Ctrl-C. It then takes no more, and returns when those that it has are
/// answered, the time of grace is over, or a second signal comes. `draft` is a smaller model to speculate with.
pub fn serve(model: Arc<Model>, draft: Option<&Model>, listener: TcpListener, options: &ServerOptions) -> Result<()> {
    let options = ServerOptions { stop_on_signals: true, ..options.clone() };
    run(Source::One { model, draft }, listener, options, &Switch::default(), &|_| ())
}

/// What a server tells its handle.
enum Milestone {
    Listening,
    /// It was told to stop at once, and has closed every connection. The model's thread may still be in a pass.
    Abandoned,
}

/// A server's whole life. This thread speaks HTTP.
fn run(
    source: Source<'_>,
    listener: TcpListener,
    options: ServerOptions,
    switch: &Switch,
    reached: &dyn Fn(Milestone),
) -> Result<()> {
    std::thread::scope(|scope| {
        let (working, worker_ended) = oneshot::channel::<()>();
        let (service, worker) = Service::start(scope, source, options, switch.clone(), working)?;
        let runtime = runtime(service.budget.helpers).map_err(failed)?;
        let served = runtime.block_on(listen(listener, service, worker_ended, reached));
        // A request that is still being prepared has nobody to answer, and is not waited for.
        runtime.shutdown_background();
        worker.join().map_err(|_| failed(io::Error::other("the thread that runs the model failed")))?;
        served.map_err(failed)
    })
}

fn runtime(preparing_threads: usize) -> io::Result<Runtime> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    // A thread that has ended might not get its stack back once memory is full.
    builder.max_blocking_threads(preparing_threads).thread_keep_alive(Duration::from_secs(u32::MAX.into()));
    builder.thread_name("widelane-prepare").enable_all().build()
}

async fn listen(
    listener: TcpListener,
    service: Service,
    mut worker_ended: oneshot::Receiver<()>,
    reached: &dyn Fn(Milestone),
) -> io::Result<()> {
    let (address, switch) = (listener.local_addr()?, service.switch.clone());
    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    if service.options.stop_on_signals {
        switch.follow_signals()?;
    }
    service.announce(address);
    reached(Milestone::Listening);
    tokio::select! {
        () = connections::serve(listener, Arc::new(service)) => {}
        _ = &mut worker_ended => return Ok(()),
    }
    // The service has been dropped, so each model's thread ends once its prompt cache is written.
    tokio::select! {
        _ = worker_ended => {}
        () = switch.reaches(Phase::AtOnce) => reached(Milestone::Abandoned),
    }
    Ok(())
}

fn failed(source: io::Error) -> Error {
    Error::Io { context: "cannot run the server".to_owned(), source }
}
