//! Several residual streams in place of one. Each body reads a gated mean of them, and adds to each by a weight.

use super::loader::{Loader, Norm};
use super::pass::Memory;
use crate::Result;
use crate::cpu::{Activation, Cpu, Floats, Matrix, Write, sigmoid};

/// The values that are mixed at a time, on the stack.
const PART: usize = 256;

#[derive(Clone, Copy)]
pub struct StreamsSpec {
    pub count: usize,
    /// The width through which a gate passes.
    pub rank: usize,
}

/// A gate's tensors are its name followed by `_norm`, `_down`, `_up` and `_inject`.
#[derive(Clone, Copy)]
pub struct GateSpec {
    pub name: &'static str,
    pub streams: StreamsSpec,
}

/// An RMS norm for each stream.
pub struct StreamNorms(Vec<Norm>);

impl StreamNorms {
    pub fn load(loader: &mut Loader<'_>, name: &str, count: usize) -> Result<Self> {
        let is_flat = loader.any_tensor(name)?.dims().len() == 1;
        let dims = if is_flat { [count * loader.width, 1] } else { [loader.width, count] };
        let (weights, epsilon) = (loader.values(name, &dims)?, loader.epsilon);
        Ok(Self(
            weights.chunks_exact(loader.width).map(|own| Norm { weights: own.into(), epsilon, shift: None }).collect(),
        ))
    }

    /// Normalises one token's streams.
    pub fn apply(&self, floats: Floats, streams: &mut [f32]) {
        let streams = streams.chunks_exact_mut(self.0[0].weights.len());
        self.0.iter().zip(streams).for_each(|(norm, stream)| norm.apply(floats, stream));
    }

    /// Gives `take` each part of one token's normalised streams: where it starts, its values under the norm's weights,
    /// and the factor that those still lack.
    fn each_part(&self, floats: Floats, streams: &[f32], mut take: impl FnMut(usize, &mut [f32], f32)) {
        let width = self.0[0].weights.len();
        for (index, (norm, stream)) in self.0.iter().zip(streams.chunks_exact(width)).enumerate() {
            let factor = floats.inverse_rms(stream, norm.epsilon);
            for (part, (values, weights)) in stream.chunks(PART).zip(norm.weights.chunks(PART)).enumerate() {
                let weighted = &mut [0.0; PART][..values.len()];
                weighted.copy_from_slice(values);
                floats.multiply(weighted, weights);
                take(index * width + part * PART, weighted, factor);
            }
        }
    }
}

pub struct Gate {
    count: usize,
    norms: StreamNorms,
    down: Matrix,
    /// The weights by which a body's output goes to each stream. The gate before the head has none.
    inject: Option<Matrix>,
    up: Matrix,
}

impl GateSpec {
    pub fn load(self, loader: &mut Loader<'_>, has_body: bool) -> Result<Gate> {
        let (Self { name, streams: StreamsSpec { count, rank } }, width) = (self, self.streams.count * loader.width);
        Ok(Gate {
            count,
            norms: StreamNorms::load(loader, &format!("{name}_norm"), count)?,
            down: loader.matrix(&format!("{name}_down"), &[width, rank])?,
            inject: has_body.then(|| loader.matrix(&format!("{name}_inject"), &[width, count])).transpose()?,
            up: loader.matrix(&format!("{name}_up"), &[rank, width])?,
        })
    }
}

impl Gate {
    pub fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        [&self.down].into_iter().chain(&self.inject).chain([&self.up])
    }

    pub fn matrices_mut(&mut self) -> impl Iterator<Item = &mut Matrix> {
        [&mut self.down].into_iter().chain(&mut self.inject).chain([&mut self.up])
    }

    /// Starts each stream as a copy of the residual.
    pub fn start_streams(&self, cpu: &mut Cpu, memory: &mut Memory) {
        let Memory { width, residual, streams, .. } = memory;
        cpu.map_rows(streams.resized(self.count * residual.len()), *width, |index, stream| {
            stream.copy_from_slice(&residual[index / self.count * *width..][..*width]);
        });
    }

    /// Makes `memory.residual` the mean of the normalised streams, each value under a sigmoid gate.
    pub fn read(&self, cpu: &mut Cpu, memory: &mut Memory) {
        let Memory { width, residual, streams, injections, input, hidden, wide: gates, spare: narrow, .. } = memory;
        let (floats, width, rank, share) = (cpu.floats(), *width, self.up.depth(), 1.0 / self.count as f32);
        let (all, rows) = (self.count * width, residual.len() / width);
        cpu.enter("stream_gate");
        cpu.fill(input.reset(all, rows, Matrix::forms([&self.down].into_iter().chain(&self.inject))), |row, out| {
            out.copy_from_slice(&streams[row * all..][..all]);
            self.norms.apply(floats, out);
        });
        cpu.project(input, Write::Replace, [(Some(&self.down), narrow), (self.inject.as_ref(), injections)]);
        cpu.fill(hidden.reset(rank, rows, Matrix::forms([&self.up])), |row, out| {
            out.copy_from_slice(&narrow[row * rank..][..rank]);
            floats.scale(out, share);
            floats.activate(Activation::Silu, out);
        });
        cpu.project(hidden, Write::Replace, [(Some(&self.up), gates)]);
        cpu.enter("stream_mix");
        cpu.map_rows(residual, width, |row, mean| {
            mean.fill(0.0);
            self.norms.each_part(floats, &streams[row * all..][..all], |at, part, factor| {
                floats.gate(Activation::Sigmoid, part, &gates[row * all + at..][..part.len()]);
                floats.add_scaled(&mut mean[at % width..][..part.len()], part, factor * share);
            });
        });
    }

    /// Adds `memory.mixed` to each stream, by the weights that [`read`](Self::read) left.
    pub fn write(&self, cpu: &mut Cpu, memory: &mut Memory) {
        let Memory { width, streams, injections, mixed, .. } = memory;
        let (floats, width) = (cpu.floats(), *width);
        cpu.enter("stream_mix");
        cpu.map_rows(streams, width, |index, stream| {
            let weight = 2.0 * sigmoid(injections[index] / self.count as f32);
            floats.add_scaled(stream, &mixed[index / self.count * width..][..width], weight);
        });
    }
}
