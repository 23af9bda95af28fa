//! Weights as the plugin interface describes them.

use std::ptr;

use super::loader::Norm;
use crate::cpu::Matrix;
use crate::offload::{Lender, abi};

/// A feature that the interface has no words for, such as "experts".
pub type Declined = &'static str;

pub struct Lending<'a> {
    pub lender: Lender<'a>,
    /// All the network's matrices. A matrix's id is its place in this list.
    matrices: Vec<&'a Matrix>,
}

impl<'a> Lending<'a> {
    pub fn new(matrices: Vec<&'a Matrix>) -> Self {
        Self { lender: Lender::default(), matrices }
    }

    pub fn matrix(&mut self, matrix: &Matrix) -> abi::Matrix {
        let id = self.matrices.iter().position(|&other| ptr::eq(other, matrix)).expect("a matrix of the network");
        self.lender.matrix(id, matrix.tensor(), matrix.file_range(0, 0..matrix.rows()))
    }

    pub fn floats(&self, values: Option<&'a [f32]>) -> *const f32 {
        self.lender.floats(values)
    }

    pub fn norm(&self, norm: Option<&'a Norm>) -> abi::Norm {
        match norm {
            Some(Norm { weights, epsilon }) => abi::Norm { weights: self.floats(Some(weights)), epsilon: *epsilon },
            None => abi::Norm { weights: ptr::null(), epsilon: 0.0 },
        }
    }
}
