//! A sublayer: a norm, a body, an optional norm and scale, and an addition to the residual.

use std::iter::repeat_n;

use super::blocks::{Body, BodySpec, Output, Site};
use super::loader::{Loader, Norm};
use super::network::Owner;
use super::pass::{Memory, Pass};
use crate::Result;
use crate::cpu::{Cpu, Write};

/// Norms and learnt scales are given by the names of their tensors within the layer.
pub struct SublayerSpec {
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
        Self { norm: None, body, output_norm: None, output_scale: None, residual_scale: None, residual_norm: None }
    }
}

pub struct Sublayer {
    /// Its place among all the network's sublayers, which is also that of its state in a sequence.
    pub index: usize,
    pub norm: Option<Norm>,
    pub body: Box<dyn Body>,
    pub output_norm: Option<Norm>,
    pub output_scale: Option<f32>,
    pub residual_scale: Option<f32>,
    pub residual_norm: Option<Norm>,
}

impl Sublayer {
    pub fn load(spec: SublayerSpec, index: usize, loader: &mut Loader<'_>) -> Result<Self> {
        let SublayerSpec { norm, body, output_norm, output_scale, residual_scale, residual_norm } = spec;
        let width = loader.width;
        Ok(Self {
            index,
            norm: norm.map(|name| loader.norm(name, width)).transpose()?,
            body: body.load(loader)?,
            output_norm: output_norm.map(|name| loader.norm(name, width)).transpose()?,
            output_scale,
            residual_scale: residual_scale.map(|name| loader.values(name, &[1])).transpose()?.map(|scale| scale[0]),
            residual_norm: residual_norm.map(|name| loader.norm(name, width)).transpose()?,
        })
    }

    /// What each of the body's matrices belongs to, if the sublayer is part of `layer`.
    pub fn owners(&self, layer: usize) -> impl Iterator<Item = Owner> + use<> {
        let routed = self.body.routed().map_or(0, |routed| routed.matrix_count());
        repeat_n(Owner::Layer(layer), self.body.matrices().len() - routed)
            .chain(repeat_n(Owner::Experts(layer), routed))
    }

    /// With `last_state`, no later sublayer keeps anything, so tokens whose results are not wanted stop once this
    /// one's state has them.
    pub fn forward(&self, pass: &mut Pass<'_, '_>, last_state: bool) -> Result<()> {
        let site = Site { sublayer: self.index, norm: self.norm.as_ref() };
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
        let Memory { width, residual, hidden, mixed, .. } = memory;
        let (floats, width) = (cpu.floats(), *width);
        match output {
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
