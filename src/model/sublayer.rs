//! A sublayer: a norm, a body, an optional norm and scale, and an addition to the residual.

use std::iter::repeat_n;

use super::blocks::{Body, BodySpec, Output, Site};
use super::loader::{Loader, Norm};
use super::network::Owner;
use super::pass::{Memory, Pass};
use super::streams::{Gate, GateSpec};
use crate::Result;
use crate::cpu::{Cpu, Matrix, Write};

/// Norms and learnt scales are given by the names of their tensors within the layer.
pub struct SublayerSpec {
    /// Where there are several residual streams, what makes one input of them and shares out the output.
    pub stream_gate: Option<GateSpec>,
    pub norm: Option<&'static str>,
    pub body: BodySpec,
    /// A norm on the body's output.
    pub output_norm: Option<&'static str>,
    /// What the body's output is multiplied by, after that norm.
    pub output_scale: Option<f32>,
    /// One learnt value, by which the whole residual is multiplied after the addition.
    pub residual_scale: Option<&'static str>,
    /// A norm on the whole residual, after that.
    pub residual_norm: Option<&'static str>,
}

impl SublayerSpec {
    /// The usual sublayer, which adds `body(norm(x))` to `x`.
    pub fn new(norm: &'static str, body: BodySpec) -> Self {
        Self { norm: Some(norm), ..Self::bare(body) }
    }

    /// One that adds `body(x)` to `x`.
    pub fn bare(body: BodySpec) -> Self {
        Self {
            stream_gate: None,
            norm: None,
            body,
            output_norm: None,
            output_scale: None,
            residual_scale: None,
            residual_norm: None,
        }
    }
}

pub struct Sublayer {
    /// Its place among all the network's sublayers, which is also that of its state in a sequence.
    pub index: usize,
    pub stream_gate: Option<Gate>,
    pub norm: Option<Norm>,
    pub body: Box<dyn Body>,
    pub output_norm: Option<Norm>,
    pub output_scale: Option<f32>,
    pub residual_scale: Option<f32>,
    pub residual_norm: Option<Norm>,
}

impl Sublayer {
    pub fn load(spec: SublayerSpec, index: usize, loader: &mut Loader<'_>) -> Result<Self> {
        let SublayerSpec { stream_gate, norm, body, output_norm, output_scale, residual_scale, residual_norm } = spec;
        let width = loader.width;
        Ok(Self {
            index,
            stream_gate: stream_gate.map(|gate| gate.load(loader, true)).transpose()?,
            norm: norm.map(|name| loader.norm(name, width)).transpose()?,
            body: body.load(loader)?,
            output_norm: output_norm.map(|name| loader.norm(name, width)).transpose()?,
            output_scale,
            residual_scale: residual_scale.map(|name| loader.values(name, &[1])).transpose()?.map(|scale| scale[0]),
            residual_norm: residual_norm.map(|name| loader.norm(name, width)).transpose()?,
        })
    }

    pub fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        self.stream_gate.iter().flat_map(Gate::matrices).chain(self.body.matrices())
    }

    pub fn matrices_mut(&mut self) -> impl Iterator<Item = &mut Matrix> {
        self.stream_gate.iter_mut().flat_map(Gate::matrices_mut).chain(self.body.matrices_mut())
    }

    /// What each of its matrices belongs to.
    pub fn owners(&self) -> impl Iterator<Item = Owner> + use<> {
        let routed = self.body.routed().map_or(0, |routed| routed.matrix_count());
        repeat_n(Owner::Sublayer(self.index), self.matrices().count() - routed)
            .chain(repeat_n(Owner::Experts(self.index), routed))
    }

    /// With `last_state`, no later sublayer keeps anything, so tokens whose results are not wanted stop once this
    /// one's state has them.
    pub fn forward(&self, pass: &mut Pass<'_, '_>, last_state: bool) -> Result<()> {
        let site = Site { sublayer: self.index, norm: self.norm.as_ref() };
        if let Some(gate) = &self.stream_gate {
            gate.read(pass.cpu, pass.memory);
        }
        pass.memory.set_input(pass.cpu, site.norm, self.body.input_forms());
        self.body.absorb(pass, site)?;
        if last_state {
            pass.keep_wanted_rows();
        }
        if pass.batch.rows() > 0 {
            let output = self.body.emit(pass, site);
            self.add_to_residual(pass.cpu, pass.memory, output);
        }
        Ok(())
    }

    fn add_to_residual(&self, cpu: &mut Cpu, memory: &mut Memory, output: Output<'_>) {
        if let Some(gate) = &self.stream_gate {
            if let Output::Product(matrix) = output {
                cpu.project(&memory.hidden, Write::Replace, [(Some(matrix), &mut memory.mixed)]);
            }
            return gate.write(cpu, memory);
        }
        let Memory { width, residual, hidden, mixed, .. } = memory;
        let (floats, width) = (cpu.floats(), *width);
        match output {
            Output::Added => {}
            Output::Product(matrix) if self.output_norm.is_none() && self.output_scale.is_none() => {
                cpu.project(hidden, Write::Add, [(Some(matrix), &mut *residual)]);
            }
            _ => {
                if let Output::Product(matrix) = output {
                    cpu.project(hidden, Write::Replace, [(Some(matrix), &mut *mixed)]);
                }
                if let Some(norm) = &self.output_norm {
                    cpu.map_rows(mixed, width, |_, row| norm.apply(floats, row));
                }
                let scale = self.output_scale.unwrap_or(1.0);
                cpu.map_rows(residual, width, |row, sums| {
                    floats.add_scaled(sums, &mixed[row * width..][..width], scale)
                });
            }
        }
        if let Some(scale) = self.residual_scale {
            cpu.map_rows(residual, width, |_, row| floats.scale(row, scale));
        }
        if let Some(norm) = &self.residual_norm {
            cpu.enter("norm");
            cpu.map_rows(residual, width, |_, row| norm.apply(floats, row));
        }
    }
}
