//! Reads an architecture's keys and tensors, and checks each against the other.

use std::collections::HashSet;

use super::architecture::Architecture;
use crate::cpu::{BLOCK, Dispatch, Floats, Matrix, RowRange};
use crate::gguf::{FromValue, Gguf, Tensor, Value};
use crate::quant::dequantize;
use crate::{Error, Result};

/// The most that any size in the metadata may be, which keeps products of a few of them from overflowing.
const LARGEST_SIZE: usize = 1 << 20;

/// An RMS norm.
pub struct Norm {
    pub weights: Vec<f32>,
    pub epsilon: f32,
}

impl Norm {
    pub fn apply(&self, floats: Floats, values: &mut [f32]) {
        floats.rms_norm(values, Some(&self.weights), self.epsilon);
    }

    /// Writes the normalised row `index` of `rows` to `out`.
    pub fn copy_row(&self, floats: Floats, rows: &[f32], index: usize, out: &mut [f32]) {
        out.copy_from_slice(&rows[index * out.len()..][..out.len()]);
        self.apply(floats, out);
    }
}

/// Rows that are looked up by token. They are read from the file, so a tied embedding is held only as the head.
pub struct Table(pub Tensor);

impl Table {
    pub fn read_row(&self, token: u32, out: &mut [f32]) -> Result<()> {
        const PART: usize = 4096;
        let ty = self.0.ty();
        let bytes_of = |values: usize| values / ty.block_len() * ty.block_bytes();
        let start = token as usize * bytes_of(out.len());
        let mut buffer = [0; PART * size_of::<f32>()];
        for (index, part) in out.chunks_mut(PART).enumerate() {
            let bytes = &mut buffer[..bytes_of(part.len())];
            self.0.read_at(start + index * bytes_of(PART), bytes)?;
            dequantize(ty, bytes, part);
        }
        Ok(())
    }
}

pub struct Loader<'a> {
    pub file: &'a Gguf,
    pub architecture: Architecture,
    pub width: usize,
    pub epsilon: f32,
    /// The layer whose tensors and per-layer keys are meant, if any.
    pub layer: Option<usize>,
    dispatch: &'a mut Dispatch,
    used: HashSet<&'a str>,
}

impl<'a> Loader<'a> {
    pub fn new(file: &'a Gguf, architecture: Architecture, dispatch: &'a mut Dispatch) -> Result<Self> {
        let mut loader =
            Self { file, architecture, width: 0, epsilon: 0.0, layer: None, dispatch, used: HashSet::new() };
        loader.width = loader.size("embedding_length")?;
        let epsilon = "attention.layer_norm_rms_epsilon";
        loader.epsilon = loader.positive(epsilon)?.ok_or_else(|| loader.bad_key(epsilon, "is missing or zero"))?;
        Ok(loader)
    }

    fn full_key(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture.name)
    }

    pub fn bad(&self, problem: impl std::fmt::Display) -> Error {
        Error::BadModel(format!(
            "{} is inconsistent: {problem}; download or convert it again",
            self.file.path().display()
        ))
    }

    pub fn bad_key(&self, key: &str, problem: &str) -> Error {
        self.bad(format_args!("{} {problem}", self.full_key(key)))
    }

    pub fn optional<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>> {
        self.file.metadata().optional(&self.full_key(key))
    }

    /// A key that holds one value, or a list with one for each layer.
    pub fn for_layer<T: for<'v> FromValue<'v>>(&self, key: &str) -> Result<Option<T>> {
        let (Some(layer), Some(Value::Array(list))) = (self.layer, self.file.metadata().get(&self.full_key(key)))
        else {
            return self.optional(key);
        };
        let item = list.get(layer).ok_or_else(|| self.bad_key(key, "lists too few layers"))?;
        let wrong_kind = || self.bad_key(key, &format!("must list {} for each layer", T::EXPECTED));
        T::from_value(&item).map(Some).ok_or_else(wrong_kind)
    }

    /// A count or a length. Zero counts as absent.
    pub fn optional_size(&self, key: &str) -> Result<Option<usize>> {
        match self.for_layer::<usize>(key)? {
            Some(size) if size > LARGEST_SIZE => Err(self.bad_key(key, &format!("is {size}, over {LARGEST_SIZE}"))),
            size => Ok(size.filter(|&size| size > 0)),
        }
    }

    pub fn size(&self, key: &str) -> Result<usize> {
        self.optional_size(key)?.ok_or_else(|| self.bad_key(key, "is missing or zero"))
    }

    /// A finite number above zero. Zero counts as absent.
    pub fn positive(&self, key: &str) -> Result<Option<f32>> {
        match self.optional::<f32>(key)? {
            Some(value) if !value.is_finite() || value < 0.0 => Err(self.bad_key(key, &format!("is {value}"))),
            value => Ok(value.filter(|&value| value > 0.0)),
        }
    }

    /// A name with no suffix is that of a weight, but for `ssm_a`.
    fn tensor_name(&self, name: &str) -> String {
        let suffix = if name.contains('.') || name == "ssm_a" { "" } else { ".weight" };
        self.layer.map_or_else(|| format!("{name}{suffix}"), |layer| format!("blk.{layer}.{name}{suffix}"))
    }

    pub fn has(&self, name: &str) -> bool {
        self.file.tensor(&self.tensor_name(name)).is_some()
    }

    /// Takes a tensor of any shape.
    pub fn any_tensor(&mut self, name: &str) -> Result<&'a Tensor> {
        let name = self.tensor_name(name);
        let tensor = self.file.tensor(&name).ok_or_else(|| self.bad(format_args!("the tensor {name} is missing")))?;
        self.used.insert(tensor.name());
        Ok(tensor)
    }

    /// Accepts a tensor that the computation does not need, if it is there.
    pub fn skip(&mut self, name: &str) {
        if let Some(tensor) = self.file.tensor(&self.tensor_name(name)) {
            self.used.insert(tensor.name());
        }
    }

    pub fn tensor(&mut self, name: &str, dims: &[usize]) -> Result<&'a Tensor> {
        let tensor = self.any_tensor(name)?;
        let dim = |dims: &[usize], index: usize| dims.get(index).copied().unwrap_or(1);
        if (0..4).any(|index| dim(tensor.dims(), index) != dim(dims, index)) {
            let (name, found) = (tensor.name(), tensor.dims());
            return Err(self.bad(format_args!("{name} has the shape {found:?}, and the metadata calls for {dims:?}")));
        }
        Ok(tensor)
    }

    pub fn values(&mut self, name: &str, dims: &[usize]) -> Result<Vec<f32>> {
        let tensor = self.tensor(name, dims)?;
        let (mut bytes, mut values) = (vec![0; tensor.bytes().len()], vec![0.0; dims.iter().product()]);
        tensor.read_at(0, &mut bytes)?;
        dequantize(tensor.ty(), &bytes, &mut values);
        if values.iter().any(|value| value.is_nan()) {
            return Err(self.bad(format_args!("{} holds NaN", tensor.name())));
        }
        Ok(values)
    }

    pub fn optional_values(&mut self, name: &str, len: usize) -> Result<Option<Vec<f32>>> {
        self.has(name).then(|| self.values(name, &[len])).transpose()
    }

    pub fn norm(&mut self, name: &str, len: usize) -> Result<Norm> {
        Ok(Norm { weights: self.values(name, &[len])?, epsilon: self.epsilon })
    }

    /// `dims` is the depth, the rows, and the experts if there are any.
    pub fn matrix(&mut self, name: &str, dims: &[usize]) -> Result<Matrix> {
        self.matrix_part(name, dims, 0..dims[1])
    }

    pub fn matrix_part(&mut self, name: &str, dims: &[usize], rows: RowRange) -> Result<Matrix> {
        let tensor = self.tensor(name, dims)?;
        if !dims[0].is_multiple_of(BLOCK) {
            let (name, depth) = (tensor.name(), dims[0]);
            return Err(Error::Unsupported(format!("{name} has rows of {depth} values, not a multiple of {BLOCK}")));
        }
        Ok(Matrix::new(tensor.clone(), rows, self.dispatch))
    }

    /// A tensor that nothing took would have changed the result, unless it belongs to one of the `drafts` blocks.
    pub fn finish(self, drafts: std::ops::Range<usize>) -> Result<()> {
        let block = |name: &str| name.strip_prefix("blk.")?.split('.').next()?.parse::<usize>().ok();
        let names = self.file.tensors().iter().map(Tensor::name);
        let left: Vec<&str> = names
            .filter(|name| !self.used.contains(name) && !block(name).is_some_and(|at| drafts.contains(&at)))
            .collect();
        if left.is_empty() {
            return Ok(());
        }
        Err(Error::Unsupported(format!(
            "{} has {} tensors that are no part of the {} model that its metadata describes, such as {}",
            self.file.path().display(),
            left.len(),
            self.architecture.name,
            left[..left.len().min(4)].join(", ")
        )))
    }
}
