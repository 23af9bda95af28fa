//! Each architecture against the logits that transformers gives for a tiny random model (`tools/oracle.py`).

mod common;

use std::ops::Range;
use std::path::Path;

use common::{Part, Parts, altered, bits, fixture, load, logit_bits, relative_error};
use widelane::gguf::{TensorType, Value};
use widelane::{Logits, Model, Step};

/// The promise is 0.01. What is left at these sizes is the rounding of the f16 KV cache.
const TOLERANCE: f64 = 0.004;

fn oracle(name: &str) -> (Vec<u32>, Vec<f32>) {
    let read = |extension| std::fs::read(fixture(&format!("oracle/{name}.{extension}"))).unwrap();
    (serde_json::from_slice(&read("ids.json")).unwrap(), bytemuck::pod_collect_to_vec(&read("npy")[128..]))
}

#[test]
fn every_architecture_matches_transformers_and_decode_equals_prefill() {
    for name in [
        "llama",
        "qwen2",
        "qwen3",
        "qwen3moe",
        "qwen35",
        "qwen35moe",
        "gemma4",
        "gemma4-experts",
        "smollm3",
        "granite",
        "granitemoe",
        "granitemoe-shared",
        "qwen3next",
        "qwen4exp",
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
    ] {
        let ((ids, expected), path) = (oracle(name), fixture(&format!("oracle/{name}.gguf")));
        let [prefill, decode] =
            [512, 1].map(|batch| logit_bits(&load(&path, |options| options.batch = batch).unwrap(), &ids));
        let error = relative_error(&prefill, &expected);
        assert!(error < TOLERANCE, "{name}: {error}");
        assert!(prefill == decode, "{name}");
    }
}

fn error_of(name: &str, change: &dyn Fn(&mut Parts)) -> f64 {
    let ((ids, expected), file) = (oracle(name), altered(&format!("oracle/{name}.gguf"), change));
    relative_error(&logit_bits(&load(&file, |_| ()).unwrap(), &ids), &expected)
}

#[test]
fn each_familys_own_keys_show_in_the_error() {
    let changes: [(&str, &str, Value); 17] = [
        ("qwen4exp", "qwen4exp.attention.indexer.top_k", 20_u32.into()),
        ("qwen4exp", "qwen4exp.attention.compress_ratios", 0_u32.into()),
        ("qwen4exp", "qwen4exp.ple.eos_token_id", 256_u32.into()),
        ("gemma3", "gemma3.attention.sliding_window_pattern", 5_u32.into()),
        ("gemma3", "gemma3.rope.freq_base_swa", 1e6_f32.into()),
        ("phi3", "phi3.attention.sliding_window", 0_u32.into()),
        ("phi3", "phi3.rope.scaling.attn_factor", 1.0_f32.into()),
        ("mistral3", "mistral3.attention.temperature_scale", 0.0_f32.into()),
        ("mistral3", "mistral3.rope.scaling.yarn_log_multiplier", 0.0_f32.into()),
        ("gpt-oss", "gpt-oss.attention.sliding_window", 4096_u32.into()),
        ("lfm2moe", "lfm2moe.expert_gating_func", 1_u32.into()),
        ("deepseek2", "deepseek2.expert_group_used_count", 4_u32.into()),
        ("deepseek2", "deepseek2.expert_weights_norm", false.into()),
        ("deepseek2", "deepseek2.rope.scaling.yarn_log_multiplier", 0.0_f32.into()),
        ("deepseek2-lite", "deepseek2.expert_group_used_count", 4_u32.into()),
        ("granitehybrid", "granitehybrid.rope.scaling.finetuned", true.into()),
        ("nemotron_h_moe", "nemotron_h_moe.expert_weights_scale", 1.0_f32.into()),
    ];
    for (name, key, value) in changes {
        let error = error_of(name, &|parts| parts.metadata.insert(key, value.clone()));
        assert!(error > 2.0 * TOLERANCE, "{name}, {key}: {error}");
    }
}

#[test]
fn each_familys_own_tensors_show_in_the_error() {
    for (name, tensor, neutral) in [
        ("gpt-oss", "attn_sinks.weight", -100.0_f32),
        ("gpt-oss", "attn_output.bias", 0.0),
        ("gpt-oss", "ffn_gate_inp.bias", 0.0),
        ("gpt-oss", "ffn_down_exps.bias", 0.0),
        ("phi3", "rope_factors_long.weight", 1.0),
        ("lfm2", "shortconv.conv.weight", 0.5),
        ("lfm2moe", "exp_probs_b.bias", 0.0),
        ("deepseek2-glm", "exp_probs_b.bias", 0.0),
        ("deepseek2-glm", "attn_kv_a_norm.weight", 1.0),
        ("granitehybrid", "ssm_d", 0.0),
        ("nemotron_h", "ssm_a", -100.0),
        ("nemotron_h", "ssm_conv1d.bias", 0.0),
        ("qwen3next", "ssm_a", 0.0),
        ("qwen4exp", "indexer.k_norm.weight", 1.0),
        ("qwen4exp", "ple_norm_conv.weight", 0.0),
        ("qwen4exp", "ple_norm_query.weight", 1.0),
        ("qwen4exp", "hc_ffn_norm.weight", 1.0),
    ] {
        let error = error_of(name, &|parts| {
            for part in parts.tensors.iter_mut().filter(|part| part.name.ends_with(tensor)) {
                assert_eq!(part.ty, TensorType::F32);
                part.bytes = neutral.to_le_bytes().repeat(part.bytes.len() / 4);
            }
        });
        assert!(error > 2.0 * TOLERANCE, "{name}, {tensor}: {error}");
    }
}

#[test]
fn long_rope_takes_its_short_factors_only_for_a_short_context_that_is_asked_for() {
    let (ids, path) = (common::ids(30), fixture("oracle/phi3.gguf"));
    let logits = |path: &Path, context| logit_bits(&load(path, |options| options.context = context).unwrap(), &ids);
    let all_short = altered("oracle/phi3.gguf", |parts| {
        parts.tensor("rope_factors_long.weight").bytes = parts.tensor("rope_factors_short.weight").bytes.clone();
    });
    assert!(logits(&path, Some(64)) == logits(&all_short, None));
    assert!(logits(&path, Some(65)) == logits(&path, None) && logits(&path, None) != logits(&all_short, None));
}

/// Replaces two tensors of a layer by one, which has a run of rows from each in turn, `turns` times.
fn interleave(parts: &mut Parts, runs: &[(&str, Range<usize>)], turns: usize, name: &str) {
    let mut joined = Part { name: name.into(), bytes: Vec::new(), ..parts.tensor(runs[0].0).clone() };
    let row_bytes = joined.dims[0] * 2;
    for turn in 0..turns {
        for (source, rows) in runs {
            let len = rows.len() / turns * row_bytes;
            joined.bytes.extend(&parts.tensor(source).bytes[rows.start * row_bytes + turn * len..][..len]);
        }
    }
    joined.dims = vec![joined.dims[0], joined.bytes.len() / row_bytes];
    parts.tensors.retain(|part| runs.iter().all(|(source, _)| part.name != *source));
    parts.tensors.push(joined);
}

#[test]
fn the_tensors_of_older_converters_give_the_same_bits() {
    let fused_delta = |parts: &mut Parts| {
        let (qkv, gate) = ("blk.0.attn_qkv.weight", "blk.0.attn_gate.weight");
        interleave(parts, &[(qkv, 0..32), (qkv, 32..64), (qkv, 64..160), (gate, 0..96)], 2, "blk.0.ssm_in.weight");
    };
    let joined_latent = |parts: &mut Parts| {
        for layer in 0..2 {
            let [keys, values, joined] = ["k_b", "v_b", "kv_b"].map(|part| format!("blk.{layer}.attn_{part}.weight"));
            let bytes = &mut parts.tensor(&keys).bytes;
            let transposed = (0..4 * 32 * 32).map(|at| at / 1024 * 1024 + at % 32 * 32 + at / 32 % 32);
            *bytes = transposed.flat_map(|at| [bytes[2 * at], bytes[2 * at + 1]]).collect();
            interleave(parts, &[(&keys, 0..128), (&values, 0..64)], 4, &joined);
        }
        let usual = parts.metadata.iter().filter(|(key, _)| !key.ends_with("_length") || !key.contains("attention"));
        parts.metadata = usual.map(|(key, value)| (key.replace("_mla", ""), value.clone())).collect();
    };
    for (name, change) in [("qwen3next", &fused_delta as &dyn Fn(&mut Parts)), ("deepseek2", &joined_latent)] {
        let name = format!("oracle/{name}.gguf");
        let [old, new] = [&altered(&name, change), &*fixture(&name)]
            .map(|path| logit_bits(&load(path, |_| ()).unwrap(), &common::ids(20)));
        assert!(old == new, "{name}");
    }
}

#[test]
fn yarns_attention_factor_counts_only_where_the_first_release_wrote_it() {
    let (ids, key) = (common::ids(20), "qwen3.rope.scaling.yarn_attn_factor");
    let logits =
        |change: &dyn Fn(&mut Parts)| logit_bits(&load(&altered("oracle/qwen3.gguf", change), |_| ()).unwrap(), &ids);
    let usual = logits(&|_| ());
    assert!(logits(&|parts| parts.metadata.insert(key, 0.5_f32)) == usual);
    let before_the_name = |parts: &mut Parts| {
        let rest = parts.metadata.iter().map(|(key, value)| (key, value.clone()));
        parts.metadata = [(key, Value::F32(0.5))].into_iter().chain(rest).collect();
    };
    assert!(logits(&before_the_name) != usual);
}

#[test]
fn each_of_granites_scales_and_smollm3s_layer_without_rope_shows_in_the_error() {
    let changes: [(&str, Value); 5] = [
        ("attention.scale", 0.25_f32.into()),
        ("embedding_scale", 1.0_f32.into()),
        ("residual_scale", 1.0_f32.into()),
        ("logit_scale", 1.0_f32.into()),
        ("rope.scaling.finetuned", false.into()),
    ];
    for (key, value) in changes {
        let error = error_of("granite", &|parts| parts.metadata.insert(format!("granite.{key}"), value.clone()));
        assert!(error > 2.0 * TOLERANCE, "{key}: {error}");
    }
    let as_llama = |parts: &mut Parts| {
        parts.metadata =
            parts.metadata.iter().map(|(key, value)| (key.replace("smollm3", "llama"), value.clone())).collect();
        parts.metadata.insert("general.architecture", "llama");
    };
    assert!(error_of("smollm3", &as_llama) > 2.0 * TOLERANCE);
}

fn hidden_rows(model: &Model, steps: &mut [Step<'_>]) -> widelane::Result<Vec<u32>> {
    let mut rows = Vec::new();
    model.forward_hidden(steps, &mut rows).map(|()| bits(&rows))
}

#[test]
fn two_way_attention_gives_the_hidden_rows_of_transformers_in_any_batch() {
    let (ids, expected) = oracle("qwen3-two-way");
    let model = load(&fixture("oracle/qwen3-two-way.gguf"), |options| options.batch = 100).unwrap();
    let alone = hidden_rows(&model, &mut [Step::new(&mut model.sequence(), &ids, Logits::All)]).unwrap();
    assert!(relative_error(&alone, &expected) < TOLERANCE);

    // The second sequence would straddle the first pass's end, and the third shares the second pass.
    let [first, second, third] = &mut [(); 3].map(|()| model.sequence());
    let steps = &mut [
        Step::new(first, &ids[..30], Logits::None),
        Step::new(second, &ids, Logits::All),
        Step::new(third, &ids[..7], Logits::None),
    ];
    assert!(hidden_rows(&model, steps).unwrap() == alone);

    assert!(!second.truncate(10));
    for (sequence, tokens) in [(first, &ids[..1]), (&mut model.sequence(), &common::ids(101))] {
        let refusal = hidden_rows(&model, &mut [Step::new(sequence, tokens, Logits::All)]).unwrap_err();
        assert!(refusal.to_string().contains("whole sequence in one step"), "{refusal}");
    }
    let refusal = model.forward(&mut [Step::new(&mut model.sequence(), &ids, Logits::Last)], &mut Vec::new());
    assert!(refusal.unwrap_err().to_string().contains("encoder"));
}

/// The rows of an F16 matrix.
fn rows_of(model: &Model, name: &str) -> Vec<Vec<f32>> {
    let halves: &[half::f16] = bytemuck::cast_slice(model.file().tensor(name).unwrap().bytes());
    halves.chunks(model.width()).map(|row| row.iter().map(|value| value.to_f32()).collect()).collect()
}

#[test]
fn hidden_rows_times_the_head_are_the_logits_of_transformers() {
    let (ids, expected) = oracle("qwen35moe");
    let model = load(&fixture("oracle/qwen35moe.gguf"), |options| options.batch = 33).unwrap();
    let hidden = hidden_rows(&model, &mut [Step::new(&mut model.sequence(), &ids, Logits::All)]).unwrap();
    let head = rows_of(&model, "output.weight");
    let dot =
        |row: &[u32], weights: &Vec<f32>| row.iter().zip(weights).map(|(&x, w)| f32::from_bits(x) * w).sum::<f32>();
    let logits = hidden.chunks(model.width()).flat_map(|row| head.iter().map(move |weights| dot(row, weights)));
    assert!(relative_error(&bits(&logits.collect::<Vec<_>>()), &expected) < TOLERANCE);
}

#[test]
fn embeddings_stand_in_for_tokens_with_no_further_scale() {
    let (ids, model) =
        (oracle("granite").0, load(&fixture("oracle/granite.gguf"), |options| options.batch = 33).unwrap());
    let table = rows_of(&model, "token_embd.weight");
    let mut given: Vec<f32> = ids.iter().flat_map(|&id| &table[id as usize]).map(|value| value * 12.0).collect();
    let (placeholders, mut logits) = (vec![0; ids.len()], Vec::new());
    let mut feed = |given: &[f32]| {
        let mut sequence = model.sequence();
        let step = Step::new(&mut sequence, &placeholders, Logits::All).with_embeddings(given);
        model.forward(&mut [step], &mut logits).map(|()| bits(&logits)).map_err(|error| error.to_string())
    };
    assert!(feed(&given).unwrap() == logit_bits(&model, &ids));
    assert!(feed(&given[1..]).unwrap_err().contains("values of embedding"));
    given[70] = f32::NAN;
    assert!(feed(&given).unwrap_err().contains("embeddings hold NaN"));
}

#[test]
fn an_8_bit_cache_stays_close() {
    for name in ["llama", "deepseek2"] {
        let ((ids, expected), path) = (oracle(name), fixture(&format!("oracle/{name}.gguf")));
        let model = load(&path, |options| options.kv_type = widelane::KvType::Q8).unwrap();
        let error = relative_error(&logit_bits(&model, &ids), &expected);
        assert!((TOLERANCE / 4.0..0.02).contains(&error), "{name}: {error}");
    }
}

#[test]
fn draft_blocks_at_the_end_are_skipped() {
    let file = altered("oracle/qwen35.gguf", |parts| {
        parts.metadata.insert("qwen35.block_count", 3_u32);
        parts.metadata.insert("qwen35.nextn_predict_layers", 1_u32);
        let draft =
            Part { name: "blk.2.nextn.enorm.weight".into(), dims: vec![8], ty: TensorType::F32, bytes: vec![1; 32] };
        parts.tensors.push(draft);
    });
    let (ids, expected) = oracle("qwen35");
    assert!(relative_error(&logit_bits(&load(&file, |_| ()).unwrap(), &ids), &expected) < TOLERANCE);
}

#[test]
fn fused_tensors_give_the_same_bits_as_their_parts() {
    let file = altered("oracle/llama.gguf", |parts| {
        for name in ["blk.0.attn_k.weight", "blk.0.attn_v.weight"] {
            let part = parts.tensor(name).clone();
            parts.tensors.retain(|part| part.name != name);
            let query = parts.tensor("blk.0.attn_q.weight");
            query.dims[1] += part.dims[1];
            query.bytes.extend(part.bytes);
        }
        parts.tensor("blk.0.attn_q.weight").name = "blk.0.attn_qkv.weight".into();
    });
    let [fused, apart] =
        [&file, &*fixture("oracle/llama.gguf")].map(|path| logit_bits(&load(path, |_| ()).unwrap(), &common::ids(20)));
    assert!(fused == apart);
}

#[test]
fn ollamas_names_and_bundled_tensors_change_no_bit() {
    for (name, renames) in [
        ("qwen35", &[("ssm_dt.bias", "ssm_dt")][..]),
        ("gemma4-experts", &[("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")]),
        ("gemma3", &[("rope.freq_base_swa", "rope.local.freq_base"), ("rope.freq_base", "rope.global.freq_base")]),
        (
            "mistral3",
            &[("attention.temperature_scale", "rope.scaling_beta"), ("yarn_log_multiplier", "mscale_all_dim")],
        ),
        ("lfm2", &[("token_embd_norm", "output_norm")]),
        (
            "nemotron_h_moe",
            &[("latent_down", "latent_in"), ("latent_up", "latent_out"), ("moe_latent_size", "vision.x")],
        ),
        ("deepseek2-glm", &[("deepseek2", "glm4moelite")]),
        (
            "gpt-oss",
            &[("gpt-oss", "gptoss"), ("sinks.weight", "sinks"), ("attn_output", "attn_out"), ("post_attention", "ffn")],
        ),
    ] {
        let path = format!("oracle/{name}.gguf");
        let renamed = |name: &str| renames.iter().fold(name.to_owned(), |name, (usual, own)| name.replace(usual, own));
        let file = altered(&path, |parts| {
            let architecture = renamed(parts.metadata.required("general.architecture").unwrap());
            parts.metadata = parts.metadata.iter().map(|(key, value)| (renamed(key), value.clone())).collect();
            parts.metadata.insert("general.architecture", architecture);
            parts.tensors.iter_mut().for_each(|part| part.name = renamed(&part.name));
            for name in ["v.blk.0.attn_q.weight", "a.conv.weight", "mm.projection.weight", "mtp.fc.weight"] {
                parts.tensors.push(Part { name: name.into(), dims: vec![8], ty: TensorType::I32, bytes: vec![1; 32] });
            }
        });
        let [ollamas, usual] =
            [&file, &*fixture(&path)].map(|path| logit_bits(&load(path, |_| ()).unwrap(), &common::ids(40)));
        assert!(ollamas == usual, "{name}");
    }
}

#[test]
fn a_tensors_scale_multiplies_its_products() {
    // Halving a half-precision weight is exact unless it is tiny, so the scale undoes it all but exactly.
    let halve = |parts: &mut Parts| {
        for (name, experts) in [("blk.0.attn_v", 1), ("blk.1.ffn_up_exps", 4), ("output", 1)] {
            for bytes in parts.tensor(&format!("{name}.weight")).bytes.as_chunks_mut().0 {
                *bytes = (half::f16::from_le_bytes(*bytes) * half::f16::from_f32(0.5)).to_le_bytes();
            }
            for suffix in ["scale", "input_scale"] {
                let (name, bytes) = (format!("{name}.{suffix}"), 2.0_f32.to_le_bytes().repeat(experts));
                parts.tensors.push(Part { name, dims: vec![experts], ty: TensorType::F32, bytes });
            }
        }
    };
    assert!(error_of("qwen3moe", &halve) < TOLERANCE);
}
