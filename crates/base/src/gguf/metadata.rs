//! A file's keys and values.

use std::collections::HashMap;

use super::{FromValue, Value};
use crate::{Error, Result};

const ALIGNMENT_KEY: &str = "general.alignment";
const DEFAULT_ALIGNMENT: usize = 32;
const MAX_ALIGNMENT: usize = 1 << 24;

/// The keys and values of a GGUF file, in the file's order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata {
    entries: Vec<(String, Value)>,
    positions: HashMap<String, usize>,
}

impl Metadata {
    /// The value of `key`, in the type that the file gives it.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.positions.get(key).map(|&position| &self.entries[position].1)
    }

    /// Each key and its value, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.entries.iter().map(|(key, value)| (key.as_str(), value))
    }

    /// Sets `key`. A key that is already there keeps its place.
    pub fn insert(&mut self, key: impl Into<String>, value: impl Into<Value>) {
        let key = key.into();
        match self.positions.get(&key) {
            Some(&position) => self.entries[position].1 = value.into(),
            None => {
                self.positions.insert(key.clone(), self.entries.len());
                self.entries.push((key, value.into()));
            }
        }
    }

    /// The value of `key` as a `T`, or `None` if there is no such key. A value of another kind is an error.
    pub fn optional<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.get(key) else { return Ok(None) };
        let wrong_kind = || {
            let shown: String = value.to_string().chars().take(60).collect();
            Error::BadModel(format!("the model's key {key} is `{shown}`, but must be {}", T::EXPECTED))
        };
        T::from_value(value).map(Some).ok_or_else(wrong_kind)
    }

    /// The value of `key` as a `T`. A missing key is an error.
    pub fn required<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T> {
        self.optional(key)?
            .ok_or_else(|| Error::BadModel(format!("the model lacks the key {key}; convert or download it again")))
    }

    /// The multiple of bytes at which each tensor starts.
    pub(super) fn alignment(&self) -> Result<usize> {
        let alignment = self.optional(ALIGNMENT_KEY)?.unwrap_or(DEFAULT_ALIGNMENT);
        if alignment.is_power_of_two() && (8..=MAX_ALIGNMENT).contains(&alignment) {
            return Ok(alignment);
        }
        Err(Error::BadModel(format!(
            "{ALIGNMENT_KEY} is {alignment}, but must be a power of two from 8 to {MAX_ALIGNMENT}"
        )))
    }
}

impl<K: Into<String>> FromIterator<(K, Value)> for Metadata {
    fn from_iter<I: IntoIterator<Item = (K, Value)>>(entries: I) -> Self {
        let mut metadata = Self::default();
        entries.into_iter().for_each(|(key, value)| metadata.insert(key, value));
        metadata
    }
}
