//! The library's log, passed on to Python's logger `widelane`.
//!
//! Lines wait in a queue until a call returns to Python. Taking the GIL for each could deadlock, since a thread may log
//! while it holds the engine.

use std::fmt::Debug;
use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

/// Each has the name of the logger's method for its level.
static LINES: Mutex<Vec<(&str, String)>> = Mutex::new(Vec::new());

struct Queue;

impl<S: Subscriber> Layer<S> for Queue {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let method = match *event.metadata().level() {
            Level::ERROR => "error",
            Level::WARN => "warning",
            _ => "info",
        };
        let mut line = String::new();
        event.record(&mut |_: &Field, value: &dyn Debug| line += &format!("{value:?}"));
        LINES.lock().unwrap_or_else(PoisonError::into_inner).push((method, line));
    }
}

pub fn start() {
    // This fails only if the module has been initialised before, and then the queue is already in place.
    let _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(Queue).with(LevelFilter::INFO));
}

pub fn hand_over(python: Python<'_>) -> PyResult<()> {
    let lines = std::mem::take(&mut *LINES.lock().unwrap_or_else(PoisonError::into_inner));
    for (method, line) in lines {
        python.import("logging")?.call_method1("getLogger", ("widelane",))?.call_method1(method, (line,))?;
    }
    Ok(())
}
