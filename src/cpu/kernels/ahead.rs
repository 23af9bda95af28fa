//! Prefetching, in several streams at once.
//!
//! A core's own prefetches can have only some two dozen lines in flight, which is too few to draw its share of the
//! memory's bandwidth. The hardware's prefetcher adds more for each stream of addresses that it recognises. So loops
//! that are bound by memory ask for a line from each of four distant streams in turn.

use crate::cpu::layout::CACHE_LINE;

pub const STREAMS: usize = 4;
/// The bytes that one [`Ahead::fetch`] asks for.
pub const FETCH_BYTES: usize = STREAMS * CACHE_LINE;

/// Memory to prefetch, at the pace at which other memory is read. None of it need be valid.
#[derive(Clone, Copy)]
pub struct Ahead {
    starts: [*const u8; STREAMS],
    /// How far each pointer moves for `STREAMS` bytes that are read.
    pace: usize,
}

impl Ahead {
    /// One stream, which is taken `step` bytes at a time.
    #[inline(always)]
    pub fn of(start: *const u8, step: usize) -> Self {
        let part = |index: usize| start.wrapping_add(index * step / STREAMS);
        Self { starts: [start, part(1), part(2), part(3)], pace: STREAMS }
    }

    /// An equal share from each of `starts`.
    #[inline(always)]
    pub fn of_each(starts: [*const u8; STREAMS]) -> Self {
        Self { starts, pace: 1 }
    }

    /// What is due once `bytes` have been read.
    #[inline(always)]
    pub fn after(self, bytes: usize) -> Self {
        let [a, b, c, d] = self.starts;
        let by = bytes / STREAMS * self.pace;
        Self { starts: [a.wrapping_add(by), b.wrapping_add(by), c.wrapping_add(by), d.wrapping_add(by)], ..self }
    }

    /// Asks for one more line of each stream; `index` counts the calls within a step.
    #[inline(always)]
    pub fn fetch(self, index: usize) {
        unroll!(stream in [0 1 2 3] { prefetch(self.starts[stream].wrapping_add(index * CACHE_LINE)) });
    }

    /// The start of one of the streams, and the distance between its lines.
    #[inline(always)]
    pub fn stream(self, index: usize) -> (*const u8, usize) {
        (self.starts[index % STREAMS], self.pace * CACHE_LINE)
    }
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{0}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}
