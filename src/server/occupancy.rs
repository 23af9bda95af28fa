//! What each connection is in use for, which decides the one to close when there are too many.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

/// A client that has sent this much of a request is taken to be in earnest.
const UPLOAD_BYTES: usize = 16 << 10;

/// One connection's. Each of its requests has this as an extension.
#[derive(Clone)]
pub struct Occupancy(Arc<Mutex<Use>>);

struct Use {
    /// Its requests that have a place in the queue.
    requests: usize,
    /// When it was accepted, or the last of those gave up its place.
    since: Instant,
    /// The bytes that have come since then.
    received: usize,
}

/// A connection with no request in the queue. The least is the first to be closed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Vacancy {
    pub is_uploading: bool,
    pub since: Instant,
}

impl Occupancy {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(Use { requests: 0, since: Instant::now(), received: 0 })))
    }

    fn lock(&self) -> MutexGuard<'_, Use> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn count_received(&self, bytes: usize) {
        let mut usage = self.lock();
        usage.received = usage.received.saturating_add(bytes);
    }

    /// Keeps the connection from being displaced while the result lives.
    pub fn occupy(&self) -> Occupied {
        self.lock().requests += 1;
        Occupied(self.clone())
    }

    pub fn vacancy(&self) -> Option<Vacancy> {
        let usage = self.lock();
        (usage.requests == 0).then_some(Vacancy { is_uploading: usage.received > UPLOAD_BYTES, since: usage.since })
    }
}

pub struct Occupied(Occupancy);

impl Drop for Occupied {
    fn drop(&mut self) {
        let mut usage = self.0.lock();
        *usage = Use { requests: usage.requests - 1, since: Instant::now(), received: 0 };
    }
}
