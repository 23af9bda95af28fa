//! Decides, at the end of a load, how the device shares with the host the sublayers that it cannot keep whole.

use std::time::Instant;

use crate::arguments::KV_BLOCK;
use crate::device::Device;
use crate::experts::Fetching;
use crate::matrix::Matrix;
use crate::memory::footprint;
use crate::pool::{UNTAKEN_BYTES, with_waste};
use crate::streaming::Guest;
use crate::sublayer::{Body, Place};
use crate::{Failure, Result, abi, sublayers};

/// A position of attention takes float operations, which cost about this many of the tensor cores' multiply-adds.
const FLOAT_COST: usize = 8;
/// Fetching must make a token's misses this much faster. Where the host alone fills its memory bus, it does not.
const LEAST_GAIN: f64 = 1.1;
/// A time is the median of this many.
const TRIALS: usize = 11;

impl Device {
    /// Tells each guest how much work the device has between the guest before it and its own end.
    pub fn count_work(&mut self) {
        let (mut for_token, mut for_position) = (0, 0);
        let all = |matrices: &[Matrix]| matrices.iter().map(Matrix::multiply_adds).sum::<usize>();
        for sublayer in self.sublayers.values() {
            for_token += match &sublayer.body {
                Body::Attention(it) => {
                    for_position += if it.window().is_none() { 2 * FLOAT_COST * it.output.depth } else { 0 };
                    all(&it.inputs) + it.output.multiply_adds()
                }
                Body::Delta(it) => all(&it.inputs) + it.output.multiply_adds(),
                Body::Ffn(it) => all(&it.matrices()),
                Body::Experts(it) => {
                    it.used * all(&it.routed.matrices()) + it.shared.as_ref().map_or(0, |it| all(&it.matrices()))
                }
                Body::LayerInput(it) => all(&[it.gate, it.projection]),
            };
            if let Some(guest) = self.streaming.guests.get_mut(&sublayer.index) {
                (guest.multiply_adds, guest.multiply_adds_for_position) =
                    (std::mem::take(&mut for_token), std::mem::take(&mut for_position));
            }
        }
    }

    /// Divides what is left of the memory between the buffers for streaming and the caches of experts.
    pub fn share_with_host(&mut self, context: usize, host: &sublayers::Host) -> Result<()> {
        let guests = || self.streaming.guests.values();
        let movable = |guest: &Guest| {
            guest.mixture.iter().filter(|it| it.sources.is_some()).map(|it| it.count * it.expert_bytes).sum::<usize>()
        };
        let is_cached = |guest: &&Guest| guest.matrices.is_empty();
        let cacheable: usize = guests().filter(is_cached).map(movable).sum();

        // The buffers cannot give way, so they leave room for the longest pass, which is planned now, and for the context.
        let pools = [&self.pools, &self.visitor_pools];
        let states: usize =
            pools.iter().map(|pools| with_waste(pools.classes[0].pages.bytes) * context.div_ceil(KV_BLOCK)).sum();
        let spare = self.gpu.account.left().saturating_sub(states + UNTAKEN_BYTES);
        let share_beyond = |room: usize| 1.0 - (room as f64 / cacheable.max(1) as f64).min(0.75);
        // The buffers themselves leave less to the cache, which gives way in whole chunks.
        let largest = guests().filter(is_cached).map(movable).max().unwrap_or(0);
        let missing_share = share_beyond(spare.saturating_sub(2 * largest));
        let chunk = |guest: &Guest| guest.mixture.as_ref().map_or(0, |it| it.experts_in_chunk() * it.expert_bytes);
        let wanted = |guest: &Guest| match is_cached(&guest) && self.forced.cached.is_none() {
            true => movable(guest).min((movable(guest) as f64 * missing_share) as usize + chunk(guest)),
            false => guest.matrix_bytes + movable(guest),
        };
        let least = guests().map(|guest| guest.matrix_bytes).max().unwrap_or(0);
        let buffer_bytes =
            guests().map(wanted).max().unwrap_or(0).min(spare / if cacheable > 0 { 4 } else { 3 }).max(least);
        self.streaming.allocate(&self.gpu, buffer_bytes)?;
        let visitor_class = self.pools.classes.len();
        for sublayer in self.sublayers.values_mut().filter(|sublayer| sublayer.place == Place::Visitor) {
            sublayer.matrices_at = self.streaming.room(&self.streaming.guests[&sublayer.index]).0;
            sublayer.home.class = visitor_class;
        }

        self.plans.forget();
        (self.scratch, self.upload) = Default::default();
        if let Some(most_used) = self.streaming.mixtures().map(|mixture| mixture.used).max() {
            let (rows, [in_batch, alone]) = (self.limits.batch.min(32), [0, 1]);
            let fetched = (1..=most_used).take_while(|&count| cacheable > 0 && self.has_room_to_try(count));
            let ways = Vec::from_iter([(rows, 0), (1, 0)].into_iter().chain(fetched.map(|count| (1, count))));
            let seconds = self.time_ways(host, &ways)?;
            self.rates.host_in_batch = seconds[in_batch] / (rows * most_used) as f64;
            self.rates.host_alone = seconds[alone] / most_used as f64;
            let gains = |&way: &usize| seconds[way] * LEAST_GAIN < seconds[alone];
            let best = (alone..ways.len()).filter(gains).min_by(|&one, &other| seconds[one].total_cmp(&seconds[other]));
            self.arrange_fetching(self.forced.streamed.unwrap_or(best.map_or(0, |way| ways[way].1)).min(most_used))?;
        }
        // The cache takes all else, and gives it back as passes and sequences come to need it.
        self.fill_caches(cacheable)
    }

    fn largest_expert(&self) -> usize {
        self.streaming.mixtures().map(|mixture| mixture.expert_bytes).max().unwrap_or(0)
    }

    /// Trials fetch into the buffers for streaming.
    fn has_room_to_try(&self, experts: usize) -> bool {
        self.streaming.guests.values().all(|guest| experts * self.largest_expert() <= self.streaming.room(guest).1)
    }

    /// The median seconds for each way: a number of tokens that pick alike, and how many of their experts the device
    /// fetches while the host runs the rest. The ways take turns, and each trial takes other experts, from memory.
    fn time_ways(&mut self, host: &sublayers::Host, ways: &[(usize, usize)]) -> Result<Vec<f64>> {
        let guests = self.streaming.guests.iter();
        let mixtures = guests.filter_map(|(&index, guest)| Some((index, guest, guest.mixture.as_ref()?)));
        let (mut times, layers) = (vec![Vec::new(); ways.len()], mixtures.clone().count());
        for (trial, (index, guest, mixture)) in mixtures.cycle().enumerate().take(TRIALS * ways.len()) {
            let (rows, fetched) = ways[trial % ways.len()];
            let first = trial / layers * mixture.used % (mixture.count - mixture.used + 1);
            let picks = Vec::from_iter(first as u32..(first + mixture.used) as u32);
            let fetching = Fetching::new(mixture, fetched, self.streaming.room(guest).0).filter(|_| fetched > 0);
            let launch = fetching.zip(self.sublayers[&index].hosted_experts());
            let launch = launch.map(|(fetching, experts)| fetching.launch(experts, self.exchange.picks.address));
            self.library.provide(&self.gpu, launch.iter().map(|launch| &launch.kernel))?;
            bytemuck::cast_slice_mut(self.exchange.picks.contents())[..picks.len()].copy_from_slice(&picks);
            let for_host = &picks[launch.as_ref().map_or(0, |launch| launch.grid[1])..];

            let started = Instant::now();
            launch.iter().try_for_each(|launch| self.library.launch(&self.gpu.main, launch))?;
            let ran = self.exchange.rehearse(host, (index, mixture), rows, for_host);
            ran.and(self.gpu.main.finish())?;
            times[trial % ways.len()].push(started.elapsed().as_secs_f64());
        }
        times.iter_mut().for_each(|times| times.sort_by(f64::total_cmp));
        Ok(times.iter().map(|times| times[TRIALS / 2]).collect())
    }

    /// Has the device fetch a share of each token's misses: `fetched` of them, if all its picks miss.
    fn arrange_fetching(&mut self, fetched: usize) -> Result<()> {
        let expert_bytes = self.largest_expert();
        if fetched == 0 || footprint(fetched * expert_bytes) > self.gpu.account.left() / 4 {
            return Ok(());
        }
        let room = self.gpu.allocate(fetched * expert_bytes)?;
        for sublayer in self.sublayers.values_mut().filter(|sublayer| sublayer.place == Place::Shared) {
            let Body::Experts(experts) = &mut sublayer.body else { continue };
            let mixture = self.streaming.mixture_mut(sublayer.index);
            experts.fetching = Fetching::new(mixture, fetched, room.start);
            mixture.fetched_misses = experts.fetching.map_or(0, |fetching| fetching.misses);
        }
        self.weights.push(room);
        Ok(())
    }

    /// Gives each mixture the same share of its experts, which take `cacheable` bytes in all.
    fn fill_caches(&mut self, mut cacheable: usize) -> Result<()> {
        let cached = self.streaming.guests.values_mut().filter(|guest| guest.matrices.is_empty());
        for mixture in cached.filter_map(|guest| guest.mixture.as_mut()).filter(|mixture| mixture.sources.is_some()) {
            let share = (self.gpu.account.left() as f64 / cacheable as f64).min(1.0);
            cacheable -= mixture.count * mixture.expert_bytes;
            let count = self.forced.cached.unwrap_or((share * mixture.count as f64) as usize).min(mixture.count);
            match mixture.fill(&self.gpu, &mut self.mover, &self.library, count) {
                // Allocations are rounded up, so the last one may not fit.
                Ok(()) | Err(Failure(abi::NO_MEMORY, _)) => {}
                Err(failure) => return Err(failure),
            }
        }
        self.mover.finish()
    }
}
