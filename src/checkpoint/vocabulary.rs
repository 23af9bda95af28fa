//! A checkpoint's tokenizer, special tokens and chat template, as GGUF keys.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::Value as Json;

use super::config::Config;
use super::{Checkpoint, unsupported};
use crate::Result;
use crate::gguf::Metadata;

const TOKENIZER: &str = "tokenizer.json";
const SETTINGS: &str = "tokenizer_config.json";
const TEMPLATE: &str = "chat_template.jinja";
const TEMPLATE_IN_JSON: &str = "chat_template.json";
pub(super) const FILES: [&str; 4] = [TOKENIZER, SETTINGS, TEMPLATE, TEMPLATE_IN_JSON];

/// GGUF names a pre-tokenizer in place of describing it. These are the names of those that split on one pattern.
const SPLIT_PATTERNS: [(&str, &str); 5] = [
    (
        "gpt-4o",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
    (
        "llama-bpe",
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
    (
        "qwen2",
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
    (
        "qwen35",
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
    (
        "tekken",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
];

/// The values of `tokenizer.ggml.token_type`.
#[derive(Clone, Copy)]
enum TokenType {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

enum Kind {
    ByteLevel { pre_tokenizer: &'static str },
    SentencePiece { space_prefix: bool },
    WordPiece { lowercases: bool, strips_accents: bool },
}

/// The parts of `tokenizer.json` that GGUF keeps.
#[derive(Deserialize)]
struct Tokenizer {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Json,
    #[serde(default)]
    pre_tokenizer: Json,
    #[serde(default)]
    post_processor: Json,
    model: Pieces,
}

#[derive(Deserialize)]
struct AddedToken {
    #[serde(default)]
    id: usize,
    content: String,
    #[serde(default)]
    special: bool,
}

#[derive(Deserialize)]
struct Pieces {
    vocab: HashMap<String, usize>,
    continuing_subword_prefix: Option<String>,
    #[serde(default)]
    merges: Vec<Merge>,
    #[serde(default)]
    byte_fallback: bool,
    unk_token: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Spaced(String),
    Pair(String, String),
}

impl Merge {
    fn spaced(&self) -> String {
        match self {
            Self::Spaced(both) => both.clone(),
            Self::Pair(left, right) => format!("{left} {right}"),
        }
    }
}

pub(super) fn check_supported(checkpoint: &Checkpoint) -> Result<()> {
    checkpoint.json::<Tokenizer>(TOKENIZER)?.kind().map(drop)
}

pub(super) fn write_keys(checkpoint: &Checkpoint, config: &Config, metadata: &mut Metadata) -> Result<()> {
    let mut tokenizer: Tokenizer = checkpoint.json(TOKENIZER)?;
    let settings: Json = checkpoint.optional_json(SETTINGS)?.unwrap_or_default();
    // Some checkpoints list their latest tokens only in the settings.
    for (id, token) in settings["added_tokens_decoder"].as_object().into_iter().flatten() {
        if let (Ok(id), Ok(token)) = (id.parse(), AddedToken::deserialize(token)) {
            tokenizer.added_tokens.push(AddedToken { id, ..token });
        }
    }
    let (mut tokens, types) =
        tokenizer.table(config.vocab_size.get()).map_err(|why| checkpoint.damaged(TOKENIZER, why))?;

    let mut roles = vec![("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")];
    match tokenizer.kind()? {
        Kind::ByteLevel { pre_tokenizer } => {
            metadata.insert("tokenizer.ggml.model", "gpt2");
            metadata.insert("tokenizer.ggml.pre", pre_tokenizer);
            metadata.insert("tokenizer.ggml.merges", Vec::from_iter(tokenizer.model.merges.iter().map(Merge::spaced)));
        }
        Kind::SentencePiece { space_prefix } => {
            metadata.insert("tokenizer.ggml.model", "llama");
            metadata.insert("tokenizer.ggml.pre", "default");
            metadata.insert("tokenizer.ggml.scores", tokenizer.scores(&tokens));
            metadata.insert("tokenizer.ggml.add_space_prefix", space_prefix);
            if let Some(scheme) = tokenizer.prepend_scheme() {
                metadata.insert("tokenizer.ggml.prepend_scheme", scheme);
            }
        }
        Kind::WordPiece { lowercases, strips_accents } => {
            metadata.insert("tokenizer.ggml.model", "bert");
            metadata.insert("tokenizer.ggml.normalizer.lowercase", lowercases);
            metadata.insert("tokenizer.ggml.normalizer.strip_accents", strips_accents);
            metadata.insert(
                "tokenizer.ggml.token_type_count",
                config.field("type_vocab_size").as_u64().unwrap_or(1) as u32,
            );
            // GGUF marks the pieces that begin a word, and not those that go on with one.
            for (token, _) in tokens.iter_mut().zip(&types).filter(|(_, ty)| matches!(ty, TokenType::Normal)) {
                *token = token.strip_prefix("##").map_or_else(|| format!("▁{token}"), str::to_owned);
            }
            roles.extend([("cls", "bos"), ("sep", "seperator")]);
        }
    }
    for (role, key) in roles {
        let named = &settings[format!("{role}_token")];
        let by_name =
            named.as_str().or(named["content"].as_str()).and_then(|name| tokens.iter().position(|t| t == name));
        let by_number = || {
            let ids = config.field(&format!("{role}_token_id"));
            ids.as_u64().or(ids[0].as_u64()).map(|id| id as usize).filter(|&id| id < tokens.len())
        };
        if let Some(id) = by_name.or_else(by_number) {
            metadata.insert(format!("tokenizer.ggml.{key}_token_id"), id as u32);
        }
    }
    let (adds_first, adds_last) = tokenizer.adds_special_tokens();
    let adds = |found: Option<bool>, key: &str| found.or(settings[key].as_bool()).unwrap_or(false);
    metadata.insert("tokenizer.ggml.add_bos_token", adds(adds_first, "add_bos_token"));
    metadata.insert("tokenizer.ggml.add_eos_token", adds(adds_last, "add_eos_token"));
    metadata.insert("tokenizer.ggml.tokens", tokens);
    metadata.insert("tokenizer.ggml.token_type", Vec::from_iter(types.into_iter().map(|ty| ty as i32)));
    write_templates(checkpoint, &settings, metadata)
}

/// A template in a file of its own wins, as it does in transformers. The settings may hold several, by name.
fn write_templates(checkpoint: &Checkpoint, settings: &Json, metadata: &mut Metadata) -> Result<()> {
    const KEY: &str = "tokenizer.chat_template";
    let templates = if checkpoint.files.contains_key(TEMPLATE) {
        checkpoint.text(TEMPLATE)?.into()
    } else if settings["chat_template"].is_null() {
        checkpoint.optional_json::<Json>(TEMPLATE_IN_JSON)?.unwrap_or_default()["chat_template"].clone()
    } else {
        settings["chat_template"].clone()
    };
    if let Some(template) = templates.as_str() {
        metadata.insert(KEY, template);
    }
    for entry in templates.as_array().into_iter().flatten() {
        if let (Some(name), Some(template)) = (entry["name"].as_str(), entry["template"].as_str()) {
            metadata.insert(if name == "default" { KEY.to_owned() } else { format!("{KEY}.{name}") }, template);
        }
    }
    Ok(())
}

/// The steps of a stage, which is absent, one step, or a sequence under `list_key`.
fn steps<'a>(stage: &'a Json, list_key: &str) -> Vec<&'a Json> {
    match stage[list_key].as_array() {
        Some(list) => list.iter().collect(),
        None => Vec::from_iter(Some(stage).filter(|stage| !stage.is_null())),
    }
}

impl Tokenizer {
    fn kind(&self) -> Result<Kind> {
        let normalizers = steps(&self.normalizer, "normalizers");
        let splitters = steps(&self.pre_tokenizer, "pretokenizers");
        let kind = if self.model.continuing_subword_prefix.as_deref() == Some("##") {
            word_piece(&normalizers, &splitters)
        } else if self.model.byte_fallback {
            sentencepiece_prefix(&normalizers, &splitters).map(|space_prefix| Kind::SentencePiece { space_prefix })
        } else {
            let name = byte_level_name(&splitters).filter(|_| normalizers.iter().all(|step| step["type"] == "NFC"));
            name.map(|pre_tokenizer| Kind::ByteLevel { pre_tokenizer })
        };
        kind.ok_or_else(|| {
            let known = SPLIT_PATTERNS.map(|(name, _)| name).join(", ");
            unsupported(format!(
                "a tokenizer whose normalizer and pre_tokenizer are not those of SentencePiece, BERT, gpt-2, smollm, \
                 deepseek-v3, deepseek-llm, {known}"
            ))
        })
    }

    /// Where a `Metaspace` step puts its space: "first" for the start of a prompt alone, or "always" for after each
    /// control token too.
    fn prepend_scheme(&self) -> Option<&str> {
        let step = steps(&self.pre_tokenizer, "pretokenizers").into_iter().find(|step| step["type"] == "Metaspace")?;
        Some(step["prepend_scheme"].as_str().unwrap_or("always")).filter(|&scheme| scheme != "never")
    }

    /// The text and type of each id. Embedding tables are often padded past the last token.
    fn table(&self, size: usize) -> Result<(Vec<String>, Vec<TokenType>), String> {
        let mut table = vec![None; size];
        let is_byte = |text: &str| text.len() == 6 && text.starts_with("<0x") && text.ends_with('>');
        let learnt = self.model.vocab.iter().map(|(text, &id)| {
            (id, text, if self.model.byte_fallback && is_byte(text) { TokenType::Byte } else { TokenType::Normal })
        });
        // Gemma 3's smallest models list a token for images just past their embeddings.
        let is_usable = |token: &&AddedToken| token.id != size || token.content != "<image_soft_token>";
        let added = self.added_tokens.iter().filter(is_usable).map(|AddedToken { id, content, special }| {
            // Qwen leaves markers such as <|fim_prefix|> unflagged, and users' text must not be able to spell them.
            let marker = ["<|", "<｜"].iter().any(|start| content.starts_with(start))
                && ["|>", "｜>"].iter().any(|end| content.ends_with(end));
            (*id, content, if *special || marker { TokenType::Control } else { TokenType::UserDefined })
        });
        for (id, text, ty) in learnt.chain(added) {
            let ty = if self.model.unk_token.as_ref() == Some(text) { TokenType::Unknown } else { ty };
            let past_the_end = || format!("token {text:?} has the id {id}, but the model has only {size} embeddings");
            *table.get_mut(id).ok_or_else(past_the_end)? = Some((text.clone(), ty));
        }
        let entries = table.into_iter().enumerate();
        Ok(entries.map(|(id, entry)| entry.unwrap_or_else(|| (format!("[PAD{id}]"), TokenType::Unused))).unzip())
    }

    /// SentencePiece first makes the merge whose result scores highest, so the order of the merges gives the scores.
    fn scores(&self, tokens: &[String]) -> Vec<f32> {
        let merges = &self.model.merges;
        let ranks: HashMap<_, _> =
            merges.iter().enumerate().rev().map(|(rank, merge)| (merge.spaced().replacen(' ', "", 1), rank)).collect();
        tokens.iter().map(|token| -(ranks.get(token).copied().unwrap_or(merges.len()) as f32)).collect()
    }

    /// Whether a special token goes before a text, and whether one goes after it, if the tokenizer says.
    fn adds_special_tokens(&self) -> (Option<bool>, Option<bool>) {
        let template = steps(&self.post_processor, "processors").into_iter().find_map(|step| step["single"].as_array());
        let is_special = |piece: Option<&Json>| piece.map(|piece| piece.get("SpecialToken").is_some());
        template.map_or((None, None), |pieces| (is_special(pieces.first()), is_special(pieces.last())))
    }
}

fn word_piece(normalizers: &[&Json], splitters: &[&Json]) -> Option<Kind> {
    let ([rule], [splitter]) = (normalizers, splitters) else { return None };
    let is_berts =
        rule["clean_text"] == true && rule["handle_chinese_chars"] == true && splitter["type"] == "BertPreTokenizer";
    let lowercases = rule["lowercase"] == true;
    is_berts
        .then(|| Kind::WordPiece { lowercases, strips_accents: rule["strip_accents"].as_bool().unwrap_or(lowercases) })
}

fn byte_level_name(splitters: &[&Json]) -> Option<&'static str> {
    let (last, before) = splitters.split_last()?;
    if last["type"] != "ByteLevel" || last["add_prefix_space"] != false {
        return None;
    }
    match (before, last["use_regex"] != false) {
        ([], true) => Some("gpt-2"),
        ([digits], true) if digits["type"] == "Digits" && digits["individual_digits"] == true => Some("smollm"),
        // DeepSeek's long patterns are known by the short ones beside them.
        ([numbers, ideographs, _], false)
            if is_split_by(numbers, r"\p{N}{1,3}") && is_split_by(ideographs, "[一-龥\u{3040}-ゟ゠-ヿ]+") =>
        {
            Some("deepseek-v3")
        }
        ([line_ends, _, _, last_space, _, digits], false)
            if is_split_by(line_ends, "[\r\n]") && is_split_by(last_space, r"\s+$") && digits["type"] == "Digits" =>
        {
            Some("deepseek-llm")
        }
        ([split], false) if keeps_matches_apart(split) => {
            SPLIT_PATTERNS.iter().find(|(_, pattern)| split["pattern"]["Regex"] == *pattern).map(|(name, _)| *name)
        }
        _ => None,
    }
}

fn is_split_by(step: &Json, pattern: &str) -> bool {
    keeps_matches_apart(step) && step["pattern"]["Regex"] == pattern
}

/// Removing what a pattern does not match is the same where it matches everything.
fn keeps_matches_apart(step: &Json) -> bool {
    step["behavior"] == "Isolated" || step["behavior"] == "Removed" && step["invert"] == true
}

/// Whether a space is put before the text, or `None` if the steps do more than SentencePiece does.
fn sentencepiece_prefix(normalizers: &[&Json], splitters: &[&Json]) -> Option<bool> {
    let marks_spaces = |step: &Json| step["pattern"]["String"] == " " && step["content"] == "▁";
    match (normalizers, splitters) {
        ([prepend, replace], []) if prepend["prepend"] == "▁" && marks_spaces(replace) => Some(true),
        ([replace], []) if marks_spaces(replace) => Some(false),
        // Gemma then splits at spaces, of which there are none left.
        ([replace], [split]) if marks_spaces(replace) && split["pattern"]["String"] == " " => Some(false),
        ([], [metaspace]) if metaspace["replacement"] == "▁" && metaspace["split"] == false => {
            Some(metaspace["prepend_scheme"] != "never")
        }
        _ => None,
    }
}
