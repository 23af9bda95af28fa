//! JSON schemas: read within limits, simplified for llguidance, and checked on the finished answer.
//!
//! llguidance never sees a client's schema. It refuses much that pydantic and zod write, and it follows references and
//! merges `allOf` with no bound on stack or memory. So a schema is read into a [`Graph`], from which come both a plain
//! schema for the grammar and the check of what that leaves out.

mod check;
mod graph;
mod numbers;
mod objects;
mod pattern;
mod read;
mod simplify;
mod strings;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::{fmt, thread};

use check::{Checker, Fault};
use graph::{Graph, ROOT};
use serde::de::IgnoredAny;
use serde_json::Value;
use simplify::Simplified;

use crate::{Error, Result};

/// Enough for llguidance to compile the deepest and the widest schema that the limits allow, with no optimisation.
const GRAMMAR_STACK_BYTES: usize = 16 << 20;
/// The work of checking an answer: this much, and [`CHECK_STEPS_PER_BYTE`] for each byte that the model wrote.
const CHECK_STEPS: usize = 200_000;
const CHECK_STEPS_PER_BYTE: usize = 1000;

/// A JSON schema that is within the limits.
#[derive(Clone)]
pub(crate) struct Schema(Arc<Parts>);

struct Parts {
    graph: Graph,
    simplified: Simplified,
}

/// Reads the schemas of one request's tools, which together may be only twice as large as one schema may be.
#[derive(Default)]
pub(crate) struct SchemaAllowance {
    used: f64,
}

impl SchemaAllowance {
    pub fn read(&mut self, schema: Value) -> Result<Schema> {
        let schema = Schema::new(schema)?;
        self.used += schema.0.graph.share_of_limits.max(schema.0.simplified.share_of_limits);
        if self.used > 2.0 {
            return Err(refusal("and those before it are past twice the limits of one schema; give fewer tools"));
        }
        Ok(schema)
    }
}

impl Schema {
    /// Reads `schema`. One that is malformed, past a limit or met by no answer is an [`Error::BadInput`].
    pub fn new(schema: Value) -> Result<Self> {
        on_grammar_stack(move || {
            let graph = read::read(&schema)?;
            let simplified = simplify::simplify(&graph)?;
            Ok(Self(Arc::new(Parts { graph, simplified })))
        })
    }

    /// A schema that llguidance can compile, within [`on_grammar_stack`].
    ///
    /// Each part is `{}`, `false`, a `$ref` into the root's `$defs`, an `anyOf`, an `enum`, or one `type` with that
    /// type's keywords; a string's several patterns are an `allOf`. The root is an object, and no `$ref`.
    pub fn for_grammar(&self) -> Value {
        self.0.simplified.schema.clone()
    }

    /// Checks a finished answer against the whole schema, with what no grammar can hold, such as `uniqueItems`.
    pub fn check(&self, answer: &str) -> Result<()> {
        let value = match serde_json::from_str(answer) {
            Ok(value) => value,
            // `1e999` and very deep nesting are JSON that cannot be held, and the grammar has checked all of it.
            Err(_) if !self.0.simplified.relaxed && serde_json::from_str::<IgnoredAny>(answer).is_ok() => return Ok(()),
            Err(error) => return Err(Error::BadInput(format!("the answer cannot be read as JSON: {error}"))),
        };
        let mut checker = Checker::new(&self.0.graph, CHECK_STEPS + CHECK_STEPS_PER_BYTE * answer.len());
        checker.check(ROOT, &value).map_err(|fault| {
            Error::BadInput(match fault {
                Fault::Broken { keyword, path } if path.is_empty() => {
                    format!("the answer breaks the schema's {keyword}")
                }
                Fault::Broken { keyword, path } => {
                    let pointer: String = path.iter().rev().map(|step| format!("/{step}")).collect();
                    format!("the answer breaks the schema's {keyword} at {}", shortened(&pointer))
                }
                Fault::TooHard => "the answer takes too long to check against the schema; simplify the schema".into(),
            })
        })
    }
}

impl fmt::Debug for Schema {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Schema").field(&self.0.simplified.schema).finish()
    }
}

/// Runs `work` on a thread with the stack that llguidance needs to compile a [`Schema`]. A panic becomes an error.
pub(crate) fn on_grammar_stack<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| {
        let worker = thread::Builder::new()
            .stack_size(GRAMMAR_STACK_BYTES)
            .spawn_scoped(scope, work)
            .map_err(|source| Error::Io { context: "cannot start a thread for the JSON schema".into(), source })?;
        worker.join().unwrap_or_else(|_| Err(refusal("broke the compiler of grammars")))
    })
}

/// The error for a schema that `predicate` is true of.
fn refusal(predicate: impl fmt::Display) -> Error {
    Error::BadInput(format!("the JSON schema {predicate}"))
}

/// The largest of the fractions `used / limit`.
fn largest_share<const N: usize>(uses: [(usize, usize); N]) -> f64 {
    uses.into_iter().map(|(used, limit)| used as f64 / limit as f64).fold(0.0, f64::max)
}

fn past_limit(limit: usize, what: &str) -> Error {
    refusal(format_args!("is past the limit of {limit} {what}; simplify it"))
}

/// As much of a client's text as an error should quote.
fn shortened(text: &str) -> &str {
    &text[..text.floor_char_boundary(200)]
}
