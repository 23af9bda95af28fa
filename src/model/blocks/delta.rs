//! Gated DeltaNet: linear attention with a recurrent state.

use std::io::{self, Read};
use std::sync::Arc;

use super::{Body, Output, Site};
use crate::cpu::{
    Activation, DeltaInputs, DeltaShape, DeltaState, Forms, KvType, Matrix, Write, exp, sigmoid, softplus,
};
use crate::model::keys::Keys;
use crate::model::lending::{Declined, Lending, LentBody};
use crate::model::loader::{Loader, Norm};
use crate::model::pass::Pass;
use crate::model::state::{Access, Blanks, Rewind, State};
use crate::offload::{Pieces, abi, sublayers};
use crate::{Error, Result};

/// A sequence's state grows with the square of the head size, whatever the size of the file.
const LARGEST_HEAD: usize = 1024;

pub struct DeltaSpec {
    pub shape: DeltaShape,
}

impl DeltaSpec {
    pub fn read(keys: Keys<'_>) -> Result<Self> {
        let shape = DeltaShape {
            key_heads: keys.size("ssm.group_count")?,
            value_heads: keys.size("ssm.time_step_rank")?,
            size: keys.size("ssm.state_size")?,
            taps: keys.size("ssm.conv_kernel")?,
        };
        let DeltaShape { key_heads, value_heads, size, taps } = shape;
        if !size.is_multiple_of(16) || size > LARGEST_HEAD || taps < 2 || !value_heads.is_multiple_of(key_heads) {
            return Err(Error::Unsupported(format!(
                "delta layers need a head size that is a multiple of 16 up to {LARGEST_HEAD}, two taps or more, and \
                 value heads that are a multiple of the key heads; this file has {size}, {taps}, {value_heads} and \
                 {key_heads}"
            )));
        }
        Ok(Self { shape })
    }

    pub(super) fn load(self, loader: &mut Loader<'_>) -> Result<Delta> {
        let Self { shape } = self;
        let DeltaShape { value_heads, size, taps, .. } = shape;
        let (width, inner) = (loader.width, value_heads * size);
        let by_channel = loader.values("ssm_conv1d", &[taps, shape.channels()])?;
        let by_tap = |head: &[f32]| (0..taps * size).map(|at| head[at % size * taps + at / size]).collect::<Vec<_>>();
        Ok(Delta {
            shape,
            qkv: loader.matrix("attn_qkv", &[width, shape.channels()])?,
            gate: loader.matrix("attn_gate", &[width, inner])?,
            alpha: loader.matrix("ssm_alpha", &[width, value_heads])?,
            beta: loader.matrix("ssm_beta", &[width, value_heads])?,
            convolution: by_channel.chunks_exact(taps * size).flat_map(by_tap).collect(),
            decay_rates: loader.values("ssm_a", &[value_heads])?,
            decay_biases: loader.values("ssm_dt.bias", &[value_heads])?,
            norm: loader.norm("ssm_norm", size)?,
            output: loader.matrix("ssm_out", &[inner, width])?,
        })
    }
}

pub struct Delta {
    shape: DeltaShape,
    qkv: Matrix,
    gate: Matrix,
    alpha: Matrix,
    beta: Matrix,
    /// By head, tap and channel.
    convolution: Vec<f32>,
    /// For each value head, γ = exp(`decay_rates` * softplus(alpha + `decay_biases`)).
    decay_rates: Vec<f32>,
    decay_biases: Vec<f32>,
    norm: Norm,
    output: Matrix,
}

impl Delta {
    /// The matrices that read the sublayer's input.
    fn inputs(&self) -> [&Matrix; 4] {
        [&self.qkv, &self.gate, &self.alpha, &self.beta]
    }
}

impl Body for Delta {
    fn matrices(&self) -> Vec<&Matrix> {
        self.inputs().into_iter().chain([&self.output]).collect()
    }

    fn matrices_mut(&mut self) -> Vec<&mut Matrix> {
        vec![&mut self.qkv, &mut self.gate, &mut self.alpha, &mut self.beta, &mut self.output]
    }

    fn input_forms(&self) -> Forms {
        Matrix::forms(self.inputs())
    }

    /// Advances the states. The value heads are left in `memory.mixed`, and their gates in `memory.branch`.
    fn absorb(&self, pass: &mut Pass<'_, '_>, site: Site<'_>) -> Result<()> {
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
        let states = pass.batch.states_mut::<Recurrent>(site.sublayer).map(|(run, state)| (run, state.to_mut()));
        let inputs = DeltaInputs { channels: &mut memory.wide, decays, strengths };
        cpu.delta(self.shape, (&self.convolution, self.norm.epsilon), states, inputs, &mut memory.mixed);
        Ok(())
    }

    fn emit(&self, pass: &mut Pass<'_, '_>, _: Site<'_>) -> Output<'_> {
        let (cpu, memory) = (&mut *pass.cpu, &mut *pass.memory);
        let (floats, width) = (cpu.floats(), self.output.depth());
        cpu.enter("ssm_out");
        cpu.fill(memory.hidden.reset(width, pass.batch.rows(), Matrix::forms([&self.output])), |row, out| {
            out.copy_from_slice(&memory.mixed[row * width..][..width]);
            out.chunks_exact_mut(self.shape.size).for_each(|head| self.norm.apply(floats, head));
            floats.gate(Activation::Silu, out, &memory.branch[row * width..][..width]);
        });
        Output::Product(&self.output)
    }

    fn lend<'a>(&'a self, lending: &mut Lending<'a>) -> Result<LentBody, Declined> {
        let Self { shape, qkv, gate, alpha, beta, convolution, decay_rates, decay_biases, norm, output } = self;
        let DeltaShape { key_heads, value_heads, size, taps } = *shape;
        let delta = abi::Delta {
            qkv: lending.matrix(qkv),
            gate: lending.matrix(gate),
            alpha: lending.matrix(alpha),
            beta: lending.matrix(beta),
            output: lending.matrix(output),
            convolution: lending.floats(Some(convolution)),
            decay_rates: lending.floats(Some(decay_rates)),
            decay_biases: lending.floats(Some(decay_biases)),
            norm: lending.norm(Some(norm)),
            key_heads: key_heads as u32,
            value_heads: value_heads as u32,
            head_size: size as u32,
            taps: taps as u32,
        };
        Ok(lending.body(sublayers::BODY_DELTA, delta))
    }

    fn rewind(&self) -> Option<Rewind> {
        Some(Rewind::Never)
    }

    fn empty_state(&self, blanks: &mut Blanks) -> Option<Box<dyn State>> {
        Some(Box::new(Recurrent(blanks.zeros(self.shape.state_len()))))
    }

    fn state_bytes(&self, _tokens: usize, _batch: usize, _: KvType) -> u64 {
        (self.shape.state_len() * size_of::<f32>()) as u64
    }
}

/// A state of a fixed size, which each token overwrites. Its stored form is its floats.
struct Recurrent(Arc<DeltaState>);

impl Recurrent {
    /// Copies the state first if a fork shares it.
    fn to_mut(&mut self) -> &mut DeltaState {
        Arc::make_mut(&mut self.0)
    }
}

impl State for Recurrent {
    fn fork(&self) -> Box<dyn State> {
        Box::new(Self(Arc::clone(&self.0)))
    }

    fn can_go_back(&self, _len: usize) -> bool {
        false
    }

    fn go_back(&mut self, _len: usize) {
        unreachable!("a recurrent state cannot go back");
    }

    fn bytes_held(&self, _tokens: usize, is_unseen: &mut dyn FnMut(usize) -> bool) -> usize {
        if is_unseen(Arc::as_ptr(&self.0).addr()) { size_of_val::<[f32]>(&self.0) } else { 0 }
    }

    fn pieces(&mut self, _: Access) -> Result<Pieces<'_>> {
        // SAFETY: the one piece is the floats, which have just been made this state's alone.
        Ok(unsafe { Pieces::new(0, [self.to_mut().as_mut_ptr().cast()]) })
    }

    fn store(&self, put: &mut dyn FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        put(bytemuck::cast_slice(&self.0[..]))
    }

    fn restore(&mut self, _tokens: usize, source: &mut dyn Read) -> io::Result<()> {
        source.read_exact(bytemuck::cast_slice_mut(&mut self.to_mut()[..]))
    }
}
