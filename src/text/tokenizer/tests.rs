//! Prompts that are bounded by a context.

use super::Tokenizer;
use crate::Error;
use crate::gguf::Metadata;
use crate::text::{ChatOptions, ChatTemplate, MAX_PROMPT_BYTES, Message};

/// SentencePiece, in which all of a text is one word. Its longest token has 256 bytes, and that of `a` has 4.
fn metadata() -> Metadata {
    let bytes = (0..=255).map(|byte| (format!("<0x{byte:02X}>"), 6));
    let runs = [2, 4].map(|count| "a".repeat(count)).into_iter().chain((1..=8).map(|power| "=".repeat(1 << power)));
    let others = runs.chain(["ab", "ba"].map(String::from)).map(|token| (token, 1)).chain([("<s>".into(), 3)]);
    let (tokens, types): (Vec<String>, Vec<i32>) = bytes.chain(others).unzip();
    let mut metadata = Metadata::default();
    metadata.insert("tokenizer.ggml.model", "llama");
    metadata.insert("tokenizer.ggml.add_space_prefix", false);
    metadata.insert("tokenizer.ggml.bos_token_id", tokens.len() as u32 - 1);
    metadata.insert("tokenizer.ggml.scores", (0..tokens.len()).map(|id| -(id as f32)).collect::<Vec<_>>());
    metadata.insert("tokenizer.ggml.tokens", tokens);
    metadata.insert("tokenizer.ggml.token_type", types);
    metadata
}

fn needed(outcome: crate::Result<Vec<u32>>) -> usize {
    match outcome {
        Err(Error::ContextFull { needed, .. }) => needed,
        other => panic!("{:?}", other.map(|ids| ids.len())),
    }
}

#[test]
fn a_prompt_that_just_fits_is_whole_and_one_token_more_is_counted() {
    let tokenizer = Tokenizer::from_metadata(&metadata()).unwrap();
    for text in ["a", "=", "ab", "a=b<s>", "é"].map(|unit| unit.repeat(6001)) {
        let whole = tokenizer.encode_markup(&text).unwrap();
        assert_eq!(tokenizer.encode_markup_within(&text, whole.len()).unwrap(), whole);
        assert_eq!(needed(tokenizer.encode_markup_within(&text, whole.len() - 1)), whole.len());
    }
}

/// The count in the error shows how far the work went.
#[test]
fn a_huge_prompt_is_refused_before_it_is_all_tokenized() {
    let tokenizer = Tokenizer::from_metadata(&metadata()).unwrap();
    let template = ChatTemplate::from_source("{{ messages[0].content }}", &metadata()).unwrap();
    for unit in ["a", "=", "ab", "xy", "<s>"] {
        let text = unit.repeat(MAX_PROMPT_BYTES / unit.len());
        let messages = [Message::user(&text)];
        for outcome in [
            tokenizer.encode_markup_within(&text, 1000),
            template.encode_within(&tokenizer, &messages, &ChatOptions::default(), 1000),
        ] {
            assert_eq!(needed(outcome), 2001, "{unit}");
        }
    }
}
