//! Files that are valid GGUF but no model that can run, and calls that cannot be honoured.

mod common;

use common::{EVERY_TYPE, Part, Parts, altered, fixture, ids, load};
use widelane::gguf::{TensorType, Value};
use widelane::{Error, Logits, Session, Step};

const LLAMA: &str = "oracle/llama.gguf";

#[track_caller]
fn refusal(name: &str, change: impl FnOnce(&mut Parts)) -> String {
    load(&altered(name, change), |_| ()).err().expect("the file is refused").to_string()
}

#[test]
fn metadata_that_contradicts_the_tensors_is_named() {
    let cases: [(&str, &str, Value, &str); 14] = [
        (LLAMA, "llama.block_count", 3_u32.into(), "blk.2.attn_norm.weight is missing"),
        (LLAMA, "llama.block_count", 1_u32.into(), "such as blk.1."),
        (LLAMA, "llama.block_count", u32::MAX.into(), "llama.block_count"),
        (LLAMA, "llama.embedding_length", 96_u32.into(), "token_embd.weight has the shape"),
        (LLAMA, "llama.feed_forward_length", 64_u32.into(), "ffn_down.weight has the shape"),
        (LLAMA, "llama.attention.head_count", 0_u32.into(), "head_count is missing or zero"),
        (LLAMA, "llama.attention.head_count_kv", 3_u32.into(), "does not divide"),
        (LLAMA, "llama.attention.head_count_kv", vec![2].into(), "too few layers"),
        (LLAMA, "llama.rope.dimension_count", 18_u32.into(), "over the head size"),
        (LLAMA, "llama.rope.freq_base", f32::NAN.into(), "freq_base is NaN"),
        (LLAMA, "llama.context_length", "long".into(), "context_length"),
        ("oracle/qwen3moe.gguf", "qwen3moe.expert_used_count", 5_u32.into(), "of only 4 experts"),
        ("oracle/gemma4.gguf", "gemma4.attention.shared_kv_layers", 3_u32.into(), "no earlier layer"),
        (EVERY_TYPE, "qwen35.full_attention_interval", 2_u32.into(), "blk.1."),
    ];
    for (name, key, value, expected) in cases {
        let message = refusal(name, |parts| parts.metadata.insert(key, value));
        assert!(message.contains(expected), "{key}: {message}");
    }
}

#[test]
fn one_message_lists_all_that_is_missing() {
    let message = refusal(LLAMA, |parts| {
        parts.metadata.insert("general.architecture", "mamba");
        for ty in [TensorType::Q8_K, TensorType::I8] {
            parts.tensors.push(Part {
                name: format!("a {ty}"),
                dims: vec![256],
                ty,
                bytes: vec![0; 256 / ty.block_len() * ty.block_bytes()],
            });
        }
    });
    assert!(["mamba", "Q8_K", "I8"].iter().all(|name| message.contains(name)), "{message}");
}

#[test]
fn keys_and_tensors_that_would_change_the_result_are_not_ignored() {
    let message = refusal(LLAMA, |parts| {
        parts.metadata.insert("llama.logit_scale", 0.5_f32);
        parts.metadata.insert("llama.attention.causal", false);
        parts.metadata.insert("llama.rope.scaling.type", "longrope");
    });
    assert!(["logit_scale", "causal", "longrope"].iter().all(|name| message.contains(name)), "{message}");
    assert!(load(&altered(LLAMA, |parts| parts.metadata.insert("llama.logit_scale", 1.0_f32)), |_| ()).is_ok());

    let bias = Part { name: "blk.0.ffn_norm.bias".into(), dims: vec![32], ty: TensorType::F32, bytes: vec![0; 128] };
    assert!(refusal(LLAMA, |parts| parts.tensors.push(bias)).contains("blk.0.ffn_norm.bias"));
}

#[test]
fn a_nan_in_any_matrix_is_an_error_and_never_a_token() {
    for name in [EVERY_TYPE, "oracle/gemma4-experts.gguf"] {
        for tensor in
            load(&fixture(name), |_| ()).unwrap().file().tensors().iter().filter(|tensor| tensor.dims().len() == 2)
        {
            let file = altered(name, |parts| {
                let part = parts.tensor(tensor.name());
                // All ones is NaN in every float field of every type.
                part.bytes[..part.ty.block_bytes()].fill(0xff);
            });
            let outcome =
                load(&file, |_| ()).and_then(|model| Session::new(&model).feed(&ids(3), Logits::Last).map(|_| ()));
            assert!(matches!(&outcome, Err(Error::BadModel(message)) if message.contains("NaN")), "{}", tensor.name());
        }
    }
}

#[test]
fn invalid_steps_change_nothing() {
    let [model, other] = [(); 2].map(|()| load(&fixture(LLAMA), |options| options.context = Some(64)).unwrap());
    let (mut good, mut bad) = (model.sequence(), model.sequence());
    let mut refusal = |bad: &mut widelane::Sequence, tokens: &[u32]| {
        let steps = &mut [Step::new(&mut good, &[1], Logits::Last), Step::new(bad, tokens, Logits::Last)];
        model.forward(steps, &mut Vec::new()).unwrap_err().to_string()
    };
    assert!(refusal(&mut bad, &ids(65)).contains("65 tokens do not fit in a context of 64"));
    assert!(refusal(&mut bad, &[261]).contains("outside the vocabulary of 261"));
    assert!(refusal(&mut other.sequence(), &[1]).contains("another model"));
    assert!(good.tokens().is_empty() && bad.tokens().is_empty());
}

#[test]
fn weights_that_do_not_fit_are_warned_of_with_a_context_that_would_let_them() {
    let log = |flags: &str| {
        let words = format!("run --raw -p x -n 1 --offload none --memory 72 {flags} -m");
        let output = common::widelane().args(words.split_whitespace()).arg(fixture(EVERY_TYPE)).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stderr).unwrap()
    };
    let warning = log("-c 4096");
    let fitting = warning.split("--context ").nth(1).and_then(|rest| rest.split(',').next()).expect(&warning);
    assert!(!log(&format!("-c {fitting}")).contains("warning"));
}

#[test]
fn a_strict_check_fails_on_weights_that_are_repacked_at_each_use() {
    let mut command = common::widelane();
    command.args("dispatch-report --strict --offload none --memory 72 -c 4096 -m".split(' ')).arg(fixture(EVERY_TYPE));
    assert!(common::failure(&mut command, 3).contains("repacked"));
}

#[test]
fn a_context_that_cannot_fit_is_refused_with_one_that_can() {
    let within = |context| {
        load(&fixture(LLAMA), |options| (options.context, options.memory_limit) = (Some(context), Some(100_000_000)))
    };
    let message = within(1 << 20).err().unwrap().to_string();
    let fitting =
        message.split("--context ").nth(1).and_then(|rest| rest.split(' ').next()?.parse().ok()).expect(&message);
    assert_eq!(within(fitting).unwrap().context(), fitting);
}

#[test]
fn a_key_that_is_not_known_to_be_harmless_is_refused_by_name() {
    let with = |key: &'static str, value: Value| move |parts: &mut common::Parts| parts.metadata.insert(key, value);
    for (key, value) in [
        ("prism.hadamard.block_size", Value::U32(1024)),
        ("llama.swiglu_clamp_exp", vec![0.0_f32, 7.0].into()),
        ("llama.attention.a_later_idea", true.into()),
        ("llama.hidden_activation", "gelu".into()),
    ] {
        assert!(refusal(LLAMA, with(key, value.clone())).contains(key), "{key}");
        let mut inspect = common::widelane();
        let file = altered(LLAMA, with(key, value));
        common::stdout(inspect.env("WIDELANE_IGNORE_KEYS", key).args(["dispatch-report", "--widest", "-m"]).arg(&file));
    }
    for (key, value) in [
        ("llama.swiglu_clamp_exp", vec![0.0_f32, 0.0].into()),
        ("llama.attention.a_later_idea", false.into()),
        ("llama.vision.block_count", Value::U32(3)),
        ("publisher.quantized_at", "today".into()),
    ] {
        assert!(load(&altered(LLAMA, with(key, value)), |_| ()).is_ok(), "{key}");
    }
}
