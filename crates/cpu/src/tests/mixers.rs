use std::sync::Arc;

use super::{all_floats, assert_close, bits, widen};
use crate::dispatch::trials::random_floats;
use crate::{
    AttentionShape, Buffer, Convolution, Cpu, HeadLayout, Heads, KvCache, KvType, Mask, Recurrence, RecurrenceInputs,
    Rule, Run, Threads,
};

/// Runs `mix` on each instruction set, for several batch sizes and thread counts, and returns the one result.
fn same_everywhere(tokens: usize, mix: impl Fn(&mut Cpu, &[Run]) -> Vec<f32>) -> Vec<f32> {
    let mut results = Vec::new();
    for (isa, floats) in all_floats() {
        for (batch, threads) in [(tokens, 1), (1, 3), (7, 2)].into_iter().take(if results.is_empty() { 1 } else { 3 }) {
            let run = |first_position| Run { first_row: 0, first_position, tokens: batch.min(tokens - first_position) };
            let runs: Vec<Run> = (0..tokens).step_by(batch).map(run).collect();
            results.push(mix(&mut Cpu::new(Threads::exactly(threads), floats).unwrap(), &runs));
            assert!(bits(&results[results.len() - 1]) == bits(&results[0]), "{isa}, batch {batch}, {threads} threads");
        }
    }
    results.swap_remove(0)
}

fn rows(values: &[f32], tokens: usize, run: Run) -> &[f32] {
    let width = values.len() / tokens;
    &values[run.first_position * width..][..run.tokens * width]
}

#[test]
fn attention_matches_softmax_in_f64() {
    const HEADS: usize = 3;
    for (ty, size, latent, kv_heads, window, sinks, tokens, tolerance) in [
        (KvType::F16, 16, None, 1, None, None, 340, 1e-3),
        (KvType::F16, 48, None, 3, Some(70), Some([-1.0, 4.0, 0.5]), 150, 1e-3),
        (KvType::Q8, 64, None, 1, Some(5), None, 70, 2e-2),
        (KvType::F16, 48, Some(32), 1, None, None, 340, 1e-3),
        (KvType::Q8, 96, Some(64), 1, None, None, 70, 2e-2),
    ] {
        let queries: Vec<f32> = random_floats(1, tokens * HEADS * size).iter().map(|query| query / 4.0).collect();
        let [keys, values] =
            [2, if latent.is_some() { 2 } else { 3 }].map(|seed| random_floats(seed, tokens * kv_heads * size));
        let result = same_everywhere(tokens, |cpu, runs| {
            let mut cache = KvCache::new(
                HeadLayout { ty, size, latent },
                kv_heads,
                window.map_or(Mask::Causal, Mask::Window),
                Arc::default(),
            );
            let (mut all, mut out) = (Vec::new(), Buffer::default());
            for &run in runs {
                let new = [rows(&keys, tokens, run), rows(&values, tokens, run)];
                cpu.store_kv([(run, &mut cache)].into_iter(), new, |_, _, _, _| ()).unwrap();
                let shape = AttentionShape {
                    selection: None,
                    heads: HEADS,
                    size,
                    sinks: sinks.as_ref().map(|all| &all[..]),
                    query_stride: size,
                };
                cpu.attend(shape, [(run, &cache)].into_iter(), rows(&queries, tokens, run), &mut out);
                all.extend_from_slice(&out);
            }
            assert!(window.is_none() || runs.len() < tokens || cache.pages().count() <= 2, "old pages are let go");
            all
        });

        let (keys, values, mut expected) = (widen(&keys), widen(&values), Vec::new());
        for (index, query) in widen(&queries).chunks(size).enumerate() {
            let (position, kv_head) = (index / HEADS, index % HEADS / (HEADS / kv_heads));
            let seen = (position + 1).saturating_sub(window.unwrap_or(usize::MAX))..=position;
            let starts = seen.map(|other| (other * kv_heads + kv_head) * size);
            let weigh = |start: usize| query.iter().zip(&keys[start..]).map(|(q, k)| q * k).sum::<f64>().exp();
            let weights: Vec<(usize, f64)> = starts.map(|start| (start, weigh(start))).collect();
            let sink = sinks.map_or(0.0, |sinks| f64::from(sinks[index % HEADS]).exp());
            let total = sink + weights.iter().map(|(_, weight)| weight).sum::<f64>();
            expected.extend(
                (0..latent.unwrap_or(size))
                    .map(|at| weights.iter().map(|(start, w)| w / total * values[start + at]).sum::<f64>()),
            );
        }
        assert_close(&result, &expected, tolerance, &format!("{ty:?} heads of {size}"));
    }
}

const TOKENS: usize = 19;

/// Inputs for a recurrence, a row for each token.
struct Tokens {
    channels: Vec<f32>,
    factors: Vec<f32>,
    decays: Vec<f32>,
    strengths: Vec<f32>,
}

impl Tokens {
    fn new(channels: usize, heads: usize) -> Self {
        let gates = |seed| random_floats(seed, TOKENS * heads).iter().map(|x| 0.75 + x / 8.0).collect();
        let factors = random_floats(5, if heads == 0 { TOKENS * channels } else { 0 });
        Self { channels: random_floats(1, TOKENS * channels), factors, decays: gates(3), strengths: gates(4) }
    }

    /// The heads' outputs; or, with no heads, the convolved channels.
    fn run(&self, recurrence: &Recurrence) -> Vec<f32> {
        same_everywhere(TOKENS, |cpu, runs| {
            let (mut state, mut all, mut out) = (Buffer::zeroed(recurrence.state_len()), Vec::new(), Buffer::default());
            for &run in runs {
                let channels = &mut rows(&self.channels, TOKENS, run).to_vec();
                let [factors, decays, strengths] =
                    [&self.factors, &self.decays, &self.strengths].map(|values| rows(values, TOKENS, run));
                let inputs = RecurrenceInputs { channels, factors, decays, strengths };
                cpu.recur(recurrence, [(run, &mut state)].into_iter(), inputs, &mut out);
                all.extend_from_slice(if recurrence.heads.is_some() { &out } else { channels });
            }
            all
        })
    }

    /// One output of a convolution whose `taps` are by channel, before any bias.
    fn convolved(&self, taps: &[f32], token: usize, channel: usize) -> f64 {
        let width = self.channels.len() / TOKENS;
        let count = taps.len() / width;
        let input = |at: usize| f64::from(self.channels[at]) * f64::from(self.factors.get(at).copied().unwrap_or(1.0));
        let earlier = |tap: usize| (token + tap + 1).checked_sub(count).map_or(0.0, |at| input(at * width + channel));
        (0..count).map(|tap| earlier(tap) * f64::from(taps[channel * count + tap])).sum()
    }
}

fn silu(x: f64) -> f64 {
    x / (1.0 + (-x).exp())
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

#[test]
fn the_gated_convolution_matches_its_sum_in_f64() {
    let (tokens, taps) = (Tokens::new(96, 0), random_floats(2, 3 * 96));
    let result = tokens.run(&Recurrence { convolution: Convolution::new(&taps, 96, 32), heads: None });
    let expected = Vec::from_iter((0..TOKENS * 96).map(|at| tokens.convolved(&taps, at / 96, at % 96)));
    assert_close(&result, &expected, 1e-6, "convolution");
}

#[test]
fn the_delta_rule_matches_its_recurrence_in_f64() {
    for (key_heads, count, size, adjacent) in [(16, 48, 16, false), (1, 2, 48, false), (2, 6, 16, true)] {
        let (channels, starts) = ((2 * key_heads + count) * size, [0, key_heads * size, 2 * key_heads * size]);
        let (tokens, taps) = (Tokens::new(channels, count), random_floats(2, 4 * channels));
        let plain = Convolution::new(&taps, channels, size);
        let heads = Heads { count, key_size: size, value_size: size, starts, key_heads, adjacent, rule: Rule::Delta };
        let convolution = Convolution { silu: true, unit_length: (2 * key_heads, 1e-6), ..plain };
        let result = tokens.run(&Recurrence { convolution, heads: Some(heads) });

        let head = |token: usize, head: usize| {
            let values = Vec::from_iter((0..size).map(|at| silu(tokens.convolved(&taps, token, head * size + at))));
            let length = if head < 2 * key_heads { (dot(&values, &values) + 1e-6).sqrt() } else { 1.0 };
            values.into_iter().map(|value| value / length).collect::<Vec<_>>()
        };
        let (mut columns, mut expected) = (vec![vec![0.0; size]; count * size], Vec::new());
        for (index, (&decay, &strength)) in tokens.decays.iter().zip(&tokens.strengths).enumerate() {
            let (token, h) = (index / count, index % count);
            let shared = if adjacent { h * key_heads / count } else { h % key_heads };
            let [query, key, value] = [shared, key_heads + shared, 2 * key_heads + h].map(|at| head(token, at));
            for (column, value) in columns[h * size..].iter_mut().zip(value) {
                column.iter_mut().for_each(|memory| *memory *= f64::from(decay));
                let delta = f64::from(strength) * (value - dot(column, &key));
                column.iter_mut().zip(&key).for_each(|(memory, key)| *memory += key * delta);
                expected.push(dot(column, &query) / (size as f64).sqrt());
            }
        }
        assert_close(&result, &expected, 1e-5, &format!("{count} heads of {size}"));
    }
}

#[test]
fn the_state_scan_matches_its_recurrence_in_f64() {
    let (count, value_size, key_heads, key_size) = (6, 32, 2, 24);
    let (inner, keys) = (count * value_size, key_heads * key_size);
    let channels = inner + 2 * keys;
    let tokens = Tokens::new(channels, count);
    let [taps, bias, skips] =
        [(2, 4 * channels), (6, channels), (7, count)].map(|(seed, len)| random_floats(seed, len));
    let (starts, rule) = ([inner + keys, inner, 0], Rule::Scan { skips: skips.clone() });
    let heads = Heads { count, key_size, value_size, starts, key_heads, adjacent: true, rule };
    let convolution = Convolution { silu: true, bias: Some(bias.clone()), ..Convolution::new(&taps, channels, 32) };
    let result = tokens.run(&Recurrence { convolution, heads: Some(heads) });

    let (mut columns, mut expected) = (vec![vec![0.0; key_size]; inner], Vec::new());
    for token in 0..TOKENS {
        let row =
            Vec::from_iter((0..channels).map(|at| silu(tokens.convolved(&taps, token, at) + f64::from(bias[at]))));
        for (channel, column) in columns.iter_mut().enumerate() {
            let head = channel / value_size;
            let [b, c] = [inner, inner + keys].map(|start| &row[start + head / 3 * key_size..][..key_size]);
            let [decay, step] = [&tokens.decays, &tokens.strengths].map(|all| f64::from(all[token * count + head]));
            column.iter_mut().zip(b).for_each(|(memory, b)| *memory = decay * *memory + step * row[channel] * b);
            expected.push(dot(column, c) + f64::from(skips[head]) * row[channel]);
        }
    }
    assert_close(&result, &expected, 1e-5, "scan");
}
