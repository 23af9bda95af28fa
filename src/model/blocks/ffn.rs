//! The gated feed-forward network: one, or a stack of experts.

use crate::Result;
use crate::cpu::{Activation, Activations, Cpu, Matrix};
use crate::model::loader::Loader;

pub struct Ffn {
    pub gate: Matrix,
    pub up: Matrix,
    pub down: Matrix,
    pub activation: Activation,
}

impl Ffn {
    /// Loads `ffn_gate{suffix}` and its fellows. `hidden_key` gives the hidden width, where the file has it.
    pub fn load(loader: &mut Loader<'_>, suffix: &str, hidden_key: &str, experts: usize) -> Result<Self> {
        let name = |part: &str| format!("ffn_{part}{suffix}");
        let stored = loader.any_tensor(&name("down"))?.dims()[0];
        let (width, hidden) = (loader.width, loader.optional_size(hidden_key)?.unwrap_or(stored.max(1)));
        let down = loader.matrix(&name("down"), &[hidden, width, experts])?;
        let [gate, up] = if loader.has(&name("gate_up")) {
            [0..hidden, hidden..2 * hidden]
                .map(|rows| loader.matrix_part(&name("gate_up"), &[width, 2 * hidden, experts], rows))
        } else {
            ["gate", "up"].map(|part| loader.matrix(&name(part), &[width, hidden, experts]))
        };
        Ok(Self { gate: gate?, up: up?, down, activation: loader.architecture.activation })
    }

    /// Fills `hidden`, which is the input of `down`.
    pub fn expand(&self, cpu: &mut Cpu, input: &Activations, hidden: &mut Activations) {
        cpu.gated(input, [&self.gate, &self.up], self.activation, hidden, Matrix::forms([&self.down]));
    }
}
