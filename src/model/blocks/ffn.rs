//! The feed-forward network: one, or a stack of experts.

use super::{Body, Output, Site};
use crate::Result;
use crate::cpu::{Activation, Activations, Cpu, Forms, Matrix};
use crate::model::keys::Keys;
use crate::model::lending::{Declined, Lending, LentBody};
use crate::model::loader::Loader;
use crate::model::pass::Pass;
use crate::offload::{abi, sublayers};

pub struct FfnSpec {
    /// Its tensors are `ffn_gate`, `ffn_up` and `ffn_down`, each followed by this.
    pub suffix: &'static str,
    /// The hidden width, where the file's keys give it. The tensors always do.
    pub hidden: Option<usize>,
    pub activation: Activation,
    /// If not, there is no `ffn_gate`, and the activation is of `ffn_up`.
    pub gated: bool,
}

impl FfnSpec {
    fn read(keys: Keys<'_>, suffix: &'static str, width_key: &str, activation: Activation) -> Result<Self> {
        Ok(Self { suffix, hidden: keys.optional_size(width_key)?, activation, gated: true })
    }

    /// A layer's only FFN.
    pub fn dense(keys: Keys<'_>, activation: Activation) -> Result<Self> {
        Self::read(keys, "", "feed_forward_length", activation)
    }

    /// The expert that every token takes.
    pub fn shared(keys: Keys<'_>, activation: Activation) -> Result<Self> {
        Self::read(keys, "_shexp", "expert_shared_feed_forward_length", activation)
    }

    /// The experts that a router chooses among.
    pub fn routed(keys: Keys<'_>, activation: Activation) -> Result<Self> {
        Self::read(keys, "_exps", "expert_feed_forward_length", activation)
    }

    /// `width` is that of its input and its output.
    pub(super) fn load(self, loader: &mut Loader<'_>, width: usize, experts: usize) -> Result<Ffn> {
        let Self { suffix, hidden, activation, gated } = self;
        let name = |part: &str| format!("ffn_{part}{suffix}");
        let stored = loader.any_tensor(&name("down"))?.dims()[0];
        let hidden = hidden.unwrap_or(stored);
        let down = loader.linear(&name("down"), &[hidden, width, experts])?;
        if !gated {
            return Ok(Ffn {
                gate: None,
                up: loader.linear(&name("up"), &[width, hidden, experts])?,
                down,
                activation,
            });
        }
        // Phi-3 has both halves under the name of the second.
        let holds_both = |name: &String| {
            loader.keys.optional_tensor(name).is_some_and(|tensor| tensor.dims().get(1) == Some(&(2 * hidden)))
        };
        let [gate, up] = match [name("gate_up"), name("up")].into_iter().find(holds_both) {
            Some(fused) => [0..hidden, hidden..2 * hidden]
                .map(|rows| loader.linear_part(&fused, &[width, 2 * hidden, experts], rows)),
            None => ["gate", "up"].map(|part| loader.linear(&name(part), &[width, hidden, experts])),
        };
        Ok(Ffn { gate: Some(gate?), up: up?, down, activation })
    }
}

pub struct Ffn {
    gate: Option<Matrix>,
    up: Matrix,
    pub down: Matrix,
    activation: Activation,
}

impl Ffn {
    /// The matrices that read the input.
    pub fn inputs(&self) -> impl DoubleEndedIterator<Item = &Matrix> {
        self.gate.iter().chain([&self.up])
    }

    /// Calls `work` with all the matrices, in the order of their use, without allocating.
    pub fn with_matrices(&self, work: impl FnOnce(&[&Matrix])) {
        match &self.gate {
            Some(gate) => work(&[gate, &self.up, &self.down]),
            None => work(&[&self.up, &self.down]),
        }
    }

    /// Fills `hidden`, which is the input of `down`.
    pub fn expand(&self, cpu: &mut Cpu, input: &Activations, hidden: &mut Activations) {
        cpu.gated(input, (self.gate.as_ref(), &self.up), self.activation, hidden, Matrix::forms([&self.down]));
    }

    pub fn describe<'a>(&'a self, lending: &mut Lending<'a>) -> Result<sublayers::Ffn, Declined> {
        let Self { gate, up, down, activation } = self;
        let activation = match activation {
            Activation::Silu => abi::SILU,
            Activation::Gelu => abi::GELU,
            Activation::Clamped => sublayers::CLAMPED,
            Activation::SquaredRelu => sublayers::SQUARED_RELU,
            Activation::Sigmoid | Activation::ExactGelu => return Err("a sigmoid or an exact GELU in their FFN"),
        };
        lending.extras.has_unusual_ffn |= gate.is_none() || ![abi::SILU, abi::GELU].contains(&activation);
        Ok(sublayers::Ffn {
            gate: lending.optional_matrix(gate.as_ref()),
            up: lending.matrix(up),
            down: lending.matrix(down),
            activation,
        })
    }
}

impl Body for Ffn {
    fn matrices(&self) -> Vec<&Matrix> {
        self.inputs().chain([&self.down]).collect()
    }

    fn matrices_mut(&mut self) -> Vec<&mut Matrix> {
        self.gate.iter_mut().chain([&mut self.up, &mut self.down]).collect()
    }

    fn input_forms(&self) -> Forms {
        Matrix::forms(self.inputs())
    }

    fn emit(&self, pass: &mut Pass<'_, '_>, _: Site<'_>) -> Output<'_> {
        pass.cpu.enter("ffn_gate_up");
        self.expand(pass.cpu, &pass.memory.input, &mut pass.memory.hidden);
        pass.cpu.enter("ffn_down");
        Output::Product(&self.down)
    }

    fn lend<'a>(&'a self, lending: &mut Lending<'a>) -> Result<LentBody, Declined> {
        let ffn = self.describe(lending)?;
        Ok(lending.body(sublayers::BODY_FFN, ffn))
    }
}
