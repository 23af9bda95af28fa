//! Weights that the device has no room to keep, and that a long pass brings in a sublayer ahead of their use.

use std::collections::{BTreeMap, VecDeque};

use crate::Result;
use crate::compile::Library;
use crate::driver::{Address, Event, Gpu};
use crate::experts::Mixture;
use crate::memory::Memory;
use crate::mover::{Arrival, Mover, Source};

/// The sublayers take turns with two of these, so that one fills while the other is read.
struct Buffer {
    memory: Memory,
    filled: Arrival,
    emptied: Event,
    /// The sublayers of this pass that are still to use it. The first one's weights have been sent for.
    waiting: VecDeque<usize>,
}

/// A sublayer some of whose weights the host keeps.
#[derive(Default)]
pub struct Guest {
    /// A visitor's matrices, which lie at the start of the buffer.
    pub matrices: Vec<Source>,
    pub matrix_bytes: usize,
    pub mixture: Option<Mixture>,
    /// The device's multiply-adds for each token, in this sublayer and those since the guest before it.
    pub multiply_adds: usize,
    /// What attention adds to those for each position that a token sees.
    pub multiply_adds_for_position: usize,
    pub buffer: usize,
}

#[derive(Default)]
pub struct Streaming {
    pub guests: BTreeMap<usize, Guest>,
    buffers: Vec<Buffer>,
}

impl Streaming {
    pub fn allocate(&mut self, gpu: &Gpu, bytes: usize) -> Result<()> {
        for _ in 0..2 {
            let (filled, emptied) = (Arrival::new()?, Event::new()?);
            self.buffers.push(Buffer { memory: gpu.allocate(bytes)?, filled, emptied, waiting: VecDeque::new() });
        }
        Ok(())
    }

    /// Where a guest's weights go, and how many bytes there is room for.
    pub fn room(&self, guest: &Guest) -> (Address, usize) {
        self.buffers.get(guest.buffer).map_or((0, 0), |buffer| (buffer.memory.start, buffer.memory.bytes))
    }

    pub fn mixtures(&self) -> impl Iterator<Item = &Mixture> + Clone {
        self.guests.values().filter_map(|guest| guest.mixture.as_ref())
    }

    pub fn mixture_mut(&mut self, sublayer: usize) -> &mut Mixture {
        self.guests
            .get_mut(&sublayer)
            .and_then(|guest| guest.mixture.as_mut())
            .expect("a plan names only loaded sublayers")
    }

    /// Sends for the first weights of a pass over `sublayers`, whose mixtures have chosen what to stream.
    pub fn begin_pass(
        &mut self,
        sublayers: std::ops::Range<usize>,
        mover: &mut Mover,
        library: &Library,
    ) -> Result<()> {
        self.buffers.iter_mut().for_each(|buffer| buffer.waiting.clear());
        for (&index, guest) in self.guests.range(sublayers) {
            if !guest.matrices.is_empty() || guest.mixture.as_ref().is_some_and(Mixture::streams) {
                self.buffers[guest.buffer].waiting.push_back(index);
            }
        }
        let mut firsts = Vec::from_iter(self.buffers.iter().filter_map(|buffer| buffer.waiting.front()));
        firsts.sort_unstable();
        firsts.into_iter().try_for_each(|&sublayer| self.send(sublayer, mover, library))
    }

    fn send(&self, sublayer: usize, mover: &mut Mover, library: &Library) -> Result<()> {
        let guest = &self.guests[&sublayer];
        let buffer = &self.buffers[guest.buffer];
        guest.matrices.iter().try_for_each(|&source| mover.send(library, source, &[(0, buffer.memory.start)]))?;
        guest.mixture.iter().try_for_each(|mixture| mixture.send_streamed(mover, library))?;
        mover.mark(&buffer.filled)
    }

    /// The buffer that has the sublayer's weights, if any are streamed in this pass.
    fn buffer_of(&mut self, sublayer: usize) -> Option<&mut Buffer> {
        self.buffers.iter_mut().find(|buffer| buffer.waiting.front() == Some(&sublayer))
    }

    pub fn await_weights(&mut self, gpu: &Gpu, sublayer: usize) -> Result<()> {
        self.buffer_of(sublayer).map_or(Ok(()), |buffer| buffer.filled.await_on(gpu))
    }

    /// Sends for the buffer's next weights, which will arrive once the launches so far have run.
    pub fn release_weights(&mut self, gpu: &Gpu, sublayer: usize, mover: &mut Mover, library: &Library) -> Result<()> {
        let Some(buffer) = self.buffer_of(sublayer) else { return Ok(()) };
        buffer.waiting.pop_front();
        let Some(&next) = buffer.waiting.front() else { return Ok(()) };
        gpu.main.record(&buffer.emptied)?;
        mover.wait_for(&buffer.emptied)?;
        self.send(next, mover, library)
    }
}
