//! Turns the shape of a pass into steps. Whatever else differs between passes is in the upload, so a plan can be
//! replayed.

mod bodies;
mod experts;
mod products;
mod upload;

use std::ops::Range;

pub use upload::Upload;

use crate::arguments::{Combine, GROUP, GROUP_BYTES, Input};
use crate::driver::Address;
use crate::kernel::{Kernel, Launch};
use crate::matrix::{ALIGNMENT, Matrix};
use crate::sublayer::{Body, Head, Limits, Place, Sublayer};

/// Up to this many rows, a pass takes the matvec, is replayed from graphs, and writes its logits straight to the host.
pub const FEW_ROWS: usize = 8;
/// More logits than that are made and fetched this many rows at a time.
pub const HEAD_ROWS: usize = 64;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Shape {
    pub sublayers: Range<usize>,
    pub rows: usize,
    pub parts: usize,
    /// The rows of the longest part.
    pub longest: usize,
    /// If each block of positions gets its own thread block, at least as many as any part has; else 0.
    pub slots: usize,
    /// Rows of logits.
    pub wanted: usize,
}

/// The numbers are those of sublayers.
pub enum Step {
    Launches(Vec<Launch>),
    /// Copies these rows of logits to the host.
    FetchLogits(Address, Range<usize>),
    /// Waits for whatever is being streamed for the sublayer.
    AwaitWeights(usize),
    /// Lets the next weights take the place of those.
    ReleaseWeights(usize),
    /// Has the host run the picks that the device has no weights for.
    RunOnHost(usize),
    /// Brings a visitor's state from the host, and takes back what the pass has added.
    FetchState(usize),
    ReturnState(usize),
}

/// Where the buffers are.
#[derive(Clone, Copy, Default)]
pub struct Places {
    pub upload: Address,
    pub scratch: Address,
    pub host_logits: Address,
    /// What the device and the host hand each other of a mixture.
    pub host_picks: Address,
    pub host_rows: Address,
    pub host_outputs: Address,
}

/// What a body leaves to be added to the residual.
enum Output {
    Product(Matrix, Input),
    Sum(Combine),
}

pub struct Planner<'a> {
    limits: &'a Limits,
    shape: &'a Shape,
    upload: &'a Upload,
    places: Places,
    /// What the offsets of the matrices in hand count from.
    matrices_at: Address,
    /// Scratch memory that the sublayer in hand has taken.
    used: usize,
    pub scratch_bytes: usize,
    pub steps: Vec<Step>,
}

impl<'a> Planner<'a> {
    pub fn new(limits: &'a Limits, shape: &'a Shape, upload: &'a Upload, places: Places) -> Self {
        Self { limits, shape, upload, places, matrices_at: 0, used: 0, scratch_bytes: 0, steps: Vec::new() }
    }

    fn push(&mut self, launch: Launch) {
        match self.steps.last_mut() {
            Some(Step::Launches(launches)) => launches.push(launch),
            _ => self.steps.push(Step::Launches(vec![launch])),
        }
    }

    fn uploaded(&self, offset: usize) -> Address {
        self.places.upload + offset as u64
    }

    fn residual(&self) -> Address {
        self.uploaded(0)
    }

    /// Scratch memory, until the end of the sublayer.
    fn scratch<T>(&mut self, count: usize) -> Address {
        let start = self.places.scratch + self.used as u64;
        self.used += (count * size_of::<T>()).next_multiple_of(ALIGNMENT);
        self.scratch_bytes = self.scratch_bytes.max(self.used);
        start
    }

    /// The start of scratch memory is kept for an input that one sublayer makes for the next, in both its forms.
    fn handed_on_bytes(&self) -> usize {
        let (rows, width) = (self.shape.rows.min(FEW_ROWS), self.limits.width);
        let forms = [width.div_ceil(GROUP) * GROUP_BYTES, width * size_of::<f32>()];
        forms.iter().map(|row_bytes| (rows * row_bytes).next_multiple_of(ALIGNMENT)).sum()
    }

    pub fn sublayer(&mut self, sublayer: &Sublayer) {
        (self.used, self.matrices_at) = (self.handed_on_bytes(), sublayer.matrices_at);
        let (index, visits) = (sublayer.index, sublayer.place == Place::Visitor);
        let brings_state = visits && sublayer.has_state();
        self.steps.extend(brings_state.then_some(Step::FetchState(index)));
        self.steps.extend(visits.then_some(Step::AwaitWeights(index)));
        let output = match &sublayer.body {
            Body::Attention(attention) => self.attention(sublayer, attention),
            Body::Delta(delta) => self.delta(sublayer, delta),
            Body::Ffn(ffn) => {
                let input = self.normalize(sublayer.norm, &ffn.inputs, self.shape.rows, 0);
                Output::Product(ffn.down, self.expand(ffn, input, None))
            }
            Body::Experts(experts) => self.experts(sublayer, experts),
            Body::LayerInput(input) => self.layer_input(sublayer, input),
        };
        self.add_to_residual(sublayer, output);
        self.steps.extend(visits.then_some(Step::ReleaseWeights(index)));
        self.steps.extend(brings_state.then_some(Step::ReturnState(index)));
    }

    fn add_to_residual(&mut self, sublayer: &Sublayer, output: Output) {
        let width = self.limits.width;
        let is_plain =
            sublayer.output_norm.weights == 0 && sublayer.output_scale == 1.0 && sublayer.residual_scale == 1.0;
        let sum = match output {
            Output::Product(matrix, input) if is_plain => {
                return self.multiply_into(&[matrix], input, (self.residual(), width), true, None);
            }
            Output::Product(matrix, input) => {
                Combine { branch: self.multiply(&[matrix], input, None).0, ..Combine::default() }
            }
            Output::Sum(sum) => sum,
        };
        let job = Combine {
            residual: self.residual(),
            output_norm: sublayer.output_norm,
            width: width as u32,
            output_scale: sublayer.output_scale,
            residual_scale: sublayer.residual_scale,
            ..sum
        };
        self.combine(&job);
    }

    fn combine(&mut self, job: &Combine) {
        let launch = Launch::new(Kernel::Combine, [self.shape.rows, 1, 1], self.row_threads().min(512), job);
        self.push(launch.sharing(2 * job.width as usize * size_of::<f32>()));
    }

    pub fn head(&mut self, head: &Head) {
        let (wanted, vocabulary) = (self.shape.wanted, head.matrix.rows);
        for first in (0..wanted).step_by(HEAD_ROWS) {
            (self.used, self.matrices_at) = (0, 0);
            let rows = HEAD_ROWS.min(wanted - first);
            let input = self.normalize(
                head.norm,
                &[head.matrix],
                rows,
                self.uploaded(self.upload.wanted + first * size_of::<u32>()),
            );
            let out = if wanted <= FEW_ROWS { self.places.host_logits } else { self.scratch::<f32>(rows * vocabulary) };
            self.multiply_into(&[head.matrix], input, (out, vocabulary), false, None);
            if wanted > FEW_ROWS {
                self.steps.push(Step::FetchLogits(out, first..first + rows));
            }
        }
    }
}
