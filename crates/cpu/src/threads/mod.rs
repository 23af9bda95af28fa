//! How many threads to use, and the pool that holds them.

pub mod nodes;
pub mod pool;
mod sync;

use widelane_base::os::{self, LogicalCpu};

/// Up to this many tokens, a product waits for memory more than for arithmetic.
pub const STREAMED_TOKENS: usize = 3;

/// Thread counts for the two phases.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Threads {
    /// For batches of more than a few tokens.
    pub prefill: usize,
    /// For one token at a time, or a few.
    pub decode: usize,
}

impl Threads {
    #[doc(hidden)]
    pub fn exactly(count: usize) -> Self {
        Self { prefill: count, decode: count }
    }

    /// The defaults for this process, within its affinity mask and its cgroup's quota.
    pub fn detect() -> Self {
        Self::for_cpus(&os::allowed_cpus(), std::thread::available_parallelism().map_or(1, usize::from))
    }

    /// Prefill is bound by arithmetic and takes every logical CPU; work is claimed in pieces, so slow cores only help.
    /// Decode is bound by memory and waits at many barriers, so it takes one thread for each core, and leaves out
    /// cores with less than a third of the best one's capacity.
    fn for_cpus(cpus: &[LogicalCpu], limit: usize) -> Self {
        let best = cpus.iter().map(|cpu| cpu.capacity).max().unwrap_or(0);
        let cores: std::collections::BTreeSet<_> =
            cpus.iter().filter(|cpu| 3 * cpu.capacity >= best).map(|cpu| cpu.core).collect();
        Self { prefill: limit, decode: if cores.is_empty() { limit } else { cores.len().min(limit) } }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counts(cpus: impl Iterator<Item = (usize, usize)>, limit: usize) -> (usize, usize) {
        let cpus: Vec<_> = cpus.map(|(core, capacity)| LogicalCpu { core, capacity }).collect();
        let threads = Threads::for_cpus(&cpus, limit);
        (threads.prefill, threads.decode)
    }

    #[test]
    fn a_small_batch_takes_the_threads_of_decode() {
        let floats = crate::Dispatch::new(None, false, None).unwrap().floats().0;
        let mut cpu = crate::Cpu::new(Threads { prefill: 4, decode: 2 }, floats).unwrap();
        let active = [1, 2, 3, 4, 512].map(|tokens| {
            cpu.begin_pass(tokens);
            cpu.pool.active()
        });
        assert_eq!(active, [2, 2, 2, 4, 4]);
    }

    #[test]
    fn defaults_follow_the_topology_and_the_quota() {
        assert_eq!(counts((0..16).map(|cpu| (cpu % 8, 1024)), 16), (16, 8), "SMT");
        assert_eq!(counts((0..20).map(|cpu| (cpu, if cpu < 8 { 1024 } else { 700 })), 20), (20, 20), "hybrid");
        assert_eq!(counts((0..8).map(|cpu| (cpu, if cpu < 4 { 1024 } else { 250 })), 8), (8, 4), "little cores");
        assert_eq!(counts((0..64).map(|cpu| (cpu, 1024)), 1), (1, 1), "a quota under two CPUs");
        assert_eq!(counts(std::iter::empty(), 6), (6, 6), "no topology");
    }
}
