//! One pass's choice of experts. A slot is one token's use of one expert, and slots are sorted by expert, so that in
//! prefill each expert runs as a GEMM.

use crate::cpu::{Activations, Buffer, Cpu, exp};

/// What routed experts run with.
pub struct RoutedWork<'a> {
    pub cpu: &'a mut Cpu,
    pub input: &'a mut Activations,
    pub hidden: &'a mut Activations,
    pub routing: &'a mut Routing,
}

#[derive(Default)]
pub struct Routing {
    /// For each token, the router's score of each expert.
    pub scores: Buffer,
    /// For each slot, the expert's output.
    pub outputs: Buffer,
    /// How many experts each token uses.
    used: usize,
    /// For each token and rank, the expert (a whole number) and its weight.
    picks: Buffer,
    slots_of_expert: Vec<usize>,
    next_slots: Vec<usize>,
    slot_of_pick: Vec<usize>,
    token_of_slot: Vec<usize>,
}

impl Routing {
    /// Gives each token its `used` best experts by [`scores`](Self::scores). `scales` has a factor for each expert.
    pub fn choose(&mut self, cpu: &mut Cpu, experts: usize, used: usize, scales: Option<&[f32]>) {
        let Self { scores, picks, .. } = self;
        cpu.map_rows(picks.resized(scores.len() / experts * used * 2), used * 2, |token, picks| {
            pick(&scores[token * experts..][..experts], scales, picks.as_chunks_mut().0);
        });
        self.used = used;
        self.sort_by_expert(experts);
    }

    /// Takes the picks that a device has made, with no weights. One that is no expert's number gets no slot.
    pub fn adopt(&mut self, picks: &[u32], experts: usize, used: usize) {
        let entries = self.picks.resized(2 * picks.len()).iter_mut().step_by(2);
        entries.zip(picks).for_each(|(entry, &expert)| *entry = expert as f32);
        self.used = used;
        self.sort_by_expert(experts);
    }

    fn sort_by_expert(&mut self, experts: usize) {
        let all = || self.picks.iter().step_by(2).map(|&expert| expert as usize).enumerate();
        let picked = || all().filter(|&(_, expert)| expert < experts);
        self.slots_of_expert.clear();
        self.slots_of_expert.resize(experts, 0);
        picked().for_each(|(_, expert)| self.slots_of_expert[expert] += 1);
        self.next_slots.clear();
        let starts = self.slots_of_expert.iter().scan(0, |next, count| Some(std::mem::replace(next, *next + count)));
        self.next_slots.extend(starts);
        self.slot_of_pick.resize(self.picks.len() / 2, 0);
        self.token_of_slot.resize(self.picks.len() / 2, 0);
        for (pick, expert) in picked() {
            self.slot_of_pick[pick] = self.next_slots[expert];
            self.token_of_slot[self.next_slots[expert]] = pick / self.used;
            self.next_slots[expert] += 1;
        }
    }

    pub fn used(&self) -> usize {
        self.used
    }

    /// Each token's picks in turn.
    pub fn picks(&self) -> impl Iterator<Item = u32> {
        self.picks.iter().step_by(2).map(|&expert| expert as u32)
    }

    /// Each expert, and how many slots it has.
    pub fn slots_by_expert(&self) -> impl Iterator<Item = (usize, usize)> {
        self.slots_of_expert.iter().copied().enumerate()
    }

    pub fn token_of(&self, slot: usize) -> usize {
        self.token_of_slot[slot]
    }

    /// The output, of `width` values, of a pick that has a slot.
    pub fn output_of(&self, pick: usize, width: usize) -> &[f32] {
        &self.outputs[self.slot_of_pick[pick] * width..][..width]
    }

    /// A token's outputs, of `width` values each, and their weights. The best is first, and they are added in this order.
    pub fn outputs_of(&self, token: usize, width: usize) -> impl Iterator<Item = (&[f32], f32)> {
        (token * self.used..(token + 1) * self.used)
            .map(move |pick| (self.output_of(pick, width), self.picks[2 * pick + 1]))
    }
}

/// The best experts, the lower number winning a tie, weighted by the softmax of their scores alone.
fn pick(scores: &[f32], scales: Option<&[f32]>, picks: &mut [[f32; 2]]) {
    let last = picks.len() - 1;
    picks.fill([0.0, f32::NEG_INFINITY]);
    for (expert, &score) in scores.iter().enumerate() {
        // A NaN is made to win, so that it reaches the logits and is reported.
        let score = if score.is_nan() { f32::INFINITY } else { score };
        if score > picks[last][1] {
            let rank = picks.partition_point(|[_, better]| *better >= score);
            picks.copy_within(rank..last, rank + 1);
            picks[rank] = [expert as f32, score];
        }
    }
    let (best, mut total) = (picks[0][1], 0.0);
    for [_, weight] in picks.iter_mut() {
        *weight = exp(*weight - best);
        total += *weight;
    }
    for [expert, weight] in picks {
        *weight = *weight / total * scales.map_or(1.0, |scales| scales[*expert as usize]);
    }
}
