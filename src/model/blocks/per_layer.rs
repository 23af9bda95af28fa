//! Gemma's per-layer embeddings: a small extra input for each layer, from the token and from its main embedding.

use super::{Body, Output, Site};
use crate::Result;
use crate::cpu::{Activation, Cpu, Forms, Matrix, Write};
use crate::model::lending::{Declined, Lending, LentBody};
use crate::model::loader::{Loader, Norm, Table};
use crate::model::pass::{Memory, Pass};
use crate::offload::sublayers;

/// What makes all the layers' inputs, before the first layer.
pub struct PerLayerEmbedding {
    pub table: Table,
    pub projection: Matrix,
    norm: Norm,
}

impl PerLayerEmbedding {
    pub fn load(loader: &mut Loader<'_>, size: usize, layers: usize, vocabulary: usize) -> Result<Self> {
        Ok(Self {
            table: Table(loader.tensor("per_layer_token_embd", &[layers * size, vocabulary])?.clone()),
            projection: loader.matrix("per_layer_model_proj", &[loader.width, layers * size])?,
            norm: loader.norm("per_layer_proj_norm", size)?,
        })
    }

    /// Mixes the table's rows, which are in `memory.per_layer`, with a projection of the embeddings.
    pub fn mix(&self, cpu: &mut Cpu, memory: &mut Memory) {
        memory.set_input(cpu, None, Matrix::forms([&self.projection]));
        let Memory { width, input, branch, per_layer, .. } = memory;
        let (floats, size) = (cpu.floats(), self.norm.weights.len());
        cpu.enter("embedding");
        cpu.project(input, Write::Replace, [(Some(&self.projection), branch)]);
        cpu.map_rows(branch, size, |index, projected| {
            floats.scale(projected, 1.0 / (*width as f32).sqrt());
            self.norm.apply(floats, projected);
            floats.add_scaled(projected, &per_layer[index * size..][..size], (size as f32).sqrt());
            floats.scale(projected, std::f32::consts::FRAC_1_SQRT_2);
        });
        per_layer.copy_from_slice(branch);
    }
}

pub struct PerLayerInputSpec {
    pub size: usize,
    /// Which of a token's inputs it takes.
    pub layer: usize,
}

impl PerLayerInputSpec {
    pub(super) fn load(self, loader: &mut Loader<'_>) -> Result<PerLayerInput> {
        let Self { size, layer } = self;
        Ok(PerLayerInput {
            layer,
            gate: loader.matrix("inp_gate", &[loader.width, size])?,
            projection: loader.matrix("proj", &[size, loader.width])?,
        })
    }
}

/// How one layer takes its input in: gated by the residual, and projected to its width.
pub struct PerLayerInput {
    layer: usize,
    gate: Matrix,
    projection: Matrix,
}

impl Body for PerLayerInput {
    fn matrices(&self) -> Vec<&Matrix> {
        vec![&self.gate, &self.projection]
    }

    fn matrices_mut(&mut self) -> Vec<&mut Matrix> {
        vec![&mut self.gate, &mut self.projection]
    }

    fn input_forms(&self) -> Forms {
        Matrix::forms([&self.gate])
    }

    fn emit(&self, pass: &mut Pass<'_, '_>, _: Site<'_>) -> Output<'_> {
        let (cpu, tokens) = (&mut *pass.cpu, pass.batch.rows());
        let Memory { input, hidden, narrow: [gates, _], per_layer, .. } = &mut *pass.memory;
        let (floats, size) = (cpu.floats(), self.gate.rows());
        cpu.enter("per_layer_input");
        cpu.project(input, Write::Replace, [(Some(&self.gate), gates)]);
        cpu.fill(hidden.reset(size, tokens, Matrix::forms([&self.projection])), |token, out| {
            out.copy_from_slice(&per_layer[token * (per_layer.len() / tokens) + self.layer * size..][..size]);
            floats.gate(Activation::Gelu, out, &gates[token * size..][..size]);
        });
        Output::Product(&self.projection)
    }

    fn lend<'a>(&'a self, lending: &mut Lending<'a>) -> Result<LentBody, Declined> {
        let Self { layer, gate, projection } = self;
        let (first, row_length) = ((layer * gate.rows()) as u32, lending.layer_inputs as u32);
        let (gate, projection) = (lending.matrix(gate), lending.matrix(projection));
        Ok(lending.body(sublayers::BODY_LAYER_INPUT, sublayers::LayerInput { gate, projection, first, row_length }))
    }
}
