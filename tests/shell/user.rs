//! A user with an empty home folder, and nothing of the tester's environment.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use crate::common::{altered, fixture};

pub const LLAMA: &str = "oracle/llama.gguf";
/// Each message takes two tokens, its role and a colon, and its bytes.
pub const TEMPLATE: &str = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}";

pub struct User {
    home: TempDir,
    variables: Vec<(String, String)>,
}

#[derive(Debug)]
pub struct Done {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Done {
    /// Standard output of a command that must have succeeded.
    #[track_caller]
    pub fn text(&self) -> &str {
        assert_eq!(self.status, 0, "{self:?}");
        &self.stdout
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(self.text()).unwrap()
    }

    #[track_caller]
    pub fn ends(&self, status: i32, logged: &str) -> &Self {
        assert!(self.status == status && self.stderr.contains(logged), "{self:?}");
        self
    }
}

/// A tiny model with random weights, whose answers depend on every token of the prompt.
pub fn model_with(template: &str) -> Vec<u8> {
    std::fs::read(altered(LLAMA, |parts| parts.metadata.insert("tokenizer.chat_template", template))).unwrap()
}

pub fn plain_model() -> Vec<u8> {
    std::fs::read(fixture(LLAMA)).unwrap()
}

impl User {
    pub fn new() -> Self {
        Self { home: tempfile::tempdir().unwrap(), variables: Vec::new() }.with("HF_HUB_OFFLINE", "1")
    }

    /// One whose default model can chat.
    pub fn with_model() -> Self {
        let user = Self::new().with("WIDELANE_MODEL", "chat.gguf");
        user.write("chat.gguf", model_with(TEMPLATE));
        user
    }

    pub fn with(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), contents).unwrap();
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_widelane"));
        command.args(shlex::split(line).unwrap()).current_dir(self.home.path()).env_clear();
        command.env("HOME", self.home.path()).env("WIDELANE_CACHE", self.path("cache"));
        command.env("OLLAMA_MODELS", self.path("ollama")).envs(self.variables.iter().cloned());
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn run(&self, line: &str) -> Done {
        finish(&mut self.command(line), b"")
    }

    /// `input` must fit in a pipe.
    pub fn pipe(&self, input: impl AsRef<[u8]>, line: &str) -> Done {
        finish(self.command(line).stdin(Stdio::piped()), input.as_ref())
    }

    /// The names that `list` gives.
    pub fn listed(&self) -> Vec<String> {
        let models = self.run("list --json").json();
        models.as_array().unwrap().iter().map(|model| model["name"].as_str().unwrap().to_owned()).collect()
    }
}

pub fn finish(command: &mut Command, input: &[u8]) -> Done {
    let mut child = command.spawn().unwrap();
    if let Some(mut stdin) = child.stdin.take() {
        // The program may have ended without reading it.
        let _ = stdin.write_all(input);
    }
    let output = child.wait_with_output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Done { status: output.status.code().unwrap(), stdout, stderr }
}
