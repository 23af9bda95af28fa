//! Choosing the next token from logits, the same way on every machine.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};

use crate::{Error, Result};

/// How many logits are ruled out by one vector test.
const CHUNK: usize = 64;

/// How tokens are chosen. The steps run in this order: bias, penalties, top-k, top-p, min-p, temperature.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct SamplerOptions {
    /// Divides the logits; 0 always takes the likeliest token. Default 0.8.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens; 0 keeps all. Default 40.
    pub top_k: usize,
    /// Keeps the fewest tokens that hold this share of the probability; 1 keeps all. Default 0.95.
    pub top_p: f32,
    /// Keeps tokens at least this many times as likely as the likeliest; 0 keeps all. Default 0.05.
    pub min_p: f32,
    /// Divides a recent token's logit if positive, and multiplies it if negative. Default 1.
    pub repeat_penalty: f32,
    /// How many tokens at the end of the history count as recent, for all three penalties. Default 64.
    pub repeat_window: usize,
    /// Subtracted from a recent token's logit. Default 0.
    pub presence_penalty: f32,
    /// Subtracted from a token's logit for each recent use. Default 0.
    pub frequency_penalty: f32,
    /// Token ids, and what to add to their logits. Negative infinity forbids a token.
    pub logit_bias: Vec<(u32, f32)>,
    /// The same seed gives the same tokens. `None` takes a random one.
    pub seed: Option<u64>,
}

impl Default for SamplerOptions {
    fn default() -> Self {
        Self {
            temperature: 0.8,
            top_k: 40,
            top_p: 0.95,
            min_p: 0.05,
            repeat_penalty: 1.0,
            repeat_window: 64,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            logit_bias: Vec::new(),
            seed: None,
        }
    }
}

impl SamplerOptions {
    pub(super) fn validate(&self) -> Result<()> {
        let check = |name: &str, value: f32, in_range: bool, range: &str| match value.is_finite() && in_range {
            true => Ok(()),
            false => Err(Error::BadInput(format!("{name} must be {range}, not {value}"))),
        };
        check("temperature", self.temperature, self.temperature >= 0.0, "0 or more")?;
        check("top_p", self.top_p, (0.0..=1.0).contains(&self.top_p), "from 0 to 1")?;
        check("min_p", self.min_p, (0.0..=1.0).contains(&self.min_p), "from 0 to 1")?;
        check("repeat_penalty", self.repeat_penalty, self.repeat_penalty > 0.0, "more than 0")?;
        check("presence_penalty", self.presence_penalty, true, "a finite number")?;
        check("frequency_penalty", self.frequency_penalty, true, "a finite number")?;
        let mut biases = self.logit_bias.iter().filter(|(_, bias)| *bias != f32::NEG_INFINITY);
        biases.try_for_each(|&(_, bias)| check("logit_bias", bias, true, "a finite number or -inf"))
    }

    fn penalises(&self) -> bool {
        self.repeat_penalty != 1.0 || self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }

    /// The logit of a token with this `bias`, and `uses` in the recent history.
    fn adjust(&self, logit: f32, bias: f32, uses: usize) -> f32 {
        // In f64 no step can overflow, so a mask stays a mask and nothing else becomes infinite.
        let mut logit = f64::from(logit) + f64::from(bias);
        if logit == f64::NEG_INFINITY {
            return f32::NEG_INFINITY;
        }
        if uses > 0 {
            let penalty = f64::from(self.repeat_penalty);
            logit = if logit > 0.0 { logit / penalty } else { logit * penalty };
            logit -= f64::from(self.presence_penalty) + uses as f64 * f64::from(self.frequency_penalty);
        }
        (logit as f32).clamp(f32::MIN, f32::MAX)
    }
}

#[derive(Clone, Copy, Debug)]
struct Candidate {
    id: u32,
    logit: f32,
    /// Probability, not normalised.
    weight: f32,
}

impl Candidate {
    fn new(id: u32, logit: f32) -> Self {
        // Adding zero turns -0 into 0, so that `total_cmp` agrees with `<`.
        Self { id, logit: logit + 0.0, weight: 0.0 }
    }

    /// A total order, so no result depends on the sorting algorithm.
    fn likeliest_first(&self, other: &Self) -> Ordering {
        other.logit.total_cmp(&self.logit).then(self.id.cmp(&other.id))
    }
}

/// Chooses one sequence's tokens. Its buffers are reused, so it stops allocating once they have grown.
#[derive(Clone, Debug)]
pub struct Sampler {
    options: SamplerOptions,
    seed: u64,
    random: ChaCha8Rng,
    /// Sorted by id: an entry with a bias for each of `logit_bias`, and one with none for each recent token.
    adjustments: Vec<(u32, Option<f32>)>,
    candidates: Vec<Candidate>,
}

impl Sampler {
    /// Checks the options, and seeds the sampler.
    pub fn new(mut options: SamplerOptions) -> Result<Self> {
        options.validate()?;
        options.logit_bias.sort_by_key(|&(id, _)| id);
        if let Some(pair) = options.logit_bias.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            return Err(Error::BadInput(format!("logit_bias names token {} twice", pair[0].0)));
        }
        let seed = options.seed.unwrap_or_else(|| RandomState::new().hash_one(0));
        let mut key = [0; 32];
        key[..8].copy_from_slice(&seed.to_le_bytes());
        Ok(Self { options, seed, random: ChaCha8Rng::from_seed(key), adjustments: Vec::new(), candidates: Vec::new() })
    }

    /// Forbids these tokens, whatever bias they were given.
    pub(super) fn forbid(&mut self, ids: impl IntoIterator<Item = u32>) {
        let mut biases: BTreeMap<u32, f32> = self.options.logit_bias.drain(..).collect();
        biases.extend(ids.into_iter().map(|id| (id, f32::NEG_INFINITY)));
        self.options.logit_bias.extend(biases);
    }

    /// The seed in use, with which an unseeded answer can be repeated.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// Chooses the token that follows `history`, with exactly one random draw.
    ///
    /// A logit of negative infinity masks its token. NaN and positive infinity are errors.
    pub fn sample(&mut self, logits: &[f32], history: &[u32]) -> Result<u32> {
        let keep = match self.options.top_k {
            _ if self.options.temperature == 0.0 => 1,
            0 => usize::MAX,
            top_k => top_k,
        };
        self.list_adjustments(history, logits.len())?;
        self.gather(logits, keep)?;
        let best = self.candidates.iter().map(|candidate| candidate.logit).reduce(f32::max);
        let best = best.ok_or_else(|| Error::BadInput("every token is masked, so none can be chosen".into()))?;
        if self.options.top_p < 1.0 {
            self.keep_top_p(best);
        }
        let least = best + libm::logf(self.options.min_p);
        self.candidates.retain(|candidate| candidate.logit >= least);
        Ok(self.draw(best))
    }

    fn list_adjustments(&mut self, history: &[u32], vocabulary: usize) -> Result<()> {
        self.adjustments.clear();
        self.adjustments.extend(self.options.logit_bias.iter().map(|&(id, bias)| (id, Some(bias))));
        if self.options.penalises() {
            let recent = &history[history.len().saturating_sub(self.options.repeat_window)..];
            self.adjustments.extend(recent.iter().map(|&id| (id, None)));
            self.adjustments.sort_unstable_by_key(|&(id, _)| id);
        }
        match self.adjustments.last() {
            Some(&(id, bias)) if id as usize >= vocabulary => {
                let source = if bias.is_some() { "logit_bias" } else { "the history" };
                Err(Error::BadInput(format!("{source} names token {id}, but the model has only {vocabulary} tokens")))
            }
            _ => Ok(()),
        }
    }

    /// Fills `candidates` with the `keep` likeliest tokens that are not masked, in one pass and with no copy of `logits`.
    fn gather(&mut self, logits: &[f32], keep: usize) -> Result<()> {
        self.candidates.clear();
        // `keep` earlier tokens reach the floor, so only a logit above it can matter.
        let mut floor = f32::NEG_INFINITY;
        let mut start = 0;
        loop {
            start += CHUNK * chunks_at_most(&logits[start..], floor);
            let end = logits.len().min(start + CHUNK);
            for (id, &logit) in (start as u32..).zip(&logits[start..end]) {
                if logit.is_nan() || logit == f32::INFINITY {
                    return Err(Error::BadModel(format!(
                        "the model gave {logit} as the logit of token {id}; its weights may be damaged"
                    )));
                }
                if logit > floor && self.adjustments.binary_search_by_key(&id, |&(id, _)| id).is_err() {
                    self.candidates.push(Candidate::new(id, logit));
                }
            }
            if self.candidates.len() / 2 >= keep {
                floor = self.candidates.select_nth_unstable_by(keep - 1, Candidate::likeliest_first).1.logit;
                self.candidates.truncate(keep);
            }
            if end == logits.len() {
                break;
            }
            start = end;
        }
        for entries in self.adjustments.chunk_by(|a, b| a.0 == b.0) {
            let (id, bias) = (entries[0].0, entries.iter().find_map(|&(_, bias)| bias));
            let uses = entries.len() - usize::from(bias.is_some());
            let logit = self.options.adjust(logits[id as usize], bias.unwrap_or(0.0), uses);
            if logit > f32::NEG_INFINITY {
                self.candidates.push(Candidate::new(id, logit));
            }
        }
        if keep < logits.len() {
            self.candidates.sort_unstable_by(Candidate::likeliest_first);
            self.candidates.truncate(keep);
        }
        Ok(())
    }

    fn keep_top_p(&mut self, best: f32) {
        let total = self.weigh(best, 1.0);
        let wanted = f64::from(self.options.top_p) * total;
        // Tokens this light cannot together fill the share that is cut, so they need no sorting. The best weighs 1.
        let light = ((total - wanted) / self.candidates.len() as f64).min(1.0);
        self.candidates.retain(|candidate| f64::from(candidate.weight) >= light);
        self.candidates.sort_unstable_by(Candidate::likeliest_first);
        if let Some(last) = self.first_past(|sum| sum >= wanted) {
            self.candidates.truncate(last + 1);
        }
    }

    fn draw(&mut self, best: f32) -> u32 {
        let uniform = (self.random.next_u64() >> 11) as f64 / (1_u64 << 53) as f64;
        if self.candidates.len() == 1 {
            return self.candidates[0].id;
        }
        let target = uniform * self.weigh(best, self.options.temperature);
        let chosen = self.first_past(|sum| sum > target).expect("the last sum is the total, which exceeds the target");
        self.candidates[chosen].id
    }

    /// Sets each candidate's weight, and returns their sum.
    fn weigh(&mut self, best: f32, temperature: f32) -> f64 {
        self.candidates.iter_mut().fold(0.0, |total, candidate| {
            candidate.weight = libm::expf((candidate.logit - best) / temperature);
            total + f64::from(candidate.weight)
        })
    }

    /// The first candidate at which the running sum of weights is `enough`.
    fn first_past(&self, enough: impl Fn(f64) -> bool) -> Option<usize> {
        let mut sum = 0.0;
        self.candidates.iter().position(|candidate| {
            sum += f64::from(candidate.weight);
            enough(sum)
        })
    }
}

/// How many whole chunks at the start of `logits` hold nothing above `floor`, and no NaN.
#[multiversion::multiversion(targets("x86_64+avx2"))]
fn chunks_at_most(logits: &[f32], floor: f32) -> usize {
    let mut count = 0;
    for chunk in logits.as_chunks::<CHUNK>().0 {
        let mut all_below = true;
        for &logit in chunk {
            all_below &= logit <= floor;
        }
        if !all_below {
            break;
        }
        count += 1;
    }
    count
}

#[cfg(test)]
mod tests;
