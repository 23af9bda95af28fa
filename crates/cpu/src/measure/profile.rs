//! Where the time of forward passes goes.

use std::time::Instant;

use serde::Serialize;

use crate::threads::pool::PoolTime;
use widelane_kernels::Phase;

/// The time and work of one kind of step at one batch size.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ProfileRow {
    /// Whether the passes had one token or more.
    pub phase: Phase,
    /// The step, such as `ffn_down`.
    pub role: &'static str,
    /// Tokens in the pass.
    pub batch: usize,
    /// How often the step ran.
    pub calls: u64,
    /// Wall-clock time.
    pub seconds: f64,
    /// The part of `seconds` outside any parallel loop.
    pub serial_seconds: f64,
    /// The part of `seconds` that the average thread spent waiting at a barrier.
    pub wait_seconds: f64,
    /// Weights, KV cache and recurrent state that were read.
    pub bytes: u64,
    /// Multiply-adds.
    pub multiply_adds: u64,
}

/// A record of forward passes. The steps follow one another with no gaps.
#[derive(Debug, Default)]
pub struct Profile {
    rows: Vec<ProfileRow>,
    open: Option<(usize, Instant)>,
}

impl Profile {
    /// The steps, in the order in which they first ran.
    pub fn rows(&self) -> &[ProfileRow] {
        &self.rows
    }

    /// Ends the open step, and opens `next` for a pass of `batch` tokens.
    pub(crate) fn lap(&mut self, parallel: PoolTime, next: Option<&'static str>, batch: usize) {
        let now = Instant::now();
        if let Some((index, since)) = self.open {
            let row = &mut self.rows[index];
            row.seconds += (now - since).as_secs_f64();
            row.serial_seconds += (now - since).saturating_sub(parallel.wall).as_secs_f64();
            row.wait_seconds += parallel.waiting.as_secs_f64();
        }
        self.open = next.map(|role| {
            let index = self.rows.iter().position(|row| row.batch == batch && row.role == role).unwrap_or_else(|| {
                self.rows.push(ProfileRow {
                    phase: Phase::of_batch(batch),
                    role,
                    batch,
                    calls: 0,
                    seconds: 0.0,
                    serial_seconds: 0.0,
                    wait_seconds: 0.0,
                    bytes: 0,
                    multiply_adds: 0,
                });
                self.rows.len() - 1
            });
            self.rows[index].calls += 1;
            (index, now)
        });
    }

    pub(crate) fn add_work(&mut self, bytes: usize, multiply_adds: usize) {
        if let Some((index, _)) = self.open {
            self.rows[index].bytes += bytes as u64;
            self.rows[index].multiply_adds += multiply_adds as u64;
        }
    }
}
