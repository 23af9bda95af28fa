//! Gemma's per-layer embeddings: a small extra input for each layer, from the token and from its main embedding.

use crate::Result;
use crate::cpu::{Activation, Cpu, Matrix, Write};
use crate::model::loader::{Loader, Norm, Table};
use crate::model::pass::Memory;

pub struct PerLayerEmbedding {
    pub table: Table,
    pub projection: Matrix,
    pub norm: Norm,
}

/// How one layer takes its input in.
pub struct PerLayerInput {
    pub gate: Matrix,
    pub projection: Matrix,
    pub norm: Norm,
}

const SIZE_KEY: &str = "embedding_length_per_layer_input";

impl PerLayerEmbedding {
    pub fn load(loader: &mut Loader<'_>, layers: usize, vocabulary: usize) -> Result<Option<Self>> {
        let Some(size) = loader.optional_size(SIZE_KEY)? else { return Ok(None) };
        Ok(Some(Self {
            table: Table(loader.tensor("per_layer_token_embd", &[layers * size, vocabulary])?.clone()),
            projection: loader.matrix("per_layer_model_proj", &[loader.width, layers * size])?,
            norm: loader.norm("per_layer_proj_norm", size)?,
        }))
    }

    /// Mixes the table's rows, which are in `memory.per_layer`, with a projection of the embeddings.
    pub fn mix(&self, cpu: &mut Cpu, memory: &mut Memory) {
        let Memory { residual, input, branch, per_layer, .. } = memory;
        let (floats, width, size) = (cpu.floats(), self.projection.depth(), self.norm.weights.len());
        input.reset(width, residual.len() / width, Matrix::forms([&self.projection]));
        cpu.fill(input, |token, out| out.copy_from_slice(&residual[token * width..][..width]));
        cpu.project(input, Write::Replace, [(Some(&self.projection), branch)]);
        cpu.map_rows(branch, size, |index, projected| {
            floats.scale(projected, 1.0 / (width as f32).sqrt());
            self.norm.apply(floats, projected);
            floats.add_scaled(projected, &per_layer[index * size..][..size], (size as f32).sqrt());
            floats.scale(projected, std::f32::consts::FRAC_1_SQRT_2);
        });
        per_layer.copy_from_slice(branch);
    }
}

impl PerLayerInput {
    pub fn load(loader: &mut Loader<'_>) -> Result<Option<Self>> {
        let Some(size) = loader.optional_size(SIZE_KEY)? else { return Ok(None) };
        Ok(Some(Self {
            gate: loader.matrix("inp_gate", &[loader.width, size])?,
            projection: loader.matrix("proj", &[size, loader.width])?,
            norm: loader.norm("post_norm", loader.width)?,
        }))
    }

    pub fn add(&self, cpu: &mut Cpu, memory: &mut Memory, layer: usize) {
        let Memory { residual, input, hidden, narrow: [gates, _], per_layer, branch, .. } = memory;
        let (floats, width, size) = (cpu.floats(), self.gate.depth(), self.gate.rows());
        let tokens = residual.len() / width;
        cpu.enter("per_layer_input");
        input.reset(width, tokens, Matrix::forms([&self.gate]));
        cpu.fill(input, |token, out| out.copy_from_slice(&residual[token * width..][..width]));
        cpu.project(input, Write::Replace, [(Some(&self.gate), gates)]);
        cpu.fill(hidden.reset(size, tokens, Matrix::forms([&self.projection])), |token, out| {
            out.copy_from_slice(&per_layer[token * (per_layer.len() / tokens) + layer * size..][..size]);
            floats.gate(Activation::Gelu, out, &gates[token * size..][..size]);
        });
        super::layer::add_product(cpu, hidden, &self.projection, Some(&self.norm), branch, residual);
    }
}
