//! A real server on loopback, with tiny models. `tools/test-openai` has the tests that use OpenAI's own client.
#![cfg(unix)]

mod common;

use std::io::{BufRead, BufReader, Lines, Read, Write};
use std::net::TcpStream;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::Duration;

use common::{altered, stdout, widelane};
use serde_json::{Value, json};
use tempfile::TempPath;

const TEMPLATE: &str = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}<s>assistant:";
const CHAT: &str = "/v1/chat/completions";
/// Only so that a hang fails.
const PATIENCE: Duration = Duration::from_secs(120);

fn with_template(name: &str) -> TempPath {
    altered(&format!("oracle/{name}.gguf"), |parts| parts.metadata.insert("tokenizer.chat_template", TEMPLATE))
}

struct Server {
    process: Child,
    address: String,
    log: Lines<BufReader<ChildStderr>>,
}

impl Server {
    fn start(model: &TempPath, flags: &[&str]) -> Self {
        let mut command = widelane();
        command.args(["serve", "--port", "0", "--widest", "-t", "1", "-m"]).arg(model).args(flags);
        let mut process = command.env_remove("WIDELANE_API_KEY").stderr(Stdio::piped()).spawn().unwrap();
        let log = BufReader::new(process.stderr.take().unwrap()).lines();
        let mut server = Self { process, address: String::new(), log };
        server.address = server.logged("listening on http://");
        server
    }

    /// Waits for a line that starts so, and returns the rest of it.
    fn logged(&mut self, start: &str) -> String {
        let rest = |line: std::io::Result<String>| line.unwrap().strip_prefix(start).map(str::to_owned);
        self.log.find_map(rest).unwrap_or_else(|| panic!("the server never said {start:?}"))
    }

    /// With HTTP/1.0, a reply is not chunked and ends with its connection.
    fn send(&self, path: &str, body: &str) -> TcpStream {
        let mut connection = TcpStream::connect(&self.address).unwrap();
        connection.set_read_timeout(Some(PATIENCE)).unwrap();
        let method = if body.is_empty() { "GET" } else { "POST" };
        let request = format!("{method} {path} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        connection.write_all(request.as_bytes()).unwrap();
        connection
    }

    /// The whole choice, probabilities included, and how many tokens were cached.
    fn answer(&self, request: &Value) -> (Value, u64) {
        let (status, body) = reply(self.send(CHAT, &request.to_string()));
        assert_eq!(status, 200, "{body}");
        let body: Value = body.parse().unwrap();
        (body["choices"][0].clone(), body["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap())
    }

    fn together(&self, requests: &[Value]) -> (Vec<Value>, Vec<u64>) {
        std::thread::scope(|scope| {
            let threads: Vec<_> = requests.iter().map(|request| scope.spawn(|| self.answer(request))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).unzip()
        })
    }

    fn metric(&self, name: &str) -> u64 {
        let (_, text) = reply(self.send("/metrics", ""));
        text.lines().find_map(|line| line.strip_prefix(&format!("widelane_{name} "))).unwrap().parse().unwrap()
    }

    #[track_caller]
    fn wait_for(&self, name: &str, value: u64) {
        let pause = Duration::from_millis(2);
        let reached = |_| self.metric(name) == value || (std::thread::sleep(pause), false).1;
        assert!((0..10_000).any(reached), "{name} is {}, not {value}", self.metric(name));
    }

    fn terminate(&mut self) {
        stdout(Command::new("sh").args(["-c", &format!("kill {}", self.process.id())]));
        self.logged("stopping");
    }

    fn stop(mut self) {
        self.terminate();
        assert!(self.process.wait().unwrap().success());
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn reply(mut connection: TcpStream) -> (u16, String) {
    let mut text = String::new();
    connection.read_to_string(&mut text).unwrap();
    (text[9..12].parse().unwrap(), text.split_once("\r\n\r\n").unwrap().1.to_owned())
}

const SYSTEM_TOKENS: u64 = 309;

/// Requests that share a system prompt. The odd ones are steered into repeating themselves, which invites drafts.
fn request(index: usize, max_tokens: usize) -> Value {
    let messages = [("system", "Be brief. ".repeat(30)), ("user", format!("{index}? ").repeat(3 + index % 8 * 9))];
    json!({
        "messages": messages.map(|(role, content)| json!({ "role": role, "content": content })),
        "max_tokens": max_tokens,
        "seed": index,
        "temperature": if index == 0 { 0.0 } else { 1.0 },
        "logit_bias": if index % 2 == 1 { json!({ "40": 60, "41": 57 }) } else { json!({}) },
        "min_p": 0,
        "top_p": 1,
        "ignore_eos": true,
        "logprobs": true,
        "top_logprobs": 2,
    })
}

/// An answer that outlasts any test, given a context to match.
fn endless(stream: bool) -> String {
    json!({ "messages": [{ "role": "user", "content": "Go" }], "ignore_eos": true, "stream": stream }).to_string()
}

fn answers_are_identical(name: &str, flags: &[&str]) {
    let (model, folder) = (with_template(name), tempfile::tempdir().unwrap());
    let requests: Vec<_> = (0..8).map(|index| request(index, 50 + index)).collect();
    let plain = Server::start(&model, &["--parallel", "1", "--cache-memory", "0", "--speculate", "off"]);
    let (expected, cached): (Vec<_>, Vec<_>) = requests.iter().map(|request| plain.answer(request)).unzip();
    assert_eq!((cached, plain.metric("drafted_tokens_total")), (vec![0; 8], 0));
    assert!(expected[0]["logprobs"]["content"][49]["logprob"].as_f64().unwrap() < 0.0 && expected[2] != expected[4]);

    let flags = [flags, &["--prompt-cache", folder.path().to_str().unwrap()]].concat();
    let server = Server::start(&model, &flags);
    let (cold, cached) = server.together(&requests);
    assert!(cold == expected, "cold");
    assert_eq!(cached.iter().filter(|&&cached| cached < SYSTEM_TOKENS).count(), 1, "read more than once: {cached:?}");
    let (warm, cached) = server.together(&requests);
    assert!(warm == expected && cached.iter().all(|&cached| cached > SYSTEM_TOKENS), "warm: {cached:?}");
    assert!(requests.iter().map(|request| server.answer(request).0).eq(expected.clone()), "alone");
    // Speculation backs off when passes seem slow, as on a busy machine, and a new server has timed none yet.
    let speculates_afresh = |_| {
        let fresh = Server::start(&model, &flags);
        assert!(fresh.answer(&requests[1]).0 == expected[1], "afresh");
        fresh.metric("accepted_tokens_total") > 0
    };
    assert!(server.metric("accepted_tokens_total") > 0 || (0..20).any(speculates_afresh));
    server.stop();

    let (reloaded, cached) = Server::start(&model, &flags).together(&requests);
    assert!(reloaded == expected && cached.iter().all(|&cached| cached >= SYSTEM_TOKENS), "reloaded: {cached:?}");
}

#[test]
fn answers_are_identical_with_attention() {
    answers_are_identical("llama", &[]);
}

#[test]
fn answers_are_identical_with_recurrent_layers() {
    answers_are_identical("qwen35", &[]);
}

#[test]
fn answers_are_identical_with_sliding_windows_and_small_passes() {
    answers_are_identical("gemma4", &["--batch", "7"]);
}

/// A folder with a plugin compiled from C.
fn plugin(name: &str, source: &str) -> tempfile::TempDir {
    let (folder, mut cc) = (tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap(), Command::new("cc"));
    let library = folder.path().join(format!("libwidelane_{name}{}", std::env::consts::DLL_SUFFIX));
    cc.current_dir(env!("CARGO_MANIFEST_DIR")).args(["-O1", "-ffp-contract=off", "-shared", "-fPIC", "-Icsrc", source]);
    stdout(cc.arg("-o").arg(library).arg("-lm"));
    folder
}

#[test]
fn answers_are_identical_with_a_plugin_holding_the_head() {
    let folder = plugin("example", "csrc/example_plugin.c");
    let flags = ["--plugin-dir", folder.path().to_str().unwrap(), "--offload", "example", "--offload-head", "device"];
    for name in ["llama", "qwen35"] {
        let model = with_template(name);
        let report = stdout(widelane().args(["dispatch-report", "--json", "-m"]).arg(&model).args(flags));
        let rows = report.parse::<Value>().unwrap()["tensors"].take();
        assert!(rows.as_array().unwrap().iter().any(|row| row["device"] != "cpu" && row["calls"] != 0), "{rows}");
        answers_are_identical(name, &flags);
    }
}

#[test]
fn layers_on_a_device_are_cached_in_memory_and_not_on_disk() {
    let folder = plugin("mock", "tests/fixtures/mock_plugin.c");
    let (path, cache) = (folder.path().to_str().unwrap(), folder.path().join("cache"));
    let flags = ["--plugin-dir", path, "--offload", "mock", "--offload-head", "host", "--prompt-cache"];
    let server = Server::start(&with_template("llama"), &[&flags[..], &[cache.to_str().unwrap()]].concat());
    let [(cold, _), (warm, cached)] = [0, 1].map(|_| server.answer(&request(1, 20)));
    assert!(cold == warm && cached > SYSTEM_TOKENS && !cache.exists());
}

#[test]
fn a_full_queue_refuses_and_work_stops_when_clients_leave() {
    let server = Server::start(&with_template("llama"), &["--parallel", "1", "--queue", "1", "-c", "1000000"]);
    for (round, stream) in [(1, true), (2, false)] {
        let answered = server.send(CHAT, &endless(stream));
        server.wait_for("requests_active", 1);
        let waiting = server.send(CHAT, &endless(stream));
        server.wait_for("requests_waiting", 1);
        let (status, body) = reply(server.send(CHAT, &endless(stream)));
        assert_eq!((status, &body.parse::<Value>().unwrap()["error"]["type"]), (429, &json!("rate_limit_error")));
        drop(waiting);
        server.wait_for("requests_waiting", 0);
        drop(answered);
        server.wait_for("requests_cancelled_total", 2 * round);
        assert_eq!(server.metric("requests_active"), 0);
    }
    server.answer(&request(0, 1));
}

#[test]
fn a_long_prompt_has_keep_alives_and_holds_up_no_other_answer() {
    let server = Server::start(&with_template("llama"), &["--keep-alive", "0.01", "-c", "1000000"]);
    let long = json!({ "prompt": vec![7; 900_000], "stream": true }).to_string();
    let mut lines = BufReader::new(server.send("/v1/completions", &long)).lines().map(Result::unwrap);
    assert_eq!(lines.find(|line| line.starts_with([':']) || line.starts_with("data:")).unwrap(), ": keep-alive");
    server.answer(&request(0, 20));
    assert_eq!((server.metric("requests_active"), server.metric("completion_tokens_total")), (1, 20));
    drop(lines);
    server.wait_for("requests_active", 0);
}

#[test]
fn stopping_lets_answers_finish_until_the_grace_is_over() {
    let model = with_template("llama");
    let mut server = Server::start(&model, &["--parallel", "1", "--grace", "120", "-c", "1000000"]);
    let first = server.send(CHAT, &endless(true));
    server.wait_for("requests_active", 1);
    let second = server.send(CHAT, &request(0, 5).to_string());
    server.wait_for("requests_waiting", 1);
    server.terminate();
    drop(first);
    assert_eq!(reply(second).0, 200);
    assert!(server.process.wait().unwrap().success());

    let server = Server::start(&model, &["--grace", "0.01", "-c", "1000000"]);
    let _open = server.send(CHAT, &endless(true));
    server.wait_for("requests_active", 1);
    server.stop();
}

#[test]
#[cfg(target_os = "linux")]
fn memory_is_flat_over_2000_requests_with_disconnects_and_bad_bodies() {
    let server = Server::start(&with_template("qwen35"), &["--cache-memory", "1", "--max-body", "4000"]);
    let one = |index: usize| {
        let mut body = request(index, 4);
        match index % 10 {
            0 => assert_eq!(reply(server.send(CHAT, &body.to_string()[..50 + index % 300])).0, 400),
            1 => assert_eq!(reply(server.send(CHAT, &" ".repeat(4001))).0, 413),
            2 => drop(server.send(CHAT, &endless(false))),
            3 => server.send(CHAT, &endless(true)).read_exact(&mut [0; 600]).unwrap(),
            4 => {
                let half = b"POST /v1/completions HTTP/1.1\r\nContent-Length: 99\r\n\r\n{";
                TcpStream::connect(&server.address).unwrap().write_all(half).unwrap();
            }
            5 => {
                body["response_format"] = json!({ "type": "json_object" });
                server.answer(&body);
            }
            _ => drop(server.answer(&body)),
        }
    };
    let resident_kb_after = |indices: std::ops::Range<usize>| {
        std::thread::scope(|scope| {
            for share in indices.collect::<Vec<_>>().chunks(100).map(<[_]>::to_vec) {
                scope.spawn(|| share.into_iter().for_each(one));
            }
        });
        server.wait_for("requests_active", 0);
        assert!((1..=1_000_000).contains(&server.metric("cache_bytes")));
        let status = std::fs::read_to_string(format!("/proc/{}/status", server.process.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with("RssAnon:")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap()
    };
    let expected = server.answer(&request(7, 20)).0;
    let resident = [0, 500, 1000, 1500].map(|start| resident_kb_after(start..start + 500));
    println!("kB after each 500 requests: {resident:?}");
    // Memory comes in huge pages of 2 MB. One sequence lost in each request would be ten times this bound.
    assert!(resident[3] < resident[0] + 6000, "{resident:?}");
    assert_eq!((server.answer(&request(7, 20)).0, server.metric("requests_failed_total")), (expected, 0));
    server.stop();
}

#[test]
fn chat_gives_the_servers_answers() {
    let model = with_template("qwen35");
    let mut command = widelane();
    command.args(["chat", "--widest", "--temp", "0", "-n", "12", "--system", "Hi", "-m"]).arg(&model);
    let mut chat = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    chat.stdin.take().unwrap().write_all(b"One\\\nmore\n\nTwo\n/undo\nThree\n/clear\nFour\n/exit\nFive\n").unwrap();

    let server = Server::start(&model, &[]);
    let answer = |turns: &[&str]| {
        let turns = ["user", "assistant", "user"].into_iter().zip(turns.iter().copied());
        let messages = [("system", "Hi")].into_iter().chain(turns);
        let messages: Value = messages.map(|(role, content)| json!({ "role": role, "content": content })).collect();
        let (choice, _) = server.answer(&json!({ "messages": messages, "temperature": 0, "max_tokens": 12 }));
        choice["message"]["content"].as_str().unwrap().to_owned()
    };
    let first = answer(&["One\nmore"]);
    let [second, third] = ["Two", "Three"].map(|question| answer(&["One\nmore", &first, question]));
    let expected = format!("{first}\n{second}\n{third}\n{}\n", answer(&["Four"]));
    assert_eq!(String::from_utf8(chat.wait_with_output().unwrap().stdout).unwrap(), expected);
}
