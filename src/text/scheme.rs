//! The table of supported tokenizers, by the names that GGUF files give them.

use super::patterns::*;
use super::split::Split;
use super::vocabulary::Spelling;
use super::word_piece::WordPiece;
use crate::gguf::Metadata;
use crate::{Error, Result};

/// How one family of models turns text into tokens.
pub(super) struct Scheme {
    pub spelling: Spelling,
    pub split: Split,
    /// Merges are ordered by each token's score, as in SentencePiece, and not by a list.
    pub scored: bool,
    /// A word that is in the vocabulary is one token, whatever the merges would make of it.
    pub whole_words: bool,
    /// Whether prompts start with BOS, if the file does not say.
    pub adds_bos: bool,
    /// If there is this, it does all the work, with no splits or merges.
    pub word_piece: Option<WordPiece>,
}

impl Scheme {
    pub fn from_metadata(metadata: &Metadata) -> Result<Self> {
        let spaced = |split, scored| Self {
            spelling: Spelling::SentencePiece,
            split,
            scored,
            whole_words: false,
            adds_bos: true,
            word_piece: None,
        };
        match metadata.required::<&str>("tokenizer.ggml.model")? {
            "llama" => Ok(spaced(Split::Never, true)),
            "gemma4" => Ok(spaced(Split::Lines, false)),
            "bert" => Ok(Self { word_piece: Some(WordPiece::from_metadata(metadata)?), ..spaced(Split::Never, false) }),
            "gpt2" => Self::byte_level(metadata.optional::<&str>("tokenizer.ggml.pre")?.ok_or_else(|| {
                Error::Unsupported(
                    "the file does not name its pre-tokenizer (tokenizer.ggml.pre); use a newer conversion of the model"
                        .into(),
                )
            })?),
            other => Err(Error::Unsupported(format!(
                "the tokenizer {other:?} is not supported; the supported ones are gpt2, llama, gemma4 and bert"
            ))),
        }
    }

    fn byte_level(name: &str) -> Result<Self> {
        let plain = |split| Self {
            spelling: Spelling::ByteLevel,
            split,
            scored: false,
            whole_words: false,
            adds_bos: false,
            word_piece: None,
        };
        let tiktoken = |split| Self { whole_words: true, adds_bos: true, ..plain(split) };
        Ok(match name {
            "llama-bpe" | "llama3" | "llama-v3" | "falcon3" | "falcon-h1" | "pixtral" | "midm-2.0" | "lfm2"
            | "jina-v5-nano" => tiktoken(Split::words_and_line_ends(LLAMA3)),
            "dbrx" | "smaug-bpe" => plain(Split::words_and_line_ends(LLAMA3)),
            "tekken" => tiktoken(Split::words_and_line_ends(TEKKEN)),
            "qwen2" | "deepseek-r1-qwen" | "kormo" | "f2llmv2" | "megrez" | "stablelm2" | "hunyuan" | "solar-open" => {
                plain(Split::words_and_line_ends(QWEN2))
            }
            "gpt-4o" | "llama4" => Self { whole_words: true, ..plain(Split::words_and_line_ends(GPT_4O)) },
            "glm4" | "glm5" => Self { whole_words: true, ..plain(Split::words_and_line_ends(LLAMA3)) },
            "kimi-k2" => Self { whole_words: true, ..plain(Split::words_and_line_ends(KIMI_K2)) },
            "deepseek-v3" | "hunyuan-dense" => {
                plain(Split::cuts(&DEEPSEEK_V3_CUTS, Split::words_and_line_ends(DEEPSEEK_V3)))
            }
            "deepseek-llm" => plain(Split::cuts(&DEEPSEEK_V2_CUTS, Split::Never)),
            "qwen35" => plain(Split::words_and_line_ends(QWEN35)),
            "gpt-2" | "phi-2" | "gigachat" | "a.x-4.0" | "mellum" | "exaone4" | "mpt" | "olmo" | "jais"
            | "trillion" | "granite-docling" => plain(Split::words(GPT2)),
            "smollm" | "starcoder" | "refact" | "command-r" | "codeshell" | "exaone" | "minerva-7b" | "mellum2" => {
                plain(Split::cuts(&[r"\p{N}"], Split::words(GPT2)))
            }
            other => {
                return Err(Error::Unsupported(format!(
                    "the pre-tokenizer {other:?} is not supported; the supported ones are llama-bpe, qwen2, qwen35, \
                     smollm, gpt-2, gpt-4o, tekken, glm4, kimi-k2, deepseek-v3 and deepseek-llm"
                )));
            }
        })
    }
}
