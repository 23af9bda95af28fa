//! What passes and guesses cost, how often guesses are right, and so how many are worth checking.

use std::time::Duration;

use super::Offer;

/// The cost of one more row, as a share of a pass of one, until it has been measured.
const PRIOR_ROW_COST: f32 = 0.2;
/// The weight of the newest observation in a running mean.
const NEWEST: f32 = 0.1;
/// How often a model's guess is taken to be right, until the answer shows otherwise.
const PRIOR_CHANCE: f32 = 0.7;
/// A pass of one row is what all else is measured against. So models guess in only every other pass until a few have
/// run, and later leave one out now and then.
const FIRST_SINGLE_PASSES: usize = 2;
const MOST_PASSES_BETWEEN_SINGLES: usize = 48;
/// The quickest of this many guesses is believed. The first also takes in the prompt.
const FIRST_TIMED_GUESSES: usize = 4;

pub fn blend(mean: &mut f32, observed: f32) {
    *mean += NEWEST * (observed - *mean);
}

/// A number of guesses, and the tokens that a pass with them is expected to give in the time of a pass of one row.
pub struct Promise {
    pub count: usize,
    pub rate: f32,
}

/// What passes cost on this host, from those that have run.
pub struct Costs {
    /// The seconds of a pass of one row.
    single: Option<f32>,
    /// One more row, as a share of that.
    row: f32,
    /// Whether a wrong guess means reading the right ones again.
    rereads: bool,
    singles: usize,
    since_single: usize,
}

impl Costs {
    pub fn new(rereads: bool) -> Self {
        Self { single: None, row: PRIOR_ROW_COST, rereads, singles: 0, since_single: 0 }
    }

    fn wants_single_pass(&self) -> bool {
        self.since_single >= if self.singles < FIRST_SINGLE_PASSES { 1 } else { MOST_PASSES_BETWEEN_SINGLES }
    }

    /// A time as a share of a pass of one row.
    fn share(&self, time: Duration) -> Option<f32> {
        self.single.map(|single| time.as_secs_f32() / single)
    }

    /// Takes the time of a pass that only decoded. One that the system interrupted counts for little.
    pub fn observe(&mut self, rows: usize, time: Duration) {
        self.since_single += 1;
        if rows == 1 {
            (self.singles, self.since_single) = (self.singles + 1, 0);
            let seconds = time.as_secs_f32().max(1e-9);
            let single = self.single.get_or_insert(seconds);
            // The first may have met cold caches.
            *single = if self.singles <= FIRST_SINGLE_PASSES { seconds.min(*single) } else { *single };
            blend(single, seconds.min(*single * 2.0));
            // A cost that has stopped all drafts would otherwise never be measured again.
            self.row += (self.row.min(PRIOR_ROW_COST) - self.row) / 256.0;
        } else if let Some(share) = self.share(time) {
            let row = ((share - 1.0) / (rows - 1) as f32).clamp(0.02, self.row * 2.0);
            blend(&mut self.row, row);
        }
    }

    /// How many guesses with these chances give the most tokens for the time, in a pass that has `rows` already. Making
    /// each guess costs `each`, as a share of a pass of one row.
    pub fn worthwhile(&self, rows: usize, chances: impl Iterator<Item = f32>, each: f32) -> Promise {
        let (mut tokens, mut cost) = (rows as f32, 1.0 + self.row * (rows - 1) as f32);
        // A draft must promise a little more than nothing, since the chances are estimates.
        let mut best = Promise { count: 0, rate: 1.03 * tokens / cost };
        let (mut all_right, mut read_again) = (1.0, 0.0);
        for (count, chance) in (1..).zip(chances) {
            if self.rereads {
                read_again += all_right * (1.0 - chance) * count as f32 * self.row;
            }
            all_right *= chance;
            (tokens, cost) = (tokens + all_right, cost + self.row + each);
            if tokens / (cost + read_again) > best.rate {
                best = Promise { count, rate: tokens / (cost + read_again) };
            }
        }
        best
    }
}

/// How often a model's guesses for one answer are right: a mean that starts from the prior and forgets slowly.
pub struct Odds {
    chance: f32,
    /// How many guesses the mean stands for.
    weight: f32,
}

impl Default for Odds {
    fn default() -> Self {
        Self { chance: PRIOR_CHANCE, weight: 2.0 }
    }
}

impl Odds {
    pub fn observe(&mut self, right: bool) {
        self.weight = (self.weight + 1.0).min(32.0);
        self.chance += (f32::from(right) - self.chance) / self.weight;
    }
}

/// What one guess of a model costs, as a share of a pass of one row.
pub struct Effort {
    cost: f32,
    /// What its bytes suggest, which is far too little where the model runs on a device and the guess does not.
    prior: f32,
    /// The least that one has cost, and how many have been timed.
    least: f32,
    timed: usize,
}

impl Effort {
    pub fn new(prior: f32) -> Self {
        Self { cost: prior, prior, least: f32::INFINITY, timed: 0 }
    }

    /// The least that a guess is expected to cost.
    fn floor(&self) -> f32 {
        if self.timed < FIRST_TIMED_GUESSES { self.prior } else { self.prior.max(self.least) }
    }

    pub fn observe(&mut self, costs: &Costs, time: Duration) {
        if let Some(share) = costs.share(time) {
            (self.least, self.timed) = (self.least.min(share), self.timed + 1);
            let share = share.min(self.cost * 2.0);
            blend(&mut self.cost, share);
            if self.timed >= FIRST_TIMED_GUESSES {
                self.cost = self.cost.max(self.least);
            }
        }
    }

    pub fn promise(&mut self, odds: &mut Odds, offer: &Offer<'_>) -> Promise {
        let most = if offer.rows == 1 && offer.costs.wants_single_pass() { 0 } else { offer.most };
        let promise = offer.costs.worthwhile(offer.rows, std::iter::repeat_n(odds.chance, most), self.cost);
        if promise.count == 0 && most > 0 {
            // Having backed off, it tries again in time, and what it then finds counts for more.
            odds.chance += (PRIOR_CHANCE - odds.chance).max(0.0) / 256.0;
            odds.weight += (2.0 - odds.weight) / 32.0;
            self.cost += (self.floor() - self.cost) / 128.0;
        }
        promise
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The time of 400 tokens as a share of that with no guesses, where a row costs 0.12 and a guess 0.08.
    fn time_with(is_right: impl Fn(usize) -> bool) -> f32 {
        let (mut costs, mut odds, mut effort) = (Costs::new(false), Odds::default(), Effort::new(0.08));
        let (mut tokens, mut time) = (0, 0.0);
        while tokens < 400 {
            let count = effort.promise(&mut odds, &Offer { rows: 1, most: 15, costs: &costs }).count;
            let right = (tokens..tokens + count).take_while(|&token| is_right(token)).count();
            (0..count.min(right + 1)).for_each(|index| odds.observe(index < right));
            costs.observe(1 + count, Duration::from_secs_f32(1.0 + 0.12 * count as f32));
            (tokens, time) = (tokens + right + 1, time + 1.0 + 0.2 * count as f32);
        }
        time / tokens as f32
    }

    #[test]
    fn guesses_that_cost_far_more_than_their_bytes_suggest_soon_stop() {
        let (mut costs, mut odds, mut effort) = (Costs::new(false), Odds::default(), Effort::new(0.08));
        let mut guesses = 0;
        for _ in 0..1000 {
            let count = effort.promise(&mut odds, &Offer { rows: 1, most: 15, costs: &costs }).count;
            (0..count).for_each(|_| effort.observe(&costs, Duration::from_millis(900)));
            costs.observe(1 + count, Duration::from_secs(1));
            guesses += count;
        }
        assert!((FIRST_TIMED_GUESSES..12).contains(&guesses), "{guesses}");
    }

    #[test]
    fn wrong_guesses_cost_little_and_right_ones_are_taken_up_again() {
        assert!(time_with(|_| false) < 1.03);
        assert!(time_with(|token| token * 7919 % 17 % 4 > 0) < 0.7);
        assert!(time_with(|token| token > 100) < 0.65);
    }
}
