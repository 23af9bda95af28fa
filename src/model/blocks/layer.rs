//! A layer: a mixer across positions, then a feed-forward part, each added to the residual.

use super::attention::Attention;
use super::delta::Delta;
use super::experts::Experts;
use super::ffn::Ffn;
use super::per_layer::PerLayerInput;
use super::rope::Rope;
use crate::Result;
use crate::cpu::{Activations, Buffer, Cpu, Matrix, Write, sigmoid};
use crate::model::loader::{Loader, Norm};
use crate::model::pass::{Memory, Pass};

// A network has a few dozen of these, so their size does not matter.
#[allow(clippy::large_enum_variant)]
pub enum Mixer {
    Attention(Attention),
    Delta(Delta),
}

pub struct Layer {
    pub index: usize,
    pub mixer_norm: Norm,
    pub mixer: Mixer,
    pub mixer_post_norm: Option<Norm>,
    pub ffn_norm: Norm,
    /// The only FFN, or the one that every token takes beside its experts.
    pub dense: Option<Ffn>,
    /// One row, whose sigmoid weighs `dense` beside the experts.
    pub dense_gate: Option<Matrix>,
    pub experts: Option<Experts>,
    pub branch_norms: Option<BranchNorms>,
    pub ffn_post_norm: Option<Norm>,
    pub per_layer_input: Option<PerLayerInput>,
    pub output_scale: Option<f32>,
}

/// Where a dense FFN and experts are normalised apart.
pub struct BranchNorms {
    router: Norm,
    experts_input: Norm,
    dense_output: Norm,
    experts_output: Norm,
}

/// Lists a layer's matrices, by `&` or by `&mut`, in the order in which a pass reads them.
macro_rules! matrices {
    ($layer:ident, $($borrow:tt)+) => {{
        let mut all = Vec::new();
        match $($borrow)+ $layer.mixer {
            Mixer::Attention(Attention { query, keys, output, .. }) => {
                all.push(query);
                if let Some(keys) = keys {
                    all.push($($borrow)+ keys.key);
                    all.extend($($borrow)+ keys.value);
                }
                all.push(output);
            }
            Mixer::Delta(Delta { qkv, gate, alpha, beta, output, .. }) => all.extend([qkv, gate, alpha, beta, output]),
        }
        if let Some(Experts { router, ffn: Ffn { gate, up, down, .. }, .. }) = $($borrow)+ $layer.experts {
            all.extend([router, gate, up, down]);
        }
        all.extend($($borrow)+ $layer.dense_gate);
        if let Some(Ffn { gate, up, down, .. }) = $($borrow)+ $layer.dense {
            all.extend([gate, up, down]);
        }
        if let Some(PerLayerInput { gate, projection, .. }) = $($borrow)+ $layer.per_layer_input {
            all.extend([gate, projection]);
        }
        all
    }};
}

impl Layer {
    /// Loads the layer that follows `earlier`. With `shares_cache`, it has no keys or values of its own.
    pub fn load(loader: &mut Loader<'_>, earlier: &[Self], shares_cache: bool, ropes: &mut Vec<Rope>) -> Result<Self> {
        let (index, architecture, width) = (earlier.len(), loader.architecture, loader.width);
        loader.layer = Some(index);
        let mixer_norm = loader.norm("attn_norm", width)?;
        let interval = loader.optional_size("full_attention_interval")?.unwrap_or(4);
        let recurrent =
            loader.for_layer("attention.recurrent_layers")?.unwrap_or(!(index + 1).is_multiple_of(interval));
        let mixer = if architecture.hybrid && recurrent {
            Mixer::Delta(Delta::load(loader)?)
        } else {
            let owners = shares_cache.then(|| earlier.iter().filter_map(Self::attention));
            Mixer::Attention(Attention::load(loader, index, ropes, owners)?)
        };

        let experts = loader.has("ffn_gate_inp").then(|| Experts::load(loader)).transpose()?;
        let shared = experts.is_some() && loader.has("ffn_gate_inp_shexp");
        let dense = match (shared, experts.is_none() || architecture.post_norms) {
            (true, _) => Some(Ffn::load(loader, "_shexp", "expert_shared_feed_forward_length", 1)?),
            (false, true) => Some(Ffn::load(loader, "", "feed_forward_length", 1)?),
            (false, false) => None,
        };
        let mut post_norm = |name| architecture.post_norms.then(|| loader.norm(name, width)).transpose();
        let layer = Self {
            index,
            mixer_norm,
            mixer,
            mixer_post_norm: post_norm("post_attention_norm")?,
            ffn_post_norm: post_norm("post_ffw_norm")?,
            ffn_norm: loader.norm(architecture.ffn_norm, width)?,
            dense,
            dense_gate: shared.then(|| loader.matrix("ffn_gate_inp_shexp", &[width, 1])).transpose()?,
            branch_norms: (experts.is_some() && architecture.post_norms)
                .then(|| BranchNorms::load(loader))
                .transpose()?,
            experts,
            per_layer_input: PerLayerInput::load(loader)?,
            output_scale: loader.optional_values("layer_output_scale", 1)?.map(|scale| scale[0]),
        };
        loader.layer = None;
        Ok(layer)
    }

    pub fn attention(&self) -> Option<&Attention> {
        match &self.mixer {
            Mixer::Attention(attention) => Some(attention),
            Mixer::Delta(_) => None,
        }
    }

    /// Whether the layer keeps anything for later positions.
    pub fn has_state(&self) -> bool {
        self.attention().is_none_or(|attention| attention.keys.is_some())
    }

    pub fn matrices(&self) -> Vec<&Matrix> {
        matrices!(self, &)
    }

    pub fn matrices_mut(&mut self) -> Vec<&mut Matrix> {
        matrices!(self, &mut)
    }

    /// With `last_state`, no later layer keeps anything, so tokens whose logits are not wanted stop once this
    /// layer's state has them.
    pub fn forward(&self, pass: &mut Pass<'_, '_>, last_state: bool) -> Result<()> {
        let output = match &self.mixer {
            Mixer::Attention(attention) => {
                normalize(pass.cpu, pass.memory, &self.mixer_norm, attention.inputs().into_iter().flatten());
                attention.absorb(pass)?;
                if last_state {
                    pass.keep_wanted_rows();
                }
                if pass.batch.rows() == 0 {
                    return Ok(());
                }
                attention.emit(pass);
                &attention.output
            }
            Mixer::Delta(delta) => {
                normalize(pass.cpu, pass.memory, &self.mixer_norm, delta.inputs());
                delta.mix(pass, self.index);
                &delta.output
            }
        };
        let (cpu, memory) = (&mut *pass.cpu, &mut *pass.memory);
        add_product(
            cpu,
            &memory.input,
            output,
            self.mixer_post_norm.as_ref(),
            &mut memory.branch,
            &mut memory.residual,
        );
        self.feed_forward(cpu, memory);
        if let Some(per_layer) = &self.per_layer_input {
            per_layer.add(cpu, memory, self.index);
        }
        if let Some(scale) = self.output_scale {
            let floats = cpu.floats();
            cpu.map_rows(&mut memory.residual, output.rows(), |_, row| floats.scale(row, scale));
        }
        Ok(())
    }

    fn feed_forward(&self, cpu: &mut Cpu, memory: &mut Memory) {
        let norms = self.branch_norms.as_ref();
        if let Some(experts) = &self.experts {
            let (router, input) =
                norms.map_or((&self.ffn_norm, &self.ffn_norm), |own| (&own.router, &own.experts_input));
            experts.run(cpu, memory, router, input);
        }
        if let Some(dense) = &self.dense {
            normalize(cpu, memory, &self.ffn_norm, [&dense.gate, &dense.up].into_iter().chain(&self.dense_gate));
            cpu.enter("ffn_gate_up");
            cpu.project(&memory.input, Write::Replace, [(self.dense_gate.as_ref(), &mut memory.narrow[0])]);
            dense.expand(cpu, &memory.input, &mut memory.hidden);
            cpu.enter("ffn_down");
            let Memory { hidden, branch, residual, .. } = memory;
            match self.experts {
                Some(_) => cpu.project(hidden, Write::Replace, [(Some(&dense.down), branch)]),
                None => add_product(cpu, hidden, &dense.down, self.ffn_post_norm.as_ref(), branch, residual),
            }
        }
        if let Some(experts) = &self.experts {
            self.add_experts(cpu, memory, experts);
        }
    }

    /// Adds each token's experts, best first, and then the dense FFN's output, which is in `memory.branch`.
    fn add_experts(&self, cpu: &mut Cpu, memory: &mut Memory, experts: &Experts) {
        let Memory { residual, branch, mixed, routing, narrow: [gates, _], .. } = memory;
        let (floats, width) = (cpu.floats(), experts.router.depth());
        cpu.enter("experts_sum");
        if let Some(norms) = &self.branch_norms {
            cpu.map_rows(branch, width, |_, row| norms.dense_output.apply(floats, row));
        }
        cpu.map_rows(mixed.resized(residual.len()), width, |token, sum| {
            sum.fill(0.0);
            experts.outputs(routing, token).for_each(|(output, weight)| floats.add_scaled(sum, output, weight));
            if let Some(norms) = &self.branch_norms {
                norms.experts_output.apply(floats, sum);
            }
            if self.dense.is_some() {
                let weight = if self.dense_gate.is_some() { sigmoid(gates[token]) } else { 1.0 };
                floats.add_scaled(sum, &branch[token * width..][..width], weight);
            }
        });
        add_rows(cpu, mixed, width, self.ffn_post_norm.as_ref(), residual);
    }
}

impl BranchNorms {
    fn load(loader: &mut Loader<'_>) -> Result<Self> {
        let width = loader.width;
        let mut router = loader.norm("ffn_gate_inp.scale", width)?;
        router.weights.iter_mut().for_each(|weight| *weight /= (width as f32).sqrt());
        Ok(Self {
            router,
            experts_input: loader.norm("pre_ffw_norm_2", width)?,
            dense_output: loader.norm("post_ffw_norm_1", width)?,
            experts_output: loader.norm("post_ffw_norm_2", width)?,
        })
    }
}

/// Makes `memory.input` the normalised residual, in the forms that its `readers` need.
pub fn normalize<'a>(cpu: &mut Cpu, memory: &mut Memory, norm: &Norm, readers: impl IntoIterator<Item = &'a Matrix>) {
    let (floats, width) = (cpu.floats(), norm.weights.len());
    cpu.enter("norm");
    memory.input.reset(width, memory.residual.len() / width, Matrix::forms(readers));
    cpu.fill(&mut memory.input, |token, out| norm.copy_row(floats, &memory.residual, token, out));
}

/// Adds a product to the residual. With a norm between them, it goes through `spare`.
pub fn add_product(
    cpu: &mut Cpu,
    input: &Activations,
    matrix: &Matrix,
    norm: Option<&Norm>,
    spare: &mut Buffer,
    residual: &mut Buffer,
) {
    if norm.is_some() {
        cpu.project(input, Write::Replace, [(Some(matrix), spare)]);
        add_rows(cpu, spare, matrix.rows(), norm, residual);
    } else {
        cpu.project(input, Write::Add, [(Some(matrix), residual)]);
    }
}

fn add_rows(cpu: &mut Cpu, rows: &mut [f32], width: usize, norm: Option<&Norm>, residual: &mut [f32]) {
    let floats = cpu.floats();
    if let Some(norm) = norm {
        cpu.map_rows(rows, width, |_, row| norm.apply(floats, row));
    }
    cpu.map_rows(residual, width, |token, sums| floats.add_scaled(sums, &rows[token * width..][..width], 1.0));
}
