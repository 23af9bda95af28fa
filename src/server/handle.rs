//! A server that runs in the background.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;

use super::service::Source;
use super::stopping::{Phase, Switch};
use super::{Milestone, OnDemandOptions, ServerOptions, failed, run};
use crate::{Model, Result};

/// A running server. Dropping it cuts off the requests that are open, and waits for the model's pass to end.
///
/// ```no_run
/// use std::{net::TcpListener, sync::Arc};
/// use widelane::server::{Server, ServerOptions};
///
/// let model = Arc::new(widelane::Model::load("model.gguf", &Default::default())?);
/// let server = Server::start(model, None, TcpListener::bind("127.0.0.1:0")?, &ServerOptions::default())?;
/// println!("http://{}/v1", server.address());
/// server.stop()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "dropping the handle stops the server"]
pub struct Server {
    address: SocketAddr,
    switch: Switch,
    /// The mutex only lets the handle be shared.
    milestones: Mutex<mpsc::Receiver<Milestone>>,
    thread: Option<JoinHandle<Result<()>>>,
}

impl Server {
    /// Starts to answer requests on `listener`, and returns once it is ready to. `draft` is a smaller model to speculate
    /// with. It leaves signals alone unless [`ServerOptions::stop_on_signals`] is set.
    pub fn start(
        model: Arc<Model>,
        draft: Option<Arc<Model>>,
        listener: TcpListener,
        options: &ServerOptions,
    ) -> Result<Self> {
        let options = options.clone();
        Self::in_background(listener, move |listener, switch, reached| {
            run(Source::One { model, draft: draft.as_deref() }, listener, options, switch, reached)
        })
    }

    /// As [`start`](Self::start), but a request may name any [cached model](crate::import::cached_models). Each is
    /// loaded when it is asked for, and unloaded when it is idle or another needs its memory. None is ever downloaded.
    pub fn start_on_demand(models: &OnDemandOptions, listener: TcpListener, options: &ServerOptions) -> Result<Self> {
        let (models, options) = (models.clone(), options.clone());
        Self::in_background(listener, move |listener, switch, reached| {
            run(Source::OnDemand(&models), listener, options, switch, reached)
        })
    }

    fn in_background(
        listener: TcpListener,
        serve: impl FnOnce(TcpListener, &Switch, &dyn Fn(Milestone)) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let (address, switch) = (listener.local_addr().map_err(failed)?, Switch::default());
        let (its_switch, (reached, milestones)) = (switch.clone(), mpsc::channel());
        let serve = move || serve(listener, &its_switch, &|milestone| drop(reached.send(milestone)));
        let thread = std::thread::Builder::new().name("widelane-http".into()).spawn(serve).map_err(failed)?;
        let listening = milestones.recv().is_ok();
        let mut server = Self { address, switch, milestones: Mutex::new(milestones), thread: Some(thread) };
        if !listening {
            server.join()?;
        }
        Ok(server)
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Takes no more requests, and returns when those that it has are answered or the time of grace is over.
    pub fn stop(mut self) -> Result<()> {
        self.switch.advance(Phase::Stopping);
        self.join()
    }

    /// Returns when the server has stopped on a signal, or failed. After a second signal it returns at once, and the
    /// model's pass ends in the background.
    pub fn wait(mut self) -> Result<()> {
        if self.milestones.get_mut().is_ok_and(|milestones| matches!(milestones.recv(), Ok(Milestone::Abandoned))) {
            self.thread = None;
        }
        self.join()
    }

    fn join(&mut self) -> Result<()> {
        let Some(thread) = self.thread.take() else { return Ok(()) };
        thread.join().map_err(|_| failed(io::Error::other("the thread that speaks HTTP failed")))?
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.switch.advance(Phase::AtOnce);
        if let Err(error) = self.join() {
            tracing::warn!("{error}");
        }
    }
}
