//! Guessing with the model's own draft blocks.
//!
//! Most of a guess's work would be the head, and most of the vocabulary is hardly ever drawn. So a guess is sought only in
//! those bands of ids that are drawn often enough to pay for their rows.

use std::time::Instant;

use super::costs::{Effort, Promise};
use super::{Answer, Costs, Guesser, Offer};
use crate::cpu::BAND_ROWS;
use crate::{Model, Result};

/// A band's share of the tokens must be this many times its share of a pass. That is where a band adds as much to a draft
/// of three guesses, each right three times in four, as it costs.
const LEAST_RETURN: f32 = 1.7;
/// The prior counts for as much as this many of the answer's own tokens.
const PRIOR_TOKENS: f32 = 200.0;

/// The share of tokens that are expected to have at least this id. A vocabulary lists its merges as they were learnt, the
/// commonest first.
fn prior_share_from(id: usize) -> f32 {
    (1.0 + id as f32 / 1500.0).powf(-0.85)
}

/// How often an answer and its prompt have used each band.
#[derive(Default)]
pub struct Bands {
    counts: Vec<u32>,
    counted: usize,
}

impl Bands {
    /// Those that pay, where one takes this share of a pass.
    fn worthwhile(&mut self, tokens: &[u32], vocabulary: usize, cost: f32) -> impl Iterator<Item = usize> {
        self.counts.resize(vocabulary.div_ceil(BAND_ROWS), 0);
        tokens[self.counted..].iter().for_each(|&id| self.counts[id as usize / BAND_ROWS] += 1);
        self.counted = tokens.len();
        let least = LEAST_RETURN * cost * (self.counted as f32 + PRIOR_TOKENS);
        let prior = |band: usize| prior_share_from(band * BAND_ROWS) - prior_share_from((band + 1) * BAND_ROWS);
        let counts = &self.counts;
        (0..counts.len()).filter(move |&band| band == 0 || counts[band] as f32 + PRIOR_TOKENS * prior(band) > least)
    }
}

pub struct Blocks<'m> {
    model: &'m Model,
    effort: Effort,
    /// One band of the head, as a share of a pass.
    band_cost: f32,
    bands: Vec<usize>,
}

impl<'m> Blocks<'m> {
    pub fn of(model: &'m Model) -> Option<Self> {
        let ((layers, head), bands) = (model.draft_shares()?, model.vocabulary().div_ceil(BAND_ROWS));
        Some(Self {
            model,
            effort: Effort::new(layers + head / 8.0),
            band_cost: head / bands as f32,
            bands: Vec::new(),
        })
    }
}

/// The id with the highest logit in these bands.
fn best(logits: &[f32], bands: &[usize]) -> u32 {
    let band = |band: usize| &logits[band * BAND_ROWS..logits.len().min((band + 1) * BAND_ROWS)];
    let peaks = bands.iter().map(|&index| (band(index).iter().copied().fold(f32::NEG_INFINITY, f32::max), index));
    let (peak, index) = peaks.max_by(|a, b| a.0.total_cmp(&b.0)).expect("the first band is always there");
    (index * BAND_ROWS + band(index).iter().position(|&logit| logit == peak).unwrap_or(0)) as u32
}

impl Guesser for Blocks<'_> {
    fn promise(&mut self, answer: &mut Answer<'_>, offer: &Offer<'_>) -> Promise {
        let most = if self.model.can_draft(answer.sequence, answer.tokens.len()) { offer.most } else { 0 };
        self.effort.promise(&mut answer.hunches.block_odds, &Offer { most, ..*offer })
    }

    fn guess(&mut self, answer: &mut Answer<'_>, count: usize, costs: &Costs, out: &mut Vec<u32>) -> Result<()> {
        self.bands.clear();
        self.bands.extend(answer.hunches.bands.worthwhile(answer.tokens, self.model.vocabulary(), self.band_cost));
        let (end, mut started) = (out.len() + count, Instant::now());
        self.model.draft(answer.sequence, (answer.tokens, &self.bands), |logits| {
            out.push(best(logits, &self.bands));
            self.effort.observe(costs, std::mem::replace(&mut started, Instant::now()).elapsed());
            out.last().copied().filter(|_| out.len() < end)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_bands_are_searched_and_those_that_the_text_uses() {
        let chosen = |tokens: &[u32], cost| Vec::from_iter(Bands::default().worthwhile(tokens, 248_320, cost));
        let plain = chosen(&[5; 20], 0.0014);
        assert!((16..48).contains(&plain.len()) && plain.iter().copied().eq(0..plain.len()), "{plain:?}");
        assert_eq!(chosen(&[100_000, 248_319, 100_001], 0.0014).split_at(plain.len() + 1).1.last(), Some(&242));
        assert!(chosen(&[100_000; 20], 0.0014).contains(&97) && chosen(&[5], 1e-6).len() == 243);
        assert_eq!(chosen(&[], 9.0), [0]);

        let mut logits = vec![0.0; 2100];
        (logits[7], logits[1500], logits[2099]) = (1.0, 3.0, 2.0);
        assert_eq!([best(&logits, &[0]), best(&logits, &[0, 2]), best(&logits, &[0, 1, 2])], [7, 2099, 1500]);
    }
}
