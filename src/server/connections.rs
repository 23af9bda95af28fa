//! Accepting connections, and closing those that are of no use so that there is always room for another.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service as _, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, Id, JoinSet};
use tokio::time::{sleep, timeout};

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

/// What a connection is used for. Each of its requests has this as an extension.
#[derive(Clone)]
pub struct Connection(Arc<Mutex<Use>>);

struct Use {
    /// Its requests that have a place in the queue.
    requests: usize,
    /// When it was accepted, or the last of those gave up its place.
    since: Instant,
}

impl Connection {
    fn lock(&self) -> MutexGuard<'_, Use> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Keeps the connection from being displaced while the result lives.
    pub fn occupy(&self) -> Occupied {
        self.lock().requests += 1;
        Occupied(self.clone())
    }

    fn vacant_since(&self) -> Option<Instant> {
        let usage = self.lock();
        (usage.requests == 0).then_some(usage.since)
    }
}

pub struct Occupied(Connection);

impl Drop for Occupied {
    fn drop(&mut self) {
        let mut usage = self.0.lock();
        *usage = Use { requests: usage.requests - 1, since: Instant::now() };
    }
}

/// Serves until the server is told to stop, and then until its connections have closed or been cut off.
pub async fn serve(listener: TcpListener, service: Arc<Service>) {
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
    connections: HashMap<Id, (Connection, AbortHandle)>,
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
                        self.displace_one().await;
                    }
                    self.start(stream);
                }
                Err(error) if matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::ConnectionReset) => {}
                // Something else in the process has taken the descriptors, or the system has none.
                Err(error) => {
                    tracing::debug!("cannot accept a connection: {error}");
                    self.displace_one().await;
                }
            }
        }
    }

    fn start(&mut self, stream: TcpStream) {
        let connection = Connection(Arc::new(Mutex::new(Use { requests: 0, since: Instant::now() })));
        let task = converse(stream, connection.clone(), self.router.clone(), Arc::clone(&self.service));
        let task = self.tasks.spawn(task);
        self.connections.insert(task.id(), (connection, task));
        self.service.metrics.lock().connections = self.connections.len();
    }

    /// Closes the connection that has gone longest without a request in the queue, or else waits a little.
    async fn displace_one(&mut self) {
        let vacant =
            self.connections.values().filter_map(|(connection, task)| Some((connection.vacant_since()?, task)));
        match vacant.min_by_key(|&(since, _)| since).filter(|(since, _)| since.elapsed() >= TIME_TO_ASK) {
            Some((_, task)) => {
                task.abort();
                self.service.metrics.lock().displaced += 1;
                self.one_closed().await;
            }
            None => tokio::select! {
                true = self.one_closed() => {}
                () = sleep(RETRY) => {}
            },
        }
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
async fn converse(stream: TcpStream, connection: Connection, router: Router, service: Arc<Service>) {
    let mut socket = Socket::new(stream, service.options.idle_timeout);
    let router = TowerToHyperService::new(router);
    let route = service_fn(move |mut request: hyper::Request<_>| {
        request.extensions_mut().insert(connection.clone());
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
