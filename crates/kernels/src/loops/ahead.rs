//! Prefetching for loops that are bound by memory, in one of two ways.
//!
//! A core's prefetches into L1 can have only some two dozen lines in flight, which is too few to draw its share of the
//! memory's bandwidth. Zen 3 has no other kind, but its hardware prefetcher adds more lines for each stream of addresses
//! that it recognises. So most kernels ask for a line from each of four distant streams in turn.
//!
//! CPUs with AVX-512 can prefetch into L2, which has room for more. Zen 4 drops such a request when it is busy, and the
//! line is then waited for in full. So those kernels read one stream, and ask for each line three times as it nears.

use crate::PanelJob;
use crate::layout::CACHE_LINE;

pub const STREAMS: usize = 4;
/// The bytes that are read for each [`Ahead::fetch`].
pub const FETCH_BYTES: usize = STREAMS * CACHE_LINE;

/// Which of the two ways an instruction set's kernels take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prefetching {
    /// Into L1, from [`STREAMS`] distant places. Such a kernel gains from being given that many panels at once.
    FourStreams,
    /// Into L2, three times for each line.
    OneStream,
}

/// Memory to prefetch, at the pace at which other memory is read. None of it need be valid.
#[derive(Clone, Copy)]
pub struct Ahead {
    starts: [*const u8; STREAMS],
    /// How far each pointer moves for `STREAMS` bytes that are read.
    pace: usize,
    /// Whether the first three pointers each ask for every line. It is a constant in any one kernel.
    repeated: bool,
}

impl Ahead {
    /// One stream, which is taken `step` bytes at a time.
    #[inline(always)]
    fn of(start: *const u8, step: usize) -> Self {
        let part = |index: usize| start.wrapping_add(index * step / STREAMS);
        Self { starts: [start, part(1), part(2), part(3)], pace: STREAMS, repeated: false }
    }

    /// An equal share from each of `starts`.
    #[inline(always)]
    pub fn of_each(starts: [*const u8; STREAMS]) -> Self {
        Self { starts, pace: 1, repeated: false }
    }

    /// Three places along one stream, the nearest first.
    #[inline(always)]
    pub fn repeated([near, middle, far]: [*const u8; 3]) -> Self {
        Self { starts: [near, middle, far, far], pace: STREAMS, repeated: true }
    }

    /// The memory from `offset` on in each of a job's panels, and in the panels that follow them. A lone panel is taken
    /// `step` bytes at a time.
    #[inline(always)]
    pub fn in_panels(job: &PanelJob, way: Prefetching, offset: usize, step: usize) -> Self {
        const BETWEEN_REQUESTS: usize = 3072;
        let start = |panel| job.panel(panel).wrapping_add(offset);
        if way == Prefetching::OneStream {
            let place = |index: usize| start(0).wrapping_add(index * BETWEEN_REQUESTS);
            Self::repeated([place(0), place(1), place(2)])
        } else if job.panels == STREAMS {
            Self::of_each([start(0), start(1), start(2), start(3)])
        } else {
            Self::of(start(0), step)
        }
    }

    /// What is due once `bytes` have been read.
    #[inline(always)]
    pub fn after(self, bytes: usize) -> Self {
        let [a, b, c, d] = self.starts;
        let by = bytes / STREAMS * self.pace;
        Self { starts: [a.wrapping_add(by), b.wrapping_add(by), c.wrapping_add(by), d.wrapping_add(by)], ..self }
    }

    /// Asks for four more lines; `index` counts the calls within a step.
    #[inline(always)]
    pub fn fetch(self, index: usize) {
        unroll!(line in [0 1 2 3] {
            if self.repeated {
                let offset = index * FETCH_BYTES + line * CACHE_LINE;
                unroll!(place in [2 1 0] { prefetch_to_l2(self.starts[place].wrapping_add(offset)) });
            } else {
                prefetch(self.starts[line].wrapping_add(index * CACHE_LINE));
            }
        });
    }

    /// A quarter of the lines: the first of them, and the distance to the next.
    #[inline(always)]
    pub fn quarter(self, index: usize) -> (*const u8, usize) {
        let index = index % STREAMS;
        let first = if self.repeated { self.starts[0].wrapping_add(index * CACHE_LINE) } else { self.starts[index] };
        (first, self.pace * CACHE_LINE)
    }
}

/// Prefetches a range a few lines at a time, so that memory works while a batch computes.
pub struct Lookahead {
    next: *const u8,
    end: *const u8,
}

impl Lookahead {
    const LINES_IN_STEP: usize = 3;

    #[inline(always)]
    pub fn of(start: *const u8, bytes: usize) -> Self {
        Self { next: start, end: start.wrapping_add(bytes) }
    }

    /// Returns whether there was anything left to ask for.
    #[inline(always)]
    pub fn step(&mut self) -> bool {
        let more = self.next < self.end;
        if more {
            for line in 0..Self::LINES_IN_STEP {
                prefetch(self.next.wrapping_add(line * CACHE_LINE));
            }
            self.next = self.next.wrapping_add(Self::LINES_IN_STEP * CACHE_LINE);
        }
        more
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

#[inline(always)]
fn prefetch_to_l2(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as in `prefetch`.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    prefetch(address);
}
