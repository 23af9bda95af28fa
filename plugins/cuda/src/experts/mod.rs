//! The routed experts of one sublayer that the host keeps: those that are cached, and where each runs in a pass.

mod exchange;
mod fetching;
mod policy;

pub use exchange::Exchange;
pub use fetching::Fetching;
pub use policy::Rates;

use widelane_plugin::popularity::Popularity;

use crate::compile::Library;
use crate::driver::{Address, Gpu};
use crate::memory::{Memory, footprint};
use crate::mover::{Mover, Source};
use crate::sublayer::Experts;
use crate::{Result, sublayers};

/// The cache is allocated, and gives way, in pieces of up to this size, if an expert is no larger.
const CHUNK_BYTES: usize = 32 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Held,
    Streamed,
    Fetched,
    Host,
}

pub struct Mixture {
    pub count: usize,
    pub used: usize,
    pub expert_bytes: usize,
    /// An expert's matrices, if the host has them packed. Otherwise it runs them all.
    pub sources: Option<Vec<Source>>,
    /// For each expert, its place in the cache, or 0.
    cached: Vec<Address>,
    chunks: Vec<Memory>,
    /// The experts that are streamed for this pass, in rising order, and where to.
    streamed: Vec<(usize, Address)>,
    /// For each expert, where this pass finds it, or 0 if the host runs it.
    pub table: Vec<Address>,
    /// In a pass of one row, bit k says that the device fetches the kth miss by itself.
    pub fetched_misses: u32,
    popularity: Popularity,
}

impl Mixture {
    pub fn new(experts: &Experts, sources: Option<Vec<Source>>) -> Self {
        let Experts { count, used, expert_bytes, .. } = *experts;
        let (cached, table, popularity) = (vec![0; count], vec![0; count], Popularity::new(count));
        let (chunks, streamed) = Default::default();
        Self { count, used, expert_bytes, sources, cached, chunks, streamed, table, fetched_misses: 0, popularity }
    }

    /// The number of experts that the driver's rounding wastes least of.
    pub fn experts_in_chunk(&self) -> usize {
        let most = (CHUNK_BYTES / self.expert_bytes).max(1);
        (most.div_ceil(4)..=most).min_by_key(|count| footprint(count * self.expert_bytes) / count).unwrap_or(1)
    }

    pub fn held(&self) -> usize {
        self.cached.iter().filter(|&&place| place != 0).count()
    }

    /// What one expert takes to send.
    pub fn panel_bytes(&self) -> usize {
        self.sources.iter().flatten().map(|source| source.matrix.panels() * source.matrix.panel_bytes()).sum()
    }

    fn send(&self, mover: &mut Mover, library: &Library, places: &[(usize, Address)]) -> Result<()> {
        self.sources.iter().flatten().try_for_each(|&source| mover.send(library, source, places))
    }

    /// Gives the cache room for `count` experts, and starts it with the first ones.
    pub fn fill(&mut self, gpu: &Gpu, mover: &mut Mover, library: &Library, count: usize) -> Result<()> {
        let in_chunk = self.experts_in_chunk();
        for first in (0..count).step_by(in_chunk) {
            let experts = first..count.min(first + in_chunk);
            let chunk = gpu.allocate(experts.len() * self.expert_bytes)?;
            let places = Vec::from_iter(experts.zip((chunk.start..).step_by(self.expert_bytes)));
            self.send(mover, library, &places)?;
            places.into_iter().for_each(|(expert, place)| self.cached[expert] = place);
            self.chunks.push(chunk);
        }
        Ok(())
    }

    /// Frees part of the cache, which the device must not be using.
    pub fn give_way(&mut self) {
        let Some(chunk) = self.chunks.pop() else { return };
        let inside = chunk.start..chunk.start + chunk.bytes as u64;
        self.cached.iter_mut().filter(|place| inside.contains(place)).for_each(|place| *place = 0);
    }

    /// Sets [`table`](Self::table) for a pass that streams `streamed` of the experts that are not cached, to `room`.
    pub fn begin_pass(&mut self, streamed: usize, room: Address) {
        let missing = (0..self.count).filter(|&expert| self.cached[expert] == 0).take(streamed);
        self.streamed.clear();
        self.streamed.extend(missing.zip((room..).step_by(self.expert_bytes)));
        self.table.copy_from_slice(&self.cached);
        self.streamed.iter().for_each(|&(expert, place)| self.table[expert] = place);
    }

    pub fn streams(&self) -> bool {
        !self.streamed.is_empty()
    }

    pub fn send_streamed(&self, mover: &mut Mover, library: &Library) -> Result<()> {
        self.send(mover, library, &self.streamed)
    }

    /// Where each of the pass's picks runs.
    pub fn sides(&self, picks: &[u32]) -> impl Iterator<Item = Side> {
        let mut fetched = if picks.len() == self.used { self.fetched_misses } else { 0 };
        picks.iter().map(move |&expert| match (self.cached[expert as usize], self.table[expert as usize]) {
            (0, 0) => {
                let side = if fetched & 1 == 1 { Side::Fetched } else { Side::Host };
                fetched >>= 1;
                side
            }
            (0, _) => Side::Streamed,
            _ => Side::Held,
        })
    }

    /// Counts where the pass's picks ran, and learns from them.
    pub fn observe(&mut self, picks: &[u32], traffic: &mut sublayers::Traffic) {
        for side in self.sides(picks) {
            *match side {
                Side::Held => &mut traffic.held_picks,
                Side::Streamed | Side::Fetched => &mut traffic.streamed_picks,
                Side::Host => &mut traffic.host_picks,
            } += 1;
            traffic.bytes_streamed += if side == Side::Fetched { self.panel_bytes() as u64 } else { 0 };
        }
        self.popularity.observe(picks, self.used);
    }

    /// Starts to copy in one expert that missed, if it is worth it. The next pass must wait for the mover.
    pub fn admit(&mut self, picks: &[u32], mover: &mut Mover, library: &Library) -> Result<bool> {
        let replacement = self.popularity.replacement(picks, |expert| self.cached[expert] != 0);
        let Some((newcomer, leaver)) = replacement else { return Ok(false) };
        // Copies that queued up would hold up the next pass.
        if !mover.is_idle()? {
            return Ok(false);
        }
        let place = std::mem::take(&mut self.cached[leaver]);
        self.send(mover, library, &[(newcomer, place)])?;
        self.cached[newcomer] = place;
        Ok(true)
    }
}
