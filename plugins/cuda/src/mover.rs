//! Brings the host's panels to the device as tiles, beside whatever the main stream is doing.

use std::time::Instant;

use crate::Result;
use crate::arguments::{GROUP, MOST_PIECES, Pack};
use crate::compile::Library;
use crate::driver::{Address, Event, Gpu, Stream};
use crate::kernel::{Kernel, Launch};
use crate::matrix::Matrix;
use crate::memory::{Memory, Pinned};

/// Large enough that starting a copy and its kernel costs little beside them.
const STAGING_BYTES: usize = 16 << 20;

/// A matrix in the host's memory, or a stack of them.
#[derive(Clone, Copy)]
pub struct Source {
    pub matrix: Matrix,
    /// Valid during the load, and after it if the host keeps them.
    pub panels: *const u8,
}

/// Panels are copied into a lane's staging memory and rearranged from there. With two lanes, one is always copying.
struct Lane {
    stream: Stream,
    staging: Memory,
}

pub struct Mover {
    lanes: [Lane; 2],
    turn: usize,
    /// All the bytes that it has been asked to move.
    pub bytes_moved: u64,
}

/// Marks all the moves that were asked for before it.
pub struct Arrival([Event; 2]);

impl Arrival {
    pub fn new() -> Result<Self> {
        Ok(Self([Event::new()?, Event::new()?]))
    }

    /// Holds up later work on the main stream until the moves are done.
    pub fn await_on(&self, gpu: &Gpu) -> Result<()> {
        self.0.iter().try_for_each(|event| gpu.main.wait_for(event))
    }
}

impl Mover {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let lane = || -> Result<Lane> { Ok(Lane { stream: Stream::new()?, staging: gpu.allocate(STAGING_BYTES)? }) };
        Ok(Self { lanes: [lane()?, lane()?], turn: 0, bytes_moved: 0 })
    }

    /// The best of a few copies from pinned memory, in bytes a second.
    pub fn measure_link(&self) -> Result<f64> {
        let (mut source, Lane { stream, staging }) = (Pinned::new(STAGING_BYTES)?, &self.lanes[0]);
        let mut best = 0.0_f64;
        for _ in 0..4 {
            let started = Instant::now();
            stream.upload(staging.start, source.contents())?;
            stream.finish()?;
            best = best.max(STAGING_BYTES as f64 / started.elapsed().as_secs_f64());
        }
        Ok(best)
    }

    /// Moves each listed member of the stack, which is 0 for a lone matrix, to its place plus the matrix's own offset.
    /// The list rises, and neighbours in it travel together.
    pub fn send(&mut self, library: &Library, source: Source, places: &[(usize, Address)]) -> Result<()> {
        let matrix = source.matrix;
        let (panels, panel_bytes) = (matrix.panels(), matrix.panel_bytes());
        let panels_in_piece = panels.min(STAGING_BYTES / panel_bytes);
        let pieces_at_once = if panels_in_piece < panels { 1 } else { STAGING_BYTES / (panels * panel_bytes) };
        for places in places.chunks(pieces_at_once.min(MOST_PIECES)) {
            for first in (0..panels).step_by(panels_in_piece) {
                let count = panels_in_piece.min(panels - first);
                self.turn = 1 - self.turn;
                let Lane { stream, staging } = &self.lanes[self.turn];
                let mut staged = 0;
                for run in places.chunk_by(|before, after| before.0 + 1 == after.0) {
                    let (start, len) = ((run[0].0 * panels + first) * panel_bytes, run.len() * count * panel_bytes);
                    // SAFETY: the host's panels hold every member of the stack.
                    stream.upload(staging.start + staged, unsafe {
                        std::slice::from_raw_parts(source.panels.add(start), len)
                    })?;
                    staged += len as u64;
                }
                self.bytes_moved += staged;

                let mut tiles = [0; MOST_PIECES];
                for (tiles, (_, place)) in tiles.iter_mut().zip(places) {
                    *tiles = place + matrix.tiles + (first * matrix.tiled_panel_bytes()) as u64;
                }
                let job =
                    Pack { panels: staging.start, tiles, panels_in_piece: count as u32, depth: matrix.depth as u32 };
                let grid = [(count * matrix.depth.div_ceil(GROUP)).div_ceil(4), places.len(), 1];
                library.launch(stream, &Launch::new(Kernel::Pack(matrix.ty), grid, 128, &job))?;
            }
        }
        Ok(())
    }

    pub fn mark(&self, arrival: &Arrival) -> Result<()> {
        self.lanes.iter().zip(&arrival.0).try_for_each(|(lane, event)| lane.stream.record(event))
    }

    /// Holds up later moves until `event`.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        self.lanes.iter().try_for_each(|lane| lane.stream.wait_for(event))
    }

    pub fn is_idle(&self) -> Result<bool> {
        Ok(self.lanes[0].stream.is_idle()? && self.lanes[1].stream.is_idle()?)
    }

    pub fn finish(&self) -> Result<()> {
        self.lanes.iter().try_for_each(|lane| lane.stream.finish())
    }
}
