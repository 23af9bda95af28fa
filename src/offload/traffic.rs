//! What has crossed between the host and a device, and where experts have run.

use std::fmt;

use super::sublayers;

/// A device's counts over some passes. A pick is one token's use of one expert.
#[derive(Clone, Copy, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Traffic {
    /// Picks of experts that the device already held.
    pub held_picks: u64,
    /// Picks of experts that were sent to it for one pass.
    pub streamed_picks: u64,
    /// Picks that it left to the CPU.
    pub host_picks: u64,
    /// The held picks' share of all three, if there were any.
    pub hit_rate: Option<f64>,
    /// Weights that were sent for one pass, or into the cache of experts.
    pub bytes_streamed: u64,
    /// How many experts the device now holds.
    pub held_experts: u64,
    /// How many its layers have.
    pub experts: u64,
    /// The most of the device's memory that has been in use since it was opened.
    pub peak_bytes: u64,
}

impl Traffic {
    pub(super) fn between(earlier: &sublayers::Traffic, now: &sublayers::Traffic) -> Self {
        let gain = |count: fn(&sublayers::Traffic) -> u64| count(now).saturating_sub(count(earlier));
        let (held_picks, streamed_picks) = (gain(|it| it.held_picks), gain(|it| it.streamed_picks));
        let host_picks = gain(|it| it.host_picks);
        let picks = held_picks as f64 + streamed_picks as f64 + host_picks as f64;
        Self {
            held_picks,
            streamed_picks,
            host_picks,
            hit_rate: (picks > 0.0).then(|| held_picks as f64 / picks),
            bytes_streamed: gain(|it| it.bytes_streamed),
            held_experts: now.held_experts,
            experts: now.experts,
            peak_bytes: now.peak_bytes,
        }
    }
}

impl fmt::Display for Traffic {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { held_picks, streamed_picks, host_picks, hit_rate, bytes_streamed, peak_bytes, .. } = *self;
        if let Some(rate) = hit_rate {
            let percent = 100.0 * rate;
            write!(out, "experts: {held_picks} picks held ({percent:.1}%), {streamed_picks} streamed, ")?;
            write!(out, "{host_picks} on the CPU; ")?;
        }
        write!(out, "{} MB streamed; at most {} MB in use", bytes_streamed / 1_000_000, peak_bytes.div_ceil(1_000_000))
    }
}
