//! Which experts are worth keeping on the device, and which are worth streaming. It knows nothing of CUDA.

/// The tokens after which a use counts half as much.
const HALF_LIFE: f32 = 64.0;
/// By how many standard deviations an expert's uses must pass those of the least used held one, to replace it. Without
/// this, experts that are used alike would keep replacing each other by chance, and fill the link.
const MARGIN: f32 = 2.0;

/// Each expert's uses, the older ones counting less.
pub struct Popularity(Vec<f32>);

impl Popularity {
    pub fn new(experts: usize) -> Self {
        Self(vec![0.0; experts])
    }

    /// `picks` has `used` experts for each token, the oldest token's first.
    pub fn observe(&mut self, picks: &[u32], used: usize) {
        let fading = (-1.0 / HALF_LIFE).exp2();
        let all = fading.powi((picks.len() / used) as i32);
        self.0.iter_mut().for_each(|uses| *uses *= all);
        // Tokens before these count for less than a thousandth.
        let recent = picks.chunks_exact(used).rev().take(10 * HALF_LIFE as usize);
        for (token, weight) in recent.zip(std::iter::successors(Some(1.0), |weight| Some(weight * fading))) {
            token.iter().for_each(|&expert| self.0[expert as usize] += weight);
        }
    }

    /// A pick that missed, and the held expert that it should replace. The device may still be reading the other picks.
    pub fn replacement(&self, picks: &[u32], is_held: impl Fn(usize) -> bool) -> Option<(usize, usize)> {
        let by_uses = |first: &usize, second: &usize| self.0[*first].total_cmp(&self.0[*second]);
        let newcomer =
            picks.iter().map(|&expert| expert as usize).filter(|&expert| !is_held(expert)).max_by(by_uses)?;
        let idle = (0..self.0.len()).filter(|&expert| is_held(expert) && !picks.contains(&(expert as u32)));
        let leaver = idle.min_by(by_uses)?;
        // A count that fades has a variance of half its mean.
        let deviation = ((self.0[newcomer] + self.0[leaver]) / 2.0).sqrt();
        (self.0[newcomer] > self.0[leaver] + MARGIN * deviation).then_some((newcomer, leaver))
    }
}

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

    /// The share of the last half's picks that hit a cache of `size`, which starts with the first experts.
    fn hit_rate(tokens: &[[u32; 2]], size: usize) -> f64 {
        let (mut popularity, mut held, mut hits) = (Popularity::new(32), Vec::from_iter(0..size), 0);
        for (index, picks) in tokens.iter().enumerate() {
            hits += picks.iter().filter(|&&pick| 2 * index >= tokens.len() && held.contains(&(pick as usize))).count();
            popularity.observe(picks, 2);
            if let Some((newcomer, leaver)) = popularity.replacement(picks, |expert| held.contains(&expert)) {
                assert!(!picks.contains(&(leaver as u32)));
                *held.iter_mut().find(|expert| **expert == leaver).unwrap() = newcomer;
            }
        }
        hits as f64 / tokens.len() as f64
    }

    #[test]
    fn the_cache_follows_a_change_of_topic() {
        let topic = |first: u32| (0..800).map(move |token| [first + token % 3, first + 3 + token % 2]);
        assert_eq!(hit_rate(&Vec::from_iter(topic(10).take(150).chain(topic(20))), 6), 1.0);
    }

    #[test]
    fn a_prompt_counts_as_its_tokens_would_one_by_one() {
        let picks = Vec::from_iter((0..200).map(|pick| pick * pick % 7));
        let (mut whole, mut singly) = (Popularity(vec![3.0; 7]), Popularity(vec![3.0; 7]));
        whole.observe(&picks, 2);
        picks.chunks(2).for_each(|token| singly.observe(token, 2));
        assert!(whole.0.iter().zip(&singly.0).all(|(whole, singly)| (whole - singly).abs() < 1e-3));
    }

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
