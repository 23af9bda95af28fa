//! `widelane._native`, which only the package's own Python calls. Options and answers cross as JSON text.
//!
//! No call holds the GIL while it works, and none works for longer than one pass, so Python sees Ctrl-C between them.

mod engine;
mod log;
mod options;

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use pyo3::prelude::*;
use serde_json::{Value, json};
use widelane::import;

const TIME_BETWEEN_SIGNAL_CHECKS: Duration = Duration::from_millis(50);

pyo3::import_exception!(widelane._errors, Error);
pyo3::import_exception!(widelane._errors, InputError);
pyo3::import_exception!(widelane._errors, ContextFullError);

fn exception(error: widelane::Error) -> PyErr {
    match error {
        widelane::Error::ContextFull { .. } => ContextFullError::new_err(error.to_string()),
        widelane::Error::BadInput(message) => InputError::new_err(message),
        other => Error::new_err(other.to_string()),
    }
}

/// Does a short piece of work without the GIL.
fn detached<T: Send>(python: Python<'_>, work: impl FnOnce() -> widelane::Result<T> + Send) -> PyResult<T> {
    let outcome = python.detach(work);
    log::hand_over(python)?;
    outcome.map_err(exception)
}

/// Does work that cannot be cut into passes, such as a download, on a thread. After Ctrl-C it ends there unheeded.
fn on_thread<T: Send + 'static>(
    python: Python<'_>,
    work: impl FnOnce() -> widelane::Result<T> + Send + 'static,
) -> PyResult<T> {
    let (sender, mut receiver) = channel();
    std::thread::Builder::new().name("widelane-load".into()).spawn(move || drop(sender.send(work())))?;
    loop {
        let waiting = &mut receiver;
        match detached(python, move || Ok(waiting.recv_timeout(TIME_BETWEEN_SIGNAL_CHECKS)))? {
            Ok(outcome) => return outcome.map_err(exception),
            Err(RecvTimeoutError::Timeout) => python.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => {
                return Err(Error::new_err("the thread that was loading has panicked"));
            }
        }
    }
}

#[pyfunction]
fn pull(python: Python<'_>, name: String) -> PyResult<std::path::PathBuf> {
    on_thread(python, move || import::resolve(&name))
}

#[pyfunction]
fn cached_models(python: Python<'_>) -> PyResult<String> {
    let describe = |model: import::CachedModel| json!({"name": model.name, "path": model.path.to_string_lossy(), "bytes": model.bytes});
    Ok(Value::from_iter(detached(python, import::cached_models)?.into_iter().map(describe)).to_string())
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    log::start();
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add("DEFAULT_MODEL", import::DEFAULT_MODEL)?;
    module.add_function(wrap_pyfunction!(pull, module)?)?;
    module.add_function(wrap_pyfunction!(cached_models, module)?)?;
    module.add_class::<engine::Engine>()
}
