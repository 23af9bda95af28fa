//! Safe calls to the float loops of one instruction set.

use widelane_kernels::Isa;
use widelane_kernels::{Activation, KernelSet, Loops, Pairing};

/// Loops that this host can run.
#[derive(Clone, Copy)]
pub struct Floats(&'static Loops);

impl Floats {
    /// `None` if the set has no float loops, or the host lacks its instructions.
    pub(crate) fn of(set: &'static KernelSet) -> Option<Self> {
        set.loops.as_ref().filter(|_| set.isa.missing_features().is_empty()).map(Self)
    }

    pub(crate) fn entries(self) -> &'static Loops {
        self.0
    }

    /// `value * (1 / √(mean square + ε)) * weight`.
    pub fn rms_norm(self, values: &mut [f32], weights: Option<&[f32]>, epsilon: f32) {
        assert!(weights.is_none_or(|weights| weights.len() == values.len()));
        let factor = self.inverse_rms(values, epsilon);
        // SAFETY: `of` checked the instruction set, and the loops take only slices.
        unsafe { (self.0.scale)(values, factor, weights) }
    }

    /// `1 / √(mean square + ε)`.
    pub fn inverse_rms(self, values: &[f32], epsilon: f32) -> f32 {
        // SAFETY: as in `rms_norm`.
        let mean = unsafe { (self.0.sum_of_squares)(values) } / values.len() as f32;
        1.0 / (mean + epsilon).sqrt()
    }

    pub fn scale(self, values: &mut [f32], factor: f32) {
        // SAFETY: as in `rms_norm`.
        unsafe { (self.0.scale)(values, factor, None) }
    }

    pub fn multiply(self, values: &mut [f32], factors: &[f32]) {
        assert_eq!(values.len(), factors.len());
        // SAFETY: as in `rms_norm`.
        unsafe { (self.0.scale)(values, 1.0, Some(factors)) }
    }

    /// `sum = fma(value, factor, sum)`.
    pub fn add_scaled(self, sums: &mut [f32], values: &[f32], factor: f32) {
        assert_eq!(sums.len(), values.len());
        // SAFETY: as in `rms_norm`.
        unsafe { (self.0.add_scaled)(sums, values, factor) }
    }

    /// `value * activation(gate)`.
    pub fn gate(self, activation: Activation, values: &mut [f32], gates: &[f32]) {
        assert!(values.len() == gates.len() && values.len().is_multiple_of(16));
        // SAFETY: as in `rms_norm`.
        unsafe { (self.0.gate)(activation, values, gates) }
    }

    /// `activation(value)`.
    pub fn activate(self, activation: Activation, values: &mut [f32]) {
        let (whole, rest) = values.as_chunks_mut::<16>();
        let mut padded = [0.0; 16];
        padded[..rest.len()].copy_from_slice(rest);
        // SAFETY: as in `rms_norm`.
        unsafe {
            (self.0.activate)(activation, whole.as_flattened_mut());
            (self.0.activate)(activation, &mut padded[..rest.len().next_multiple_of(16)]);
        }
        rest.copy_from_slice(&padded[..rest.len()]);
    }

    /// Subtracts the mean from a multiple of 32 values.
    pub fn centre(self, values: &mut [f32]) {
        assert!(values.len().is_multiple_of(32));
        // SAFETY: as in `rms_norm`.
        unsafe { (self.0.centre)(values) }
    }

    /// Rotates the start of a head; `angles` is the cosines and then the sines.
    pub fn rotate(self, pairing: Pairing, head: &mut [f32], angles: &[f32]) {
        assert!(angles.len() <= head.len());
        // SAFETY: as in `rms_norm`.
        unsafe { (self.0.rotate)(pairing, head, angles) }
    }

    /// Applies a soft cap, and says whether the logits were all finite and which loop ran.
    pub(crate) fn finish_logits(self, logits: &mut [f32], cap: Option<f32>) -> (bool, Isa) {
        // SAFETY: as in `rms_norm`.
        unsafe { (self.0.finish_logits)(logits, cap) }
    }
}
