//! The signals that stop the server.

use std::io;

/// A function that waits for the next request to stop: Ctrl-C, or SIGTERM (on Windows, Ctrl-Break). Needs a runtime.
pub fn stop_signals() -> io::Result<impl AsyncFnMut()> {
    #[cfg(unix)]
    let [mut interrupt, mut terminate] = {
        use tokio::signal::unix::{SignalKind, signal};
        [signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]
    };
    #[cfg(windows)]
    let (mut interrupt, mut terminate) = (tokio::signal::windows::ctrl_c()?, tokio::signal::windows::ctrl_break()?);
    Ok(async move || {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
