//! Which experts are worth streaming to the device. It knows nothing of CUDA.

/// What one expert costs, in seconds.
#[derive(Clone, Copy, Default)]
pub struct Rates {
    pub to_send: f64,
    /// On the host, for one pick, which is bound by memory.
    pub host_alone: f64,
    /// On the host, for each pick among many.
    pub host_in_batch: f64,
    /// The share by which the host has lately taken longer than those two say, as it does beside a busy link.
    pub host_delay: f64,
}

impl Rates {
    /// The host's seconds for an expert that gets `picks` on average, as they were timed.
    fn on_host(&self, picks: f64) -> f64 {
        (self.host_alone * (1.0 - (-picks).exp())).max(self.host_in_batch * picks)
    }

    /// Learns from a layer in which the host took `seconds` for that many `experts`. With none, it is trusted a little
    /// more again, or one bad moment would keep it out for good.
    pub fn observe_host(&mut self, experts: usize, picks: f64, seconds: f64) {
        let (delay, weight) =
            if experts == 0 { (0.0, 0.01) } else { (seconds / (experts as f64 * self.on_host(picks)) - 1.0, 0.05) };
        self.host_delay += weight * (delay.clamp(-0.5, 4.0) - self.host_delay);
    }

    /// How many of the `missing` experts to stream, if each gets `picks` on average and the device needs `busy` seconds
    /// for the layer. The link works all the time, but the host only between the router and the sum, so the host's share
    /// is what makes it end with the link.
    pub fn worth_streaming(&self, missing: usize, picks: f64, busy: f64) -> usize {
        let on_host = self.on_host(picks) * (1.0 + self.host_delay);
        let for_host = (missing as f64 * self.to_send - busy) / (on_host + self.to_send);
        missing - (for_host.max(0.0) as usize).min(missing)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn longer_passes_stream_more() {
        let rates = Rates { to_send: 50e-6, host_alone: 25e-6, host_in_batch: 2.5e-6, host_delay: 0.0 };
        let streamed = |picks: f64| rates.worth_streaming(100, picks, picks * 25e-6);
        // At 20 picks an expert costs both sides the same, and the device is busy for as long as ten take to send.
        assert!((55..=56).contains(&streamed(20.0)));
        assert!(streamed(0.5) < 20 && streamed(256.0) == 100);
    }

    #[test]
    fn a_slow_host_is_given_less_and_later_tried_again() {
        let mut rates = Rates { to_send: 50e-6, host_alone: 25e-6, host_in_batch: 2.5e-6, host_delay: 0.0 };
        (0..200).for_each(|_| rates.observe_host(10, 20.0, 3.0 * 10.0 * 50e-6));
        assert!((75..=76).contains(&rates.worth_streaming(100, 20.0, 0.0)));
        (0..1000).for_each(|_| rates.observe_host(0, 20.0, 0.0));
        assert!((50..=51).contains(&rates.worth_streaming(100, 20.0, 0.0)));
    }
}
