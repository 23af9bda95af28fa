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
/// A template's thread has this much stack, and [`STACK_BYTES_PER_LINK`] for each link in the template.
const BASE_STACK_BYTES: usize = 8 << 20;
const STACK_BYTES_PER_LINK: usize = 4 << 10;
/// minijinja prints, compares and drops a value by recursion, with less stack than this for each level of nesting.
const STACK_BYTES_PER_LEVEL: usize = 1 << 10;
/// The most work in one rendering. An instruction takes one step, and so do each 64 bytes that are made or read, so
/// this bounds memory too.
const MOST_STEPS: usize = 20_000_000;

/// Why a rendering failed.
pub(super) enum Failure {
    /// The template objects to the conversation, or stumbles on it. One of another shape may do.
    Shape(Error),
    /// The template or the conversation is past a limit.
    Limit(Error),
}

impl From<Failure> for Error {
    fn from((Failure::Shape(error) | Failure::Limit(error)): Failure) -> Self {
        error
    }
}

/// A template's own objection to a conversation, from `raise_exception`.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Refusal(String);

/// Checks a template's size and syntax, and returns the source to give to [`render`]. `unusable` makes the error from
/// the end of a sentence whose subject is the template.
pub(super) fn prepare(source: &str, unusable: impl Fn(String) -> Error + Sync) -> Result<String> {
    if source.len() > MAX_TEMPLATE_BYTES {
        return Err(unusable(format!("is longer than the limit of {} KiB", MAX_TEMPLATE_BYTES >> 10)));
    }
    if count(source, &LINKS) > MAX_LINKS {
        return Err(unusable(format!("has more than the limit of {MAX_LINKS} operators")));
    }
    // Jinja reads any line end as LF. `generation` blocks only label the answers for training.
    let mut source = source.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    for open in ["{% ", "{%- "] {
        for (label, neutral) in [("generation ", "if true "), ("endgeneration ", "endif ")] {
            source = source.replace(&format!("{open}{label}"), &format!("{open}{neutral}"));
        }
    }
    if !namespace::can_guard(&source) {
        return Err(unusable("has an unfinished assignment to a namespace, or one from a filtered block".into()));
    }
    let compiled = with_stack(stack_bytes(&source), || environment().template_from_str(&source).map(drop))?;
    compiled.map_err(|error| unusable(format!("cannot be read: {error}")))?;
    Ok(source)
}

/// The steps that a conversation may take, so that a template that runs away on a small one takes little memory.
/// Some templates look back over all the `messages` for each of them.
pub(super) fn steps_for(messages: usize, bytes: usize) -> usize {
    let looking_back = messages.saturating_mul(messages).saturating_mul(64);
    bytes.saturating_mul(16).saturating_add(looking_back).saturating_add(1_000_000).min(MOST_STEPS)
}

pub(super) fn render(source: &str, variables: Value, steps: usize) -> Result<String, Failure> {
    let stack_bytes = stack_bytes(source);
    let run = || -> Result<String, minijinja::Error> {
        let mut environment = environment();
        environment.set_fuel(Some(steps as u64));
        environment.set_recursion_limit(recursion_limit(source, stack_bytes));
        let (source, mut output) = (namespace::guard(source), BoundedOutput(Vec::new()));
        environment.template_from_str(&source)?.render_captured_to(variables, &mut output)?;
        Ok(String::from_utf8(output.0).expect("a template writes whole strings"))
    };
    // minijinja's error holds the template's values, so it too must be dropped on the large stack.
    with_stack(stack_bytes, || run().map_err(|error| explain(error, steps))).map_err(Failure::Limit)?
}

fn count(source: &str, texts: &[&str]) -> usize {
    texts.iter().map(|text| source.matches(text).count()).sum()
}

fn stack_bytes(source: &str) -> usize {
    BASE_STACK_BYTES + STACK_BYTES_PER_LINK * count(source, &LINKS)
}

/// A depth of recursion at which no value can be nested too deeply for the stack.
///
/// At each level, a template can wrap its argument at most once for each bracket or operator that it has. minijinja
/// counts a call of a macro as six levels, and a turn of a recursive loop as one.
fn recursion_limit(source: &str, stack_bytes: usize) -> usize {
    let tags = count(source, &["{%"]) + 2 * count(source, &["{{"]);
    let wrappers = count(source, &["[", "(", "{", "|", "+", "*", ","]).saturating_sub(tags).max(1);
    let levels = stack_bytes / STACK_BYTES_PER_LEVEL / wrappers;
    if source.contains("recursive") { levels } else { 6 * levels }
}

fn with_stack<T: Send>(bytes: usize, work: impl FnOnce() -> T + Send) -> Result<T> {
    thread::scope(|scope| {
        let worker = thread::Builder::new()
            .stack_size(bytes)
            .spawn_scoped(scope, work)
            .map_err(|source| Error::Io { context: "cannot start a thread for the chat template".into(), source })?;
        worker.join().map_err(|_| Error::BadModel("the model's chat template broke its interpreter".into()))
    })
}

fn explain(error: minijinja::Error, steps: usize) -> Failure {
    let blame = |cause: String| Error::BadInput(format!("the model's chat template {cause}"));
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    if let Some(refusal) = causes.find_map(|cause| cause.downcast_ref::<Refusal>()) {
        return Failure::Shape(blame(format!("refuses this conversation: {refusal}")));
    }
    match error.kind() {
        ErrorKind::WriteFailure => Failure::Limit(too_long()),
        ErrorKind::OutOfFuel if steps < MOST_STEPS => Failure::Limit(blame(format!(
            "ran past {steps} steps, this conversation's share of the limit of {MOST_STEPS} steps; use another template"
        ))),
        ErrorKind::OutOfFuel => Failure::Limit(blame(format!(
            "ran past the limit of {MOST_STEPS} steps; shorten the conversation, or use --raw"
        ))),
        _ => Failure::Shape(blame(format!("failed on this conversation: {error}"))),
    }
}

fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().expect("constants"));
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
