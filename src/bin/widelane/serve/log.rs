//! A queue before standard error, so that a log that nobody reads cannot stop the server.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// Past this many, the oldest line is dropped for each new one.
const MOST_LINES: usize = 4096;
/// How long the last lines have to be written, when the server has stopped.
const TIME_TO_FLUSH: Duration = Duration::from_millis(500);

struct Backlog {
    is_queued: bool,
    lines: VecDeque<Vec<u8>>,
    dropped: usize,
    /// Whether the thread has taken a line that it has not yet written.
    is_writing: bool,
}

static BACKLOG: Mutex<Backlog> =
    Mutex::new(Backlog { is_queued: false, lines: VecDeque::new(), dropped: 0, is_writing: false });
static CHANGED: Condvar = Condvar::new();

fn backlog() -> MutexGuard<'static, Backlog> {
    BACKLOG.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Standard error, or the queue while there is one. Each write must be a whole line.
pub struct Log;

impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut backlog = backlog();
        if !backlog.is_queued {
            return io::stderr().write(line);
        }
        if backlog.lines.len() == MOST_LINES {
            backlog.lines.pop_front();
            backlog.dropped += 1;
        }
        backlog.lines.push_back(line.to_vec());
        CHANGED.notify_all();
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// While this lives, the log is written by a thread of its own.
pub struct Queue(());

impl Queue {
    pub fn start() -> io::Result<Self> {
        std::thread::Builder::new().name("widelane-log".into()).spawn(write_for_ever)?;
        backlog().is_queued = true;
        // The usual hook writes to standard error itself, and a panic's message may quote a prompt.
        std::panic::set_hook(Box::new(|panic| {
            let place = panic.location().map(ToString::to_string).unwrap_or_default();
            tracing::error!("panicked at {place}");
        }));
        Ok(Self(()))
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let is_busy = |backlog: &mut Backlog| backlog.is_writing || !backlog.lines.is_empty();
        if let Ok((mut backlog, wait)) = CHANGED.wait_timeout_while(backlog(), TIME_TO_FLUSH, is_busy) {
            // If standard error is stuck, writing to it directly would keep the process from ending.
            backlog.is_queued = wait.timed_out();
        }
    }
}

fn write_for_ever() {
    loop {
        let mut backlog = backlog();
        backlog.is_writing = false;
        CHANGED.notify_all();
        let Ok(mut backlog) = CHANGED.wait_while(backlog, |backlog| backlog.lines.is_empty()) else { return };
        let (line, dropped) = (backlog.lines.pop_front().unwrap_or_default(), std::mem::take(&mut backlog.dropped));
        backlog.is_writing = true;
        drop(backlog);
        if dropped > 0 {
            let _ = writeln!(io::stderr(), "warning: {dropped} lines of the log were dropped, as it was not read");
        }
        let _ = io::stderr().write_all(&line);
    }
}
