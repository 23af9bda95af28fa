//! BERT's tokenizer. Text is cleaned and cut into words, and each word into its longest known pieces from the left.
//! In a GGUF file, a piece that begins a word starts with a space.

use std::sync::LazyLock;

use regex::Regex;
use unicode_normalization::UnicodeNormalization;

use super::vocabulary::Vocabulary;
use crate::Result;
use crate::gguf::{Metadata, Value};

/// A word of more characters is unknown.
const LONGEST_WORD: usize = 100;
/// Punctuation and ideographs, each of which is a word.
const ALONE: &str = concat!(
    r"[:punct:]\p{P}\x{4E00}-\x{9FFF}\x{3400}-\x{4DBF}\x{F900}-\x{FAFF}",
    r"\x{20000}-\x{2A6DF}\x{2A700}-\x{2B81F}\x{2B920}-\x{2CEAF}\x{2F800}-\x{2FA1F}"
);

static INVISIBLE: LazyLock<Regex> = LazyLock::new(|| compile(r"[\p{Cc}\p{Cf}\p{Co}\x{FFFD}--[\t\n\r]]+"));
static ACCENTS: LazyLock<Regex> = LazyLock::new(|| compile(r"\p{Mn}+"));
static WORD: LazyLock<Regex> = LazyLock::new(|| compile(&format!(r"[{ALONE}]|[^\s{ALONE}]+")));

fn compile(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is a constant")
}

/// The id under the first of these `keys` that the file has, or else that of the token with this `text`.
fn marker(metadata: &Metadata, keys: &[&str], text: &str) -> Result<Option<u32>> {
    let Some(Value::Array(tokens)) = metadata.get("tokenizer.ggml.tokens") else { return Ok(None) };
    for key in keys {
        if let Some(id) = super::tokenizer::named_token(metadata, key, tokens.len())? {
            return Ok(Some(id));
        }
    }
    Ok(tokens.iter().position(|token| token == text.into()).map(|id| id as u32))
}

/// The token that ends each text of an input. The first key is GGUF's own spelling.
pub(crate) fn separator(metadata: &Metadata) -> Result<Option<u32>> {
    marker(metadata, &["seperator", "separator"], "[SEP]")
}

/// The token that begins an input.
pub(super) fn opener(metadata: &Metadata) -> Result<Option<u32>> {
    marker(metadata, &["cls", "bos"], "[CLS]")
}

pub(super) struct WordPiece {
    lowercases: bool,
    strips_accents: bool,
    unknown: u32,
}

impl WordPiece {
    pub fn from_metadata(metadata: &Metadata) -> Result<Self> {
        let lowercases = metadata.optional("tokenizer.ggml.normalizer.lowercase")?.unwrap_or(true);
        let strips_accents = metadata.optional("tokenizer.ggml.normalizer.strip_accents")?.unwrap_or(lowercases);
        let lacking = || crate::Error::BadModel("the vocabulary has no token for an unknown word".into());
        Ok(Self { lowercases, strips_accents, unknown: marker(metadata, &["unknown"], "[UNK]")?.ok_or_else(lacking)? })
    }

    /// Gives `take` the ids of each word in turn.
    pub fn encode(
        &self,
        vocabulary: &Vocabulary,
        text: &str,
        mut take: impl FnMut(&[u32]) -> Result<()>,
    ) -> Result<()> {
        let mut text = INVISIBLE.replace_all(text, "");
        if self.strips_accents && !text.is_ascii() {
            text = ACCENTS.replace_all(&text.nfd().collect::<String>(), "").into_owned().into();
        }
        if self.lowercases {
            // Character by character, so that a final sigma is like any other.
            text = text.chars().flat_map(char::to_lowercase).collect::<String>().into();
        }
        let (mut spaced, mut ids) = (String::new(), Vec::new());
        for word in WORD.find_iter(&text).map(|found| found.as_str()) {
            ids.clear();
            if word.chars().nth(LONGEST_WORD).is_none() {
                spaced.clear();
                spaced.extend([" ", word]);
                cut(vocabulary, spaced.as_bytes(), &mut ids).unwrap_or_else(|| ids.clear());
            }
            take(if ids.is_empty() { std::slice::from_ref(&self.unknown) } else { &ids })?;
        }
        Ok(())
    }
}

/// `None` if some part of the word is no piece.
fn cut(vocabulary: &Vocabulary, mut word: &[u8], ids: &mut Vec<u32>) -> Option<()> {
    while !word.is_empty() {
        let (len, id) = (1..=word.len()).rev().find_map(|len| Some((len, vocabulary.find(&word[..len])?)))?;
        ids.push(id);
        word = &word[len..];
    }
    Some(())
}
