//! A mixture of experts. Tokens are sorted by expert, so that in prefill each expert runs as a GEMM.

use super::ffn::Ffn;
use crate::Result;
use crate::cpu::{Buffer, Cpu, Matrix, Write, exp};
use crate::model::loader::{Loader, Norm};
use crate::model::pass::Memory;

pub struct Experts {
    pub router: Matrix,
    /// How many experts each token uses.
    pub used: usize,
    pub ffn: Ffn,
    /// A factor on each expert's output.
    pub scales: Option<Vec<f32>>,
}

/// One pass's choice of experts. A slot is one token's use of one expert.
#[derive(Default)]
pub struct Routing {
    scores: Buffer,
    /// For each token and rank, the expert (a whole number) and its weight.
    picks: Buffer,
    counts: Vec<usize>,
    next_slots: Vec<usize>,
    slot_of_pick: Vec<usize>,
    token_of_slot: Vec<usize>,
    outputs: Buffer,
}

impl Experts {
    pub fn load(loader: &mut Loader<'_>) -> Result<Self> {
        let (count, used) = (loader.size("expert_count")?, loader.size("expert_used_count")?);
        if used > count {
            return Err(loader.bad_key("expert_used_count", &format!("is {used}, of only {count} experts")));
        }
        Ok(Self {
            router: loader.matrix("ffn_gate_inp", &[loader.width, count])?,
            used,
            ffn: Ffn::load(loader, "_exps", "expert_feed_forward_length", count)?,
            scales: loader.optional_values("ffn_down_exps.scale", count)?,
        })
    }

    /// Routes by the residual under `router_norm`, and runs the experts on it under `input_norm`.
    pub fn run(&self, cpu: &mut Cpu, memory: &mut Memory, router_norm: &Norm, input_norm: &Norm) {
        let Memory { residual, input, hidden, routing, .. } = memory;
        let (floats, width, experts) = (cpu.floats(), self.router.depth(), self.router.rows());
        let tokens = residual.len() / width;
        cpu.enter("router");
        input.reset(width, tokens, Matrix::forms([&self.router]));
        cpu.fill(input, |token, out| router_norm.copy_row(floats, residual, token, out));
        cpu.project(input, Write::Replace, [(Some(&self.router), &mut routing.scores)]);
        cpu.map_rows(routing.picks.resized(tokens * self.used * 2), self.used * 2, |token, picks| {
            self.pick(&routing.scores[token * experts..][..experts], picks.as_chunks_mut().0);
        });
        routing.sort_by_expert(experts, self.used);

        cpu.enter("experts_gate_up");
        let forms = Matrix::forms([&self.ffn.gate, &self.ffn.up]);
        input.reset_by_expert(width, routing.counts.iter().copied().enumerate(), forms);
        cpu.fill(input, |slot, out| input_norm.copy_row(floats, residual, routing.token_of_slot[slot], out));
        self.ffn.expand(cpu, input, hidden);
        cpu.enter("experts_down");
        cpu.project(hidden, Write::Replace, [(Some(&self.ffn.down), &mut routing.outputs)]);
    }

    /// The best experts, the lower number winning a tie, weighted by the softmax of their scores alone.
    fn pick(&self, scores: &[f32], picks: &mut [[f32; 2]]) {
        picks.fill([0.0, f32::NEG_INFINITY]);
        for (expert, &score) in scores.iter().enumerate() {
            // A NaN is made to win, so that it reaches the logits and is reported.
            let score = if score.is_nan() { f32::INFINITY } else { score };
            if score > picks[self.used - 1][1] {
                let rank = picks.partition_point(|[_, better]| *better >= score);
                picks.copy_within(rank..self.used - 1, rank + 1);
                picks[rank] = [expert as f32, score];
            }
        }
        let (best, mut total) = (picks[0][1], 0.0);
        for [_, weight] in picks.iter_mut() {
            *weight = exp(*weight - best);
            total += *weight;
        }
        for [expert, weight] in picks {
            *weight = *weight / total * self.scales.as_ref().map_or(1.0, |scales| scales[*expert as usize]);
        }
    }

    /// A token's expert outputs and their weights, best first, which is the order in which they are added.
    pub fn outputs<'a>(&self, routing: &'a Routing, token: usize) -> impl Iterator<Item = (&'a [f32], f32)> {
        let width = self.router.depth();
        (token * self.used..(token + 1) * self.used).map(move |pick| {
            (&routing.outputs[routing.slot_of_pick[pick] * width..][..width], routing.picks[2 * pick + 1])
        })
    }
}

impl Routing {
    fn sort_by_expert(&mut self, experts: usize, used: usize) {
        let picked = || self.picks.iter().step_by(2).map(|&expert| expert as usize);
        self.counts.clear();
        self.counts.resize(experts, 0);
        picked().for_each(|expert| self.counts[expert] += 1);
        self.next_slots.clear();
        self.next_slots.extend(self.counts.iter().scan(0, |next, count| Some(std::mem::replace(next, *next + count))));
        self.slot_of_pick.clear();
        self.token_of_slot.resize(self.picks.len() / 2, 0);
        for (pick, expert) in picked().enumerate() {
            self.slot_of_pick.push(self.next_slots[expert]);
            self.token_of_slot[self.next_slots[expert]] = pick / used;
            self.next_slots[expert] += 1;
        }
    }
}
