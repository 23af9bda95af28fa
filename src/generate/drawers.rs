//! Threads that draw the tokens of streams with a grammar, whose masks can take far longer than a pass.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread::{Builder, Scope};
use std::time::{Duration, Instant};

use super::Stream;
use crate::{Error, Model, Result};

/// Grammars recurse, so these threads have a main thread's stack.
const STACK_BYTES: usize = 8 << 20;

pub(crate) struct Drawn {
    /// The number by which the stream's owner knows it.
    pub number: u64,
    pub stream: Box<Stream>,
    pub took: Duration,
}

pub(crate) struct Drawers {
    undrawn: Sender<(u64, Box<Stream>)>,
    drawn: Receiver<Drawn>,
}

impl Drawers {
    /// The threads end once this is dropped.
    pub fn start<'scope>(scope: &'scope Scope<'scope, '_>, model: &'scope Model, threads: usize) -> Result<Self> {
        let ((undrawn, arrivals), (departures, drawn)) = (channel::<(u64, Box<Stream>)>(), channel());
        let arrivals = Arc::new(Mutex::new(arrivals));
        for _ in 0..threads {
            let (arrivals, departures) = (Arc::clone(&arrivals), departures.clone());
            let next = move || arrivals.lock().ok()?.recv().ok();
            let draw_each = move || {
                while let Some((number, mut stream)) = next() {
                    let started = Instant::now();
                    stream.take_undrawn_logits(model);
                    let _ = departures.send(Drawn { number, stream, took: started.elapsed() });
                }
            };
            let builder = Builder::new().name("widelane-grammar".into()).stack_size(STACK_BYTES);
            let failed = |source| Error::Io { context: "cannot start a thread for grammars".to_owned(), source };
            builder.spawn_scoped(scope, draw_each).map_err(failed)?;
        }
        Ok(Self { undrawn, drawn })
    }

    pub fn hand_over(&self, number: u64, stream: Box<Stream>) {
        // The threads catch every panic, so they last as long as the sender.
        let _ = self.undrawn.send((number, stream));
    }

    /// A stream whose tokens have been drawn, if there is one by `deadline`.
    pub fn take_back(&self, deadline: Instant) -> Option<Drawn> {
        self.drawn.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok()
    }
}
