//! The prompt with which a model of code fills a gap in a file.

use crate::gguf::Metadata;
use crate::text::Tokenizer;
use crate::{Error, Result};

/// A marker's name in the keys of a file, its older name there, and the texts by which it is known if there is no key.
type Marker = (&'static str, Option<&'static str>, &'static [&'static str]);

const PREFIX: Marker =
    ("fim_pre", Some("prefix"), &["<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>", "<｜fim▁begin｜>", " <PRE>"]);
const SUFFIX: Marker =
    ("fim_suf", Some("suffix"), &["<|fim_suffix|>", "<fim_suffix>", "<fim-suffix>", "<｜fim▁hole｜>", " <SUF>"]);
const MIDDLE: Marker =
    ("fim_mid", Some("middle"), &["<|fim_middle|>", "<fim_middle>", "<fim-middle>", "<｜fim▁end｜>", " <MID>"]);
const REPOSITORY: Marker = ("fim_rep", None, &["<|repo_name|>", "<|fim_repo|>", "<repo_name>"]);
const FILE: Marker = ("fim_sep", None, &["<|file_sep|>", "<file_sep>", "<|file_separator|>"]);

/// The tokens that mark the parts of such a prompt.
pub(crate) struct InfillMarkers {
    prefix: u32,
    suffix: u32,
    middle: u32,
    /// Only models that were trained on whole repositories have these two.
    repository: Option<u32>,
    file: Option<u32>,
}

impl InfillMarkers {
    pub fn of(metadata: &Metadata, tokenizer: &Tokenizer) -> Result<Self> {
        let find = |(name, older_name, texts): Marker| {
            let stated = |name| metadata.optional::<u32>(&format!("tokenizer.ggml.{name}_token_id")).ok().flatten();
            let by_text = || texts.iter().find_map(|text| tokenizer.token_id(text));
            stated(name).or_else(|| older_name.and_then(stated)).or_else(by_text)
        };
        let (Some(prefix), Some(suffix), Some(middle)) = (find(PREFIX), find(SUFFIX), find(MIDDLE)) else {
            let problem = "the model has no tokens for filling in the middle; use a model of code that has";
            return Err(Error::Unsupported(problem.to_owned()));
        };
        Ok(Self { prefix, suffix, middle, repository: find(REPOSITORY), file: find(FILE) })
    }

    /// The other `files` come first, so that they stay cached while the user types. A marker's text stays text.
    pub(super) fn encode(
        &self,
        tokenizer: &Tokenizer,
        files: &[(String, String)],
        [prefix, suffix]: [&str; 2],
        context: usize,
    ) -> Result<Vec<u32>> {
        let bos = tokenizer.bos().filter(|_| tokenizer.adds_bos());
        let mut ids = Vec::from_iter(bos);
        let mut add = |marker: Option<u32>, text: &str| {
            let encoded = tokenizer.encode_raw_prompt_within(text, context)?;
            ids.extend(marker);
            ids.extend(encoded.strip_prefix(bos.as_slice()).unwrap_or(&encoded));
            if ids.len() > context { Err(Error::ContextFull { needed: ids.len(), context }) } else { Ok(()) }
        };
        if !files.is_empty() {
            if self.repository.is_some() {
                add(self.repository, "project\n")?;
            }
            for (name, text) in files {
                add(self.file, &format!("{name}\n{text}\n"))?;
            }
            // The request does not name the file that has the gap.
            add(self.file, "file\n")?;
        }
        add(Some(self.prefix), prefix)?;
        add(Some(self.suffix), suffix)?;
        add(Some(self.middle), "")?;
        Ok(ids)
    }
}
