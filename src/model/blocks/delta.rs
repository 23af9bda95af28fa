//! Gated DeltaNet: linear attention with a recurrent state.

use super::recurrent::{LARGEST_HEAD, Mixer, Recurrent};
use crate::cpu::{
    Activation, Buffer, Convolution, Cpu, Floats, Heads, Matrix, Recurrence, Rule, Write, exp, sigmoid, softplus,
};
use crate::model::keys::Keys;
use crate::model::lending::{Declined, Lending, LentBody};
use crate::model::loader::{Loader, Norm};
use crate::model::pass::Memory;
use crate::offload::{abi, sublayers};
use crate::{Error, Result};

#[derive(Clone, Copy)]
pub struct DeltaSpec {
    pub key_heads: usize,
    pub value_heads: usize,
    /// Of every head; a multiple of 16.
    pub size: usize,
    pub taps: usize,
    /// Whether the value heads that share a key head are neighbours. If not, head `h` uses key head `h % key_heads`.
    pub adjacent: bool,
    /// What the gates of the output pass through.
    pub output_gate: Activation,
}

impl DeltaSpec {
    pub fn read(keys: Keys<'_>) -> Result<Self> {
        let (key_heads, value_heads) = (keys.size("ssm.group_count")?, keys.size("ssm.time_step_rank")?);
        let (size, taps) = (keys.size("ssm.state_size")?, keys.size("ssm.conv_kernel")?);
        if !size.is_multiple_of(16) || size > LARGEST_HEAD || taps < 2 || !value_heads.is_multiple_of(key_heads) {
            return Err(Error::Unsupported(format!(
                "delta layers need a head size that is a multiple of 16 up to {LARGEST_HEAD}, two taps or more, and \
                 value heads that are a multiple of the key heads; this file has {size}, {taps}, {value_heads} and \
                 {key_heads}"
            )));
        }
        Ok(Self { key_heads, value_heads, size, taps, adjacent: false, output_gate: Activation::Silu })
    }

    pub(super) fn load(self, loader: &mut Loader<'_>) -> Result<Recurrent<Delta>> {
        let Self { key_heads, value_heads, size, taps, adjacent, output_gate: _ } = self;
        let (width, keys, inner) = (loader.width, key_heads * size, value_heads * size);
        let channels = 2 * keys + inner;
        let mut pair = |fused: &str, apart: [(&str, usize); 2]| -> Result<Pair> {
            if loader.keys.has_tensor(fused) {
                return loader.matrix(fused, &[width, apart[0].1 + apart[1].1]).map(|one| Pair::ByKeyHead(one.into()));
            }
            let [first, second] = apart.map(|(name, rows)| loader.matrix(name, &[width, rows]));
            Ok(Pair::Apart([first?, second?].into()))
        };
        let channels_and_gates = pair("ssm_in", [("attn_qkv", channels), ("attn_gate", inner)])?;
        let alpha_and_beta = pair("ssm_ba", [("ssm_alpha", value_heads), ("ssm_beta", value_heads)])?;
        let mixer = Delta {
            spec: self,
            channels_and_gates,
            alpha_and_beta,
            decay_rates: loader.values("ssm_a", &[value_heads])?,
            decay_biases: loader.values("ssm_dt.bias", &[value_heads])?,
            norm: loader.norm("ssm_norm", size)?,
        };
        let plain = loader.convolution("ssm_conv1d", taps, channels, size)?;
        let convolution = Convolution { silu: true, unit_length: (2 * key_heads, loader.epsilon), ..plain };
        let starts = [0, keys, 2 * keys];
        let heads = Heads {
            count: value_heads,
            key_size: size,
            value_size: size,
            starts,
            key_heads,
            adjacent,
            rule: Rule::Delta,
        };
        let output = loader.matrix("ssm_out", &[inner, width])?;
        Ok(Recurrent { recurrence: Recurrence { convolution, heads: Some(heads) }, output, mixer })
    }
}

/// Two products, which Qwen3-Next makes with one matrix.
enum Pair {
    Apart(Box<[Matrix; 2]>),
    /// It has all the rows that go with the first key head, then those of the second, and so on.
    ByKeyHead(Box<Matrix>),
}

impl Pair {
    fn matrices(&self) -> &[Matrix] {
        match self {
            Self::Apart(both) => &both[..],
            Self::ByKeyHead(one) => std::slice::from_ref(one),
        }
    }

    fn matrices_mut(&mut self) -> &mut [Matrix] {
        match self {
            Self::Apart(both) => &mut both[..],
            Self::ByKeyHead(one) => std::slice::from_mut(one),
        }
    }

    /// The products for [`Cpu::project`]. A fused one goes to `fused`.
    fn products<'a>(
        &'a self,
        apart: [&'a mut Buffer; 2],
        fused: &'a mut Buffer,
    ) -> [(Option<&'a Matrix>, &'a mut Buffer); 2] {
        let [first, second] = apart;
        match self {
            Self::Apart(both) => [(Some(&both[0]), first), (Some(&both[1]), second)],
            Self::ByKeyHead(one) => [(Some(one), fused), (None, second)],
        }
    }
}

pub struct Delta {
    spec: DeltaSpec,
    channels_and_gates: Pair,
    alpha_and_beta: Pair,
    /// For each value head, γ = exp(`decay_rates` * softplus(alpha + `decay_biases`)).
    decay_rates: Vec<f32>,
    decay_biases: Vec<f32>,
    norm: Norm,
}

impl Delta {
    /// Takes rows out of `fused`, where each key head has a `period` of values. For each of the `runs` (a start and a
    /// length within the period), a row of `out` gets that run of every key head.
    fn separate(&self, cpu: &mut Cpu, (fused, period): (&[f32], usize), runs: &[(usize, usize)], out: &mut Buffer) {
        let key_heads = self.spec.key_heads;
        let width = key_heads * runs.iter().map(|(_, len)| len).sum::<usize>();
        cpu.map_rows(out.resized(fused.len() / (key_heads * period) * width), width, |row, mut out| {
            for &(start, len) in runs {
                for head in fused[row * key_heads * period..].chunks_exact(period).take(key_heads) {
                    let filled;
                    (filled, out) = out.split_at_mut(len);
                    filled.copy_from_slice(&head[start..][..len]);
                }
            }
        });
    }
}

impl Mixer for Delta {
    const ROLES: [&'static str; 3] = ["ssm_in", "delta_rule", "ssm_out"];

    fn inputs(&self) -> impl Iterator<Item = &Matrix> {
        self.channels_and_gates.matrices().iter().chain(self.alpha_and_beta.matrices())
    }

    fn inputs_mut(&mut self) -> impl Iterator<Item = &mut Matrix> {
        self.channels_and_gates.matrices_mut().iter_mut().chain(self.alpha_and_beta.matrices_mut())
    }

    fn project(&self, cpu: &mut Cpu, memory: &mut Memory) {
        let Memory { input, wide, branch, narrow: [decays, strengths], mixed, spare, .. } = memory;
        let [channels, gates] = self.channels_and_gates.products([wide, branch], mixed);
        let [alphas, betas] = self.alpha_and_beta.products([decays, strengths], spare);
        cpu.project(input, Write::Replace, [channels, gates, alphas, betas]);

        let DeltaSpec { key_heads, value_heads, size, .. } = self.spec;
        let sharing = value_heads / key_heads;
        if let Pair::ByKeyHead(_) = self.channels_and_gates {
            let (values, fused) = (sharing * size, (&mixed[..], 2 * size + 2 * sharing * size));
            self.separate(cpu, fused, &[(0, size), (size, size), (2 * size, values)], wide);
            self.separate(cpu, fused, &[(2 * size + values, values)], branch);
        }
        if let Pair::ByKeyHead(_) = self.alpha_and_beta {
            self.separate(cpu, (spare, 2 * sharing), &[(0, sharing)], strengths);
            self.separate(cpu, (spare, 2 * sharing), &[(sharing, sharing)], decays);
        }
        cpu.map_rows(decays, value_heads, |_, decays| {
            for ((decay, rate), bias) in decays.iter_mut().zip(&self.decay_rates).zip(&self.decay_biases) {
                *decay = exp(rate * softplus(*decay + bias));
            }
        });
        cpu.map_rows(strengths, 1, |_, strength| strength[0] = sigmoid(strength[0]));
    }

    fn finish(&self, floats: Floats, result: &mut [f32], gates: &[f32]) {
        result.chunks_exact_mut(self.spec.size).for_each(|head| self.norm.apply(floats, head));
        floats.gate(self.spec.output_gate, result, gates);
    }

    fn lend<'a>(body: &'a Recurrent<Self>, lending: &mut Lending<'a>) -> Result<LentBody, Declined> {
        let Recurrent { recurrence, output, mixer } = body;
        let Self { spec, channels_and_gates, alpha_and_beta, decay_rates, decay_biases, norm } = mixer;
        let DeltaSpec { key_heads, value_heads, size, taps, adjacent, output_gate } = *spec;
        let ([qkv, gate], [alpha, beta], false) = (channels_and_gates.matrices(), alpha_and_beta.matrices(), adjacent)
        else {
            return Err("delta layers in Qwen3-Next's order");
        };
        if output_gate != Activation::Silu {
            return Err("delta layers with a sigmoid gate");
        }
        let delta = abi::Delta {
            qkv: lending.matrix(qkv),
            gate: lending.matrix(gate),
            alpha: lending.matrix(alpha),
            beta: lending.matrix(beta),
            output: lending.matrix(output),
            convolution: lending.floats(Some(&recurrence.convolution.taps)),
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
}
