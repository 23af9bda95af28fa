//! Guessing from the context.

use super::costs::{Promise, blend};
use super::{Answer, Costs, Guesser, Offer};
use crate::Result;

const LONGEST_MATCH: usize = 16;
/// How often the token after a match of 1, 2, 3, 4 to 7, 8 to 15, and 16 tokens is taken to repeat, until the answer
/// shows otherwise.
const PRIOR_CHANCES: [f32; 6] = [0.1, 0.2, 0.35, 0.55, 0.75, 0.9];

/// Guesses that what followed the longest earlier occurrence of the last tokens will follow again.
pub struct Lookup {
    chances: [f32; 6],
    /// The length of the match, and the position of the token after it.
    found: Option<(usize, usize)>,
}

impl Default for Lookup {
    fn default() -> Self {
        Self { chances: PRIOR_CHANCES, found: None }
    }
}

impl Lookup {
    fn class(matched: usize) -> usize {
        if matched < 4 { matched - 1 } else { matched.min(LONGEST_MATCH).ilog2() as usize + 1 }
    }

    /// Takes the context after each new token. The last guess is scored whether or not it was drafted, so learning that
    /// guesses lose, or that they win again, costs no pass.
    pub fn observe(&mut self, tokens: &[u32]) {
        let Some((&newest, earlier)) = tokens.split_last() else { return };
        if let Some((matched, next)) = self.found {
            let repeated = tokens[next] == newest;
            blend(&mut self.chances[Self::class(matched)], f32::from(repeated));
            if repeated && matched == LONGEST_MATCH {
                self.found = Some((matched, next + 1));
                return;
            }
        }
        let matches = earlier.iter().enumerate().filter(|&(_, &token)| token == newest).map(|(end, _)| {
            let pairs = earlier[..=end].iter().rev().zip(tokens.iter().rev()).take(LONGEST_MATCH);
            (pairs.take_while(|(old, new)| old == new).count(), end + 1)
        });
        self.found = matches.max();
    }

    /// Each guess, and its chance if those before it are right.
    pub fn guesses<'a>(&'a self, tokens: &'a [u32]) -> impl Iterator<Item = (u32, f32)> + 'a {
        self.found.into_iter().flat_map(move |(matched, next)| {
            // A match that runs into the present repeats itself.
            tokens[next..].iter().cycle().zip(matched..).map(|(&id, matched)| (id, self.chances[Self::class(matched)]))
        })
    }
}

pub struct Context;

impl Guesser for Context {
    fn promise(&mut self, answer: &mut Answer<'_>, offer: &Offer<'_>) -> Promise {
        let chances = answer.hunches.lookup.guesses(answer.tokens).take(offer.most).map(|(_, chance)| chance);
        offer.costs.worthwhile(offer.rows, chances, 0.0)
    }

    fn guess(&mut self, answer: &mut Answer<'_>, count: usize, _: &Costs, out: &mut Vec<u32>) -> Result<()> {
        out.extend(answer.hunches.lookup.guesses(answer.tokens).take(count).map(|(id, _)| id));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::generate::guess::LONGEST_DRAFT;

    fn drafted(tokens: &[u32], costs: &Costs) -> Vec<u32> {
        let mut lookup = Lookup::default();
        (1..=tokens.len()).for_each(|len| lookup.observe(&tokens[..len]));
        let count = costs.worthwhile(1, lookup.guesses(tokens).take(LONGEST_DRAFT).map(|guess| guess.1), 0.0).count;
        lookup.guesses(tokens).take(count).map(|guess| guess.0).collect()
    }

    #[test]
    fn a_copy_is_drafted_and_chance_matches_are_not() {
        let copy: Vec<u32> = (0..60).chain(0..30).collect();
        assert_eq!(drafted(&copy, &Costs::new(false))[..6], [30, 31, 32, 33, 34, 35]);
        // The same three tokens, each time followed by a new one.
        let misleading: Vec<u32> = (10..40).flat_map(|new| [new, 1, 2, 3]).collect();
        assert!(drafted(&misleading, &Costs::new(false)).is_empty());
    }

    #[test]
    fn drafts_stop_where_rows_are_dear_and_are_tried_again_later() {
        let (copy, mut costs): (Vec<u32>, _) = ((0..60).chain(0..30).collect(), Costs::new(false));
        costs.observe(1, Duration::from_millis(10));
        (0..60).for_each(|_| costs.observe(8, Duration::from_millis(85)));
        assert!(drafted(&copy, &costs).is_empty());
        (0..300).for_each(|_| costs.observe(1, Duration::from_millis(10)));
        assert!(!drafted(&copy, &costs).is_empty());
    }
}
