use std::sync::Arc;

use super::{all_floats, assert_close, bits, widen};
use crate::dispatch::trials::random_floats;
use crate::{AttentionShape, Buffer, Cpu, DeltaInputs, DeltaShape, HeadLayout, KvCache, KvType, Mask, Run, Threads};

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
    for (ty, size, kv_heads, window, tokens, tolerance) in [
        (KvType::F16, 16, 1, None, 340, 1e-3),
        (KvType::F16, 48, 3, Some(70), 150, 1e-3),
        (KvType::Q8, 64, 1, Some(5), 70, 2e-2),
    ] {
        let queries: Vec<f32> = random_floats(1, tokens * HEADS * size).iter().map(|query| query / 4.0).collect();
        let [keys, values] = [2, 3].map(|seed| random_floats(seed, tokens * kv_heads * size));
        let result = same_everywhere(tokens, |cpu, runs| {
            let mut cache = KvCache::new(
                HeadLayout { ty, size },
                kv_heads,
                window.map_or(Mask::Causal, Mask::Window),
                Arc::default(),
            );
            let (mut all, mut out) = (Vec::new(), Buffer::default());
            for &run in runs {
                let new = [rows(&keys, tokens, run), rows(&values, tokens, run)];
                cpu.store_kv([(run, &mut cache)].into_iter(), new, |_, _, _, _| ()).unwrap();
                let shape = AttentionShape { heads: HEADS, size, query_stride: size };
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
            let total: f64 = weights.iter().map(|(_, weight)| weight).sum();
            expected.extend(
                (0..size).map(|at| weights.iter().map(|(start, w)| w / total * values[start + at]).sum::<f64>()),
            );
        }
        assert_close(&result, &expected, tolerance, &format!("{ty:?} heads of {size}"));
    }
}

#[test]
fn the_delta_rule_matches_its_recurrence_in_f64() {
    const TOKENS: usize = 19;
    for (key_heads, value_heads, size) in [(16, 48, 16), (1, 2, 48)] {
        let shape = DeltaShape { key_heads, value_heads, size, taps: 4 };
        let (channels, taps) = (random_floats(1, TOKENS * shape.channels()), random_floats(2, 4 * shape.channels()));
        let [decays, strengths] = [3, 4]
            .map(|seed| random_floats(seed, TOKENS * value_heads).iter().map(|x| 0.75 + x / 8.0).collect::<Vec<_>>());
        let result = same_everywhere(TOKENS, |cpu, runs| {
            let (mut state, mut all, mut out) = (Buffer::zeroed(shape.state_len()), Vec::new(), Buffer::default());
            for &run in runs {
                let inputs = DeltaInputs {
                    channels: &mut rows(&channels, TOKENS, run).to_vec(),
                    decays: rows(&decays, TOKENS, run),
                    strengths: rows(&strengths, TOKENS, run),
                };
                cpu.delta(shape, (&taps, 1e-6), [(run, &mut state)].into_iter(), inputs, &mut out);
                all.extend_from_slice(&out);
            }
            all
        });

        let head = |token: usize, head: usize| {
            let convolved = (0..size).map(|at| {
                let input = |tap: usize| {
                    (token + tap).checked_sub(3).map_or(0.0, |t| channels[(t * shape.heads() + head) * size + at])
                };
                let sum: f64 =
                    (0..4).map(|tap| f64::from(input(tap)) * f64::from(taps[(head * 4 + tap) * size + at])).sum();
                sum / (1.0 + (-sum).exp())
            });
            let values: Vec<f64> = convolved.collect();
            let length =
                if head < 2 * key_heads { (values.iter().map(|x| x * x).sum::<f64>() + 1e-6).sqrt() } else { 1.0 };
            values.into_iter().map(|value| value / length).collect::<Vec<_>>()
        };
        let (mut columns, mut expected) = (vec![vec![0.0; size]; value_heads * size], Vec::new());
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        for (index, (&decay, &strength)) in decays.iter().zip(&strengths).enumerate() {
            let (token, h) = (index / value_heads, index % value_heads);
            let [query, key, value] =
                [h % key_heads, key_heads + h % key_heads, 2 * key_heads + h].map(|at| head(token, at));
            for (column, value) in columns[h * size..].iter_mut().zip(value) {
                column.iter_mut().for_each(|memory| *memory *= f64::from(decay));
                let delta = f64::from(strength) * (value - dot(column, &key));
                column.iter_mut().zip(&key).for_each(|(memory, key)| *memory += key * delta);
                expected.push(dot(column, &query) / (size as f64).sqrt());
            }
        }
        assert_close(&result, &expected, 1e-5, &format!("{shape:?}"));
    }
}
