//! Models whose draft blocks are worth asking and often right, and the check that they change nothing.

use std::ops::ControlFlow;

use widelane::gguf::{TensorType, Value};
use widelane::{EngineOptions, GenerateOptions, Logits, Model, Sequence, Session, Step};

use super::{Part, altered, ids};

/// A copy of a fixture whose head tells only three tokens apart, so that a guess is often right. Qwen's two layers are
/// there four times over, so that its draft block is cheap beside them. Tensors that end in one of the `idle` are zero.
pub fn deep_and_narrow(name: &str, idle: &[&str]) -> tempfile::TempPath {
    altered(name, |parts| {
        let architecture = parts.metadata.required::<&str>("general.architecture").unwrap().to_owned();
        if architecture.starts_with("qwen") {
            let blocks = format!("{architecture}.block_count");
            parts.metadata.insert(blocks.clone(), parts.metadata.required::<u32>(&blocks).unwrap() + 6);
            let recurrent = Value::from(Vec::from_iter((0..9).map(|layer| layer % 2 == 0 && layer < 8)));
            parts.metadata.insert(format!("{architecture}.attention.recurrent_layers"), recurrent);
            let copies = |part: Part| {
                let places: [(_, &[usize]); 3] =
                    [("blk.0.", &[0, 2, 4, 6]), ("blk.1.", &[1, 3, 5, 7]), ("blk.2.", &[8])];
                let Some((old, new)) = places.into_iter().find(|(old, _)| part.name.starts_with(old)) else {
                    return vec![part];
                };
                Vec::from_iter(
                    new.iter().map(|new| Part { name: part.name.replace(old, &format!("blk.{new}.")), ..part.clone() }),
                )
            };
            parts.tensors = parts.tensors.drain(..).flat_map(copies).collect();
        }
        if architecture == "gemma4" {
            let head = Part { name: "output.weight".into(), ..parts.tensor("token_embd.weight").clone() };
            parts.tensors.push(head);
        }
        let head =
            parts.tensor(if architecture.ends_with("assistant") { "token_embd.weight" } else { "output.weight" });
        assert_eq!(head.ty, TensorType::F16);
        // A row and its negation, so that one of the two always leads, and half of another.
        let row_bytes = 2 * head.dims[0];
        let (first, rest) = head.bytes.split_at_mut(row_bytes);
        rest[..row_bytes]
            .iter_mut()
            .zip(first)
            .enumerate()
            .for_each(|(at, (out, byte))| *out = *byte ^ (at as u8 % 2 * 128));
        rest[row_bytes + row_bytes / 2..].fill(0);
        parts
            .tensors
            .iter_mut()
            .filter(|part| idle.iter().any(|end| part.name.ends_with(end)))
            .for_each(|part| part.bytes.fill(0));
    })
}

/// Greedy for an even seed, and else sampled among the three best tokens.
pub fn seeded(seed: u64, tokens: usize) -> GenerateOptions {
    let mut options = GenerateOptions::default();
    (options.max_tokens, options.sampler.seed, options.sampler.top_k) = (Some(tokens), Some(seed), 3);
    (options.sampler.temperature, options.sampler.logit_bias) =
        (0.3 * (seed % 2) as f32, vec![(257, f32::NEG_INFINITY)]);
    options
}

/// Holds conversations of two turns, so that the second starts from a cached sequence. Whether a later pass has guesses
/// depends on the clock, so each has an engine of its own, whose first pass does.
pub fn assert_drafts_change_nothing(drafting: &Model, plain: &Model, name: &str) {
    let mut unguessed = EngineOptions::default();
    unguessed.speculate = false;
    let (mut drafted, mut accepted) = (0, 0);
    for seed in 0..16 {
        let mut sessions = [Session::new(drafting), Session::with_options(plain, None, &unguessed).unwrap()];
        let mut prompt = Vec::from_iter(ids(200).into_iter().skip(seed).take(55 + 5 * seed).map(|id| id.max(3)));
        for _ in 0..2 {
            let generate = |session: &mut Session<'_>| {
                session.generate(&prompt, &seeded(seed as u64, 40), |_| ControlFlow::Continue(()))
            };
            let [with, without] = sessions.each_mut().map(|session| generate(session).unwrap());
            assert_eq!(with.ids, without.ids, "{name}, seed {seed}");
            (drafted, accepted) = (drafted + with.drafted_tokens, accepted + with.accepted_tokens);
            prompt.extend(with.ids.into_iter().chain([9, 8, 7]));
        }
    }
    assert!(0 < accepted && accepted < drafted, "{name}: {accepted} of {drafted}");
}

/// Each model, and the file of its blocks unless they are in its own.
pub const KINDS: [(&str, &str, Option<&str>); 4] = [
    ("qwen35", "drafts/qwen35.gguf", None),
    ("qwen35moe", "oracle/qwen35moe.gguf", Some("drafts/mtp-qwen35moe.gguf")),
    ("qwen3next", "oracle/qwen3next.gguf", Some("drafts/mtp-qwen3next.gguf")),
    ("gemma4", "oracle/gemma4.gguf", Some("drafts/gemma4-assistant.gguf")),
];
const GUESSES: usize = 3;

/// Reads up to the last of the first `len` ids, and gives the logits of each guess, as if the ids after it were guessed.
pub fn guesses(model: &Model, sequence: &mut Sequence, ids: &[u32], len: usize) -> Vec<u32> {
    model.prepare_to_draft(sequence);
    let unread = &ids[sequence.tokens().len()..len - 1];
    model.forward(&mut [Step::new(sequence, unread, Logits::Last)], &mut Vec::new()).unwrap();
    let (mut bits, mut later) = (Vec::new(), ids[len..len + GUESSES - 1].iter().copied());
    let record = |logits: &[f32]| {
        bits.extend(super::bits(logits));
        later.next()
    };
    model.draft(sequence, (&ids[..len], &[0]), record).unwrap();
    bits
}
