//! What DeltaNet, Mamba-2 and the short convolution share: one state of a fixed size, and the steps around it.

use std::panic::{RefUnwindSafe, UnwindSafe};

use super::{Body, Output, Site, fixed_state};
use crate::cpu::{Convolution, Cpu, Floats, Forms, KvType, Matrix, Recurrence};
use crate::model::lending::{Declined, Lending, LentBody};
use crate::model::loader::Loader;
use crate::model::pass::{Memory, Pass};
use crate::model::state::{Blanks, Rewind, State};
use crate::{Error, Result};

/// A sequence's state grows with the square of a head's size, whatever the size of the file.
pub const LARGEST_HEAD: usize = 1024;

/// The weights of one kind of recurrent body, and its steps before and after the state.
pub trait Mixer: Send + Sync + UnwindSafe + RefUnwindSafe {
    /// The profile's names for the products before the state, for the state's rule, and for the product after it.
    const ROLES: [&'static str; 3];

    /// The matrices that read the sublayer's input.
    fn inputs(&self) -> impl Iterator<Item = &Matrix>;

    fn inputs_mut(&mut self) -> impl Iterator<Item = &mut Matrix>;

    /// Leaves the channels in `memory.wide`, and the gates of the output in `memory.branch`. With heads, γ and β go in
    /// `memory.narrow`; without, the first of those has the channels' factors.
    fn project(&self, cpu: &mut Cpu, memory: &mut Memory);

    /// Turns one token's result into the input of the last matrix.
    fn finish(&self, floats: Floats, result: &mut [f32], gates: &[f32]);

    /// As for a [`Body`].
    fn lend<'a>(body: &'a Recurrent<Self>, lending: &mut Lending<'a>) -> Result<LentBody, Declined>;
}

pub struct Recurrent<M: ?Sized> {
    pub recurrence: Recurrence,
    pub output: Matrix,
    pub mixer: M,
}

impl Loader<'_> {
    /// A plain convolution, in parts of `part` channels.
    pub(super) fn convolution(&mut self, name: &str, taps: usize, channels: usize, part: usize) -> Result<Convolution> {
        if taps < 2 || !part.is_multiple_of(16) {
            return Err(Error::Unsupported(format!(
                "a convolution needs two taps or more, and channels in multiples of 16; {name} has {taps} and {channels}"
            )));
        }
        Ok(Convolution::new(&self.values(name, &[taps, channels])?, channels, part))
    }
}

/// The most channels, up to a few cache lines' worth, into which `channels` divide evenly.
pub fn convolution_part(channels: usize) -> usize {
    1 << channels.trailing_zeros().min(7)
}

impl<M: Mixer> Body for Recurrent<M> {
    fn matrices(&self) -> Vec<&Matrix> {
        self.mixer.inputs().chain([&self.output]).collect()
    }

    fn matrices_mut(&mut self) -> Vec<&mut Matrix> {
        self.mixer.inputs_mut().chain([&mut self.output]).collect()
    }

    fn input_forms(&self) -> Forms {
        Matrix::forms(self.mixer.inputs())
    }

    /// Advances the states. The result is left in `memory.mixed` if there are heads, and else in `memory.wide`.
    fn absorb(&self, pass: &mut Pass<'_, '_>, site: Site<'_>) -> Result<()> {
        pass.cpu.enter(M::ROLES[0]);
        self.mixer.project(pass.cpu, pass.memory);

        pass.cpu.enter(M::ROLES[1]);
        fixed_state::advance(&self.recurrence, pass, site);
        Ok(())
    }

    fn emit(&self, pass: &mut Pass<'_, '_>, _: Site<'_>) -> Output<'_> {
        let (cpu, Memory { hidden, wide, mixed, branch, .. }) = (&mut *pass.cpu, &mut *pass.memory);
        let (floats, width) = (cpu.floats(), self.output.depth());
        let results = if self.recurrence.heads.is_some() { mixed } else { wide };
        cpu.enter(M::ROLES[2]);
        cpu.fill(hidden.reset(width, pass.batch.rows(), Matrix::forms([&self.output])), |row, out| {
            out.copy_from_slice(&results[row * width..][..width]);
            self.mixer.finish(floats, out, &branch[row * width..][..width]);
        });
        Output::Product(&self.output)
    }

    fn lend<'a>(&'a self, lending: &mut Lending<'a>) -> Result<LentBody, Declined> {
        M::lend(self, lending)
    }

    fn rewind(&self) -> Option<Rewind> {
        Some(Rewind::Never)
    }

    fn empty_state(&self, blanks: &mut Blanks) -> Option<Box<dyn State>> {
        Some(fixed_state::empty_state(&self.recurrence, blanks))
    }

    fn state_bytes(&self, _tokens: usize, _batch: usize, _: KvType) -> u64 {
        (self.recurrence.state_len() * size_of::<f32>()) as u64
    }

    fn take_back(&self, cpu: &mut Cpu, memory: &mut Memory, state: &mut dyn State, len: usize) {
        fixed_state::take_back(&self.recurrence, cpu, memory, state, len);
    }
}
