//! Mamba-2: heads whose state decays, and takes in each token, by a step that the token chooses.

use super::recurrent::{LARGEST_HEAD, Mixer, Recurrent, convolution_part};
use crate::cpu::{Activation, Convolution, Cpu, Floats, Heads, Matrix, Recurrence, Rule, Write, exp, softplus};
use crate::model::keys::Keys;
use crate::model::lending::{Declined, Lending, LentBody};
use crate::model::loader::Loader;
use crate::model::pass::Memory;
use crate::{Error, Result};

#[derive(Clone, Copy)]
pub struct MambaSpec {
    pub heads: usize,
    /// The channels of all the heads together.
    pub inner: usize,
    /// Neighbouring heads form a group, which shares B and C and is normalised as one.
    pub groups: usize,
    /// The length of B and of C.
    pub state_size: usize,
    pub taps: usize,
}

impl MambaSpec {
    pub fn read(keys: Keys<'_>) -> Result<Self> {
        let (heads, inner) = (keys.size("ssm.time_step_rank")?, keys.size("ssm.inner_size")?);
        let (groups, state_size) = (keys.size("ssm.group_count")?, keys.size("ssm.state_size")?);
        let divides = inner.is_multiple_of(16 * heads) && heads.is_multiple_of(groups);
        if !divides || !state_size.is_multiple_of(8) || state_size > LARGEST_HEAD {
            return Err(Error::Unsupported(format!(
                "Mamba-2 layers need heads of a multiple of 16 channels, in equal groups, and a state size that is a \
                 multiple of 8 up to {LARGEST_HEAD}; this file has {inner} channels, {heads} heads, {groups} groups and \
                 a size of {state_size}"
            )));
        }
        Ok(Self { heads, inner, groups, state_size, taps: keys.size("ssm.conv_kernel")? })
    }

    pub(super) fn load(self, loader: &mut Loader<'_>) -> Result<Recurrent<Mamba>> {
        let Self { heads, inner, groups, state_size, taps } = self;
        // The channels are x, B and C. The one matrix makes the gates, those, and each head's step.
        let channels = inner + 2 * groups * state_size;
        let dims = [loader.width, inner + channels + heads];
        let [gates, inputs, steps] = [0..inner, inner..inner + channels, inner + channels..dims[1]]
            .map(|rows| loader.linear_part("ssm_in", &dims, rows));
        let mixer = Mamba {
            matrices: [gates?, inputs?, steps?],
            step_biases: loader.values("ssm_dt.bias", &[heads])?,
            decay_rates: loader.values("ssm_a", &[1, heads])?,
            norm_weights: loader.values("ssm_norm", &[inner / groups, groups])?,
            group_len: inner / groups,
            epsilon: loader.epsilon,
        };
        let plain = loader.convolution("ssm_conv1d", taps, channels, convolution_part(channels))?;
        let convolution =
            Convolution { silu: true, bias: loader.optional_values("ssm_conv1d.bias", channels)?, ..plain };
        let heads = Heads {
            count: heads,
            key_size: state_size,
            value_size: inner / heads,
            starts: [inner + groups * state_size, inner, 0],
            key_heads: groups,
            adjacent: true,
            rule: Rule::Scan { skips: loader.values("ssm_d", &[1, heads])? },
        };
        let output = loader.linear("ssm_out", &[inner, loader.width])?;
        Ok(Recurrent { recurrence: Recurrence { convolution, heads: Some(heads) }, output, mixer })
    }
}

pub struct Mamba {
    /// For the gates, the channels and the steps.
    matrices: [Matrix; 3],
    /// For each head, Δ = softplus(step + `step_biases`), and γ = exp(`decay_rates` * Δ).
    step_biases: Vec<f32>,
    decay_rates: Vec<f32>,
    norm_weights: Vec<f32>,
    group_len: usize,
    epsilon: f32,
}

impl Mixer for Mamba {
    const ROLES: [&'static str; 3] = ["ssm_in", "state_scan", "ssm_out"];

    fn inputs(&self) -> impl Iterator<Item = &Matrix> {
        self.matrices.iter()
    }

    fn inputs_mut(&mut self) -> impl Iterator<Item = &mut Matrix> {
        self.matrices.iter_mut()
    }

    fn project(&self, cpu: &mut Cpu, memory: &mut Memory) {
        let Memory { input, wide, branch, narrow: [decays, steps], .. } = memory;
        let ([gates, channels, step], heads) = (self.matrices.each_ref().map(Some), self.decay_rates.len());
        cpu.project(input, Write::Replace, [(gates, branch), (channels, wide), (step, steps)]);
        cpu.map_rows(steps, heads, |_, steps| {
            steps.iter_mut().zip(&self.step_biases).for_each(|(step, bias)| *step = softplus(*step + bias));
        });
        cpu.map_rows(decays.resized(steps.len()), heads, |row, decays| {
            for ((decay, rate), step) in decays.iter_mut().zip(&self.decay_rates).zip(&steps[row * heads..]) {
                *decay = exp(rate * step);
            }
        });
    }

    fn finish(&self, floats: Floats, result: &mut [f32], gates: &[f32]) {
        floats.gate(Activation::Silu, result, gates);
        for (group, weights) in result.chunks_exact_mut(self.group_len).zip(self.norm_weights.chunks(self.group_len)) {
            floats.rms_norm(group, Some(weights), self.epsilon);
        }
    }

    fn lend<'a>(_: &'a Recurrent<Self>, _: &mut Lending<'a>) -> Result<LentBody, Declined> {
        Err("Mamba-2 layers")
    }
}
