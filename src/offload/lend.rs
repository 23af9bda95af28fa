//! Turns borrowed weights into the ABI's pointers, and keeps what they point at alive.

use std::any::Any;
use std::collections::BTreeMap;
use std::ffi::{CString, c_void};
use std::marker::PhantomData;
use std::ptr;

use super::{abi, sublayers};
use crate::cpu::Matrix;
use crate::gguf::Tensor;

/// The source of every pointer in a description.
#[derive(Default)]
pub struct Lender<'a> {
    owned: Vec<Box<dyn Any>>,
    tensors: Vec<Tensor>,
    /// By id, the panels of each matrix, or null if it has none.
    panels: BTreeMap<usize, *const c_void>,
    borrowed: PhantomData<&'a [f32]>,
}

/// A description whose pointers are valid.
pub struct Lent<'a, T> {
    pub(super) value: T,
    lender: Lender<'a>,
}

impl<T> Lent<'_, T> {
    /// A plugin may read these until it is closed.
    pub(super) fn tensors(&self) -> &[Tensor] {
        &self.lender.tensors
    }

    /// The first of its matrices' ids, which are consecutive, and each one's panels.
    pub(super) fn panels(&self) -> (u32, Vec<*const c_void>) {
        let panels = &self.lender.panels;
        let first = panels.keys().next().copied().unwrap_or(0);
        assert!(panels.keys().copied().eq(first..first + panels.len()));
        (first as u32, panels.values().copied().collect())
    }
}

impl<'a> Lender<'a> {
    pub fn floats(&self, values: Option<&'a [f32]>) -> *const f32 {
        values.map_or(ptr::null(), <[f32]>::as_ptr)
    }

    /// Of a stack of experts, the first is described.
    pub fn matrix(&mut self, id: usize, matrix: &'a Matrix) -> abi::Matrix {
        let tensor = matrix.tensor();
        let bytes = &tensor.bytes()[matrix.file_range(0, 0..matrix.rows())];
        self.panels.insert(id, matrix.packed().map_or(ptr::null(), |packed| packed.start().cast()));
        self.tensors.push(tensor.clone());
        abi::Matrix {
            name: self.keep_all(CString::new(tensor.name()).unwrap_or_default().into_bytes_with_nul()).cast(),
            data: bytes.as_ptr().cast(),
            bytes: bytes.len() as u64,
            id: id as u32,
            r#type: tensor.ty().id(),
            rows: matrix.rows() as u32,
            depth: matrix.depth() as u32,
        }
    }

    pub fn keep<T: 'static>(&mut self, value: T) -> *const T {
        self.keep_all(vec![value])
    }

    pub fn keep_all<T: 'static>(&mut self, values: Vec<T>) -> *const T {
        let start = values.as_ptr();
        self.owned.push(Box::new(values));
        start
    }

    /// Every pointer in `value` must be null or have come from this lender.
    pub fn finish<T>(self, value: T) -> Lent<'a, T> {
        Lent { value, lender: self }
    }
}

/// A sublayer's state for one sequence, in the host's memory and in the form that `wl_pieces` gives.
#[derive(Default)]
pub struct Pieces<'a> {
    first: usize,
    starts: Vec<*mut u8>,
    borrowed: PhantomData<&'a mut [u8]>,
}

impl Pieces<'_> {
    /// # Safety
    /// For the result's lifetime, each piece must be valid and of the size that the header gives, and those that the
    /// plugin is asked to write must be used by nothing else.
    pub unsafe fn new(first: usize, starts: impl IntoIterator<Item = *mut u8>) -> Self {
        Self { first, starts: starts.into_iter().collect(), borrowed: PhantomData }
    }

    /// Leaves out the pieces before that of `block`.
    pub fn starting_at(mut self, block: usize) -> Self {
        self.starts.drain(..block - self.first);
        Self { first: block, ..self }
    }

    pub fn first(&self) -> usize {
        self.first
    }

    pub(super) fn described(&self) -> sublayers::Pieces {
        sublayers::Pieces { starts: self.starts.as_ptr(), first: self.first as u32, count: self.starts.len() as u32 }
    }
}
