//! Measures what this host can do at best, to set the profile against.

use std::hint::black_box;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use crate::dispatch::trials::KernelTrial;
use crate::drivers::cpu::Cpu;
use crate::memory::buffer::{Arena, SharedPtr};
use crate::weights::matrix::Matrix;
use widelane_base::Result;
use widelane_base::gguf::TensorType;
use widelane_kernels::Isa;
use widelane_kernels::layout::CACHE_LINE;
use widelane_kernels::prefetch;

/// Less than this could sit in a last-level cache.
const LEAST_BYTES: usize = 256 << 20;
const MOST_BYTES: usize = 2 << 30;
const ITEM_BYTES: usize = 256 << 10;
const GEMM_TOKENS: usize = 96;
const ROUNDS: usize = 2;

/// The best of a few rounds on all threads.
#[derive(Clone, Copy, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Limits {
    /// Streaming memory with no arithmetic, in GB/s.
    pub read_gb_s: f64,
    /// The fastest Q4_K GEMM on a panel that stays in cache, in billions of multiply-adds a second.
    pub gemm_gmacs: f64,
}

impl Cpu {
    /// Reads the packed `matrices` if they are large enough, so as to take no more memory.
    pub fn measure_limits<'a>(&mut self, mut matrices: impl Iterator<Item = &'a Matrix>) -> Result<Limits> {
        self.begin_pass(1);
        let read_gb_s = match matrices.find_map(Matrix::arena).filter(|arena| arena.len() >= LEAST_BYTES) {
            Some(weights) => self.read_rate(weights),
            None => {
                let arena = Arena::new(LEAST_BYTES)?;
                let memory = SharedPtr::new(arena.start());
                // SAFETY: the items are disjoint parts of the arena. Unwritten pages would all be one page of zeros.
                self.pool.run(LEAST_BYTES / ITEM_BYTES, &|item, _| unsafe {
                    memory.slice(item * ITEM_BYTES, ITEM_BYTES).fill(1);
                });
                self.read_rate(&arena)
            }
        };
        self.begin_pass(GEMM_TOKENS);
        let isas = Isa::available();
        let gemm_gmacs =
            isas.iter().skip(usize::from(isas.len() > 1)).map(|&isa| self.gemm_rate(isa)).fold(0.0, f64::max);
        Ok(Limits { read_gb_s, gemm_gmacs })
    }

    fn read_rate(&mut self, arena: &Arena) -> f64 {
        let (memory, items) = (SharedPtr::new(arena.start()), arena.len().min(MOST_BYTES) / ITEM_BYTES);
        // Which way of asking draws the most differs from CPU to CPU: how far ahead, and how many streams at once.
        let rate_with = |(distance, streams): (usize, usize)| {
            self.best_rate(items, ITEM_BYTES, &|item| {
                let (mut sum, length) = (0, ITEM_BYTES / streams);
                for offset in (item * length..(item + 1) * length).step_by(CACHE_LINE) {
                    for at in (0..streams).map(|stream| stream * items * length + offset) {
                        prefetch(memory.at(at + distance));
                        // SAFETY: within the arena, which nothing writes any more.
                        let line = unsafe { memory.at(at).cast::<[u64; 8]>().read() };
                        sum = line.into_iter().fold(sum, |sum, word| sum ^ word);
                    }
                }
                black_box(sum);
            })
        };
        [(0, 1), (2048, 1), (8192, 1), (2048, 2), (512, 4), (2048, 4)].map(rate_with).into_iter().fold(0.0, f64::max)
    }

    fn gemm_rate(&mut self, isa: Isa) -> f64 {
        let threads = self.pool.active();
        let trials: Vec<_> =
            (0..threads).filter_map(|_| KernelTrial::new(TensorType::Q4_K, isa, GEMM_TOKENS, 4)).collect();
        let Some(work) = trials.first().map(KernelTrial::multiply_adds) else { return 0.0 };
        let trials: Vec<_> = trials.into_iter().map(Mutex::new).collect();
        let repeats = if isa == Isa::Scalar { 10 } else { 500 };
        self.best_rate(threads, repeats * work, &|item| {
            let mut trial = trials[item].lock().unwrap_or_else(PoisonError::into_inner);
            (0..repeats).for_each(|_| _ = black_box(trial.run()));
        })
    }

    /// Billions of units a second.
    fn best_rate(&mut self, items: usize, units_in_item: usize, body: &(dyn Fn(usize) + Sync)) -> f64 {
        let round = |_| {
            let started = Instant::now();
            self.pool.run(items, &|item, _| body(item));
            (items * units_in_item) as f64 / started.elapsed().as_secs_f64() / 1e9
        };
        (0..ROUNDS).map(round).fold(0.0, f64::max)
    }
}
