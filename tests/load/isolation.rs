//! One request's failure, or its slow work, leaves the others alone.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::common::{altered, stdout};
use crate::harness::{CHAT, COMPLETIONS, Reply, Server, completion, endless, model};

#[test]
fn a_damaged_embedding_fails_only_the_request_that_meets_it() {
    // No other request's prompt has token 260, nor may any draw it.
    let damaged = altered("oracle/llama.gguf", |parts| {
        let row_bytes = 64 * 2;
        parts.tensor("token_embd.weight").bytes[260 * row_bytes..][..2].copy_from_slice(&0x7e00_u16.to_le_bytes());
    });
    let sound = |max_tokens: usize| {
        let mut request = completion(0, 40, max_tokens);
        request["logit_bias"] = json!({ "260": -100 });
        request
    };
    let expected = Server::start(&model("llama"), &[]).choice(&sound(20));
    let server = Server::start(&damaged, &["-c", "1000000"]);
    let mut long = sound(900_000);
    (long["logprobs"], long["prompt"]) = (Value::Null, json!([9]));
    let _long = server.send(COMPLETIONS, &long.to_string());
    server.wait_for_more_tokens();
    let mut shares_a_beginning = sound(20);
    shares_a_beginning["prompt"].as_array_mut().unwrap().extend([260, 1, 2].map(Value::from));
    assert_eq!(server.post(COMPLETIONS, &shares_a_beginning).status, 500);
    assert!(server.choice(&sound(20)) == expected);
    server.wait_for_more_tokens();
    assert_eq!(server.metric("requests_failed_total"), 1);
}

fn with_schema(schema: Value) -> Value {
    let format = json!({ "type": "json_schema", "json_schema": { "name": "s", "schema": schema } });
    let messages = [json!({ "role": "user", "content": "Go" })];
    json!({ "messages": messages, "response_format": format, "seed": 1, "max_tokens": 30 })
}

#[test]
fn grammars_drawn_on_other_threads_give_the_same_answers_and_end_no_stream() {
    let words: Vec<_> = (0..2500_u64).map(|index| format!("{:07x}", index * 2_654_435_761 % (1 << 28))).collect();
    let schemas = [
        json!({ "type": "string", "pattern": format!("^({})+$", words.join("|")) }),
        // This one is short, and its automaton is vast.
        json!({ "type": "string", "pattern": "^.*[a-m].{60}[n-z ].{40}$" }),
        json!({ "type": "array", "items": { "enum": words[..50] }, "minItems": 9 }),
        json!({ "type": "object", "properties": { "a": { "type": "integer" } }, "required": ["a"] }),
    ];
    let server = Server::start(&model("llama"), &["-c", "1000000"]);
    let requests = schemas.map(|schema| with_schema(schema).to_string());
    let outcome = |connection| {
        let reply = Reply::read(connection);
        (reply.status, reply.body.parse::<Value>().unwrap()["choices"].take())
    };
    let alone = requests.each_ref().map(|request| outcome(server.send(CHAT, request)));
    assert!(matches!(alone.each_ref().map(|(status, _)| status), [200 | 400, 200 | 400, 200, 200]), "{alone:?}");
    let _long = server.send(COMPLETIONS, &endless(false));
    server.wait_for_more_tokens();
    assert_eq!(requests.each_ref().map(|request| server.send(CHAT, request)).map(outcome), alone);
    server.wait_for_more_tokens();
}

/// A folder with one stored prompt, that file, and the answer to the prompt.
fn stored(path: &Path, request: &Value) -> (tempfile::TempDir, PathBuf, Value) {
    let folder = tempfile::tempdir().unwrap();
    let mut server = Server::start(path, &["--prompt-cache", folder.path().to_str().unwrap()]);
    let expected = server.choice(request);
    server.terminate();
    assert!(server.process.wait().unwrap().success());
    let file = fs::read_dir(folder.path()).unwrap().next().unwrap().unwrap().path();
    (folder, file, expected)
}

/// Whoever opens a named pipe waits for its writer, so it stands for a disk that is as slow as the test likes.
fn make_pipe(path: &Path) {
    stdout(Command::new("mkfifo").arg(path));
}

/// Returns once the server has begun to read the pipe.
fn open_pipe(path: &Path) -> fs::File {
    let pipe = fs::File::options().write(true).open(path).unwrap();
    fs::remove_file(path).unwrap();
    pipe
}

#[test]
fn a_slow_read_of_the_prompt_cache_holds_up_no_other_request() {
    let (path, request) = (model("llama"), completion(0, 300, 5));
    let (folder, file, expected) = stored(&path, &request);
    let server = Server::start(&path, &["--prompt-cache", folder.path().to_str().unwrap()]);
    // Once a search is over, the file is known.
    server.choice(&completion(1, 50, 1));
    let bytes = fs::read(&file).unwrap();
    let pipe = folder.path().join("pipe");
    make_pipe(&pipe);
    fs::rename(&pipe, &file).unwrap();

    let waiting = server.send(COMPLETIONS, &request.to_string());
    let mut pipe = open_pipe(&file);
    server.choice(&completion(3, 50, 20));
    pipe.write_all(&bytes).unwrap();
    let reply = Reply::read(waiting).json();
    assert!(reply["choices"][0] == expected && reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 299);
}

#[test]
fn a_slow_scan_of_a_large_folder_stalls_no_stream() {
    let (path, request) = (model("llama"), completion(0, 100, 5));
    let (folder, file, expected) = stored(&path, &request);
    let sibling = |name: &str| file.with_extension(format!("{name}.widelane-sequence"));
    (0..2000).for_each(|index| fs::hard_link(&file, sibling(&index.to_string())).unwrap());
    let server = Server::start(&path, &["--prompt-cache", folder.path().to_str().unwrap(), "-c", "1000000"]);
    let _long = server.send(COMPLETIONS, &endless(false));
    server.wait_for_more_tokens();

    make_pipe(&sibling("slow"));
    let waiting = server.send(COMPLETIONS, &request.to_string());
    let pipe = open_pipe(&sibling("slow"));
    server.wait_for_more_tokens();
    drop(pipe);
    let reply = Reply::read(waiting).json();
    assert!(reply["choices"][0] == expected && reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 99);
}

#[test]
fn a_list_of_prompts_lets_a_later_request_have_the_next_free_slot() {
    let server = Server::start(&model("llama"), &["--parallel", "2", "-c", "1000000"]);
    let first = server.send(COMPLETIONS, &endless(false));
    server.wait_until("requests_active", |active| active == 1);
    let list = json!({ "prompt": ["a", "b", "c"], "max_tokens": 1_000_000, "ignore_eos": true });
    let _list = server.send(COMPLETIONS, &list.to_string());
    server.wait_until("requests_waiting", |waiting| waiting == 2);
    let later = server.send(COMPLETIONS, &completion(0, 5, 5).to_string());
    server.wait_until("requests_waiting", |waiting| waiting == 3);
    drop(first);
    assert_eq!(Reply::read(later).json()["usage"]["completion_tokens"], 5);
}
