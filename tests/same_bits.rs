//! The logits do not depend on the instruction set, the batch, the threads, the other sequences or the cache's past.

mod common;
mod spoilt;

use common::{EVERY_TYPE, bits, fixture, ids, load, logit_bits};
use sha2::{Digest, Sha256};
use widelane::{Isa, KvType, Logits, Model, Sequence, Step};

/// One of each kind of state and of router, with the hash of its logits for 600 tokens.
const GOLDEN: [(&str, &str); 13] = [
    (EVERY_TYPE, "013b2b1776c13f5c"),
    ("small-types.gguf", "dfba66f4bbedb2e1"),
    ("oracle/qwen35moe.gguf", "9329a45466015eaf"),
    ("oracle/qwen4exp.gguf", "042a91133efbdcb1"),
    ("oracle/llama.gguf", "87af80809466b9cd"),
    ("oracle/gemma4.gguf", "50484eb8b343b73b"),
    ("oracle/smollm3.gguf", "fcde219a2b55f6f5"),
    ("oracle/granitemoe-shared.gguf", "4810fc552eca2cb5"),
    ("oracle/gpt-oss.gguf", "287e95e4eac748e3"),
    ("oracle/lfm2moe.gguf", "ce56177c95400944"),
    ("oracle/deepseek2.gguf", "5ada057c426a7f21"),
    ("oracle/nemotron_h_moe.gguf", "9893c52bd42213ac"),
    ("oracle/mistral3.gguf", "dd10d5c8e691cd06"),
];

fn models() -> impl Iterator<Item = &'static str> {
    GOLDEN.into_iter().map(|(name, _)| name)
}

fn feed(model: &Model, sequence: &mut Sequence, tokens: &[u32]) -> Vec<u32> {
    let mut logits = Vec::new();
    model.forward(&mut [Step::new(sequence, tokens, Logits::All)], &mut logits).unwrap();
    bits(&logits)
}

/// A change of these hashes is a change of the arithmetic, which plugins and stored caches depend on.
#[test]
fn six_hundred_tokens_have_the_golden_hash_everywhere() {
    for (name, golden) in GOLDEN {
        let by_isa = Isa::available().into_iter().map(|isa| (Some(isa), 512, 2));
        let by_schedule = [1, 7, 512].into_iter().flat_map(|batch| [1, 2, 3].map(|threads| (None, batch, threads)));
        for (isa, batch, threads) in by_isa.chain(by_schedule).chain([(Some(Isa::Scalar), 1, 1)]) {
            let model = load(&fixture(name), |options| {
                (options.isa, options.batch, options.threads) = (isa, batch, Some(threads))
            });
            let hash = Sha256::digest(bytemuck::cast_slice(&logit_bits(&model.unwrap(), &ids(600))));
            assert_eq!(format!("{hash:x}")[..16], *golden, "{name} on {isa:?}, batch {batch}, {threads} threads");
        }
    }
}

#[test]
fn sequences_in_one_batch_do_not_touch_each_other() {
    let tokens = ids(140);
    let wanted = [
        (0..140, Logits::Last),
        (3..4, Logits::All),
        (0..0, Logits::Last),
        (9..80, Logits::None),
        (5..25, Logits::All),
    ];
    for name in models() {
        let model = load(&fixture(name), |options| options.batch = 50).unwrap();
        let mut sequences: Vec<_> = wanted.iter().map(|_| model.sequence()).collect();
        let steps = sequences.iter_mut().zip(&wanted);
        let mut steps: Vec<_> =
            steps.map(|(sequence, (range, rows))| Step::new(sequence, &tokens[range.clone()], *rows)).collect();
        let mut logits = Vec::new();
        model.forward(&mut steps, &mut logits).unwrap();

        let alone = |range: std::ops::Range<usize>| logit_bits(&model, &tokens[range]);
        let expected = [&alone(0..140)[139 * model.vocabulary()..], &alone(3..4), &alone(5..25)].concat();
        assert!(bits(&logits) == expected, "{name}");
        assert!(alone(9..82).ends_with(&feed(&model, &mut sequences[3], &tokens[80..82])), "{name}");
    }
}

#[test]
fn checkpoints_and_cuts_continue_as_if_nothing_had_followed() {
    let (tokens, detour) = (ids(200), [7; 90]);
    for name in models() {
        let model = load(&fixture(name), |_| ()).unwrap();
        let (straight, mut sequence) = (logit_bits(&model, &tokens), model.sequence());
        feed(&model, &mut sequence, &tokens[..150]);
        let mut checkpoint = sequence.fork().unwrap();
        feed(&model, &mut sequence, &detour);
        assert!(straight.ends_with(&feed(&model, &mut checkpoint, &tokens[150..])), "{name}");

        let recurrent = [EVERY_TYPE, "qwen35", "qwen4exp", "lfm2", "nemotron"].iter().any(|part| name.contains(part));
        assert_eq!(sequence.truncate(150), !recurrent, "{name}");
        assert!(recurrent || straight.ends_with(&feed(&model, &mut sequence, &tokens[150..])), "{name}");
        assert_eq!(
            sequence.can_truncate(10),
            !recurrent && !name.contains("gemma") && !name.contains("gpt-oss"),
            "{name}"
        );
    }
}

#[test]
fn the_files_alignment_changes_nothing() {
    let logits = |path: &std::path::Path| logit_bits(&load(path, |_| ()).unwrap(), &ids(5));
    for alignment in [16_u32, 64] {
        let file = common::altered(EVERY_TYPE, |parts| parts.metadata.insert("general.alignment", alignment));
        assert_eq!(logits(&file), logits(&fixture(EVERY_TYPE)));
    }
}

#[test]
fn weights_that_do_not_fit_in_memory_run_from_the_file() {
    let roomy = load(&fixture(EVERY_TYPE), |options| options.context = Some(64)).unwrap();
    let need = widelane::report::MemoryNeed::of(roomy.file(), roomy.options()).unwrap();
    let limit = Some(need.total() - need.weights / 2);
    let tight =
        load(&fixture(EVERY_TYPE), |options| (options.context, options.memory_limit) = (Some(64), limit)).unwrap();
    assert!(logit_bits(&tight, &ids(20)) == logit_bits(&roomy, &ids(20)));
    assert!(tight.dispatch_report().unwrap().tensors.iter().any(|row| row.reason.contains("read from the file")));
}

#[test]
fn a_mixture_with_room_for_some_experts_has_the_same_bits() {
    for name in ["qwen3moe", "gemma4-experts", "nemotron_h_moe"] {
        let path = fixture(&format!("oracle/{name}.gguf"));
        let roomy = load(&path, |options| options.context = Some(300)).unwrap();
        let need = widelane::report::MemoryNeed::of(roomy.file(), roomy.options()).unwrap();
        let limit = Some(need.total() - 1);
        let tight = load(&path, |options| (options.context, options.memory_limit) = (Some(300), limit)).unwrap();
        // Runs of one token make some experts far more used than others, and then change which.
        let tokens = Vec::from_iter(ids(6).into_iter().flat_map(|id| [id; 50]));
        let expected = logit_bits(&roomy, &tokens);
        for batch in [1, 30] {
            let mut sequence = tight.sequence();
            let found = Vec::from_iter(tokens.chunks(batch).flat_map(|part| feed(&tight, &mut sequence, part)));
            assert!(found == expected, "{name} in batches of {batch}");
        }
        assert!(tight.dispatch_report().unwrap().tensors.iter().any(|row| row.reason.contains("most used")));
    }
}

#[test]
fn a_nan_reaches_no_earlier_token_and_does_not_outlive_a_truncation() {
    let file = spoilt::model_file();
    for kv_type in [KvType::F16, KvType::Q8] {
        spoilt::assert_a_truncation_forgets_it(&load(&file, |options| options.kv_type = kv_type).unwrap());
    }
}

#[test]
fn unwanted_tokens_stop_at_the_last_state_even_if_it_is_recurrent() {
    // With its layers exchanged, the hybrid ends in a delta layer.
    let file = common::altered("oracle/qwen35.gguf", |parts| {
        parts.metadata.insert("qwen35.attention.recurrent_layers", vec![false, true]);
        for part in parts.tensors.iter_mut().filter(|part| part.name.starts_with("blk.")) {
            part.name.replace_range(4..5, if part.name.starts_with("blk.0") { "1" } else { "0" });
        }
    });
    let (model, tokens, mut logits) = (load(&file, |_| ()).unwrap(), ids(40), Vec::new());
    let mut work_of = |wanted| {
        let step = || model.forward(&mut [Step::new(&mut model.sequence(), &tokens, wanted)], &mut logits).unwrap();
        let (_, profile) = model.profile(step);
        profile.rows().iter().filter(|row| row.role == "ssm_out").map(|row| row.multiply_adds).sum::<u64>()
    };
    assert_eq!(work_of(Logits::All), 40 * work_of(Logits::Last));
    assert!(logit_bits(&model, &tokens).ends_with(&bits(&logits)));
}
