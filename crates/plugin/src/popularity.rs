//! Which experts are worth keeping where there is room for only some: packed on the host, or on a device.

/// The tokens after which a use counts half as much.
const HALF_LIFE: f32 = 64.0;
/// By how many standard deviations an expert's uses must pass those of the least used held one, to replace it. Without
/// this, experts that are used alike would keep replacing each other by chance.
const MARGIN: f32 = 2.0;

/// Each expert's uses, the older ones counting less.
pub struct Popularity(Vec<f32>);

impl Popularity {
    pub fn new(experts: usize) -> Self {
        Self(vec![0.0; experts])
    }

    /// `picks` has `used` experts for each token, the oldest token's first. One that is no expert's number is passed over.
    pub fn observe(&mut self, picks: &[u32], used: usize) {
        let fading = (-1.0 / HALF_LIFE).exp2();
        let all = fading.powi((picks.len() / used) as i32);
        self.0.iter_mut().for_each(|uses| *uses *= all);
        // Tokens before these count for less than a thousandth.
        let recent = picks.chunks_exact(used).rev().take(10 * HALF_LIFE as usize);
        for (token, weight) in recent.zip(std::iter::successors(Some(1.0), |weight| Some(weight * fading))) {
            for &expert in token {
                if let Some(uses) = self.0.get_mut(expert as usize) {
                    *uses += weight;
                }
            }
        }
    }

    /// A pick that missed, and the held expert that it should replace. The device may still be reading the other picks.
    pub fn replacement(&self, picks: &[u32], is_held: impl Fn(usize) -> bool) -> Option<(usize, usize)> {
        let missed = picks.iter().map(|&expert| expert as usize).filter(|&expert| !is_held(expert));
        let idle = (0..self.0.len()).filter(|&expert| is_held(expert) && !picks.contains(&(expert as u32)));
        self.best_exchange(missed, idle)
    }

    /// The most used of the `newcomers` and the least used of the `leavers`, if the first is clearly worth more.
    pub fn best_exchange(
        &self,
        newcomers: impl Iterator<Item = usize>,
        leavers: impl Iterator<Item = usize>,
    ) -> Option<(usize, usize)> {
        let by_uses = |first: &usize, second: &usize| self.0[*first].total_cmp(&self.0[*second]);
        let (newcomer, leaver) = (newcomers.max_by(by_uses)?, leavers.min_by(by_uses)?);
        // A count that fades has a variance of half its mean.
        let deviation = ((self.0[newcomer] + self.0[leaver]) / 2.0).sqrt();
        (self.0[newcomer] > self.0[leaver] + MARGIN * deviation).then_some((newcomer, leaver))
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
}
