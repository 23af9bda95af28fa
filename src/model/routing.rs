//! One pass's choice of experts. A slot is one token's use of one expert, and slots are sorted by expert, so that in
//! prefill each expert runs as a GEMM.

use super::router::Router;
use crate::cpu::{Activations, Buffer, Cpu};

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
    /// Gives each token its best experts by [`scores`](Self::scores), which it overwrites.
    pub fn choose(&mut self, cpu: &mut Cpu, router: &Router) {
        let (Self { scores, picks, .. }, floats) = (&mut *self, cpu.floats());
        let (experts, used) = (router.spec.count, router.spec.used);
        if !router.ranks_by_score() {
            cpu.map_rows(scores, experts, |_, scores| router.turn_into_shares(floats, scores));
        }
        cpu.map_rows(picks.resized(scores.len() / experts * used * 2), used * 2, |token, picks| {
            router.pick(&scores[token * experts..][..experts], picks.as_chunks_mut().0);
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
