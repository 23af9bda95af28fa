//! The binary on a Linux host that gives it one CPU, little memory or no room to write.

#![cfg(target_os = "linux")]

mod common;

use std::io::{Seek, Write};
use std::path::Path;
use std::process::Command;

use common::{EVERY_TYPE, altered, failure, fixture, stdout, widelane};
use serde_json::{Value, json};

/// `widelane WORDS PATH`, after the shell has run `setup`.
fn after(setup: &str, words: &str, path: &Path) -> Command {
    let (inner, mut shell) = (widelane(), Command::new("bash"));
    shell.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
    shell.args(["-c", &format!("{setup} && exec \"$0\" {words} \"$1\"")]).arg(inner.get_program()).arg(path);
    shell
}

#[test]
fn one_allowed_cpu_means_one_thread_and_eight_give_the_same_tokens() {
    let first_cpu = "taskset -pc $(taskset -pc $$ | grep -o ': [0-9]*' | cut -c3-) $$ >/dev/null";
    let json_of = |words: &str| -> Value {
        serde_json::from_str(&stdout(&mut after(first_cpu, words, &fixture(EVERY_TYPE)))).unwrap()
    };
    assert_eq!(json_of("dispatch-report --json --offload none -m")["threads"], json!({ "prefill": 1, "decode": 1 }));
    let [one, eight] =
        ["", "-t 8"].map(|threads| json_of(&format!("run --raw -p abc --seed 5 -n 9 --json {threads} -m")));
    assert_eq!(one["ids"].as_array().unwrap().len(), 9);
    assert_eq!(one["ids"], eight["ids"]);
}

/// A file whose keys are the longest arrays of the items that take most memory for their bytes, past the limit in all.
fn swollen_metadata() -> tempfile::TempPath {
    const ITEMS: u64 = 1 << 23;
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(&[&b"GGUF"[..], &3_u32.to_le_bytes(), &0_u64.to_le_bytes(), &3_u64.to_le_bytes()].concat()).unwrap();
    for key in [b"a", b"b", b"c"] {
        let (array, string) = (9_u32.to_le_bytes(), 8_u32.to_le_bytes());
        file.write_all(&[&1_u64.to_le_bytes()[..], key, &array, &string, &ITEMS.to_le_bytes()].concat()).unwrap();
        // A hole reads as zeros, which are empty strings.
        file.seek_relative(8 * ITEMS as i64).unwrap();
    }
    file.write_all(&[0]).unwrap();
    file.into_temp_path()
}

#[test]
fn input_past_each_limit_is_refused_within_four_gigabytes() {
    let refusal = |words: &str, model: &Path| failure(&mut after("ulimit -v 4000000", words, model), 1);
    let with = |key: &str, value: widelane::gguf::Value| altered(EVERY_TYPE, |parts| parts.metadata.insert(key, value));
    let doubling = "{% set ns = namespace(x='x') %}{% for _ in range(99) %}{% set ns.x = ns.x ~ ns.x %}{% endfor %}";
    for (message, expected) in [
        (refusal("inspect -m", &swollen_metadata()), "limit of 128 MiB"),
        (refusal("run -t 2 -p x -m", &with("qwen35.block_count", (1_u32 << 20).into())), "is missing"),
        (refusal("tokenize --chat -p x -m", &with("tokenizer.chat_template", doubling.into())), "20000000 steps"),
        (refusal("run --raw -f /dev/zero -m", &fixture(EVERY_TYPE)), "limit of 8 MiB"),
        (refusal("dispatch-report -t 2 -c 16000000 --offload none -m", &fixture("oracle/llama.gguf")), "would fit"),
    ] {
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_write_that_fails_half_way_leaves_the_old_file_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("out.gguf");
    std::fs::write(&out, "old").unwrap();
    // With its signal ignored, a limit on file size fails a write as a full disk does.
    let mut command = after("trap '' XFSZ; ulimit -f 20", "quantize --type F32 \"$SOURCE\" -o", &out);
    assert!(failure(command.env("SOURCE", fixture(EVERY_TYPE)), 1).contains("cannot write"));
    assert_eq!(std::fs::read(&out).unwrap(), b"old");
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}
