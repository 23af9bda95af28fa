//! Accepting connections, and closing those that are of no use so that there is always room for another.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use futures_util::FutureExt;
use hyper::server::conn::http1;
use hyper::service::{Service as _, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, Id, JoinSet};
use tokio::time::{sleep, timeout};

use super::occupancy::Occupancy;
use super::routes;
use super::service::Service;
use super::socket::Socket;
use super::stopping::Phase;

/// The most that is buffered in each direction, and so the most that a request's headers may take.
const BUFFER_BYTES: usize = 32 << 10;
/// Both buffers, and the beginning of a body.
const CONNECTION_BYTES: u64 = 3 * BUFFER_BYTES as u64;
/// However little memory there is, this many connections may be open.
const LEAST_CONNECTIONS: usize = 256;
/// Descriptors that are left for the model's files, the prompt cache and the runtime.
const OTHER_DESCRIPTORS: usize = 48;
/// A connection has this long to send its request before another may displace it.
const TIME_TO_ASK: Duration = Duration::from_millis(250);
/// How long to wait when no connection can be displaced yet.
const RETRY: Duration = Duration::from_millis(10);
/// How long a client may go on sending once the server has said its last.
const LINGER: Duration = Duration::from_secs(5);
/// How long requests that are cut off have to send their errors.
const LAST_WORDS: Duration = Duration::from_millis(500);

/// How many connections may be open: as many as have buffers in `bytes` or are `needed`, if there are the descriptors.
pub fn most_connections(bytes: u64, needed: usize) -> usize {
    let by_memory = ((bytes / CONNECTION_BYTES) as usize).max(LEAST_CONNECTIONS).max(needed);
    let by_descriptors = descriptor_limit().map(|limit| limit - OTHER_DESCRIPTORS.min(limit / 2));
    by_descriptors.map_or(by_memory, |most| most.min(by_memory))
}

#[cfg(unix)]
fn descriptor_limit() -> Option<usize> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointer is to a live value of the type that the call fills.
    let known = unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut limit) } == 0;
    known.then_some(limit.rlim_cur).and_then(|limit| usize::try_from(limit).ok())
}

#[cfg(not(unix))]
fn descriptor_limit() -> Option<usize> {
    None
}

/// Lets more connections wait to be accepted. Past the default of 128, a client tries again only after a second.
#[cfg(unix)]
fn lengthen_backlog(listener: &TcpListener) {
    use std::os::fd::AsRawFd;
    // SAFETY: the descriptor is open. Listening again changes only the backlog, which the system caps.
    unsafe { libc::listen(listener.as_raw_fd(), libc::SOMAXCONN) };
}

#[cfg(not(unix))]
fn lengthen_backlog(_: &TcpListener) {}

/// Serves until the server is told to stop, and then until its connections have closed or been cut off.
pub async fn serve(listener: TcpListener, service: Arc<Service>) {
    lengthen_backlog(&listener);
    let router = routes::router(Arc::clone(&service));
    let mut open = Open { tasks: JoinSet::new(), connections: HashMap::new(), service: Arc::clone(&service), router };
    tokio::select! {
        () = open.accept_all(listener) => {}
        () = service.switch.reaches(Phase::Stopping) => {}
    }
    tracing::info!("stopping when the answers in progress are done; stop again to cut them off");
    tokio::select! {
        biased;
        () = open.all_closed() => return,
        _ = timeout(service.options.grace, service.switch.reaches(Phase::CuttingOff)) => {}
    }
    tracing::warn!("cutting off the requests that are still open");
    service.switch.advance(Phase::CuttingOff);
    let _ = timeout(LAST_WORDS, open.all_closed()).await;
}

/// The open connections. Dropping this closes them.
struct Open {
    tasks: JoinSet<()>,
    connections: HashMap<Id, (Occupancy, AbortHandle)>,
    service: Arc<Service>,
    router: Router,
}

impl Open {
    async fn accept_all(&mut self, listener: TcpListener) {
        loop {
            let accepted = tokio::select! {
                biased;
                true = self.one_closed() => continue,
                accepted = listener.accept() => accepted,
            };
            match accepted {
                Ok((stream, _)) => {
                    while self.connections.len() >= self.service.most_connections {
                        self.displace_some().await;
                    }
                    self.start(stream);
                }
                Err(error) if matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::ConnectionReset) => {}
                // Something else in the process has taken the descriptors, or the system has none.
                Err(error) => {
                    tracing::debug!("cannot accept a connection: {error}");
                    self.displace_some().await;
                }
            }
        }
    }

    fn start(&mut self, stream: TcpStream) {
        let occupancy = Occupancy::new();
        let task = converse(stream, occupancy.clone(), self.router.clone(), Arc::clone(&self.service));
        let task = self.tasks.spawn(task);
        self.connections.insert(task.id(), (occupancy, task));
        self.service.metrics.lock().connections = self.connections.len();
    }

    /// Closes the connections that have gone longest without a request in the queue, and an upload only if there is no
    /// other. If the first has not had its time to ask, it waits a little instead.
    async fn displace_some(&mut self) {
        let vacant = self.connections.values().filter_map(|(occupancy, task)| Some((occupancy.vacancy()?, task)));
        let mut vacant: Vec<_> = vacant.collect();
        vacant.sort_unstable_by_key(|&(vacancy, _)| vacancy);
        // A task closes only when its turn comes, so one at a time would not keep up with a flood on a busy thread.
        let idle = vacant.partition_point(|(vacancy, _)| !vacancy.is_uploading);
        vacant.truncate(idle.min(self.service.most_connections / 4).max(1));
        vacant.retain(|(vacancy, _)| vacancy.since.elapsed() >= TIME_TO_ASK);
        vacant.iter().for_each(|(_, task)| task.abort());
        let displaced = vacant.len();
        self.service.metrics.lock().displaced += displaced;
        if displaced == 0 {
            sleep(RETRY).await;
        }
        for _ in 0..displaced {
            self.one_closed().await;
        }
        while self.one_closed().now_or_never() == Some(true) {}
    }

    /// Waits for a connection to close. False if none is open.
    async fn one_closed(&mut self) -> bool {
        let Some(ended) = self.tasks.join_next_with_id().await else { return false };
        self.connections.remove(&ended.map_or_else(|error| error.id(), |(id, ())| id));
        self.service.metrics.lock().connections = self.connections.len();
        true
    }

    async fn all_closed(&mut self) {
        while self.one_closed().await {}
    }
}

/// Answers one connection's requests until it closes, is idle for too long, or the server stops.
async fn converse(stream: TcpStream, occupancy: Occupancy, router: Router, service: Arc<Service>) {
    let mut socket = Socket::new(stream, occupancy.clone(), service.options.idle_timeout);
    let router = TowerToHyperService::new(router);
    let route = service_fn(move |mut request: hyper::Request<_>| {
        request.extensions_mut().insert(occupancy.clone());
        router.call(request)
    });
    let mut builder = http1::Builder::new();
    // This also times the wait for a connection's next request.
    builder.timer(TokioTimer::new()).header_read_timeout(service.options.idle_timeout).max_buf_size(BUFFER_BYTES);
    let outcome = {
        let mut http = pin!(builder.serve_connection(TokioIo::new(&mut socket), route));
        tokio::select! {
            outcome = http.as_mut() => outcome,
            () = service.switch.reaches(Phase::Stopping) => {
                http.as_mut().graceful_shutdown();
                http.await
            }
        }
    };
    match outcome {
        Ok(()) => {}
        Err(error) if error.is_parse() => tracing::info!("refused a request that is not valid HTTP/1: {error}"),
        Err(error) => return tracing::debug!("closed a connection: {error}"),
    }
    tokio::select! {
        _ = timeout(LINGER, socket.drain()) => {}
        () = service.switch.reaches(Phase::Stopping) => {}
    }
}
