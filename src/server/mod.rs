//! OpenAI's API over HTTP.
//!
//! One thread speaks HTTP, a few render and tokenize prompts, and one runs every answer through the model. [`serve`]
//! runs a server until a signal comes, and [`Server`] is a handle to one that runs in the background.

mod answer;
mod body;
mod connections;
mod error;
mod fields;
mod handle;
mod log;
mod metrics;
mod occupancy;
mod openai;
mod options;
mod origins;
mod routes;
mod service;
mod socket;
mod stopping;
mod worker;

use std::io;
use std::net::TcpListener;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use tokio::runtime::Runtime;
use tokio::sync::oneshot;

pub use self::handle::Server;
#[doc(hidden)]
pub use self::openai::RequestTrial;
pub use self::options::ServerOptions;
use self::service::Service;
use self::stopping::{Phase, Switch};
use self::worker::Worker;
use crate::generate::Drawers;
use crate::{Error, Model, Result};

/// Answers requests on `listener` until SIGTERM or Ctrl-C. It then takes no more, and returns when those that it has are
/// answered, the time of grace is over, or a second signal comes. `draft` is a smaller model to speculate with.
pub fn serve(model: Arc<Model>, draft: Option<&Model>, listener: TcpListener, options: &ServerOptions) -> Result<()> {
    let options = ServerOptions { stop_on_signals: true, ..options.clone() };
    run(model, draft, listener, options, &Switch::default(), &|_| ())
}

/// What a server tells its handle.
enum Milestone {
    Listening,
    /// It was told to stop at once, and has closed every connection. The model's thread may still be in a pass.
    Abandoned,
}

/// A server's whole life. This thread speaks HTTP.
fn run(
    model: Arc<Model>,
    draft: Option<&Model>,
    listener: TcpListener,
    options: ServerOptions,
    switch: &Switch,
    reached: &dyn Fn(Milestone),
) -> Result<()> {
    let (jobs, arrivals) = mpsc::channel();
    let service = Service::new(Arc::clone(&model), draft, options, jobs, switch.clone())?;
    let worker = Worker::new(&model, draft, &service)?;
    let runtime = runtime(service.budget.helpers).map_err(failed)?;
    std::thread::scope(|scope| {
        let drawers = Drawers::start(scope, &model, service.budget.helpers)?;
        let (working, worker_ended) = oneshot::channel::<()>();
        let work = move || {
            worker.run(&arrivals, &drawers);
            drop(working);
        };
        let worker = std::thread::Builder::new().name("widelane-model".into()).spawn_scoped(scope, work);
        let worker = worker.map_err(failed)?;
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
    // The sender of jobs went with the service, so the worker ends once the prompt cache is written.
    tokio::select! {
        _ = worker_ended => {}
        () = switch.reaches(Phase::AtOnce) => reached(Milestone::Abandoned),
    }
    Ok(())
}

fn failed(source: io::Error) -> Error {
    Error::Io { context: "cannot run the server".to_owned(), source }
}
