//! Bounds what a template keeps in a namespace.
//!
//! Only an assignment such as `{% set ns.list = [ns.list] %}` outlives a turn of a loop, or can make a value hold itself.
//! minijinja compares, prints and drops values by recursion, so either would overflow the stack. Each such assignment is
//! therefore passed through [`plain_copy`].

use std::borrow::Cow;
use std::sync::LazyLock;

use minijinja::value::ValueKind;
use minijinja::{Error, ErrorKind, State, Value};
use regex::Regex;

use super::python::MAX_DEPTH;

pub(super) const FILTER: &str = "plain_copy";
/// A `set` tag whose target has a dot, up to its equals sign.
const TARGET: &str = r#"\{%[-+]?\s*set\b[^=%|.]*\.[^=%|]*="#;
/// The same for a block whose text passes through a filter, which can put any value in its place.
const FILTERED_BLOCK: &str = r#"\{%[-+]?\s*set\b[^=%|.]*\.[^=%|]*\|"#;
const EXPRESSION: &str = r#"(?s:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[^'"])*?"#;

static START: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(&format!("{TARGET}|{FILTERED_BLOCK}")).expect("a constant"));
static TAG: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(&format!(r"({TARGET})({EXPRESSION})([-+]?%\}})")).expect("a constant"));

/// Whether [`guard`] finds every assignment. Part of one in a comment or a string could hide a real one after it.
pub(super) fn can_guard(source: &str) -> bool {
    START.find_iter(source).count() == TAG.find_iter(source).count()
}

pub(super) fn guard(source: &str) -> Cow<'_, str> {
    TAG.replace_all(source, format!("${{1}}(${{2}})|{FILTER} ${{3}}"))
}

/// A copy that is made of lists, maps and scalars alone, and shares no namespace or lazy sequence with the original.
pub(super) fn plain_copy(state: &State<'_, '_>, value: &Value) -> Result<Value, Error> {
    copy(state, value, 0)
}

fn copy(state: &State<'_, '_>, value: &Value, depth: usize) -> Result<Value, Error> {
    let refuse = |what| Err(Error::new(ErrorKind::InvalidOperation, format!("{what} cannot be kept in a namespace")));
    let inner = |item: &Value| copy(state, item, depth + 1);
    // About a step for each 64 bytes, as for the values that minijinja makes.
    state.consume_fuel(if value.as_object().is_some() { 4 } else { 1 })?;
    match value.kind() {
        _ if depth > MAX_DEPTH => refuse("so deeply nested a value"),
        ValueKind::Seq | ValueKind::Iterable => value.try_iter()?.map(|item| inner(&item)).collect(),
        ValueKind::Map => {
            let pairs = value.try_iter()?.map(|key| Ok((inner(&key)?, inner(&value.get_item(&key)?)?)));
            Ok(Value::from_pairs(pairs.collect::<Result<Vec<_>, Error>>()?))
        }
        ValueKind::Plain => refuse("a function"),
        _ => Ok(value.clone()),
    }
}
