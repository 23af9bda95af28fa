//! Embedders and rerankers against transformers, on the random models of `tools/make_encoder_fixtures.py`.

mod common;

use std::path::Path;

use common::{bits, failure, fixture, load, stdout, widelane};
use serde_json::Value;
use widelane::{Embedder, Error, Isa, LoadOptions, Logits, Model, Session};

const MODELS: [&str; 6] = ["bert-mean", "bert-cased", "bert-reranker", "nomic", "qwen3-embedding", "qwen3-reranker"];

struct Expected {
    query: String,
    texts: Vec<String>,
    results: Value,
}

fn expected() -> Expected {
    let all: Value = serde_json::from_slice(&std::fs::read(fixture("encoders/expected.json")).unwrap()).unwrap();
    let texts = serde_json::from_value(all["texts"].clone()).unwrap();
    Expected { query: all["query"].as_str().unwrap().into(), texts, results: all["results"].clone() }
}

fn converted(name: &str, ty: &str, folder: &Path, change: impl FnOnce(&mut LoadOptions)) -> Model {
    let path = folder.join(format!("{name}-{ty}.gguf"));
    if !path.exists() {
        let source = fixture(&format!("encoders/{name}"));
        stdout(widelane().args(["quantize", "--type", ty]).arg(source).arg("-o").arg(&path));
    }
    load(&path, change).unwrap()
}

fn from_llama_cpp(name: &str) -> Model {
    load(&fixture(&format!("encoders/{name}.gguf")), |_| ()).unwrap()
}

fn results(model: &Model, name: &str, query: &str, texts: &[String]) -> Vec<f32> {
    let embedder = Embedder::new(model).unwrap();
    if name.ends_with("reranker") {
        embedder.rank(query, texts).unwrap()
    } else {
        embedder.embed(texts).unwrap().concat()
    }
}

fn assert_agrees(model: &Model, name: &str) {
    let Expected { query, texts, results: wanted } = expected();
    let wanted = serde_json::from_value::<Vec<Vec<f32>>>(wanted[name].clone()).unwrap().concat();
    let found = results(model, name, &query, &texts);
    assert_eq!(found.len(), wanted.len(), "{name}");
    assert!(found.iter().zip(&wanted).all(|(a, b)| (a - b).abs() < 1e-3), "{name}: {found:?} is not {wanted:?}");
}

#[test]
fn checkpoints_agree_with_transformers() {
    let folder = tempfile::tempdir().unwrap();
    MODELS.into_iter().for_each(|name| assert_agrees(&converted(name, "F16", folder.path(), |_| ()), name));
}

#[test]
fn files_from_llama_cpp_agree_too_or_say_why_not() {
    for name in MODELS.into_iter().filter(|&name| name != "bert-reranker") {
        assert_agrees(&from_llama_cpp(name), name);
    }
    let mut command = widelane();
    let output =
        command.args(["embed", "--query", "a", "-m"]).arg(fixture("encoders/bert-reranker.gguf")).output().unwrap();
    assert!(output.status.success() && String::from_utf8_lossy(&output.stderr).contains("lacks the reranker's pooler"));
}

#[test]
fn the_bits_do_not_depend_on_the_batch_the_threads_or_the_instruction_set() {
    let (folder, Expected { query, texts, .. }) = (tempfile::tempdir().unwrap(), expected());
    for (name, ty) in MODELS.into_iter().flat_map(|name| [(name, "F16"), (name, "Q8_0")]) {
        let together = converted(name, ty, folder.path(), |options| options.threads = Some(3));
        let plain = converted(name, ty, folder.path(), |options| {
            (options.threads, options.isa, options.batch) = (Some(1), Some(Isa::Scalar), 7);
        });
        let alone = Vec::from_iter(texts.chunks(1).flat_map(|text| results(&plain, name, &query, text)));
        assert_eq!(bits(&results(&together, name, &query, &texts)), bits(&alone), "{name} {ty}");
    }
}

#[test]
fn a_long_input_is_refused_or_cut_to_the_same_ending() {
    let (model, words) = (from_llama_cpp("bert-mean"), |count| ["the ".repeat(count)]);
    let mut embedder = Embedder::new(&model).unwrap();
    assert!(matches!(embedder.embed(&words(95)), Err(Error::ContextFull { needed: 97, context: 96 })));
    let longest = embedder.embed(&words(94)).unwrap();
    embedder.cuts_long_inputs = true;
    assert_eq!(embedder.embed(&words(500)).unwrap(), longest);
    assert_ne!(embedder.embed(&words(93)).unwrap(), longest);

    for (name, unit) in [("bert-reranker", "the "), ("qwen3-reranker", "a")] {
        let model = from_llama_cpp(name);
        let mut embedder = Embedder::new(&model).unwrap();
        let Err(Error::ContextFull { needed, context }) = embedder.rank("is", &[unit.repeat(model.context() - 1)])
        else {
            panic!("{name} took a document as long as its context")
        };
        let longest = embedder.rank("is", &[unit.repeat(model.context() - 1 - (needed - context))]).unwrap();
        embedder.cuts_long_inputs = true;
        assert_eq!(embedder.rank("is", &[unit.repeat(3000)]).unwrap(), longest, "{name}");
        assert!(matches!(embedder.rank(&unit.repeat(3000), &["on"]), Err(Error::ContextFull { .. })), "{name}");
    }
}

#[test]
fn a_marker_in_a_text_stays_text() {
    let model = from_llama_cpp("bert-mean");
    let tokenizer = model.tokenizer().unwrap();
    assert!(!tokenizer.encode("on [SEP] the").unwrap().contains(&tokenizer.eos().unwrap()));
}

#[test]
fn each_kind_of_model_refuses_the_work_of_another() {
    let (embedder, reranker) = (from_llama_cpp("bert-mean"), from_llama_cpp("qwen3-reranker"));
    let writer = load(&fixture("oracle/llama.gguf"), |_| ()).unwrap();
    for (error, expected) in [
        (Embedder::new(&embedder).unwrap().rank("a", &["b"]).err(), "use a reranker"),
        (Embedder::new(&reranker).unwrap().embed(&["b"]).err(), "needs a query"),
        (Embedder::new(&writer).err(), "states no pooling"),
        (Session::new(&embedder).feed(&[2, 5, 3], Logits::Last).err(), "widelane embed"),
    ] {
        assert!(error.unwrap().to_string().contains(expected), "{expected}");
    }
}

#[test]
fn the_command_prints_a_line_for_each_line_and_names_a_long_one() {
    let (file, path) = (tempfile::NamedTempFile::new().unwrap(), fixture("encoders/bert-mean.gguf"));
    let embed = |text: &str| {
        std::fs::write(&file, text).unwrap();
        let mut command = widelane();
        command.arg("embed").arg(&path).arg("-f").arg(file.path());
        command
    };
    let printed = stdout(&mut embed("\u{feff}the corner\r\n\r\nis on"));
    let rows: Vec<Vec<f32>> = printed.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let model = from_llama_cpp("bert-mean");
    assert_eq!(rows, Embedder::new(&model).unwrap().embed(&["the corner", "", "is on"]).unwrap());

    let long = "the ".repeat(200);
    assert!(failure(&mut embed(&long), 1).contains("line 1 has"));
    assert_eq!(stdout(embed(&long).arg("--truncate")).lines().count(), 1);
}

#[test]
fn an_encoder_is_reported_and_inspected() {
    let path = fixture("encoders/nomic.gguf");
    assert!(stdout(widelane().args(["dispatch-report", "--strict", "-m"]).arg(&path)).contains("f16_gemm"));
    assert!(stdout(widelane().arg("inspect").arg(&path)).contains("runs"));
}
