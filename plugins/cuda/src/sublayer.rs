//! Sublayers and the head as the planner sees them: shapes, and addresses on the device.

use crate::arguments::{Attend, KV_BLOCK, Norm, Recur, Rule};
use crate::driver::Address;
use crate::experts::Fetching;
use crate::matrix::Matrix;

/// What is known of the model and the GPU before anything is loaded.
pub struct Limits {
    pub width: usize,
    pub batch: usize,
    /// The bytes of one stored key or value: 2, or 1 with a scale for each head.
    pub kv_bytes: usize,
    pub shared_bytes: usize,
    pub processors: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Resident,
    /// Resident, but for the routed experts.
    Shared,
    /// Its matrices and its state come from the host for each pass.
    Visitor,
}

pub struct Sublayer {
    pub index: usize,
    pub place: Place,
    pub norm: Norm,
    pub body: Body,
    pub output_norm: Norm,
    pub output_scale: f32,
    pub residual_scale: f32,
    /// Where its state is, or that of the sublayer whose cache it reads.
    pub home: Home,
    /// What the offsets of its matrices, but for routed experts, count from.
    pub matrices_at: Address,
}

/// A state's pages are those of a class, which the sublayers with one window share.
#[derive(Clone, Copy, Default)]
pub struct Home {
    pub class: usize,
    /// In bytes, within each page or within the recurrent piece.
    pub offset: usize,
}

/// Each job has the fields that are the same in every pass.
pub enum Body {
    Attention(Attention),
    Delta(Delta),
    Ffn(Ffn),
    Experts(Box<Experts>),
    LayerInput(LayerInput),
}

pub struct Attention {
    /// In the order in which the kernels expect their outputs in a row.
    pub inputs: Vec<Matrix>,
    pub output: Matrix,
    pub job: Attend,
    pub size: usize,
    pub rope: usize,
    pub cache_of: Option<usize>,
}

pub struct Delta {
    /// In the order in which the kernels expect their outputs in a row.
    pub inputs: Vec<Matrix>,
    pub output: Matrix,
    pub job: Recur,
    pub size: usize,
    pub taps: usize,
}

pub struct Ffn {
    /// The gate, if there is one, and then the up matrix.
    pub inputs: Vec<Matrix>,
    pub down: Matrix,
    pub activation: u32,
}

pub struct Experts {
    pub router: Matrix,
    pub rule: Rule,
    /// The matrices before the routed experts and after their sum.
    pub narrowing: Option<[Matrix; 2]>,
    /// The offsets count from one expert's weights.
    pub routed: Ffn,
    pub expert_bytes: usize,
    /// Where all the experts are, if they are resident.
    pub first: Address,
    pub fetching: Option<Fetching>,
    pub scales: Address,
    pub shared: Option<Ffn>,
    pub shared_gate: Option<Matrix>,
    pub router_norm: Option<Norm>,
    pub routed_input_norm: Option<Norm>,
    pub routed_output_norm: Norm,
    pub shared_output_norm: Norm,
    pub count: usize,
    pub used: usize,
}

pub struct LayerInput {
    pub gate: Matrix,
    pub projection: Matrix,
    pub first: usize,
    pub row_length: usize,
}

pub struct Head {
    pub norm: Norm,
    pub matrix: Matrix,
}

impl Sublayer {
    /// The experts that are not all on the device.
    pub fn hosted_experts(&self) -> Option<&Experts> {
        if let (Body::Experts(experts), false) = (&self.body, self.place == Place::Resident) {
            Some(experts)
        } else {
            None
        }
    }

    pub fn has_state(&self) -> bool {
        matches!(self.body, Body::Attention(Attention { cache_of: None, .. }) | Body::Delta(_))
    }
}

impl Attention {
    pub fn window(&self) -> Option<usize> {
        Some(self.job.window as usize).filter(|&window| window > 0)
    }

    /// One KV head's 64 positions, with `channels` for each value.
    fn bytes_with(&self, channels: usize, kv_bytes: usize) -> usize {
        KV_BLOCK * ((self.size + channels) * kv_bytes + if kv_bytes == 1 { 2 * size_of::<f32>() } else { 0 })
    }

    pub fn block_bytes(&self, kv_bytes: usize) -> usize {
        self.bytes_with(self.size, kv_bytes)
    }

    /// Its part of a page.
    pub fn page_bytes(&self, kv_bytes: usize) -> usize {
        self.job.kv_heads as usize * self.block_bytes(kv_bytes)
    }

    /// The same in the host's form.
    pub fn stored_bytes(&self, kv_bytes: usize) -> usize {
        self.job.kv_heads as usize * self.bytes_with(self.size.next_multiple_of(32), kv_bytes)
    }
}

impl Delta {
    pub fn heads(&self) -> usize {
        (2 * self.job.key_heads + self.job.value_heads) as usize
    }

    pub fn state_bytes(&self) -> usize {
        ((self.taps - 1) * self.heads() + self.job.value_heads as usize * self.size) * self.size * size_of::<f32>()
    }
}

impl Ffn {
    pub fn matrices(&self) -> Vec<Matrix> {
        [&self.inputs[..], &[self.down]].concat()
    }
}
