//! The rule by which a token's scores choose its experts, and weigh them.

use super::keys::Keys;
use super::loader::Loader;
use crate::cpu::{Activation, Floats, exp};
use crate::{Error, Result};

/// Groups are ranked in an array on the stack.
const MOST_GROUPS: usize = 64;

#[derive(Clone, Copy)]
pub struct RouterSpec {
    pub count: usize,
    /// How many experts each token uses.
    pub used: usize,
    pub shares: Shares,
    /// Whether the chosen experts' weights are divided by their sum.
    pub normalised: bool,
    /// What they are then multiplied by.
    pub scale: f32,
    /// Neighbouring experts form this many groups, and a token chooses only within its best `groups_used`.
    pub groups: usize,
    pub groups_used: usize,
}

/// How scores become the shares by which experts are ranked and weighed.
#[derive(Clone, Copy, PartialEq)]
pub enum Shares {
    /// A group is as good as its best expert.
    Softmax,
    /// A group is as good as the sum of its best two.
    Sigmoid,
}

impl RouterSpec {
    /// The usual rule: the softmax of the best scores.
    pub fn plain(keys: Keys<'_>) -> Result<Self> {
        let (count, used) = (keys.size("expert_count")?, keys.size("expert_used_count")?);
        if used > count {
            return Err(keys.bad_key("expert_used_count", &format!("is {used}, of only {count} experts")));
        }
        Ok(Self { count, used, shares: Shares::Softmax, normalised: true, scale: 1.0, groups: 1, groups_used: 1 })
    }

    /// The rule that the file's keys give. Where they are silent, it has these `shares` and is `normalised` or not.
    pub fn from_keys(keys: Keys<'_>, shares: Shares, normalised: bool) -> Result<Self> {
        let (plain, groups) = (Self::plain(keys)?, keys.optional_size("expert_group_count")?.unwrap_or(1));
        let groups_used = keys.optional_size("expert_group_used_count")?.unwrap_or(groups).min(groups);
        if groups > MOST_GROUPS
            || !plain.count.is_multiple_of(groups)
            || plain.count / groups * groups_used < plain.used
        {
            let problem =
                format!("is {groups}: it must divide the experts, leave enough to use, and be at most {MOST_GROUPS}");
            return Err(keys.bad_key("expert_group_count", &problem));
        }
        Ok(Self {
            shares: match keys.optional_size("expert_gating_func")? {
                None => shares,
                Some(1) => Shares::Softmax,
                Some(2) => Shares::Sigmoid,
                Some(other) => {
                    let key = keys.full_key("expert_gating_func");
                    return Err(Error::Unsupported(format!("{key} is {other}, and only 1 and 2 are supported")));
                }
            },
            normalised: keys.optional("expert_weights_norm")?.unwrap_or(normalised),
            scale: keys.optional_number("expert_weights_scale")?.unwrap_or(1.0),
            groups,
            groups_used,
            ..plain
        })
    }

    pub fn load(self, loader: &mut Loader<'_>) -> Result<Router> {
        Ok(Router {
            spec: self,
            preferences: loader.optional_values("exp_probs_b.bias", self.count)?,
            scales: loader.optional_values("ffn_down_exps.scale", self.count)?,
        })
    }
}

pub struct Router {
    pub spec: RouterSpec,
    /// What is added to each expert's share to rank it, but not to weigh it.
    pub preferences: Option<Vec<f32>>,
    /// A factor on each expert's weight.
    pub scales: Option<Vec<f32>>,
}

impl Router {
    /// Whether the rule is the usual one, which needs no shares of the experts that are not chosen.
    pub fn ranks_by_score(&self) -> bool {
        let RouterSpec { count: _, used: _, shares, normalised, scale, groups, groups_used } = self.spec;
        shares == Shares::Softmax && normalised && scale == 1.0 && groups_used == groups && self.preferences.is_none()
    }

    pub fn turn_into_shares(&self, floats: Floats, scores: &mut [f32]) {
        match self.spec.shares {
            Shares::Sigmoid => floats.activate(Activation::Sigmoid, scores),
            Shares::Softmax => {
                let best = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
                scores.iter_mut().for_each(|score| *score = exp(*score - best));
                let total: f32 = scores.iter().sum();
                scores.iter_mut().for_each(|share| *share /= total);
            }
        }
    }

    /// Fills `picks` with experts and their weights, the best first. `values` are scores if the router
    /// [ranks by those](Self::ranks_by_score), and else shares.
    pub fn pick(&self, values: &[f32], picks: &mut [[f32; 2]]) {
        let RouterSpec { count, normalised, scale, groups, .. } = self.spec;
        let merit = |expert: usize| values[expert] + self.preferences.as_ref().map_or(0.0, |all| all[expert]);
        let is_open = self.open_groups(merit);
        let open = (0..groups).filter(|&group| is_open[group]).flat_map(|group| members(group, count / groups));
        keep_best(open.map(|expert| (expert, merit(expert))), picks);

        let (best, by_score, mut total) = (picks[0][1], self.ranks_by_score(), 0.0);
        for [expert, weight] in picks.iter_mut() {
            *weight = if by_score { exp(*weight - best) } else { values[*expert as usize] };
            total += *weight;
        }
        // Sigmoids can all be zero. The comparison lets a NaN through.
        let divisor = if !normalised || total == 0.0 { 1.0 } else { total };
        for [expert, weight] in picks {
            *weight = *weight / divisor * scale * self.scales.as_ref().map_or(1.0, |scales| scales[*expert as usize]);
        }
    }

    fn open_groups(&self, merit: impl Fn(usize) -> f32) -> [bool; MOST_GROUPS] {
        let RouterSpec { count, shares, groups, groups_used, .. } = self.spec;
        if groups_used == groups {
            return [true; MOST_GROUPS];
        }
        let group_merit = |group: usize| {
            let best = &mut [[0.0; 2]; 2][..if shares == Shares::Sigmoid { (count / groups).min(2) } else { 1 }];
            keep_best(members(group, count / groups).map(|expert| (expert, merit(expert))), best);
            (group, best.iter().map(|[_, merit]| merit).sum())
        };
        let (best, mut is_open) = (&mut [[0.0; 2]; MOST_GROUPS][..groups_used], [false; MOST_GROUPS]);
        keep_best((0..groups).map(group_merit), best);
        best.iter().for_each(|[group, _]| is_open[*group as usize] = true);
        is_open
    }
}

fn members(group: usize, size: usize) -> std::ops::Range<usize> {
    group * size..(group + 1) * size
}

/// Fills `best` with the numbers and merits of the best candidates, in order. The earlier one wins a tie.
fn keep_best(candidates: impl Iterator<Item = (usize, f32)>, best: &mut [[f32; 2]]) {
    let last = best.len() - 1;
    best.fill([0.0, f32::NEG_INFINITY]);
    for (number, merit) in candidates {
        // A NaN is made to win, so that it reaches the logits and is reported.
        let merit = if merit.is_nan() { f32::INFINITY } else { merit };
        if merit > best[last][1] {
            let rank = best.partition_point(|[_, better]| *better >= merit);
            best.copy_within(rank..last, rank + 1);
            best[rank] = [number as f32, merit];
        }
    }
}
