//! Standard output, the log, and how a command fails.

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

pub type Outcome<T = ()> = Result<T, Failure>;

pub enum Failure {
    Error(String),
    /// The command line is wrong, in a way that its parser cannot see.
    Usage(String),
    /// A `--strict` check.
    Strict(String),
    /// Whoever was reading standard output has gone, which is no error.
    ClosedPipe,
}

impl Failure {
    /// For `map_err`: says "cannot `verb` `path`" before the cause.
    pub fn with_file<E: std::fmt::Display>(verb: &str, path: &Path) -> impl Fn(E) -> Self {
        move |error| Self::Error(format!("cannot {verb} {}: {error}", path.display()))
    }

    pub fn log(&self) {
        if let Self::Error(message) | Self::Usage(message) | Self::Strict(message) = self {
            tracing::error!("{message}");
        }
    }

    pub fn report(self) -> ExitCode {
        self.log();
        ExitCode::from(match self {
            Self::ClosedPipe => 0,
            Self::Error(_) => 1,
            Self::Usage(_) => 2,
            Self::Strict(_) => 3,
        })
    }
}

impl From<widelane::Error> for Failure {
    fn from(error: widelane::Error) -> Self {
        Self::Error(error.to_string())
    }
}

/// Writes to standard output at once.
pub fn print(text: &str) -> Outcome {
    let mut out = io::stdout().lock();
    out.write_all(text.as_bytes()).and_then(|()| out.flush()).map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => Failure::ClosedPipe,
        _ => Failure::Error(format!("cannot write to standard output: {error}")),
    })
}

pub fn print_json(value: &impl serde::Serialize) -> Outcome {
    print(&(serde_json::to_string(value).map_err(|error| Failure::Error(error.to_string()))? + "\n"))
}

/// Prints rows in columns. A column whose cells all start with a digit is set to the right.
pub fn print_table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Outcome {
    let rows: Vec<[String; N]> = std::iter::once(header.map(str::to_owned)).chain(rows).collect();
    let columns: [(usize, bool); N] = std::array::from_fn(|column| {
        let cells = || rows.iter().map(|row| &row[column]);
        let numeric = cells().skip(1).all(|cell| cell.is_empty() || cell.starts_with(|c: char| c.is_ascii_digit()));
        (cells().map(|cell| cell.chars().count()).max().unwrap_or(0), numeric && column < N - 1)
    });
    rows.iter().try_for_each(|row| {
        let pad =
            |(cell, &(width, numeric))| if numeric { format!("{cell:>width$}  ") } else { format!("{cell:width$}  ") };
        print(&format!("{}\n", row.iter().zip(&columns).map(pad).collect::<String>().trim_end()))
    })
}

pub fn start_log(verbose: bool) {
    let level = if verbose { Level::DEBUG } else { Level::INFO };
    let log =
        tracing_subscriber::fmt().with_max_level(level).with_writer(|| crate::serve::Log).log_internal_errors(false);
    log.event_format(Plain).init();
}

/// The message alone, after `error:` or `warning:` where that applies.
struct Plain;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N> for Plain {
    fn format_event(&self, context: &FmtContext<'_, S, N>, mut out: Writer<'_>, event: &Event<'_>) -> std::fmt::Result {
        out.write_str(match *event.metadata().level() {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            _ => "",
        })?;
        context.format_fields(out.by_ref(), event)?;
        writeln!(out)
    }
}
