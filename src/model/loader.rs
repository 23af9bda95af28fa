//! Takes a file's tensors, and checks each against the shape that the description calls for.

use std::collections::HashSet;

use super::keys::Keys;
use super::rope::{Divisors, Rope, RopeSpec};
use crate::cpu::{BLOCK, Dispatch, Floats, Matrix, RowRange};
use crate::gguf::Tensor;
use crate::quant::dequantize;
use crate::{Error, Result};

const ROPE_DIVISORS: &str = "rope_freqs";
/// These belong to the choice and the weighing of experts, and not to the matrices that they are named after.
const SCALES_OF_ROUTERS: [&str; 2] = ["ffn_gate_inp.scale", "ffn_down_exps.scale"];
/// LongRoPE's, for a context within the original one and for a longer one.
const SHORT_AND_LONG_DIVISORS: [&str; 2] = ["rope_factors_short", "rope_factors_long"];

/// An RMS norm, or a layer norm.
#[derive(Clone)]
pub struct Norm {
    pub weights: Vec<f32>,
    pub epsilon: f32,
    /// A layer norm first subtracts the mean, and last adds this.
    pub shift: Option<Vec<f32>>,
}

impl Norm {
    pub fn apply(&self, floats: Floats, values: &mut [f32]) {
        let Some(shift) = &self.shift else { return floats.rms_norm(values, Some(&self.weights), self.epsilon) };
        floats.centre(values);
        floats.rms_norm(values, Some(&self.weights), self.epsilon);
        floats.add_scaled(values, shift, 1.0);
    }
}

/// Writes row `index` of `rows` to `out`, through `norm` if there is one.
pub fn copy_row(floats: Floats, rows: &[f32], index: usize, norm: Option<&Norm>, out: &mut [f32]) {
    out.copy_from_slice(&rows[index * out.len()..][..out.len()]);
    if let Some(norm) = norm {
        norm.apply(floats, out);
    }
}

/// Rows that are looked up by token. They are read from the file, so a tied embedding is held only as the head.
pub struct Table(pub Tensor);

impl Table {
    /// Asks the system to start reading a row.
    pub fn request_row(&self, row: u32) {
        let bytes = self.0.ty().bytes_for(self.0.dims()[0]);
        self.0.request(row as usize * bytes..(row as usize + 1) * bytes);
    }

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
    /// Also says which layer's tensors are meant, if any.
    pub keys: Keys<'a>,
    pub width: usize,
    pub epsilon: f32,
    pub has_layer_norms: bool,
    /// The context that the user asked for, if any.
    context: Option<usize>,
    dispatch: &'a mut Dispatch,
    used: HashSet<&'a str>,
    ropes: Vec<Rope>,
}

impl<'a> Loader<'a> {
    pub fn new(keys: Keys<'a>, width: usize, epsilon: f32, context: Option<usize>, dispatch: &'a mut Dispatch) -> Self {
        Self {
            keys,
            width,
            epsilon,
            has_layer_norms: false,
            context,
            dispatch,
            used: HashSet::new(),
            ropes: Vec::new(),
        }
    }

    /// Takes a tensor of any shape.
    pub fn any_tensor(&mut self, name: &str) -> Result<&'a Tensor> {
        let tensor = self.keys.tensor(name)?;
        self.used.insert(tensor.name());
        Ok(tensor)
    }

    /// Accepts a tensor that the computation does not need, if it is there.
    pub fn skip(&mut self, name: &str) {
        self.used.extend(self.keys.optional_tensor(name).map(Tensor::name));
    }

    pub fn tensor(&mut self, name: &str, dims: &[usize]) -> Result<&'a Tensor> {
        let tensor = self.any_tensor(name)?;
        let dim = |dims: &[usize], index: usize| dims.get(index).copied().unwrap_or(1);
        if (0..4).any(|index| dim(tensor.dims(), index) != dim(dims, index)) {
            let (name, found) = (tensor.name(), tensor.dims());
            return Err(self
                .keys
                .bad(format_args!("{name} has the shape {found:?}, and the metadata calls for {dims:?}")));
        }
        Ok(tensor)
    }

    pub fn values(&mut self, name: &str, dims: &[usize]) -> Result<Vec<f32>> {
        let tensor = self.tensor(name, dims)?;
        let (mut bytes, mut values) = (vec![0; tensor.bytes().len()], vec![0.0; dims.iter().product()]);
        tensor.read_at(0, &mut bytes)?;
        dequantize(tensor.ty(), &bytes, &mut values);
        if values.iter().any(|value| value.is_nan()) {
            return Err(self.keys.bad(format_args!("{} holds NaN", tensor.name())));
        }
        Ok(values)
    }

    pub fn optional_values(&mut self, name: &str, len: usize) -> Result<Option<Vec<f32>>> {
        self.keys.has_tensor(name).then(|| self.values(name, &[len])).transpose()
    }

    pub fn norm(&mut self, name: &str, len: usize) -> Result<Norm> {
        let shift = self.has_layer_norms.then(|| self.values(&format!("{name}.bias"), &[len])).transpose()?;
        Ok(Norm { weights: self.values(name, &[len])?, epsilon: self.epsilon, shift })
    }

    /// A matrix that adds its bias, if the file has one.
    pub fn linear(&mut self, name: &str, dims: &[usize]) -> Result<Matrix> {
        self.linear_part(name, dims, 0..dims[1])
    }

    pub fn linear_part(&mut self, name: &str, dims: &[usize], rows: RowRange) -> Result<Matrix> {
        let (mut matrix, bias) = (self.matrix_part(name, dims, rows)?, format!("{name}.bias"));
        if self.keys.has_tensor(&bias) {
            matrix.set_bias(&self.values(&bias, &dims[1..])?);
        }
        Ok(matrix)
    }

    /// `dims` is the depth, the rows, and the experts if there are any.
    pub fn matrix(&mut self, name: &str, dims: &[usize]) -> Result<Matrix> {
        self.matrix_part(name, dims, 0..dims[1])
    }

    pub fn matrix_part(&mut self, name: &str, dims: &[usize], rows: RowRange) -> Result<Matrix> {
        let tensor = self.tensor(name, dims)?;
        let (mut matrix, scale) = (self.matrix_of(tensor.clone(), rows)?, format!("{name}.scale"));
        // NVFP4's blocks are scaled once more, by tensor or by expert. A device might round activations by the second.
        self.skip(&format!("{name}.input_scale"));
        if self.keys.has_tensor(&scale) && !SCALES_OF_ROUTERS.contains(&scale.as_str()) {
            matrix.set_scales(self.values(&scale, &[matrix.experts()])?);
        }
        Ok(matrix)
    }

    /// A matrix of a tensor that has been made from one of the file's.
    pub fn matrix_of(&mut self, tensor: Tensor, rows: RowRange) -> Result<Matrix> {
        let (name, depth) = (tensor.name(), tensor.dims()[0]);
        if !depth.is_multiple_of(BLOCK) {
            return Err(Error::Unsupported(format!("{name} has rows of {depth} values, not a multiple of {BLOCK}")));
        }
        Ok(Matrix::new(tensor, rows, self.dispatch))
    }

    /// The index of a rope among the network's, which layers share where they can, and its width.
    pub fn rope(&mut self, spec: Option<RopeSpec>) -> Result<(usize, usize)> {
        let rope = match spec {
            None => Rope::still(),
            Some(spec) => Rope::new(spec, &self.for_model(|loader| loader.rope_divisors(spec))?),
        };
        let (index, width) = (self.ropes.iter().position(|known| *known == rope), rope.width());
        let index = index.unwrap_or_else(|| {
            self.ropes.push(rope);
            self.ropes.len() - 1
        });
        Ok((index, width))
    }

    pub fn rope_at(&self, index: usize) -> &Rope {
        &self.ropes[index]
    }

    /// Loads tensors that belong to the whole model, and not to the layer that is being loaded.
    pub fn for_model<T>(&mut self, load: impl FnOnce(&mut Self) -> T) -> T {
        let layer = self.keys;
        self.keys = layer.of_model();
        let loaded = load(self);
        self.keys = layer;
        loaded
    }

    fn rope_divisors(&mut self, spec: RopeSpec) -> Result<Vec<f32>> {
        let pairs = spec.width / 2;
        let divisors = match spec.divisors {
            Divisors::None => Ok(None),
            Divisors::Optional => self.optional_values(ROPE_DIVISORS, pairs),
            // A context that free memory has settled does not count, or the logits would differ between machines.
            Divisors::ByContext { original } => {
                SHORT_AND_LONG_DIVISORS.into_iter().for_each(|name| self.skip(name));
                let is_long = self.context.is_none_or(|asked| asked > original);
                self.values(SHORT_AND_LONG_DIVISORS[usize::from(is_long)], &[pairs]).map(Some)
            }
        };
        Ok(divisors?.unwrap_or_default())
    }

    /// Returns the ropes. A tensor that nothing took would have changed the result, unless `is_for_another` says so
    /// of its block.
    pub fn finish(mut self, is_for_another: impl Fn(Option<usize>) -> bool) -> Result<Vec<Rope>> {
        self.skip(ROPE_DIVISORS);
        let block = |name: &str| name.strip_prefix("blk.")?.split('.').next()?.parse::<usize>().ok();
        let names = self.keys.file.tensors().iter().map(Tensor::name);
        let left: Vec<&str> = names.filter(|name| !self.used.contains(name) && !is_for_another(block(name))).collect();
        if left.is_empty() {
            return Ok(self.ropes);
        }
        Err(Error::Unsupported(format!(
            "{} has {} tensors that are no part of the {} model that its metadata describes, such as {}",
            self.keys.file.path().display(),
            left.len(),
            self.keys.architecture,
            left[..left.len().min(4)].join(", ")
        )))
    }
}
