//! A file's keys, as a family reads them: under its architecture's prefix, for one layer or for all, and checked.

use std::cell::RefCell;
use std::collections::HashSet;

use crate::gguf::{FromValue, Gguf, Tensor, Value};
use crate::{Error, Result};

/// The most that any size in the metadata may be, which keeps products of a few of them from overflowing.
const LARGEST_SIZE: usize = 1 << 20;

/// The keys that have been asked for, without their prefix. One that changes the result must be among them.
pub type KeysRead = RefCell<HashSet<String>>;

#[derive(Clone, Copy)]
pub struct Keys<'a> {
    pub file: &'a Gguf,
    pub architecture: &'a str,
    /// The layer whose tensors and per-layer values are meant, if any.
    layer: Option<usize>,
    read: &'a KeysRead,
}

impl<'a> Keys<'a> {
    pub fn of_file(file: &'a Gguf, read: &'a KeysRead) -> Result<Self> {
        Ok(Self { file, architecture: file.metadata().required("general.architecture")?, layer: None, read })
    }

    pub fn of_layer(self, layer: usize) -> Self {
        Self { layer: Some(layer), ..self }
    }

    pub fn of_model(self) -> Self {
        Self { layer: None, ..self }
    }

    pub fn layer(self) -> Option<usize> {
        self.layer
    }

    /// Whether this is the `period`th layer, or a multiple of that, counting from one.
    pub fn is_every(self, period: usize) -> bool {
        self.layer.is_some_and(|layer| (layer + 1).is_multiple_of(period))
    }

    /// Whether this layer has a sliding window. The file may list those that do, or give the `period` at which one
    /// does not.
    pub fn slides(self, period: usize) -> Result<bool> {
        const PATTERN: &str = "attention.sliding_window_pattern";
        if let Some(Value::Array(_)) = self.file.metadata().get(&self.full_key(PATTERN)) {
            return Ok(self.for_layer(PATTERN)? == Some(true));
        }
        Ok(!self.is_every(self.optional(PATTERN)?.unwrap_or(period)))
    }

    pub fn full_key(self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    pub fn bad(self, problem: impl std::fmt::Display) -> Error {
        let path = self.file.path().display();
        Error::BadModel(format!("{path} is inconsistent: {problem}; download or convert it again"))
    }

    pub fn bad_key(self, key: &str, problem: &str) -> Error {
        self.bad(format_args!("{} {problem}", self.full_key(key)))
    }

    /// Says that the family honours `key`, whether or not this file makes it look.
    pub fn accept(self, key: &str) {
        self.read.borrow_mut().insert(key.to_owned());
    }

    pub fn was_read(self, key: &str) -> bool {
        self.read.borrow().contains(key)
    }

    pub fn optional<T: FromValue<'a>>(self, key: &str) -> Result<Option<T>> {
        self.accept(key);
        self.file.metadata().optional(&self.full_key(key))
    }

    /// A key that holds one value, or a list with one for each layer.
    pub fn for_layer<T: for<'v> FromValue<'v>>(self, key: &str) -> Result<Option<T>> {
        let (Some(layer), Some(Value::Array(list))) = (self.layer, self.file.metadata().get(&self.full_key(key)))
        else {
            return self.optional(key);
        };
        self.accept(key);
        let item = list.get(layer).ok_or_else(|| self.bad_key(key, "lists too few layers"))?;
        let wrong_kind = || self.bad_key(key, &format!("must list {} for each layer", T::EXPECTED));
        T::from_value(&item).map(Some).ok_or_else(wrong_kind)
    }

    /// A count or a length. Zero counts as absent.
    pub fn optional_size(self, key: &str) -> Result<Option<usize>> {
        match self.for_layer::<usize>(key)? {
            Some(size) if size > LARGEST_SIZE => Err(self.bad_key(key, &format!("is {size}, over {LARGEST_SIZE}"))),
            size => Ok(size.filter(|&size| size > 0)),
        }
    }

    pub fn size(self, key: &str) -> Result<usize> {
        self.optional_size(key)?.ok_or_else(|| self.missing(key))
    }

    /// A finite number above zero. Zero counts as absent.
    pub fn optional_number(self, key: &str) -> Result<Option<f32>> {
        match self.optional::<f32>(key)? {
            Some(value) if !value.is_finite() || value < 0.0 => Err(self.bad_key(key, &format!("is {value}"))),
            value => Ok(value.filter(|&value| value > 0.0)),
        }
    }

    pub fn number(self, key: &str) -> Result<f32> {
        self.optional_number(key)?.ok_or_else(|| self.missing(key))
    }

    pub fn missing(self, key: &str) -> Error {
        self.bad_key(key, "is missing or zero")
    }

    /// The values in a row of the residual.
    pub fn width(self) -> Result<usize> {
        self.of_model().size("embedding_length")
    }

    /// A name that does not end as a bias or a scale does is that of a weight, but for two that have no suffix.
    fn tensor_name(self, name: &str) -> String {
        let is_whole = [".bias", ".scale", ".input_scale"].iter().any(|end| name.ends_with(end))
            || ["ssm_a", "ssm_d"].contains(&name);
        let suffix = if is_whole { "" } else { ".weight" };
        self.layer.map_or_else(|| format!("{name}{suffix}"), |layer| format!("blk.{layer}.{name}{suffix}"))
    }

    pub fn optional_tensor(self, name: &str) -> Option<&'a Tensor> {
        self.file.tensor(&self.tensor_name(name))
    }

    pub fn tensor(self, name: &str) -> Result<&'a Tensor> {
        self.optional_tensor(name)
            .ok_or_else(|| self.bad(format_args!("the tensor {} is missing", self.tensor_name(name))))
    }

    pub fn has_tensor(self, name: &str) -> bool {
        self.optional_tensor(name).is_some()
    }
}
