//! The tokens that end an answer.

use super::named_token;
use crate::Result;
use crate::gguf::Metadata;
use crate::text::vocabulary::Kind;

/// Tokens that end a turn. A file names only a few of its own, and some files mark these as ordinary text.
const TURN_ENDS: [&str; 21] = [
    "<|endoftext|>",
    "<|im_end|>",
    "<|end|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<eos>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<turn|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "[EOS]",
    "[e~[",
];

/// A model of code has finished when it writes padding, or starts another repository or file. Each row has the name
/// under which a file may give the token's id, and the texts by which the token is known if the file does not.
const CODE_ENDS: [(&str, &[&str]); 3] = [
    ("fim_pad", &["<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"]),
    ("fim_rep", &["<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"]),
    ("fim_sep", &["<|file_sep|>"]),
];

/// The ids that end an answer, sorted. Those that are known by their text become control tokens in `kinds`.
pub(super) fn generation_ends(metadata: &Metadata, tokens: &[&str], kinds: &mut [Kind]) -> Result<Vec<u32>> {
    let mut ends = listed_tokens(metadata, "tokenizer.ggml.eos_token_ids", tokens.len())?;
    for name in ["eos", "eot", "eom"] {
        ends.extend(named_token(metadata, name, tokens.len())?);
    }
    let mut known = TURN_ENDS.to_vec();
    for (name, texts) in CODE_ENDS {
        // The id only adds an end, so one that is out of range is no reason to refuse the file.
        match named_token(metadata, name, tokens.len()).ok().flatten() {
            Some(id) => ends.push(id),
            None => known.extend(texts),
        }
    }
    // In gpt-oss and Solar, `<|end|>` closes one of several messages that make up an answer.
    let has_all = |texts: [&str; 2]| texts.iter().all(|text| tokens.contains(text));
    let end_is_inner = has_all(["<|call|>", "<|return|>"]) || has_all(["<|calls|>", "<|flush|>"]);

    for ((id, token), kind) in (0..).zip(tokens).zip(kinds) {
        // `</s>` is also an HTML tag, and an ordinary token of Qwen and Gemma.
        if known.contains(token) || (*token == "</s>" && *kind == Kind::Control) {
            *kind = Kind::Control;
            if !(end_is_inner && *token == "<|end|>") {
                ends.push(id);
            }
        }
    }
    ends.sort_unstable();
    ends.dedup();
    Ok(ends)
}

/// The ids in the list `key`. As in llama.cpp, one that is not among the `count` tokens is passed over.
pub(super) fn listed_tokens(metadata: &Metadata, key: &str, count: usize) -> Result<Vec<u32>> {
    let listed = metadata.optional::<Vec<i32>>(key)?.unwrap_or_default();
    Ok(listed.into_iter().filter_map(|id| u32::try_from(id).ok()).filter(|&id| (id as usize) < count).collect())
}
