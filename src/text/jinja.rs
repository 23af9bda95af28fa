//! Jinja as transformers sets it up for chat templates, with limits on work and output.

use std::error::Error as _;
use std::time::{SystemTime, UNIX_EPOCH};
use std::{io, thread};

use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{Environment, ErrorKind, Value};

use super::prompt::{MAX_PROMPT_BYTES, too_long};
use super::{namespace, python};
use crate::{Error, Result};

/// The most bytes in a template. Real ones have up to some tens of thousands.
const MAX_TEMPLATE_BYTES: usize = 256 << 10;
/// minijinja limits nested brackets, but not chains such as `a + b + c` or `elif`. It recurses once for each link,
/// and compiles them in quadratic time. Each link needs one of these, so their count bounds the longest chain.
const LINKS: [&str; 19] =
    ["+", "-", "*", "/", "%", "~", "|", ".", "[", "(", "<", ">", "=", "if", "in", "is", "or", "and", "not"];
const MAX_LINKS: usize = 16_000;
/// Enough for the longest chain. Only the pages that are touched take memory.
const STACK_BYTES: usize = 64 << 20;
/// The work of one rendering. An instruction takes one step, and so do each 64 bytes that are made or read, so this
/// bounds memory too.
const FUEL: u64 = 20_000_000;

/// A template's own objection to a conversation, from `raise_exception`.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Refusal(String);

/// Checks a template's size and syntax, and returns the source to give to [`render`].
pub(super) fn prepare(source: &str) -> Result<String> {
    let unusable = |cause: String| {
        Error::BadModel(format!("the model's chat template {cause}; use --raw to continue the prompt as plain text"))
    };
    if source.len() > MAX_TEMPLATE_BYTES {
        return Err(unusable(format!("is longer than the limit of {} KiB", MAX_TEMPLATE_BYTES >> 10)));
    }
    if LINKS.iter().map(|link| source.matches(link).count()).sum::<usize>() > MAX_LINKS {
        return Err(unusable(format!("has more than the limit of {MAX_LINKS} operators")));
    }
    // Jinja reads any line end as LF. `generation` blocks only label the answers for training.
    let mut source = source.replace("\r\n", "\n");
    for open in ["{% ", "{%- "] {
        for (label, neutral) in [("generation ", "if true "), ("endgeneration ", "endif ")] {
            source = source.replace(&format!("{open}{label}"), &format!("{open}{neutral}"));
        }
    }
    if !namespace::can_guard(&source) {
        return Err(unusable("has an unfinished assignment to a namespace".into()));
    }
    on_large_stack(|| match environment().template_from_str(&source) {
        Ok(_) => Ok(()),
        Err(error) => Err(unusable(format!("cannot be read: {error}"))),
    })?;
    Ok(source)
}

pub(super) fn render(source: &str, variables: Value) -> Result<String> {
    on_large_stack(|| {
        let (environment, source) = (environment(), namespace::guard(source));
        let mut output = BoundedOutput(Vec::new());
        let template = environment.template_from_str(&source).map_err(explain)?;
        template.render_captured_to(variables, &mut output).map_err(explain)?;
        Ok(String::from_utf8(output.0).expect("a template writes whole strings"))
    })
}

fn on_large_stack<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let builder = thread::Builder::new().stack_size(STACK_BYTES);
    thread::scope(|scope| {
        let worker = builder
            .spawn_scoped(scope, work)
            .map_err(|source| Error::Io { context: "cannot start a thread for the chat template".into(), source })?;
        worker.join().unwrap_or_else(|_| Err(Error::BadModel("the model's chat template broke its interpreter".into())))
    })
}

fn explain(error: minijinja::Error) -> Error {
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    if let Some(refusal) = causes.find_map(|cause| cause.downcast_ref::<Refusal>()) {
        return Error::BadInput(format!("the model's chat template refuses this conversation: {refusal}"));
    }
    match error.kind() {
        ErrorKind::WriteFailure => too_long(),
        ErrorKind::OutOfFuel => Error::BadInput(format!(
            "the model's chat template ran past the limit of {FUEL} steps; shorten the conversation, or use --raw"
        )),
        _ => Error::BadInput(format!("the model's chat template failed on this conversation: {error}")),
    }
}

fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().expect("constants"));
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_formatter(|output, _, value| Ok(output.write_str(&python::str(value)?)?));
    environment.add_filter("string", |value: &Value| python::str(value));
    environment.add_filter("tojson", python::to_json);
    environment.add_filter(namespace::FILTER, namespace::plain_copy);
    environment.add_test("iterable", is_collection);
    environment.add_test("sequence", is_collection);
    environment.add_function("raise_exception", |message: String| -> Result<Value, minijinja::Error> {
        Err(minijinja::Error::from(ErrorKind::InvalidOperation).with_source(Refusal(message)))
    });
    environment.add_function("strftime_now", |format: &str| {
        python::strftime(format, SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs())
    });
    environment
}

/// In Python's Jinja, strings, mappings and undefined values are sequences, and `none` is not iterable.
fn is_collection(value: &Value) -> bool {
    use ValueKind::{Iterable, Map, Seq, String, Undefined};
    matches!(value.kind(), Iterable | Map | Seq | String | Undefined)
}

struct BoundedOutput(Vec<u8>);

impl io::Write for BoundedOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_PROMPT_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
