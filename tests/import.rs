//! Conversion and quantisation. The fixtures' GGUF files are llama.cpp's; see tools/make_import_fixtures.py.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value as Json, json};
use tempfile::{TempDir, tempdir};
use widelane::gguf::{Gguf, Metadata, TensorInfo, TensorType, Writer};
use widelane::import::{self, FileType};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/import").join(name)
}

fn convert(source: &Path, out_folder: &TempDir, file_type: FileType) -> widelane::Result<Gguf> {
    let out = out_folder.path().join(format!("{file_type}.gguf"));
    import::quantize(source.to_str().unwrap(), &out, file_type)?;
    Gguf::open(&out)
}

fn floats<'a>(file: &'a Gguf, name: &str) -> &'a [f32] {
    bytemuck::cast_slice(file.tensor(name).unwrap().bytes())
}

#[track_caller]
fn assert_fails<T>(result: widelane::Result<T>, words: &str) {
    let message = result.err().expect("an error").to_string();
    assert!(message.contains(words), "{message}");
}

/// Converts a copy of a fixture in which `change` was applied to one file.
fn convert_changed(case: &str, file: &str, change: impl FnOnce(Vec<u8>) -> Vec<u8>) -> widelane::Result<Metadata> {
    let folder = tempdir().unwrap();
    for entry in fixture(case).read_dir().unwrap().flatten() {
        fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    fs::write(folder.path().join(file), change(fs::read(fixture(case).join(file)).unwrap_or_default())).unwrap();
    Ok(convert(folder.path(), &folder, FileType::F32)?.metadata().clone())
}

fn convert_with_fields(case: &str, file: &str, fields: Json) -> widelane::Result<Metadata> {
    convert_changed(case, file, |bytes| {
        let mut all: serde_json::Map<_, _> = serde_json::from_slice(&bytes).unwrap();
        all.extend(fields.as_object().unwrap().clone());
        serde_json::to_vec(&all).unwrap()
    })
}

/// Keys on which no result depends, and to which llama.cpp's converter gives other values.
fn is_idle(case: &str, key: &str) -> bool {
    let endings: &[&str] = match case {
        "qwen3vl" | "qwen3vlmoe" => &["n_deepstack_layers"],
        "gpt-oss-mxfp4" => &["file_type"],
        "granitehybrid" => &["context_length"],
        "nemotron_h" | "nemotron_h_moe" => {
            &["context_length", "dimension_count", "finetuned", "expert_group_count", "used_count", "shared_count"]
        }
        _ => &[],
    };
    key == "general.size_label" || endings.iter().any(|ending| key.ends_with(ending))
}

#[test]
fn each_family_converts_as_in_llama_cpp() {
    for case in [
        "llama",
        "mistral",
        "qwen2",
        "qwen3",
        "qwen3moe",
        "qwen35",
        "qwen35moe",
        "smollm3",
        "granite",
        "granitemoe",
        "granitemoe-shared",
        "qwen3next",
        "qwen3vl",
        "qwen3vlmoe",
        "phi3",
        "mistral3",
        "gpt-oss",
        "lfm2",
        "lfm2moe",
        "deepseek2",
        "deepseek2-lite",
        "deepseek2-glm",
        "granitehybrid",
        "nemotron_h",
        "nemotron_h_moe",
        "gemma3",
        "gpt-oss-mxfp4",
    ] {
        let folder = tempdir().unwrap();
        let ours = convert(&fixture(case), &folder, FileType::F32).unwrap();
        let theirs = Gguf::open(&fixture(case).with_extension("gguf")).unwrap();
        for (key, value) in theirs.metadata().iter().filter(|(key, _)| !is_idle(case, key)) {
            assert_eq!(ours.metadata().get(key), Some(value), "{case}: {key}");
        }
        assert_eq!(ours.tensors().len(), theirs.tensors().len(), "{case}");
        for tensor in theirs.tensors() {
            let name = tensor.name();
            let (found, dims) = (ours.tensor(name).unwrap(), tensor.dims().strip_suffix(&[1]).unwrap_or(tensor.dims()));
            // llama.cpp cuts Gemma's embeddings to the tokens that there are.
            let is_cut = case == "gemma3" && name == "token_embd.weight";
            assert!(
                found.ty() == tensor.ty() && (found.dims() == dims || found.dims() == tensor.dims() || is_cut),
                "{case}: {name}"
            );
            if tensor.ty() == TensorType::MXFP4 {
                assert!(found.bytes() == tensor.bytes(), "{case}: {name}");
                continue;
            }
            // These two are computed, and the last bit depends on the mathematics library.
            let tolerance = if name.ends_with("ssm_a") || name.starts_with("rope_freqs") { 1e-6 } else { 0.0 };
            for (found, expected) in floats(&ours, name).iter().zip(floats(&theirs, name)) {
                assert!((found - expected).abs() <= tolerance * expected.abs(), "{case}: {name}: {found} {expected}");
            }
        }
    }
}

#[test]
fn older_and_nested_configurations_are_understood() {
    let old = json!({"rope_parameters": null, "rope_theta": 77, "rope_scaling": {"type": "linear", "factor": 3}, "sliding_window": 100});
    let keys = convert_with_fields("mistral", "config.json", old).unwrap();
    assert_eq!(keys.required::<f32>("llama.rope.freq_base").unwrap(), 77.0);
    assert_eq!(keys.required::<f32>("llama.rope.scaling.factor").unwrap(), 3.0);
    assert_eq!(keys.required::<usize>("llama.context_length").unwrap(), 100);
    let nest = |text: Vec<u8>| [br#"{"model_type": "qwen3_5", "text_config": "#, &text[..], b"}"].concat();
    let keys = convert_changed("qwen35", "config.json", nest).unwrap();
    assert_eq!(keys.required::<usize>("qwen35.ssm.time_step_rank").unwrap(), 6);
}

#[test]
fn the_settings_for_generation_become_keys() {
    let settings = json!({"eos_token_id": [7, 6, 99], "suppress_tokens": [2], "temperature": 0.5, "top_k": 20});
    let keys = convert_changed("smollm3", "generation_config.json", |_| settings.to_string().into()).unwrap();
    assert_eq!(keys.required::<Vec<i32>>("tokenizer.ggml.eos_token_ids").unwrap(), [6, 7]);
    assert_eq!(keys.required::<Vec<i32>>("tokenizer.ggml.suppress_tokens").unwrap(), [2]);
    assert_eq!(keys.required::<f32>("general.sampling.temp").unwrap(), 0.5);
    assert_eq!(keys.required::<i32>("general.sampling.top_k").unwrap(), 20);
    assert_eq!(keys.get("general.sampling.top_p"), None);
}

#[test]
fn sentencepiece_scores_follow_the_merges() {
    let fields = json!({
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false},
        "model": {"byte_fallback": true, "unk_token": "<unk>", "merges": ["t t", ["▁", "t"]],
                  "vocab": {"<unk>": 0, "<0x0A>": 1, "▁t": 2, "tt": 3, "t": 4}},
    });
    let keys = convert_with_fields("mistral", "tokenizer.json", fields).unwrap();
    assert_eq!(keys.required::<&str>("tokenizer.ggml.model").unwrap(), "llama");
    assert_eq!(keys.required::<Vec<i32>>("tokenizer.ggml.token_type").unwrap()[..6], [2, 6, 1, 1, 1, 3]);
    assert_eq!(keys.required::<Vec<f32>>("tokenizer.ggml.scores").unwrap()[2..4], [-1.0, 0.0]);
    assert!(keys.required::<bool>("tokenizer.ggml.add_space_prefix").unwrap());
    assert_eq!(keys.required::<&str>("tokenizer.ggml.prepend_scheme").unwrap(), "first");
}

#[test]
fn a_checkpoint_that_would_run_wrongly_is_refused() {
    for (fields, words) in [
        (json!({"hidden_act": "gelu"}), "hidden_act is gelu"),
        (json!({"rope_scaling": {"rope_type": "longrope"}}), "longrope"),
        (json!({"quantization_config": {}}), "already quantised"),
        (json!({"num_attention_heads": 0}), "out of range"),
        (json!({"num_hidden_layers": 1}), "tensor layers.1."),
        (json!({"num_hidden_layers": 1_000_000_000}), "lacks the tensor layers.2."),
        (json!({"vocab_size": 1_000_000_000}), "has the shape [12, 8]"),
        (json!({"tie_word_embeddings": false}), "lacks the tensor lm_head"),
    ] {
        assert_fails(convert_with_fields("qwen3", "config.json", fields), words);
    }
    assert_fails(
        convert_with_fields("smollm3", "config.json", json!({"no_rope_layers": [1, 0, 1, 0]})),
        "every fourth",
    );
    for (model, truncates) in [("mistral3", true), ("deepseek2", true), ("phi3", true), ("gpt-oss", false)] {
        let with_rope = |rope| convert_with_fields(model, "config.json", json!({"rope_scaling": rope}));
        assert_fails(with_rope(json!({"rope_type": "yarn", "factor": 2.0, "truncate": !truncates})), "truncate");
        if model != "phi3" {
            assert_fails(with_rope(json!({"rope_type": "longrope"})), "longrope");
        }
    }
    assert_fails(convert_with_fields("granite", "config.json", json!({"residual_multiplier": 0})), "residual_scale");
    let unknown = json!({"pre_tokenizer": {"type": "Whitespace"}});
    assert_fails(convert_with_fields("qwen3", "tokenizer.json", unknown), "pre_tokenizer");
    let weights = |change: fn(Vec<u8>) -> Vec<u8>| convert_changed("qwen3", "model.safetensors", change);
    assert_fails(weights(|bytes| bytes[..bytes.len() - 1].into()), "cut short");
    assert_fails(weights(|_| b"version https://git-lfs.github.com/spec/v1".into()), "git lfs pull");
    assert_fails(weights(|bytes| [&bytes[..bytes.len() - 2], &[0xC0, 0x7F]].concat()), "holds NaN");
}

/// An F32 file of 24 layers, with a tied head.
fn write_model(path: &Path, row_len: usize, amplitude: f32) {
    let layers = (0..24)
        .flat_map(|layer| ["attn_v", "ffn_down", "ffn_gate_inp"].map(|role| format!("blk.{layer}.{role}.weight")));
    let mut tensors: Vec<_> = layers.map(|name| TensorInfo::new(name, &[row_len, 2], TensorType::F32)).collect();
    tensors.push(TensorInfo::new("token_embd.weight", &[row_len, 150], TensorType::F32));
    let values: Vec<_> = (0..row_len * (72 * 2 + 150)).map(|index| (index as f32).sin() * amplitude).collect();
    let mut writer = Writer::create(path, &Metadata::default(), &tensors).unwrap();
    writer.write(bytemuck::cast_slice(&values)).unwrap();
    writer.finish().unwrap();
}

#[test]
fn q4_k_m_has_the_mix_of_llama_cpp() {
    use TensorType::*;
    // The layers to which llama-quantize gives more bits in SmolLM2-1.7B.
    let sensitive = [0, 1, 2, 5, 8, 11, 14, 17, 20, 21, 22, 23];
    for (row_len, usual, better) in [(256, Q4_K, Q6_K), (96, Q5_0, Q8_0), (40, F16, F16)] {
        let folder = tempdir().unwrap();
        write_model(&folder.path().join("source"), row_len, 1.0);
        let file = convert(&folder.path().join("source"), &folder, "q4_k_m".parse().unwrap()).unwrap();
        assert_eq!(file.tensor("token_embd.weight").unwrap().ty(), better);
        for (layer, tensors) in file.tensors().chunks_exact(3).enumerate() {
            let ty = if sensitive.contains(&layer) { better } else { usual };
            assert_eq!(Vec::from_iter(tensors.iter().map(|tensor| tensor.ty())), [ty, ty, F32]);
        }
    }
}

#[test]
fn every_file_type_expands_to_nearly_its_source() {
    let folder = tempdir().unwrap();
    write_model(&folder.path().join("source"), 256, 1.0);
    let source = Gguf::open(&folder.path().join("source")).unwrap();
    for &file_type in FileType::ALL {
        let quantised = convert(source.path(), &folder, file_type).unwrap();
        let other_folder = tempdir().unwrap();
        let expanded = convert(quantised.path(), &other_folder, FileType::F32).unwrap();
        for name in source.tensors().iter().map(|tensor| tensor.name()) {
            let mut pairs = floats(&source, name).iter().zip(floats(&expanded, name));
            assert!(pairs.all(|(before, after)| (before - after).abs() < 0.2), "{file_type}: {name}");
        }
    }
}

#[test]
fn weights_that_cannot_be_stored_leave_no_file() {
    for (amplitude, words) in [(f32::INFINITY, "damaged"), (1e6, "too large")] {
        let folder = tempdir().unwrap();
        write_model(&folder.path().join("source"), 32, amplitude);
        assert_fails(convert(&folder.path().join("source"), &folder, FileType::Q8_0), words);
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    }
}

#[test]
fn a_path_is_never_taken_for_a_repository() {
    for typo in ["models/typo.gguf", "./typo", "../typo", "/no/such", "typo", "a/b/c", "~/typo", r"C:\typo", ""] {
        assert_fails(import::resolve(typo), &format!("there is no file or folder `{typo}`; give a GGUF file"));
    }
    assert_eq!(import::resolve(fixture("llama.gguf").to_str().unwrap()).unwrap(), fixture("llama.gguf"));
    assert_fails(import::resolve(&format!("{}:Q3_K_M", fixture("llama").display())), "choose one of Q4_K_M");
}
