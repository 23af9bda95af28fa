//! Files that ollama's own converter wrote. They bundle the parts for images and sound, and have other names for some
//! keys and tensors, so they are translated to what llama.cpp's converter would have written.

use crate::gguf::{Gguf, Metadata, Value};

/// Set in a translated file, where a key that the family has not read gets a warning and not a refusal.
pub const TRANSLATED: &str = "general.translated_from_ollama";

/// The tensors of images, of sound, of their projections, and of draft blocks under the checkpoint's names.
const BUNDLED: [&str; 5] = ["v.", "a.", "mm.", "mtp.", "model.vision_tower."];
const ARCHITECTURES: [(&str, &str); 2] = [("gptoss", "gpt-oss"), ("glm4moelite", "deepseek2")];

/// Ollama's endings of tensors' names, and the usual ones.
const TENSORS: [(&str, &str); 7] = [
    (".ssm_dt", ".ssm_dt.bias"),
    (".ffn_gate_inp.per_expert_scale", ".ffn_down_exps.scale"),
    (".ffn_latent_in.weight", ".ffn_latent_down.weight"),
    (".ffn_latent_out.weight", ".ffn_latent_up.weight"),
    (".attn_sinks", ".attn_sinks.weight"),
    (".attn_out.weight", ".attn_output.weight"),
    (".attn_out.bias", ".attn_output.bias"),
];

/// Ollama's keys, and the usual ones.
const KEYS: [(&str, &str); 6] = [
    ("rope.global.freq_base", "rope.freq_base"),
    ("rope.local.freq_base", "rope.freq_base_swa"),
    ("rope.scaling.beta_fast", "rope.scaling.yarn_beta_fast"),
    ("rope.scaling.beta_slow", "rope.scaling.yarn_beta_slow"),
    ("rope.scaling.mscale_all_dim", "rope.scaling.yarn_log_multiplier"),
    ("rope.scaling_beta", "attention.temperature_scale"),
];

/// Gemma 3's turns, for files that have no template. It has no role for a system message.
const GEMMA_TEMPLATE: &str = "{{ bos_token }}{% for message in messages %}\
    {% if message.role == 'system' %}{{ raise_exception('There is no system role') }}{% endif %}\
    <start_of_turn>{{ 'model' if message.role == 'assistant' else 'user' }}{{ '\n' }}{{ message.content | trim }}\
    <end_of_turn>{{ '\n' }}{% endfor %}{% if add_generation_prompt %}<start_of_turn>model{{ '\n' }}{% endif %}";

/// The file under the usual names, if it is one of ollama's.
pub fn translated(file: &Gguf) -> Option<Gguf> {
    let own: &str = file.metadata().required("general.architecture").ok()?;
    let architecture = ARCHITECTURES.iter().find(|(name, _)| *name == own).map_or(own, |(_, usual)| usual);
    let rename = |name: &str| usual_name(architecture, name);
    let has = |key: &str| file.metadata().get(key).is_some();
    let is_ollamas = own != architecture
        || file.tensors().iter().any(|tensor| rename(tensor.name()).as_deref() != Some(tensor.name()))
        || KEYS.iter().any(|(key, _)| has(&format!("{own}.{key}")))
        || own == "gemma3"
            && (has("tokenizer.ggml.add_padding_token") || !has("gemma3.attention.layer_norm_rms_epsilon"))
        || own == "llama" && lacks_pre_tokenizer(file.metadata()) && is_llama3(file.metadata());
    is_ollamas.then(|| file.translated(usual_keys(file, own, architecture), rename))
}

fn usual_name(architecture: &str, name: &str) -> Option<String> {
    if BUNDLED.iter().any(|prefix| name.starts_with(prefix)) {
        return None;
    }
    let of_family = match architecture {
        "gpt-oss" => Some((".ffn_norm.weight", ".post_attention_norm.weight")),
        "lfm2" | "lfm2moe" if name == "output_norm.weight" => Some((name, "token_embd_norm.weight")),
        _ => None,
    };
    let renamed =
        TENSORS.into_iter().chain(of_family).find_map(|(end, usual)| Some([name.strip_suffix(end)?, usual].concat()));
    Some(renamed.unwrap_or_else(|| name.to_owned()))
}

fn lacks_pre_tokenizer(metadata: &Metadata) -> bool {
    matches!(metadata.optional::<&str>("tokenizer.ggml.pre"), Ok(None | Some("default")))
}

fn is_llama3(metadata: &Metadata) -> bool {
    let Some(Value::Array(tokens)) = metadata.get("tokenizer.ggml.tokens") else { return false };
    tokens.get(128_009) == Some("<|eot_id|>".into())
}

fn usual_keys(file: &Gguf, own: &str, architecture: &str) -> Metadata {
    let usual_key = |key: &str| match key.strip_prefix(own).and_then(|rest| rest.strip_prefix('.')) {
        Some(rest) => {
            format!("{architecture}.{}", KEYS.iter().find(|(key, _)| *key == rest).map_or(rest, |(_, usual)| usual))
        }
        None => key.to_owned(),
    };
    let mut keys: Metadata = file.metadata().iter().map(|(key, value)| (usual_key(key), value.clone())).collect();
    keys.insert("general.architecture", architecture);
    keys.insert(TRANSLATED, true);

    let pre_tokenizers = [
        ("llama", "llama-bpe"),
        ("gpt-oss", "gpt-4o"),
        ("mistral3", "tekken"),
        ("deepseek2", "glm4"),
        ("lfm2", "lfm2"),
    ];
    if let Some((_, name)) =
        pre_tokenizers.iter().find(|(family, _)| *family == architecture && lacks_pre_tokenizer(&keys))
    {
        keys.insert("tokenizer.ggml.pre", *name);
    }
    let dim = |name: &str, index: usize| file.tensor(name).and_then(|tensor| Some(*tensor.dims().get(index)? as u32));
    let mut defaults: Vec<(&str, Value)> = Vec::new();
    match architecture {
        "gemma3" => {
            defaults
                .extend([("attention.layer_norm_rms_epsilon", 1e-6_f32.into()), ("rope.freq_base", 1e6_f32.into())]);
            // All but the smallest reach their context by scaling.
            if keys.required::<usize>("gemma3.context_length").is_ok_and(|context| context >= 131_072) {
                defaults.extend([("rope.scaling.type", "linear".into()), ("rope.scaling.factor", 8.0_f32.into())]);
            }
            if keys.get("tokenizer.chat_template").is_none() {
                keys.insert("tokenizer.chat_template", GEMMA_TEMPLATE);
            }
            dim("token_embd.weight", 1).into_iter().for_each(|rows| cut_vocabulary(&mut keys, rows as usize));
        }
        "gemma4" => keys.insert("tokenizer.ggml.model", "gemma4"),
        "gpt-oss" => defaults.push(("rope.scaling.type", "yarn".into())),
        // The key may hold the width from which the real one was worked out.
        "lfm2" => {
            dim("blk.0.ffn_gate.weight", 1).into_iter().for_each(|width| keys.insert("lfm2.feed_forward_length", width))
        }
        "nemotron_h_moe" => {
            let narrower = file.tensors().iter().find(|tensor| tensor.name().ends_with(".ffn_latent_in.weight"));
            defaults.extend(
                narrower.and_then(|tensor| dim(tensor.name(), 1)).map(|width| ("moe_latent_size", width.into())),
            );
        }
        _ => {}
    }
    for (key, value) in defaults {
        let key = format!("{architecture}.{key}");
        if keys.get(&key).is_none() {
            keys.insert(key, value);
        }
    }
    keys
}

/// Drops the tokens for images, which have no embeddings.
fn cut_vocabulary(keys: &mut Metadata, len: usize) {
    fn cut<T>(keys: &mut Metadata, key: &str, len: usize)
    where
        Vec<T>: for<'a> crate::gguf::FromValue<'a> + Into<Value>,
    {
        if let Ok(mut list) = keys.required::<Vec<T>>(key) {
            list.truncate(len);
            keys.insert(key, list);
        }
    }
    if let Ok(tokens) = keys.required::<Vec<&str>>("tokenizer.ggml.tokens") {
        let tokens = Vec::from_iter(tokens.into_iter().take(len).map(str::to_owned));
        keys.insert("tokenizer.ggml.tokens", tokens);
    }
    cut::<f32>(keys, "tokenizer.ggml.scores", len);
    cut::<i32>(keys, "tokenizer.ggml.token_type", len);
}
