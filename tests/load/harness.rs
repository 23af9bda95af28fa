//! A server's process, and a plain client for it.

use std::io::{BufRead, BufReader, Lines, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempPath;

use crate::common::{altered, stdout, widelane};

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
/// Only so that a hang fails.
pub const PATIENCE: Duration = Duration::from_secs(240);
const TEMPLATE: &str = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}<s>assistant:";

pub fn model(name: &str) -> TempPath {
    altered(&format!("oracle/{name}.gguf"), |parts| parts.metadata.insert("tokenizer.chat_template", TEMPLATE))
}

/// A seeded completion of `len` tokens that no other `index` begins with, whose probabilities show any changed bit.
pub fn completion(index: usize, len: usize, max_tokens: impl Into<Value>) -> Value {
    let prompt: Vec<_> = (0..len).map(|at| (index + at * at * 7 + at * 31) % 256).collect();
    json!({ "prompt": prompt, "max_tokens": max_tokens.into(), "seed": index, "ignore_eos": true, "logprobs": 1 })
}

/// An answer that outlasts any test, given a context to match.
pub fn endless(stream: bool) -> String {
    json!({ "prompt": "Go", "max_tokens": 1_000_000, "ignore_eos": true, "stream": stream }).to_string()
}

pub struct Reply {
    pub status: u16,
    head: String,
    pub body: String,
}

impl Reply {
    /// Reads to the end of the connection.
    pub fn read(mut connection: impl Read) -> Self {
        let mut text = String::new();
        connection.read_to_string(&mut text).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap_or_else(|| panic!("not a reply: {text:?}"));
        Self { status: head[9..12].parse().unwrap(), head: head.to_owned(), body: body.to_owned() }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.body);
        self.body.parse().unwrap()
    }
}

pub struct Client(pub String);

impl Client {
    pub fn connect(&self) -> TcpStream {
        let connection = TcpStream::connect(&self.0).unwrap();
        connection.set_read_timeout(Some(PATIENCE)).unwrap();
        connection.set_write_timeout(Some(PATIENCE)).unwrap();
        connection
    }

    pub fn send_raw(&self, text: &str) -> TcpStream {
        let mut connection = self.connect();
        connection.write_all(text.as_bytes()).unwrap();
        connection
    }

    /// With HTTP/1.0, a reply is not chunked and ends with its connection.
    pub fn send_with(&self, method: &str, path: &str, headers: &[&str], body: &str) -> TcpStream {
        let headers: String = headers.iter().flat_map(|header| [header, "\r\n"]).collect();
        self.send_raw(&format!("{method} {path} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len()))
    }

    pub fn send(&self, path: &str, body: &str) -> TcpStream {
        self.send_with("POST", path, &[], body)
    }

    pub fn post(&self, path: &str, body: &Value) -> Reply {
        Reply::read(self.send(path, &body.to_string()))
    }

    pub fn get(&self, path: &str) -> Reply {
        Reply::read(self.send_with("GET", path, &[], ""))
    }

    /// A completion's whole choice.
    #[track_caller]
    pub fn choice(&self, request: &Value) -> Value {
        self.post(COMPLETIONS, request).json()["choices"][0].take()
    }

    /// Sends them all before it reads any reply.
    pub fn choices(&self, requests: &[Value]) -> Vec<Value> {
        let sent: Vec<_> = requests.iter().map(|request| self.send(COMPLETIONS, &request.to_string())).collect();
        sent.into_iter().map(|connection| Reply::read(connection).json()["choices"][0].take()).collect()
    }

    pub fn metric(&self, name: &str) -> u64 {
        let text = self.get("/metrics").body;
        text.lines().find_map(|line| line.strip_prefix(&format!("widelane_{name} "))).unwrap().parse().unwrap()
    }

    #[track_caller]
    pub fn wait_until(&self, name: &str, holds: impl Fn(u64) -> bool) {
        let started = std::time::Instant::now();
        while !holds(self.metric(name)) {
            assert!(started.elapsed() < PATIENCE, "{name} is still {}", self.metric(name));
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    /// Waits until the answers in progress have written more tokens.
    #[track_caller]
    pub fn wait_for_more_tokens(&self) {
        let before = self.metric("completion_tokens_total");
        self.wait_until("completion_tokens_total", |now| now > before + 20);
    }
}

/// Its log is read only when a test asks for a line.
pub struct Server {
    pub process: Child,
    client: Client,
    log: Lines<BufReader<ChildStderr>>,
    /// The lines of the log that have been read.
    pub said: Vec<String>,
}

impl Server {
    pub fn start(model: &Path, flags: &[&str]) -> Self {
        Self::after("true", model, flags)
    }

    /// Starts it once the shell has run `setup`.
    pub fn after(setup: &str, model: &Path, flags: &[&str]) -> Self {
        let (inner, mut shell) = (widelane(), Command::new("bash"));
        shell.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?)))).env_remove("WIDELANE_API_KEY");
        shell.args(["-c", &format!("{setup} && exec \"$0\" \"$@\"")]).arg(inner.get_program());
        shell.args(["serve", "--port", "0", "--widest", "--offload", "none", "-t", "1", "-m"]).arg(model).args(flags);
        let mut process = shell.stderr(Stdio::piped()).spawn().unwrap();
        let log = BufReader::new(process.stderr.take().unwrap()).lines();
        let mut server = Self { process, client: Client(String::new()), log, said: Vec::new() };
        server.client.0 = server.logged("listening on http://");
        server
    }

    /// Waits for a line that starts so, and returns the rest of it.
    #[track_caller]
    pub fn logged(&mut self, start: &str) -> String {
        for line in self.log.by_ref().map(Result::unwrap) {
            self.said.push(line.clone());
            if let Some(rest) = line.strip_prefix(start) {
                return rest.to_owned();
            }
        }
        panic!("the server never said {start:?}: {:#?}", self.said)
    }

    pub fn terminate(&self) {
        stdout(Command::new("sh").args(["-c", &format!("kill {}", self.process.id())]));
    }

    /// A figure of the process's, such as `VmHWM`.
    #[cfg(target_os = "linux")]
    pub fn kilobytes(&self, name: &str) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().nth(1)?.parse().ok()).unwrap()
    }
}

impl std::ops::Deref for Server {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
