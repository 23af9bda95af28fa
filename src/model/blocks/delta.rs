//! Gated DeltaNet: linear attention with a recurrent state.

use crate::cpu::{Activation, DeltaInputs, DeltaShape, Matrix, Write, exp, sigmoid, softplus};
use crate::model::loader::{Loader, Norm};
use crate::model::pass::Pass;
use crate::{Error, Result};

/// A sequence's state grows with the square of the head size, whatever the size of the file.
const LARGEST_HEAD: usize = 1024;

pub struct Delta {
    pub shape: DeltaShape,
    pub qkv: Matrix,
    pub gate: Matrix,
    pub alpha: Matrix,
    pub beta: Matrix,
    /// The convolution's weights, by head, tap and channel.
    pub taps: Vec<f32>,
    /// For each value head, γ = exp(`decay_rates` * softplus(alpha + `decay_biases`)).
    pub decay_rates: Vec<f32>,
    pub decay_biases: Vec<f32>,
    pub norm: Norm,
    pub output: Matrix,
}

impl Delta {
    pub fn load(loader: &mut Loader<'_>) -> Result<Self> {
        let shape = DeltaShape {
            key_heads: loader.size("ssm.group_count")?,
            value_heads: loader.size("ssm.time_step_rank")?,
            size: loader.size("ssm.state_size")?,
            taps: loader.size("ssm.conv_kernel")?,
        };
        let DeltaShape { key_heads, value_heads, size, taps } = shape;
        if !size.is_multiple_of(16) || size > LARGEST_HEAD || taps < 2 || !value_heads.is_multiple_of(key_heads) {
            return Err(Error::Unsupported(format!(
                "delta layers need a head size that is a multiple of 16 up to {LARGEST_HEAD}, two taps or more, and \
                 value heads that are a multiple of the key heads; this file has {size}, {taps}, {value_heads} and \
                 {key_heads}"
            )));
        }
        let (width, inner) = (loader.width, value_heads * size);
        let by_channel = loader.values("ssm_conv1d", &[taps, shape.channels()])?;
        let by_tap = |head: &[f32]| (0..taps * size).map(|at| head[at % size * taps + at / size]).collect::<Vec<_>>();
        Ok(Self {
            shape,
            qkv: loader.matrix("attn_qkv", &[width, shape.channels()])?,
            gate: loader.matrix("attn_gate", &[width, inner])?,
            alpha: loader.matrix("ssm_alpha", &[width, value_heads])?,
            beta: loader.matrix("ssm_beta", &[width, value_heads])?,
            taps: by_channel.chunks_exact(taps * size).flat_map(by_tap).collect(),
            decay_rates: loader.values("ssm_a", &[value_heads])?,
            decay_biases: loader.values("ssm_dt.bias", &[value_heads])?,
            norm: loader.norm("ssm_norm", size)?,
            output: loader.matrix("ssm_out", &[inner, width])?,
        })
    }

    /// The matrices that read the layer's input.
    pub fn inputs(&self) -> [&Matrix; 4] {
        [&self.qkv, &self.gate, &self.alpha, &self.beta]
    }

    /// Advances the states by `pass.input`, and leaves the output matrix's input in its place.
    pub fn mix(&self, pass: &mut Pass<'_, '_>, layer: usize) {
        let (cpu, memory) = (&mut *pass.cpu, &mut *pass.memory);
        let [qkv, gate, alpha, beta] = self.inputs().map(Some);
        let ([decays, strengths], gates) = (&mut memory.narrow, &mut memory.branch);
        cpu.enter("ssm_in");
        let products = [(qkv, &mut memory.wide), (gate, gates), (alpha, decays), (beta, strengths)];
        cpu.project(&memory.input, Write::Replace, products);

        cpu.enter("delta_rule");
        cpu.map_rows(decays, self.shape.value_heads, |_, decays| {
            for ((decay, rate), bias) in decays.iter_mut().zip(&self.decay_rates).zip(&self.decay_biases) {
                *decay = exp(rate * softplus(*decay + bias));
            }
        });
        cpu.map_rows(strengths, 1, |_, strength| strength[0] = sigmoid(strength[0]));
        let states = pass.batch.states_mut(layer).map(|(run, state)| (run, state.recurrent_mut()));
        let inputs = DeltaInputs { channels: &mut memory.wide, decays, strengths };
        cpu.delta(self.shape, (&self.taps, self.norm.epsilon), states, inputs, &mut memory.mixed);

        let (floats, width) = (cpu.floats(), self.output.depth());
        cpu.enter("ssm_out");
        cpu.fill(memory.input.reset(width, pass.batch.rows(), Matrix::forms([&self.output])), |row, out| {
            out.copy_from_slice(&memory.mixed[row * width..][..width]);
            out.chunks_exact_mut(self.shape.size).for_each(|head| self.norm.apply(floats, head));
            floats.gate(Activation::Silu, out, &memory.branch[row * width..][..width]);
        });
    }
}
