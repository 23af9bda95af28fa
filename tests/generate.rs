//! Caches and speculation, against a loop that has neither.

mod common;

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use common::{altered, fixture, ids, load, stdout, widelane};
use serde_json::Value;
use widelane::{Answer, EngineOptions, FinishReason, GenerateOptions, KvType, Logits, Model, Sampler, Session};

const MODELS: [&str; 4] = ["oracle/llama.gguf", "oracle/qwen35.gguf", "oracle/gemma4.gguf", "oracle/qwen4exp.gguf"];
const END: u32 = 257;

fn model(name: &str) -> Model {
    load(&fixture(name), |options| options.threads = Some(1)).unwrap()
}

fn options(temperature: f32) -> GenerateOptions {
    let mut options = GenerateOptions::default();
    options.max_tokens = Some(100);
    options.sampler.temperature = temperature;
    options.sampler.seed = Some(5);
    options.sampler.logit_bias = vec![(END, f32::NEG_INFINITY)];
    options
}

/// One token at a time, from nothing.
fn plain(model: &Model, prompt: &[u32], options: &GenerateOptions) -> Vec<u32> {
    let (mut session, mut sampler) = (Session::new(model), Sampler::new(options.sampler.clone()).unwrap());
    let mut tokens = prompt.to_vec();
    for _ in 0..options.max_tokens.unwrap() {
        let logits = session.feed(&tokens[session.tokens().len()..], Logits::Last).unwrap();
        tokens.push(sampler.sample(logits, &tokens).unwrap());
    }
    tokens.split_off(prompt.len())
}

#[track_caller]
fn checked(session: &mut Session<'_>, model: &Model, prompt: &[u32], options: &GenerateOptions) -> Answer {
    let answer = session.generate(prompt, options, |_| ControlFlow::Continue(())).unwrap();
    assert_eq!((&answer.ids, answer.finish_reason), (&plain(model, prompt, options), FinishReason::Length));
    answer
}

/// A message of each length, and the opening of an answer. Messages of different lengths differ from their first token.
fn conversation(lengths: &[u32]) -> Vec<u32> {
    let message = |&len: &u32| ids(len).into_iter().map(move |id| (id + len) % 256).chain([END]);
    lengths.iter().flat_map(message).chain([1, 2, 3]).collect()
}

#[test]
fn an_edited_last_turn_is_read_from_the_message_before_it() {
    for name in MODELS {
        let model = model(name);
        let mut session = Session::new(&model);
        let mut cached = |lengths| checked(&mut session, &model, &conversation(lengths), &options(0.8)).cached_tokens;
        assert_eq!(cached(&[150, 90, 80, 70]), 0, "{name}");
        assert_eq!(cached(&[150, 90, 80, 71]), 151 + 91 + 81, "{name}");
        assert_eq!(cached(&[150, 20]), 151, "{name}");
        assert_eq!(cached(&[149]), 0, "{name}");
        assert!(cached(&[150, 90, 80, 70]) >= 151 + 91 + 81 + 71, "{name}");
    }
}

#[test]
fn the_next_turn_goes_on_from_the_answer() {
    for name in MODELS {
        let (model, mut prompt) = (model(name), conversation(&[100]));
        let mut session = Session::new(&model);
        prompt.extend(checked(&mut session, &model, &prompt, &options(0.8)).ids);
        let known = prompt.len() - 1;
        prompt.extend(conversation(&[10]));
        assert_eq!(checked(&mut session, &model, &prompt, &options(0.8)).cached_tokens, known, "{name}");
    }
}

#[test]
fn speculation_changes_nothing_whether_guesses_are_right_or_wrong() {
    for name in MODELS {
        let model = model(name);
        // Two tokens are all but forced, so the answer repeats itself often and not always.
        let mut narrow = options(1.0);
        narrow.sampler.logit_bias.extend([(40, 60.0), (41, 57.0)]);
        narrow.sampler.min_p = 0.0;
        narrow.sampler.top_p = 1.0;
        let (mut drafted, mut accepted) = (0, 0);
        for seed in 0..6 {
            narrow.sampler.seed = Some(seed);
            let answer = checked(&mut Session::new(&model), &model, &conversation(&[120]), &narrow);
            (drafted, accepted) = (drafted + answer.drafted_tokens, accepted + answer.accepted_tokens);
        }
        assert!(0 < accepted && accepted < drafted, "{name}: {accepted} of {drafted}");
    }
}

#[test]
fn a_draft_model_changes_nothing() {
    // With no layers to speak of, it is cheap enough to be asked, and right by chance.
    let small = altered("oracle/llama.gguf", |parts| {
        parts.metadata.insert("llama.block_count", 1_u32);
        parts.tensors.retain(|part| !part.name.starts_with("blk.1."));
    });
    let (model, draft) = (model("oracle/gemma4.gguf"), load(&small, |options| options.threads = Some(1)).unwrap());
    let mut session = Session::with_options(&model, Some(&draft), &EngineOptions::default()).unwrap();
    let mut short = options(0.8);
    short.max_tokens = Some(3);
    assert!(checked(&mut session, &model, &[1, 2, 3], &short).drafted_tokens > 0);
    checked(&mut session, &model, &conversation(&[300]), &options(0.8));

    let foreign = altered("oracle/llama.gguf", |parts| {
        let mut tokens: Vec<String> = parts
            .metadata
            .required::<Vec<&str>>("tokenizer.ggml.tokens")
            .unwrap()
            .into_iter()
            .map(Into::into)
            .collect();
        tokens[..256].reverse();
        parts.metadata.insert("tokenizer.ggml.tokens", tokens);
    });
    let foreign = load(&foreign, |_| {}).unwrap();
    let error = Session::with_options(&model, Some(&foreign), &EngineOptions::default()).err().unwrap();
    assert!(error.to_string().contains("another vocabulary"), "{error}");
}

#[test]
fn a_draft_model_catches_up_past_an_id_that_it_lacks() {
    const LACKED: usize = 260;
    let small = altered("oracle/llama.gguf", |parts| {
        parts.metadata.insert("llama.block_count", 1_u32);
        parts.metadata.insert("llama.vocab_size", LACKED as u32);
        parts.tensors.retain(|part| !part.name.starts_with("blk.1."));
        let tokens = parts.metadata.required::<Vec<&str>>("tokenizer.ggml.tokens").unwrap();
        let tokens = Vec::from_iter(tokens[..LACKED].iter().map(ToString::to_string));
        let kinds = parts.metadata.required::<Vec<i32>>("tokenizer.ggml.token_type").unwrap()[..LACKED].to_vec();
        parts.metadata.insert("tokenizer.ggml.tokens", tokens);
        parts.metadata.insert("tokenizer.ggml.token_type", kinds);
        for part in parts.tensors.iter_mut().filter(|part| part.dims.get(1) == Some(&(LACKED + 1))) {
            part.bytes.truncate(part.bytes.len() / (LACKED + 1) * LACKED);
            part.dims[1] = LACKED;
        }
    });
    let (model, draft) = (model("oracle/gemma4.gguf"), load(&small, |options| options.threads = Some(1)).unwrap());
    let mut session = Session::with_options(&model, Some(&draft), &EngineOptions::default()).unwrap();
    let mut short = options(0.8);
    short.max_tokens = Some(4);
    // More follows it than a draft model reads in one pass, and none of that foretells what comes next.
    let prompt = [vec![LACKED as u32], vec![END; 300], vec![1, 2, 3]].concat();
    assert!(checked(&mut session, &model, &prompt, &short).drafted_tokens > 0);
}

#[test]
fn an_answer_ends_at_the_context_and_can_be_broken_off() {
    let model = load(&fixture(MODELS[1]), |options| (options.context, options.batch) = (Some(64), 16)).unwrap();
    let mut session = Session::new(&model);
    let mut generate = |len, flow| session.generate(&ids(len), &options(0.0), |_| flow);
    assert!(
        generate(65, ControlFlow::Continue(()))
            .unwrap_err()
            .to_string()
            .contains("65 tokens do not fit in a context of 64")
    );
    let broken = generate(60, ControlFlow::Break(())).unwrap();
    assert_eq!((broken.finish_reason, broken.ids.len()), (FinishReason::Cancelled, 0));
    let answer = generate(60, ControlFlow::Continue(())).unwrap();
    assert_eq!((answer.finish_reason, answer.ids.len(), answer.cached_tokens), (FinishReason::Length, 4, 16));
}

fn on_disk<'m>(model: &'m Model, folder: &Path) -> Session<'m> {
    let mut engine = EngineOptions::default();
    engine.cache_folder = Some(folder.to_owned());
    Session::with_options(model, None, &engine).unwrap()
}

fn files(folder: &Path) -> Vec<PathBuf> {
    std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn a_folder_serves_the_same_model_and_no_other() {
    let folder = tempfile::tempdir().unwrap();
    let cached = |model: &Model, last| {
        checked(&mut on_disk(model, folder.path()), model, &conversation(&[200, last]), &options(0.8)).cached_tokens
    };
    for name in MODELS {
        assert_eq!((cached(&model(name), 10), cached(&model(name), 11)), (0, 201), "{name}");
    }
    assert_eq!(cached(&load(&fixture(MODELS[0]), |options| options.kv_type = KvType::Q8).unwrap(), 10), 0);
    // One weight of one token's embedding, which a short probe would not meet.
    let tuned = altered(MODELS[0], |parts| parts.tensor("token_embd.weight").bytes[9000] ^= 1);
    assert_eq!(cached(&load(&tuned, |_| {}).unwrap(), 10), 0);
}

#[test]
fn a_folder_stays_within_its_budget_and_keeps_other_files() {
    let (model, folder) = (model(MODELS[0]), tempfile::tempdir().unwrap());
    let bytes = || files(folder.path()).iter().map(|path| path.metadata().unwrap().len()).sum::<u64>();
    checked(&mut on_disk(&model, folder.path()), &model, &conversation(&[60]), &options(0.8));
    let mut engine = EngineOptions::default();
    (engine.cache_folder, engine.cache_folder_bytes) = (Some(folder.path().to_owned()), bytes() * 5 / 2);
    std::fs::write(folder.path().join("notes.txt"), "").unwrap();
    for len in 61..66 {
        checked(
            &mut Session::with_options(&model, None, &engine).unwrap(),
            &model,
            &conversation(&[len]),
            &options(0.8),
        );
    }
    assert!(bytes() <= engine.cache_folder_bytes && folder.path().join("notes.txt").exists());
    assert_eq!(files(folder.path()).len(), 3);
}

#[test]
fn a_damaged_file_is_ignored_with_a_warning_and_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let run = || {
        let mut command = widelane();
        command.args([
            "run",
            "--raw",
            "--json",
            "--widest",
            "-n",
            "8",
            "--seed",
            "1",
            "-p",
            &"a prompt ".repeat(20),
            "-m",
        ]);
        let output = command.arg(fixture(MODELS[0])).arg("--prompt-cache").arg(folder.path()).output().unwrap();
        let answer: Value = serde_json::from_slice(&output.stdout).unwrap();
        (
            answer["ids"].clone(),
            answer["cached_tokens"] != 0,
            String::from_utf8(output.stderr).unwrap().contains("damaged"),
        )
    };
    let (ids, ..) = run();
    let damages: [fn(&mut Vec<u8>); 5] = [
        |bytes| bytes[5000] ^= 1,
        |bytes| bytes.truncate(bytes.len() - 1),
        |bytes| bytes[8] += 1,
        |bytes| bytes[44..48].fill(255),
        Vec::clear,
    ];
    for damage in damages {
        assert_eq!(run(), (ids.clone(), true, false));
        let [path] = &files(folder.path())[..] else { panic!("expected one file") };
        let mut bytes = std::fs::read(path).unwrap();
        damage(&mut bytes);
        std::fs::write(path, bytes).unwrap();
        assert_eq!(run(), (ids.clone(), false, true));
    }
}

#[test]
fn completions_and_the_manual_name_the_commands() {
    assert!(stdout(widelane().args(["completions", "bash"])).contains("--prompt-cache"));
    assert!(stdout(widelane().arg("man")).contains("serve"));
    let folder = tempfile::tempdir().unwrap();
    stdout(widelane().args(["man", "-o"]).arg(folder.path()));
    assert!(std::fs::read_to_string(folder.path().join("widelane-serve.1")).unwrap().contains("parallel"));
}
