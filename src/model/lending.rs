//! Weights as the plugin interface describes them.

use std::ffi::c_void;
use std::ptr;

use super::loader::Norm;
use super::network::Network;
use crate::cpu::Matrix;
use crate::offload::{Lender, Lent, abi, sublayers};

/// A feature that the interface has no words for, such as "two-way attention".
pub type Declined = &'static str;

pub struct LentBody {
    pub kind: u32,
    pub body: *const c_void,
}

/// What a body has beyond its own structure. Only such a body is wrapped, so that any plugin can read the others.
#[derive(Default)]
pub struct Extras<'a> {
    finishes: Vec<sublayers::Finish>,
    pub sinks: Option<&'a [f32]>,
    pub routing: Option<sublayers::Routing>,
    pub narrowing: Option<[abi::Matrix; 2]>,
    /// Whether an FFN has no gate, or an activation that only an extended body may have.
    pub has_unusual_ffn: bool,
}

pub struct Lending<'a> {
    pub lender: Lender<'a>,
    /// The length of a token's row of inputs for all the layers.
    pub layer_inputs: usize,
    /// All the network's matrices. A matrix's id is its place in this list.
    matrices: Vec<&'a Matrix>,
    pub extras: Extras<'a>,
    /// The first feature of a norm that the description has had to leave out.
    declined: Option<Declined>,
}

impl<'a> Lending<'a> {
    pub fn new(network: &'a Network) -> Self {
        let layer_inputs = network.per_layer.as_ref().map_or(0, |per_layer| per_layer.projection.rows());
        Self {
            lender: Lender::default(),
            layer_inputs,
            matrices: network.matrices(),
            extras: Extras::default(),
            declined: None,
        }
    }

    /// Fails if `value` does not describe all that was lent.
    pub fn finish<T>(self, value: T) -> Result<Lent<'a, T>, Declined> {
        let declined = self.declined.or((!self.extras.finishes.is_empty()).then_some("a bias or a scale"));
        declined.map_or_else(|| Ok(self.lender.finish(value)), Err)
    }

    pub fn matrix(&mut self, matrix: &'a Matrix) -> abi::Matrix {
        let id = self.matrices.iter().position(|&other| ptr::eq(other, matrix)).expect("a matrix of the network");
        if !matrix.is_plain() {
            let [scales, bias] = matrix.scales_and_bias().map(|all| self.floats((!all.is_empty()).then_some(all)));
            self.extras.finishes.push(sublayers::Finish { scales, bias, matrix_id: id as u32 });
        }
        self.lender.matrix(id, matrix)
    }

    /// One that is lacking has no rows.
    pub fn optional_matrix(&mut self, matrix: Option<&'a Matrix>) -> abi::Matrix {
        let lacking =
            abi::Matrix { name: c"".as_ptr(), data: ptr::null(), bytes: 0, id: 0, r#type: 0, rows: 0, depth: 0 };
        matrix.map_or(lacking, |matrix| self.matrix(matrix))
    }

    /// `kind` is the `BODY_*` that stands for a `T`.
    pub fn body<T: 'static>(&mut self, kind: u32, body: T) -> LentBody {
        let body = self.lender.keep(body).cast();
        let Extras { finishes, sinks, routing, narrowing, has_unusual_ffn } = std::mem::take(&mut self.extras);
        if finishes.is_empty() && sinks.is_none() && routing.is_none() && narrowing.is_none() && !has_unusual_ffn {
            return LentBody { kind, body };
        }
        let extended = sublayers::Extended {
            body,
            kind,
            finish_count: finishes.len() as u32,
            finishes: self.lender.keep_all(finishes),
            sinks: self.floats(sinks),
            routing: routing.map_or(ptr::null(), |routing| self.lender.keep(routing)),
            narrowing: narrowing.map_or(ptr::null(), |both| self.lender.keep(both).cast()),
        };
        LentBody { kind: sublayers::BODY_EXTENDED, body: self.lender.keep(extended).cast() }
    }

    pub fn floats(&self, values: Option<&'a [f32]>) -> *const f32 {
        self.lender.floats(values)
    }

    pub fn norm(&mut self, norm: Option<&'a Norm>) -> abi::Norm {
        match norm {
            Some(Norm { weights, epsilon, shift }) => {
                self.declined = self.declined.or(shift.as_ref().map(|_| "layer norms"));
                abi::Norm { weights: self.floats(Some(weights)), epsilon: *epsilon }
            }
            None => abi::Norm { weights: ptr::null(), epsilon: 0.0 },
        }
    }
}
