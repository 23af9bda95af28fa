//! A request's fields, taken one by one, so that each error names its field and none is ignored unnoticed.
//! The modules read the groups of fields that dialects have in common.

mod body;
pub mod content;
pub mod logprobs;
pub mod sampling;
pub mod schema;
pub mod thinking;
pub mod tools;
pub mod unsupported;

use std::collections::HashSet;
use std::sync::{Mutex, PoisonError};

use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::error::{ApiError, ApiResult};

/// How many names of unknown fields are remembered, and so logged.
const MOST_UNKNOWN_NAMES: usize = 100;
const LONGEST_LOGGED_NAME: usize = 48;

pub struct Fields(Map<String, Value>);

impl Fields {
    /// A null is the same as no field.
    pub fn parse(body: &[u8]) -> ApiResult<Self> {
        let bad = |error| {
            ApiError::new(StatusCode::BAD_REQUEST, format!("the body must be a JSON object: {error}"))
                .with_reason("the body is not a JSON object")
        };
        let mut fields: Map<String, Value> = serde_json::from_slice(&body::mended(body)?).map_err(bad)?;
        fields.retain(|_, value| !value.is_null());
        Ok(Self(fields))
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn get(&self, name: &str) -> Option<&Value> {
        self.0.get(name)
    }

    /// Takes fields that cannot change an answer.
    pub fn ignore(&mut self, names: &[&str]) {
        names.iter().for_each(|name| drop(self.take(name)));
    }

    /// Makes the keys of the object `name` fields themselves.
    pub fn flatten(&mut self, name: &str) -> ApiResult<()> {
        let inner: Map<String, Value> = self.optional(name)?.unwrap_or_default();
        self.0.extend(inner.into_iter().filter(|(_, value)| !value.is_null()));
        Ok(())
    }

    pub fn take(&mut self, name: &str) -> Option<Value> {
        self.0.remove(name)
    }

    pub fn optional<T: DeserializeOwned>(&mut self, name: &str) -> ApiResult<Option<T>> {
        self.take(name).map(|value| read(name, value)).transpose()
    }

    pub fn required<T: DeserializeOwned>(&mut self, name: &str) -> ApiResult<T> {
        self.optional(name)?.ok_or_else(|| ApiError::field(name, "this field is required").because("is missing"))
    }

    /// A whole number, which clients with only one type of number may write as `100.0`.
    pub fn integer(&mut self, name: &str) -> ApiResult<Option<i128>> {
        let whole = |value: Value| {
            let exact = value.as_i64().map(i128::from).or(value.as_u64().map(i128::from));
            let from_float = || value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i128);
            exact.or_else(from_float).ok_or_else(|| ApiError::field(name, "expected a whole number"))
        };
        self.take(name).map(whole).transpose()
    }

    /// Leaves the keys of the object `name` that were not read to be noted as unknown fields.
    pub fn leave_keys(&mut self, name: &str, keys: Map<String, Value>) {
        let given = keys.into_iter().filter(|(_, value)| !value.is_null()).take(MOST_UNKNOWN_NAMES);
        self.0.extend(given.map(|(key, _)| (format!("{name}.{key}"), Value::Null)));
    }

    /// Notes the fields that have not been taken.
    pub fn finish(self, unknown: &UnknownFields) {
        unknown.note(self.0.keys());
    }
}

/// `value` as a `T`, or else an error that names its field.
pub fn read<T: DeserializeOwned>(name: &str, value: Value) -> ApiResult<T> {
    serde_json::from_value(value).map_err(|error| ApiError::field(name, error))
}

/// The names of the unknown fields that have been logged.
#[derive(Default)]
pub struct UnknownFields(Mutex<HashSet<String>>);

impl UnknownFields {
    fn note<'a>(&self, names: impl Iterator<Item = &'a String>) {
        let mut logged = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        for name in names {
            if logged.len() == MOST_UNKNOWN_NAMES {
                return;
            }
            // Anything else may be the user's text, or could forge a line of the log.
            let is_word = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte);
            let is_name = name.len() <= LONGEST_LOGGED_NAME && name.bytes().all(is_word);
            let shown = if is_name { name } else { "(not a plain name)" };
            if logged.insert(shown.to_owned()) {
                let last = if logged.len() == MOST_UNKNOWN_NAMES { "; no more will be logged" } else { "" };
                tracing::warn!("ignoring the unknown field {shown}, in this request and in later ones{last}");
            }
        }
    }
}
