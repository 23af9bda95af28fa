//! Fixtures, altered copies of them, and the binary.

// Each test program uses its own part of this.
#![allow(dead_code)]

pub mod drafts;

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use widelane::gguf::{Gguf, Metadata, Tensor, TensorInfo, TensorType, Writer};
use widelane::{LoadOptions, Logits, Model, Session};

/// A tiny hybrid with random weights in which every tensor type occurs but those of `small-types.gguf`. Both are from
/// `tools/synth_gguf.py`.
pub const EVERY_TYPE: &str = "every-type.gguf";

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

/// Ids that every fixture's vocabulary has.
pub fn ids(count: u32) -> Vec<u32> {
    (0..count).map(|index| (index * index * 7 + index * 31 + 5) % 256).collect()
}

pub fn load(path: &Path, change: impl FnOnce(&mut LoadOptions)) -> widelane::Result<Model> {
    let mut options = LoadOptions::default();
    options.time_kernels = false;
    change(&mut options);
    Model::load(path, &options)
}

/// The bits of every row of logits, which must be finite.
pub fn logit_bits(model: &Model, ids: &[u32]) -> Vec<u32> {
    bits(Session::new(model).feed(ids, Logits::All).unwrap())
}

pub fn bits(values: &[f32]) -> Vec<u32> {
    assert!(!values.is_empty() && values.iter().all(|value| value.is_finite()));
    values.iter().map(|value| value.to_bits()).collect()
}

pub fn relative_error(bits: &[u32], expected: &[f32]) -> f64 {
    assert_eq!(bits.len(), expected.len());
    let square = |value: f32| f64::from(value).powi(2);
    let error: f64 = bits.iter().zip(expected).map(|(&bits, expected)| square(f32::from_bits(bits) - expected)).sum();
    (error / expected.iter().copied().map(square).sum::<f64>()).sqrt()
}

/// A file's contents, to alter.
pub struct Parts {
    pub metadata: Metadata,
    pub tensors: Vec<Part>,
}

#[derive(Clone)]
pub struct Part {
    pub name: String,
    pub dims: Vec<usize>,
    pub ty: TensorType,
    pub bytes: Vec<u8>,
}

impl Parts {
    pub fn tensor(&mut self, name: &str) -> &mut Part {
        self.tensors.iter_mut().find(|part| part.name == name).unwrap()
    }

    /// The file lasts as long as the returned path.
    fn write(&self) -> tempfile::TempPath {
        let path = tempfile::Builder::new().suffix(".gguf").tempfile().unwrap().into_temp_path();
        let infos: Vec<_> = self.tensors.iter().map(|part| TensorInfo::new(&part.name, &part.dims, part.ty)).collect();
        let mut writer = Writer::create(&path, &self.metadata, &infos).unwrap();
        self.tensors.iter().for_each(|part| writer.write(&part.bytes).unwrap());
        writer.finish().unwrap();
        path
    }
}

/// A copy of a fixture, as `change` leaves it. The file lasts as long as the returned path.
pub fn altered(name: &str, change: impl FnOnce(&mut Parts)) -> tempfile::TempPath {
    let file = Gguf::open(&fixture(name)).unwrap();
    let part =
        |at: &Tensor| Part { name: at.name().into(), dims: at.dims().into(), ty: at.ty(), bytes: at.bytes().into() };
    let tensors = file.tensors().iter().map(part);
    let mut parts = Parts { metadata: file.metadata().clone(), tensors: tensors.collect() };
    change(&mut parts);
    parts.write()
}

/// The binary, with a cache under the build folder and no network.
pub fn widelane() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_widelane"));
    command.env("WIDELANE_CACHE", env!("CARGO_TARGET_TMPDIR")).env("HF_HUB_OFFLINE", "1");
    command
}

/// Standard output of a command that must succeed.
#[track_caller]
pub fn stdout(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

/// Standard error of a command that must exit with `code`.
#[track_caller]
pub fn failure(command: &mut Command, code: i32) -> String {
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    assert_eq!(output.status.code(), Some(code), "{stderr}");
    stderr
}

/// A llama that answers every prompt with the pieces of `script`, one token each, and then ends. Its layer adds nothing,
/// so the head alone maps each token to the next. Other text is read a byte at a time.
pub fn reciting(script: &[&str], template: &str) -> Model {
    const WIDTH: usize = 64;
    const END: usize = 256;
    const NORMAL: i32 = 1;
    const CONTROL: i32 = 3;
    const BYTE: i32 = 6;
    let bytes = (0..END).map(|byte| (format!("<0x{byte:02X}>"), BYTE));
    let pieces = script.iter().map(|piece| (piece.replace(' ', "\u{2581}"), NORMAL));
    let (tokens, kinds): (Vec<_>, Vec<_>) = bytes.chain([("<|im_end|>".to_owned(), CONTROL)]).chain(pieces).unzip();

    // The script's nth piece has the nth dimension to itself, and all other tokens share dimension 0.
    let count = tokens.len();
    let (mut embedding, mut head) = (vec![0.0_f32; count * WIDTH], vec![0.0_f32; count * WIDTH]);
    for token in 0..count {
        embedding[token * WIDTH + token.saturating_sub(END)] = 1.0;
    }
    for (state, next) in (END + 1..count).chain([END]).enumerate() {
        head[next * WIDTH + state] = 8.0;
    }

    let mut metadata = Metadata::default();
    metadata.insert("general.architecture", "llama");
    let sizes = [("context_length", 4096), ("embedding_length", WIDTH), ("feed_forward_length", WIDTH)];
    for (key, size) in sizes.into_iter().chain([("block_count", 1), ("attention.head_count", 1)]) {
        metadata.insert(format!("llama.{key}"), size as u32);
    }
    metadata.insert("llama.attention.layer_norm_rms_epsilon", 1e-6_f32);
    metadata.insert("tokenizer.chat_template", template);
    metadata.insert("tokenizer.ggml.model", "llama");
    metadata.insert("tokenizer.ggml.tokens", tokens);
    metadata.insert("tokenizer.ggml.token_type", kinds);
    metadata.insert("tokenizer.ggml.scores", vec![0.0_f32; count]);
    metadata.insert("tokenizer.ggml.eos_token_id", END as u32);
    metadata.insert("tokenizer.ggml.add_bos_token", false);
    metadata.insert("tokenizer.ggml.add_space_prefix", false);

    let tensor = |name: &str, dims: &[usize], values: &[f32]| Part {
        name: format!("{name}.weight"),
        dims: dims.into(),
        ty: TensorType::F32,
        bytes: values.iter().flat_map(|value| value.to_le_bytes()).collect(),
    };
    let mut tensors = vec![tensor("token_embd", &[WIDTH, count], &embedding), tensor("output", &[WIDTH, count], &head)];
    tensors
        .extend(["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"].map(|name| tensor(name, &[WIDTH], &[1.0; WIDTH])));
    let idle = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"];
    tensors.extend(idle.map(|name| tensor(&format!("blk.0.{name}"), &[WIDTH, WIDTH], &[0.0; WIDTH * WIDTH])));
    load(&Parts { metadata, tensors }.write(), |options| options.threads = Some(1)).unwrap()
}
