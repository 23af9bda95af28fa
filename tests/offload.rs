//! Loading, placement and faults, through the example plugin and a mock. Both are compiled here, with `cc`.

mod common;
#[path = "offload/sublayers.rs"]
mod sublayers;

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::path::Path;
use std::process::Command;

use common::{Part, altered, bits, failure, fixture, ids, load, logit_bits, stdout};
use serde_json::Value;
use tempfile::{TempDir, TempPath};
use widelane::{Error, HeadPlacement, LoadOptions, Logits, Model, Sequence, Step};

const LLAMA: &str = "oracle/llama.gguf";

/// A folder with one plugin, and a link to the binary, so that plugins in the build folder are not found.
fn folder_with(name: &str, source: &str, defines: &[&str]) -> TempDir {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let library = folder.path().join(format!("{DLL_PREFIX}widelane_{name}{DLL_SUFFIX}"));
    let mut cc = Command::new("cc");
    cc.current_dir(env!("CARGO_MANIFEST_DIR")).args(["-O1", "-ffp-contract=off", "-shared", "-fPIC", "-Icsrc", source]);
    stdout(cc.args(defines).arg("-o").arg(library).arg("-lm"));
    std::fs::create_dir(folder.path().join("bin")).unwrap();
    std::fs::hard_link(env!("CARGO_BIN_EXE_widelane"), folder.path().join("bin/widelane")).unwrap();
    folder
}

fn example() -> TempDir {
    folder_with("example", "csrc/example_plugin.c", &[])
}

fn mock(defines: &[&str]) -> TempDir {
    folder_with("mock", "tests/fixtures/mock_plugin.c", defines)
}

fn binary(folder: &TempDir) -> Command {
    let mut command = Command::new(folder.path().join("bin/widelane"));
    command.env("WIDELANE_CACHE", env!("CARGO_TARGET_TMPDIR")).env_remove("WIDELANE_PLUGIN_DIR");
    command.args(["dispatch-report", "--json", "--widest"]);
    command
}

fn report_command(folder: &TempDir, model: &Path, flags: &[&str]) -> Command {
    let mut command = binary(folder);
    command.arg("--plugin-dir").arg(folder.path()).arg("-m").arg(model).args(flags);
    command
}

/// The report, and standard error.
fn report(command: &mut Command) -> (Value, String) {
    let output = command.output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{log}");
    (serde_json::from_slice(&output.stdout).unwrap(), log)
}

fn row<'a>(report: &'a Value, name: &str) -> &'a Value {
    report["tensors"].as_array().unwrap().iter().find(|row| row["name"] == name && row["phase"] == "decode").unwrap()
}

#[track_caller]
fn assert_says(text: impl ToString, part: &str) {
    assert!(text.to_string().contains(part), "{:?} lacks {part:?}", text.to_string());
}

/// Five layers, of which those in `idle` add nothing to the residual, as the mock's do.
fn five_layers(idle: &[usize]) -> TempPath {
    altered(LLAMA, |parts| {
        parts.metadata.insert("llama.block_count", 5_u32);
        let (layers, rest): (Vec<_>, _) = parts.tensors.drain(..).partition(|part| part.name.starts_with("blk."));
        parts.tensors = rest;
        for index in 0..5 {
            for part in &layers {
                let Some(name) = part.name.strip_prefix(&format!("blk.{}.", index % 2)) else { continue };
                let zero = idle.contains(&index) && ["attn_output.weight", "ffn_down.weight"].contains(&name);
                let bytes = if zero { vec![0; part.bytes.len()] } else { part.bytes.clone() };
                parts.tensors.push(Part { name: format!("blk.{index}.{name}"), bytes, ..part.clone() });
            }
        }
    })
}

fn on_cpu(path: &Path) -> Model {
    load(path, |options| options.offload.plugin = "none".to_owned()).unwrap()
}

fn on_mock(folder: &TempDir, path: &Path, settings: &str, change: impl FnOnce(&mut LoadOptions)) -> Model {
    let loaded = load(path, |options| {
        options.offload.plugin = "mock".to_owned();
        options.offload.plugin_dir = Some(folder.path().to_owned());
        options.offload.device = Some(settings.to_owned());
        options.offload.head = HeadPlacement::Host;
        change(options);
    });
    loaded.unwrap()
}

fn offloaded_layers(model: &Model) -> Vec<usize> {
    let rows = model.dispatch_report().unwrap().tensors;
    let away =
        |index: &usize| rows.iter().any(|row| row.name.starts_with(&format!("blk.{index}.")) && row.device != "cpu");
    (0..5).filter(away).collect()
}

#[test]
fn the_example_head_has_the_hosts_bits() {
    let folder = example();
    for ty in ["Q8_0", "F16", "F32"] {
        let path = folder.path().join(format!("{ty}.gguf"));
        stdout(
            common::widelane().arg("quantize").arg(fixture("oracle/qwen35.gguf")).args(["--type", ty, "-o"]).arg(&path),
        );
        let expected = logit_bits(&on_cpu(&path), &ids(20));
        for batch in [1, 7] {
            let model = load(&path, |options| {
                options.batch = batch;
                options.offload.plugin = "example".to_owned();
                options.offload.plugin_dir = Some(folder.path().to_owned());
                options.offload.head = HeadPlacement::Device;
            });
            let model = model.unwrap();
            assert!(logit_bits(&model, &ids(20)) == expected, "{ty}, {batch}");
            let head = model.dispatch_report().unwrap().tensors.pop().unwrap();
            assert_eq!((head.device.as_str(), head.ty.as_str(), head.calls > 0), ("example", ty, true));
        }
    }
}

#[test]
fn the_host_caps_a_devices_logits_and_keeps_layers_that_cannot_be_described() {
    let (folder, path) = (mock(&[]), fixture("oracle/gemma4.gguf"));
    let model = on_mock(&folder, &path, "", |options| options.offload.head = HeadPlacement::Device);
    assert!(logit_bits(&model, &ids(20)) == logit_bits(&on_cpu(&path), &ids(20)));
    assert_says(
        &model.dispatch_report().unwrap().plugins.iter().find(|row| row.name == "mock").unwrap().reason,
        "post norms",
    );
    let (report, _) = report(&mut report_command(&folder, &fixture("oracle/qwen3moe.gguf"), &[]));
    assert_says(&row(&report, "blk.0.attn_q.weight")["reason"], "experts");
}

#[test]
fn the_host_scales_a_devices_logits_and_keeps_layers_whose_outputs_are_scaled() {
    let (folder, path) = (mock(&[]), fixture("oracle/granite.gguf"));
    let model = on_mock(&folder, &path, "", |options| options.offload.head = HeadPlacement::Device);
    assert!(logit_bits(&model, &ids(20)) == logit_bits(&on_cpu(&path), &ids(20)));
    let rows = model.dispatch_report().unwrap().tensors;
    assert_says(&rows[0].reason, "a scale of their own");
    assert_eq!(rows.last().unwrap().device, "mock:0");
}

#[test]
fn hidden_rows_come_back_from_a_device_that_holds_the_head() {
    let (folder, path, tokens) = (mock(&[]), five_layers(&[3, 4]), ids(9));
    let on_device = on_mock(&folder, &path, "", |options| {
        (options.offload.layers, options.offload.head) = (Some(2), HeadPlacement::Device);
    });
    let [expected, found] = [on_cpu(&path), on_device].map(|model| {
        let mut rows = Vec::new();
        model.forward_hidden(&mut [Step::new(&mut model.sequence(), &tokens, Logits::Last)], &mut rows).unwrap();
        bits(&rows)
    });
    assert!(found == expected);
}

/// Three sequences that share passes, fork and go back.
fn conversation(model: &Model) -> Vec<u32> {
    let (tokens, mut all, mut logits) = (ids(40), Vec::new(), Vec::new());
    let mut run = |steps: &mut [Step<'_>]| {
        model.forward(steps, &mut logits).unwrap();
        all.extend_from_slice(&logits);
    };
    let (mut first, mut second) = (model.sequence(), model.sequence());
    run(&mut [Step::new(&mut first, &tokens[..19], Logits::Last), Step::new(&mut second, &tokens[5..9], Logits::All)]);
    let mut third = first.fork().unwrap();
    assert!(first.truncate(6));
    run(&mut [
        Step::new(&mut first, &tokens[20..23], Logits::None),
        Step::new(&mut second, &[], Logits::Last),
        Step::new(&mut third, &tokens[30..32], Logits::Last),
    ]);
    run(&mut [Step::new(&mut first, &tokens[..1], Logits::Last)]);
    bits(&all)
}

#[test]
fn runs_of_layers_join_the_hosts() {
    let folder = mock(&[]);
    for (idle, settings, most) in [(&[1, 3, 4][..], "declines=2", 3), (&[2, 3], "declines=4", 2), (&[4], "", 1)] {
        let path = five_layers(idle);
        let expected = conversation(&on_cpu(&path));
        for head in [HeadPlacement::Host, HeadPlacement::Device] {
            let model = on_mock(&folder, &path, settings, |options| {
                (options.batch, options.offload.layers, options.offload.head) = (8, Some(most), head);
            });
            assert_eq!(offloaded_layers(&model), idle);
            assert!(conversation(&model) == expected, "{settings}, {head:?}");
        }
    }
}

#[test]
fn a_sequence_on_a_device_is_counted_and_outlives_its_model() {
    let folder = mock(&[]);
    let model = on_mock(&folder, &fixture("oracle/qwen35.gguf"), "", |_| ());
    let mut sequence = model.sequence();
    model.forward(&mut [Step::new(&mut sequence, &ids(9), Logits::None)], &mut Vec::new()).unwrap();
    assert!(!sequence.truncate(3) && sequence.tokens().len() == 9, "recurrent state cannot go back");
    assert!(Sequence::bytes_held([&sequence]) > 0);
    drop(model);
    assert_eq!(sequence.fork().unwrap().tokens(), ids(9));
}

#[test]
fn less_memory_means_fewer_layers() {
    let (folder, path) = (mock(&[]), five_layers(&[]));
    let placed = |settings: &str, context: Option<usize>| {
        let model = on_mock(&folder, &path, settings, |options| options.context = context);
        (offloaded_layers(&model), model.context())
    };
    assert_eq!(placed("free=3300", Some(100)), (vec![2, 3, 4], 100));
    assert_eq!(placed("free=3299", Some(100)), (vec![3, 4], 100));
    assert_eq!(placed("free=3300", Some(2000)), (vec![4], 2000));
    assert_eq!(placed("free=10", Some(100)), (vec![], 100));
    assert_eq!(placed("holds=2", Some(100)), (vec![3, 4], 100), "a load that fails is tried again with less");
    assert_eq!(placed("longest=64", None), (vec![0, 1, 2, 3, 4], 64));
    assert_eq!(placed("longest=64", Some(100)), (vec![], 100));

    let long = altered(LLAMA, |parts| parts.metadata.insert("llama.context_length", 100_000_u32));
    let model = on_mock(&folder, &long, "free=12000", |_| ());
    assert_eq!((offloaded_layers(&model), model.context()), (vec![0, 1], 5000), "the default context yields to layers");
}

#[test]
fn the_report_names_devices_kernels_and_reasons() {
    let (folder, path) = (mock(&[]), five_layers(&[]));
    let flags = ["--strict", "--offload-device", "declines=3 delay=50000", "--offload-layers", "2"];
    let (report, log) = report(&mut report_command(&folder, &path, &flags));
    assert_eq!(log.lines().count(), 1, "{log}");
    assert_says(&log, "mock:0 (a mock) holds 2 of 5 layers");
    let expected = [
        ("blk.4.ffn_up.weight", "mock:0", "never read"),
        ("blk.3.ffn_up.weight", "cpu", "mock declined: an unlucky number"),
        ("blk.1.ffn_up.weight", "cpu", "--offload-layers is 2"),
        ("output.weight", "cpu", "ms on mock:0"),
    ];
    for (name, device, reason) in expected {
        assert_eq!(row(&report, name)["device"], device);
        assert_says(&row(&report, name)["reason"], reason);
    }
    assert_eq!(row(&report, "blk.2.attn_k.weight")["kernel"], "identity");
    assert_eq!(report["plugins"][0]["status"], "used");
    assert_eq!(report["plugins"][0]["weight_bytes_since_load"], 0);
    let resending = ["--strict", "--offload-device", "resends=1"];
    assert_says(failure(&mut report_command(&folder, &path, &resending), 3), "sent weights again");
}

#[test]
fn a_broken_plugin_is_an_error_by_name_and_one_line_under_auto() {
    let garbage = mock(&[]);
    std::fs::write(garbage.path().join(format!("{DLL_PREFIX}widelane_mock{DLL_SUFFIX}")), "text").unwrap();
    let cases = [
        (mock(&["-DVERSION=99"]), "has ABI version 99"),
        (mock(&["-DABSENT"]), "no mock device is plugged in"),
        (mock(&["-DINCOMPLETE"]), "incomplete table"),
        (folder_with("mock", "csrc/example_plugin.c", &["-Dwidelane_plugin=other"]), "is not a plugin"),
        (garbage, "cannot be loaded"),
    ];
    for (folder, cause) in cases {
        let error = failure(&mut report_command(&folder, &fixture(LLAMA), &["--offload", "mock"]), 1);
        assert_says(&error, "error: cannot offload to mock");
        assert_says(&error, cause);
        let (auto, log) = report(&mut report_command(&folder, &fixture(LLAMA), &[]));
        assert_eq!(log.lines().count(), 1, "{log}");
        assert_says(&log, cause);
        assert_eq!(auto["plugins"][0]["status"], "rejected");
        assert!(auto["tensors"].as_array().unwrap().iter().all(|row| row["device"] == "cpu"));
        assert_eq!(report(&mut report_command(&folder, &fixture(LLAMA), &["--offload", "none"])).1, "");
    }
}

#[test]
fn impossible_requests_are_errors() {
    let folder = mock(&[]);
    let error = |flags: &[&str], code| failure(&mut report_command(&folder, &fixture(LLAMA), flags), code);
    assert_says(error(&["--offload", "cuda"], 1), "there is no plugin named cuda (found: mock)");
    assert_says(error(&["--plugin-dir", "no-such-folder"], 1), "cannot read the plugin folder");
    assert_says(error(&["--offload-layers", "some"], 2), "a whole number, or all");
    let cramped = ["--offload", "mock", "--offload-device", "free=10", "--offload-head", "device"];
    assert_says(error(&cramped, 1), "too little memory");
}

#[test]
fn auto_never_takes_an_inexact_plugin() {
    let folder = mock(&["-DEXACT=0"]);
    let (auto, log) = report(&mut report_command(&folder, &fixture(LLAMA), &[]));
    assert_eq!((auto["plugins"][0]["status"].as_str(), log.as_str()), (Some("unused"), ""));
    let (named, log) = report(&mut report_command(&folder, &fixture(LLAMA), &["--offload", "mock"]));
    assert_eq!(named["plugins"][0]["exact"], false);
    assert_says(log, "differ a little");
}

#[test]
fn plugins_are_sought_in_the_documented_folders_only() {
    let folder = example();
    let found = |command: &mut Command| report(command).0["plugins"].as_array().unwrap().len();
    assert_eq!(found(binary(&folder).current_dir(&folder).env("WIDELANE_PLUGIN_DIR", "")), 0);
    assert_eq!(found(binary(&folder).env("WIDELANE_PLUGIN_DIR", folder.path())), 1);
    let file = format!("{DLL_PREFIX}widelane_example{DLL_SUFFIX}");
    for (index, place) in ["lib/widelane", "bin"].into_iter().enumerate() {
        std::fs::create_dir_all(folder.path().join(place)).unwrap();
        std::fs::copy(folder.path().join(&file), folder.path().join(place).join(&file)).unwrap();
        assert_eq!(found(&mut binary(&folder)), index + 1);
    }
    let plugins = &report(&mut binary(&folder)).0["plugins"];
    assert_eq!([&plugins[0]["status"], &plugins[1]["status"]], ["available", "unused"]);
    assert_says(&plugins[0]["path"], "bin");
}

#[test]
fn a_fault_in_mid_run_is_an_error_and_spoils_only_its_sequence() {
    let (folder, path) = (mock(&[]), five_layers(&[]));
    for (settings, cause) in [("fails_at=5", "mock:0 failed: it fell off the bus"), ("nan_at=5", "NaN")] {
        for head in [HeadPlacement::Host, HeadPlacement::Device] {
            let model = on_mock(&folder, &path, settings, |options| options.offload.head = head);
            let feed = |sequence: &mut Sequence, count| {
                model.forward(&mut [Step::new(sequence, &ids(count), Logits::Last)], &mut Vec::new())
            };
            let mut sequence = model.sequence();
            feed(&mut sequence, 5).unwrap();
            let Err(Error::Device(message)) = feed(&mut sequence, 1) else { panic!("{settings} gave logits") };
            assert_says(message, cause);
            assert_says(feed(&mut sequence, 1).unwrap_err(), "failed pass");
            feed(&mut model.sequence(), 3).unwrap();
        }
    }
}
