//! The host's side of version 2 of the interface: shared mixtures, visitors and stored prompts.

use std::ops::ControlFlow;

use widelane::{EngineOptions, GenerateOptions, Session};

use super::*;
use crate::common::drafts::{assert_drafts_change_nothing, deep_and_narrow};

fn second_mock(defines: &[&str]) -> TempDir {
    folder_with("mock", "tests/fixtures/mock_sublayers.c", defines)
}

/// Two layers whose attention adds nothing, and whose tokens take one expert each.
fn mixture() -> TempPath {
    altered("oracle/qwen3moe.gguf", |parts| {
        parts.metadata.insert("qwen3moe.expert_used_count", 1_u32);
        let outputs = parts.tensors.iter_mut().filter(|part| part.name.ends_with("attn_output.weight"));
        outputs.for_each(|part| part.bytes.fill(0));
    })
}

fn within(folder: &TempDir, path: &Path, bytes: u64) -> Model {
    on_mock(folder, path, "", |options| options.offload.memory_limit = Some(bytes))
}

#[test]
fn the_host_runs_the_experts_that_a_device_has_no_room_for() {
    let (folder, path) = (second_mock(&[]), mixture());
    let (model, expected) = (within(&folder, &path, 10_000), on_cpu(&path));
    assert!(logit_bits(&model, &ids(30)) == logit_bits(&expected, &ids(30)));
    let traffic = model.take_traffic().unwrap();
    assert_eq!((traffic.host_picks, traffic.hit_rate), (2 * 30, Some(0.0)));
    assert!(conversation(&model) == conversation(&expected));

    let report = model.dispatch_report().unwrap();
    let plugin = report.plugins.iter().find(|row| row.name == "mock").unwrap();
    assert_says(&plugin.reason, "holds 2 of 2 layers");
    assert_says(&plugin.reason, "shares the rest with the CPU");
    assert!(plugin.decode.unwrap().host_picks > 0 && report.faults.is_empty(), "{:?}", report.faults);
}

/// The mock declines gpt-oss's attention for its sinks, and no plugin is offered latent attention.
#[test]
fn a_device_takes_the_experts_of_a_layer_whose_attention_stays() {
    let folder = second_mock(&[]);
    for (name, why) in [("gpt-oss", "it has no sinks"), ("deepseek2", "latent attention")] {
        let path = altered(&format!("oracle/{name}.gguf"), |parts| {
            parts.metadata.insert(format!("{name}.expert_used_count"), 1_u32);
            if name == "deepseek2" {
                parts.metadata.insert("deepseek2.expert_group_count", 1_u32);
                parts.metadata.insert("deepseek2.expert_weights_norm", true);
                parts.metadata.insert("deepseek2.expert_weights_scale", 1.0_f32);
            }
            let is_idle = |part: &&mut Part| {
                ["ffn_down.weight", "ffn_down_shexp.weight"].iter().any(|it| part.name.ends_with(it))
            };
            parts.tensors.iter_mut().filter(is_idle).for_each(|part| part.bytes.fill(0));
        });
        let (model, expected) = (within(&folder, &path, 10_000), on_cpu(&path));
        assert!(logit_bits(&model, &ids(30)) == logit_bits(&expected, &ids(30)), "{name}");
        assert!(model.take_traffic().unwrap().host_picks >= 30);
        assert!(conversation(&model) == conversation(&expected), "{name}");

        let report = model.dispatch_report().unwrap();
        let line = &report.plugins.iter().find(|row| row.name == "mock").unwrap().reason;
        ["holds 0 of", ", part of", why].into_iter().for_each(|part| assert_says(line, part));
        let device_of = |name: &str| &report.tensors.iter().find(|row| row.name == name).unwrap().device;
        assert_eq!([device_of("blk.1.attn_output.weight"), device_of("blk.1.ffn_gate_inp.weight")], ["cpu", "mock:0"]);
    }
}

#[test]
fn layers_that_do_not_fit_visit_the_device_only_in_long_passes() {
    let (folder, path) = (second_mock(&[]), five_layers(&[0, 1, 2, 3, 4]));
    // Two layers stay, and as much again as one of them takes is kept for the visitors.
    let (model, expected) = (within(&folder, &path, 6000), on_cpu(&path));
    for (tokens, bytes_streamed) in [(5, 0), (70, 3 * 2000)] {
        assert!(logit_bits(&model, &ids(tokens)) == logit_bits(&expected, &ids(tokens)));
        assert_eq!(model.take_traffic().unwrap().bytes_streamed, bytes_streamed, "{tokens} tokens");
    }
    assert!(conversation(&model) == conversation(&expected));
}

#[test]
fn the_default_batch_grows_only_where_weights_are_streamed() {
    let (folder, path) = (second_mock(&[]), five_layers(&[0, 1, 2, 3, 4]));
    let batch = |bytes: u64, grows_batch: bool| {
        let model = on_mock(&folder, &path, "", |options| {
            (options.context, options.offload.memory_limit) = (Some(4096), Some(bytes));
            options.offload.grows_batch = grows_batch;
        });
        model.options().batch
    };
    assert_eq!([batch(6000, true), batch(6000, false), batch(10_000, true)], [4096, 512, 512]);
}

#[test]
fn a_sequence_on_a_device_goes_through_the_prompt_cache() {
    let (folder, path, cache) = (second_mock(&[]), mixture(), tempfile::tempdir().unwrap());
    let (mut engine, mut options) = (EngineOptions::default(), GenerateOptions::default());
    (engine.cache_folder, options.max_tokens, options.sampler.seed) = (Some(cache.path().to_owned()), Some(4), Some(1));
    let answer = |model: &Model, engine: &EngineOptions| {
        let mut session = Session::with_options(model, None, engine).unwrap();
        session.generate(&ids(100), &options, |_| ControlFlow::Continue(())).unwrap()
    };
    let expected = answer(&on_cpu(&path), &EngineOptions::default());
    let [first, second] = [(); 2].map(|()| answer(&within(&folder, &path, 10_000), &engine));
    assert_eq!((first.cached_tokens, second.cached_tokens), (0, 99));
    assert!(first.ids == expected.ids && second.ids == expected.ids);
}

#[test]
fn draft_blocks_guess_for_layers_that_are_on_a_device() {
    let (folder, idle) =
        (second_mock(&[]), ["attn_output.weight", "ssm_out.weight", "ffn_down.weight", ".proj.weight"]);
    let assistant = deep_and_narrow("drafts/gemma4-assistant.gguf", &[]);
    for (name, blocks) in [("drafts/qwen35.gguf", None), ("oracle/gemma4.gguf", Some(assistant.to_path_buf()))] {
        let path = deep_and_narrow(name, &idle);
        let model = on_mock(&folder, &path, "", |options| options.draft_file = blocks);
        assert!(offloaded_layers(&model).starts_with(&[0, 1, 2, 3]));
        assert_drafts_change_nothing(&model, &on_cpu(&path), name);
    }
}

#[test]
fn a_machine_with_no_driver_is_not_remarked_on_unless_a_device_is_asked_for() {
    let folder = second_mock(&["-DWITHOUT_DRIVER"]);
    let command = |flags: &[&str]| report_command(&folder, &fixture(LLAMA), flags);
    let (found, log) = report(&mut command(&[]));
    assert_eq!((&*log, &found["plugins"][0]["reason"]), ("", &"there is no driver".into()));
    assert_says(report(&mut command(&["--offload-memory", "100"])).1, "there is no driver");
    assert_says(failure(&mut command(&["--offload", "mock"]), 1), "there is no driver");
}
