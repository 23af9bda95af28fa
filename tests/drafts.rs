//! Draft blocks give transformers' logits (`tools/draft_oracle.py`), and never change an answer.

mod common;

use std::ops::ControlFlow;
use std::path::Path;

use common::drafts::{KINDS, assert_drafts_change_nothing, deep_and_narrow, guesses, seeded};
use common::{altered, failure, fixture, ids, load, logit_bits, relative_error, stdout, widelane};
use widelane::{Logits, Model, Session, Step};

const LENGTHS: [usize; 4] = [2, 9, 10, 77];

fn with_blocks(model: &Path, blocks: Option<&Path>, batch: usize) -> widelane::Result<Model> {
    load(model, |options| (options.draft_file, options.batch) = (blocks.map(Into::into), batch))
}

#[test]
fn each_kind_matches_transformers_however_the_prompt_was_read() {
    for (name, model, blocks) in KINDS {
        let read = |name: String| std::fs::read(fixture(&name)).unwrap();
        let ids: Vec<u32> = serde_json::from_slice(&read(format!("oracle/{name}.ids.json"))).unwrap();
        let expected: Vec<f32> = bytemuck::pod_collect_to_vec(&read(format!("drafts/{name}.npy"))[128..]);
        let [whole, by_token] = [512, 1].map(|batch| {
            let model = with_blocks(&fixture(model), blocks.map(fixture).as_deref(), batch).unwrap();
            let mut sequence = model.sequence();
            let onwards = LENGTHS.map(|len| guesses(&model, &mut sequence, &ids, len)).concat();
            assert!(onwards == LENGTHS.map(|len| guesses(&model, &mut model.sequence(), &ids, len)).concat(), "{name}");
            onwards
        });
        let error = relative_error(&whole, &expected);
        assert!(error < 0.004 && whole == by_token, "{name}: {error}");
    }
}

#[test]
fn a_fork_keeps_what_the_blocks_have_read() {
    let (model, ids) = (with_blocks(&fixture(KINDS[0].1), None, 512).unwrap(), ids(130));
    let mut sequence = model.sequence();
    guesses(&model, &mut sequence, &ids, 90);
    model.forward(&mut [Step::new(&mut sequence, &ids[89..92], Logits::None)], &mut Vec::new()).unwrap();
    let expected = guesses(&model, &mut model.sequence(), &ids, 120);
    assert!(guesses(&model, &mut sequence.fork().unwrap(), &ids, 120) == expected);
    assert!(guesses(&model, &mut sequence, &ids, 120) == expected);
}

#[test]
fn answers_are_the_same_with_and_without_blocks() {
    for (name, model, blocks) in KINDS {
        let (model, blocks) = (deep_and_narrow(model, &[]), blocks.map(|blocks| deep_and_narrow(blocks, &[])));
        let drafting = with_blocks(&model, blocks.as_deref(), 512).unwrap();
        let plain = load(&model, |options| options.drafts = false).unwrap();
        assert_drafts_change_nothing(&drafting, &plain, name);
    }
}

#[test]
fn blocks_that_do_not_belong_are_refused_by_name() {
    let refusal = |model: &str, blocks: &str| {
        with_blocks(&fixture(model), Some(&fixture(blocks)), 512).err().unwrap().to_string()
    };
    for (message, part) in [
        (refusal("oracle/llama.gguf", "drafts/mtp-qwen35moe.gguf"), "for a qwen35moe model"),
        (refusal("oracle/gemma4-experts.gguf", "drafts/gemma4-assistant.gguf"), "not this model's"),
        (refusal("oracle/qwen35.gguf", "oracle/qwen35.gguf"), "has no draft blocks"),
    ] {
        assert!(message.contains(part), "{message}");
    }
    for blocks in KINDS.iter().filter_map(|kind| kind.2) {
        assert!(failure(widelane().args(["run", "-p", "a", "-m"]).arg(fixture(blocks)), 1).contains("--draft"));
    }
}

#[test]
fn a_model_whose_own_blocks_are_broken_runs_without_them_and_says_so() {
    let broken = altered(KINDS[0].1, |parts| parts.tensors.retain(|part| !part.name.ends_with("hnorm.weight")));
    let output = widelane().args(["run", "--raw", "-p", "a", "-n", "3", "-m"]).arg(&broken).output().unwrap();
    assert!(output.status.success() && String::from_utf8_lossy(&output.stderr).contains("hnorm.weight is missing"));
    let [with, without] = [&*broken, &fixture("oracle/qwen35.gguf")].map(|path| load(path, |_| ()).unwrap());
    assert!(logit_bits(&with, &ids(20)) == logit_bits(&without, &ids(20)));
    Session::new(&with).generate(&[1], &seeded(0, 5), |_| ControlFlow::Continue(())).unwrap();
}

#[test]
fn the_draft_flag_takes_a_file_of_blocks() {
    let [model, blocks] = [KINDS[1].1, KINDS[1].2.unwrap()].map(|name| deep_and_narrow(name, &[]));
    let run = |flags: &[&str]| -> serde_json::Value {
        let words = ["run", "--raw", "--json", "-p", "abc", "-n", "4", "--seed", "1", "-m", model.to_str().unwrap()];
        serde_json::from_str(&stdout(widelane().args(words).args(flags))).unwrap()
    };
    let (with, without) = (run(&["--draft", blocks.to_str().unwrap()]), run(&["--speculate", "off"]));
    assert!(with["ids"] == without["ids"] && with["drafted_tokens"].as_u64() > Some(0), "{with}");
}
