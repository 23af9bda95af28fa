//! Each architecture against the logits that transformers gives for a tiny random model (`tools/oracle.py`).

mod common;

use common::{altered, fixture, load, logit_bits};
use widelane::gguf::TensorType;

/// The promise is 0.01. What is left at these sizes is the rounding of the f16 KV cache.
const TOLERANCE: f64 = 0.004;

fn oracle(name: &str) -> (Vec<u32>, Vec<f32>) {
    let read = |extension| std::fs::read(fixture(&format!("oracle/{name}.{extension}"))).unwrap();
    (serde_json::from_slice(&read("ids.json")).unwrap(), bytemuck::pod_collect_to_vec(&read("npy")[128..]))
}

fn relative_error(bits: &[u32], expected: &[f32]) -> f64 {
    assert_eq!(bits.len(), expected.len());
    let square = |value: f32| f64::from(value).powi(2);
    let error: f64 = bits.iter().zip(expected).map(|(&bits, expected)| square(f32::from_bits(bits) - expected)).sum();
    (error / expected.iter().copied().map(square).sum::<f64>()).sqrt()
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
    ] {
        let ((ids, expected), path) = (oracle(name), fixture(&format!("oracle/{name}.gguf")));
        let [prefill, decode] =
            [512, 1].map(|batch| logit_bits(&load(&path, |options| options.batch = batch).unwrap(), &ids));
        let error = relative_error(&prefill, &expected);
        assert!(error < TOLERANCE, "{name}: {error}");
        assert!(prefill == decode, "{name}");
    }
}

#[test]
fn an_8_bit_cache_stays_close() {
    let (ids, expected) = oracle("llama");
    let model = load(&fixture("oracle/llama.gguf"), |options| options.kv_type = widelane::KvType::Q8).unwrap();
    let error = relative_error(&logit_bits(&model, &ids), &expected);
    assert!((TOLERANCE / 4.0..0.02).contains(&error), "{error}");
}

#[test]
fn draft_blocks_at_the_end_are_skipped() {
    let file = altered("oracle/qwen35.gguf", |parts| {
        parts.metadata.insert("qwen35.block_count", 3_u32);
        parts.metadata.insert("qwen35.nextn_predict_layers", 1_u32);
        let draft = common::Part {
            name: "blk.2.nextn.enorm.weight".into(),
            dims: vec![8],
            ty: TensorType::F32,
            bytes: vec![1; 32],
        };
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
