//! The gated feed-forward network: one, or a stack of experts.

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
}

impl FfnSpec {
    /// A layer's only FFN.
    pub fn dense(keys: Keys<'_>, activation: Activation) -> Result<Self> {
        Ok(Self { suffix: "", hidden: keys.optional_size("feed_forward_length")?, activation })
    }

    /// The expert that every token takes.
    pub fn shared(keys: Keys<'_>, activation: Activation) -> Result<Self> {
        Ok(Self { suffix: "_shexp", hidden: keys.optional_size("expert_shared_feed_forward_length")?, activation })
    }

    /// The experts that a router chooses among.
    pub fn routed(keys: Keys<'_>, activation: Activation) -> Result<Self> {
        Ok(Self { suffix: "_exps", hidden: keys.optional_size("expert_feed_forward_length")?, activation })
    }

    pub(super) fn load(self, loader: &mut Loader<'_>, experts: usize) -> Result<Ffn> {
        let Self { suffix, hidden, activation } = self;
        let name = |part: &str| format!("ffn_{part}{suffix}");
        let stored = loader.any_tensor(&name("down"))?.dims()[0];
        let (width, hidden) = (loader.width, hidden.unwrap_or(stored));
        let down = loader.matrix(&name("down"), &[hidden, width, experts])?;
        let [gate, up] = if loader.keys.has_tensor(&name("gate_up")) {
            [0..hidden, hidden..2 * hidden]
                .map(|rows| loader.matrix_part(&name("gate_up"), &[width, 2 * hidden, experts], rows))
        } else {
            ["gate", "up"].map(|part| loader.matrix(&name(part), &[width, hidden, experts]))
        };
        Ok(Ffn { gate: gate?, up: up?, down, activation })
    }
}

pub struct Ffn {
    gate: Matrix,
    up: Matrix,
    pub down: Matrix,
    activation: Activation,
}

impl Ffn {
    /// The matrices that read the input.
    pub fn inputs(&self) -> [&Matrix; 2] {
        [&self.gate, &self.up]
    }

    /// Fills `hidden`, which is the input of `down`.
    pub fn expand(&self, cpu: &mut Cpu, input: &Activations, hidden: &mut Activations) {
        cpu.gated(input, self.inputs(), self.activation, hidden, Matrix::forms([&self.down]));
    }

    pub fn describe<'a>(&'a self, lending: &mut Lending<'a>) -> Result<sublayers::Ffn, Declined> {
        let Self { gate, up, down, activation } = self;
        let activation = match activation {
            Activation::Silu => abi::SILU,
            Activation::Gelu => abi::GELU,
            Activation::Sigmoid => return Err("a sigmoid FFN"),
        };
        Ok(sublayers::Ffn {
            gate: lending.matrix(gate),
            up: lending.matrix(up),
            down: lending.matrix(down),
            activation,
        })
    }
}

impl Body for Ffn {
    fn matrices(&self) -> Vec<&Matrix> {
        vec![&self.gate, &self.up, &self.down]
    }

    fn matrices_mut(&mut self) -> Vec<&mut Matrix> {
        vec![&mut self.gate, &mut self.up, &mut self.down]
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
