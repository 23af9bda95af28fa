//! Text to token ids and back, by the vocabulary in a model file.

mod encoder;
mod ends;
mod pairs;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::fmt;
use std::sync::OnceLock;

pub(super) use encoder::Encoder;
use pairs::Pairs;

use super::added::AddedTokens;
use super::merge::MergeOrder;
use super::prompt::check_size;
use super::scheme::Scheme;
use super::split::Split;
use super::vocabulary::{Kind, Vocabulary};
use super::word_piece;
use crate::gguf::Metadata;
use crate::{Error, Result};

/// Which runs of text get a space before them. A run starts the prompt, or follows a token that was matched whole.
#[derive(Clone, Copy)]
enum SpacePrefix {
    Never,
    /// SentencePiece's own rule.
    Always,
    /// The tokenizers library's `Metaspace`, with the `prepend_scheme` "always".
    UnlessSpaced,
    /// The same with "first": only the prompt's first run, if it has no space.
    AtTheStart,
}

/// A model's tokenizer: byte-level BPE, SentencePiece, Gemma 4's or WordPiece.
pub struct Tokenizer {
    scheme: Scheme,
    vocabulary: Vocabulary,
    order: MergeOrder,
    control: AddedTokens,
    user_defined: AddedTokens,
    bos: Option<u32>,
    eos: Option<u32>,
    generation_ends: Vec<u32>,
    suppressed: Vec<u32>,
    adds_bos: bool,
    space_prefix: SpacePrefix,
    /// The tokens that swallow the white space after them, sorted.
    swallowing: Vec<u32>,
    /// Built when the first long word comes.
    pairs: OnceLock<Pairs>,
}

impl Tokenizer {
    /// Builds the tokenizer that a GGUF file describes. One that is not supported is an error.
    pub fn from_metadata(metadata: &Metadata) -> Result<Self> {
        let scheme = Scheme::from_metadata(metadata)?;
        let tokens = metadata.required::<Vec<&str>>("tokenizer.ggml.tokens")?;
        if tokens.is_empty() {
            return Err(Error::BadModel("the vocabulary (tokenizer.ggml.tokens) is empty".into()));
        }
        let named = |name| named_token(metadata, name, tokens.len());
        let (bos, eos) = match scheme.word_piece {
            Some(_) => (word_piece::opener(metadata)?, word_piece::separator(metadata)?),
            None => (named("bos")?, named("eos")?),
        };
        let mut kinds = read_kinds(metadata, tokens.len())?;
        let generation_ends = ends::generation_ends(metadata, &tokens, &mut kinds)?;
        let suppressed = ends::listed_tokens(metadata, "tokenizer.ggml.suppress_tokens", tokens.len())?;
        let of_kind = |kind| {
            AddedTokens::new(tokens.iter().copied().zip(0..).filter(|&(_, id): &(_, u32)| kinds[id as usize] == kind))
        };
        let (control, user_defined) = (of_kind(Kind::Control), of_kind(Kind::UserDefined));
        // GGUF has no key for this habit of Phi-3's markers.
        let is_phi3 = scheme.scored && metadata.optional::<&str>("general.architecture")? == Some("phi3");
        let swallows = |&id: &u32| {
            matches!(kinds[id as usize], Kind::Control | Kind::UserDefined)
                && !["<unk>", "<s>", "<|endoftext|>"].contains(&tokens[id as usize])
        };
        let swallowing = (0..if is_phi3 { tokens.len() as u32 } else { 0 }).filter(swallows).collect();
        let vocabulary = Vocabulary::new(&tokens, kinds, scheme.spelling)?;
        drop(tokens);

        let order = if scheme.word_piece.is_some() {
            MergeOrder::from_scores(&[])
        } else if scheme.scored {
            let scores = metadata.required::<Vec<f32>>("tokenizer.ggml.scores")?;
            check_count("scores", scores.len(), vocabulary.len())?;
            MergeOrder::from_scores(&scores)
        } else {
            let list = metadata.required::<Vec<&str>>("tokenizer.ggml.merges")?;
            MergeOrder::from_list(&list, &vocabulary, scheme.spelling)?
        };
        // Gemma 4 needs its BOS, and early conversions of it say otherwise.
        let adds_bos = matches!(scheme.split, Split::Lines)
            || scheme.word_piece.is_some()
            || metadata.optional::<bool>("tokenizer.ggml.add_bos_token")?.unwrap_or(scheme.adds_bos);
        let space_prefix = if scheme.scored { read_space_prefix(metadata)? } else { SpacePrefix::Never };
        Ok(Self {
            scheme,
            vocabulary,
            order,
            control,
            user_defined,
            bos,
            eos,
            generation_ends,
            suppressed,
            adds_bos,
            space_prefix,
            swallowing,
            pairs: OnceLock::new(),
        })
    }

    /// The ids of `text`, with none added. The text of a control token stays text.
    ///
    /// Text longer than [`MAX_PROMPT_BYTES`](super::MAX_PROMPT_BYTES) is refused.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        check_size(text.len())?;
        let mut encoder = Encoder::new(self, usize::MAX);
        encoder.push_text(text)?;
        encoder.finish()
    }

    /// As [`encode`](Self::encode), after a BOS token if the model expects one.
    pub fn encode_raw_prompt(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_raw_prompt_within(text, usize::MAX)
    }

    /// As [`encode_raw_prompt`](Self::encode_raw_prompt), but more than `context` ids are an [`Error::ContextFull`].
    /// The work stops soon after that is certain, so the count in the error may be less than the prompt's.
    pub(crate) fn encode_raw_prompt_within(&self, text: &str, context: usize) -> Result<Vec<u32>> {
        check_size(text.len())?;
        let mut encoder = Encoder::new(self, context);
        encoder.push_text(text)?;
        encoder.finish_prompt()
    }

    /// As [`encode_raw_prompt`](Self::encode_raw_prompt), but the text of a control token becomes that token.
    /// This is for a prompt whose author wrote the model's markup, never for text from someone else.
    pub fn encode_markup(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_markup_within(text, usize::MAX)
    }

    /// As [`encode_markup`](Self::encode_markup), with the bound of `encode_raw_prompt_within`.
    pub(crate) fn encode_markup_within(&self, text: &str, context: usize) -> Result<Vec<u32>> {
        self.encode_form(text, Cow::Borrowed, context)
    }

    /// As `encode_markup_within`, where `fill` may put users' text into each run between the form's control tokens.
    pub(crate) fn encode_form<'a>(
        &self,
        mut form: &'a str,
        fill: impl Fn(&'a str) -> Cow<'a, str>,
        context: usize,
    ) -> Result<Vec<u32>> {
        check_size(form.len())?;
        let mut encoder = Encoder::new(self, context);
        let push_run = |encoder: &mut Encoder<'_>, run| {
            let text = fill(run);
            check_size(text.len()).and_then(|()| encoder.push_text(&text))
        };
        while let Some(found) = self.control.find(form) {
            push_run(&mut encoder, found.before)?;
            encoder.push_token(found.id)?;
            form = found.after;
        }
        push_run(&mut encoder, form)?;
        encoder.finish_prompt()
    }

    /// The text of `ids`, control tokens included. Bytes that are not UTF-8 become U+FFFD.
    pub fn decode(&self, ids: &[u32]) -> String {
        let bytes: Vec<u8> = ids.iter().flat_map(|&id| self.token_bytes(id)).copied().collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// The bytes of one token, which may be part of a character. Empty for padding and for ids past the vocabulary.
    pub fn token_bytes(&self, id: u32) -> &[u8] {
        if (id as usize) < self.len() { self.vocabulary.bytes(id) } else { &[] }
    }

    /// The one token, of any kind, whose text is `text`: for finding markers such as `</think>`.
    pub fn token_id(&self, text: &str) -> Option<u32> {
        let whole = |tokens: &AddedTokens| tokens.strip_prefix(text).filter(|(_, rest)| rest.is_empty()).map(|t| t.0);
        whole(&self.control).or_else(|| whole(&self.user_defined)).or_else(|| self.vocabulary.find(text.as_bytes()))
    }

    /// Whether a token is markup, and so not part of an answer's text.
    pub fn is_control(&self, id: u32) -> bool {
        self.vocabulary.kind(id) == Some(Kind::Control)
    }

    /// Whether a token ends an answer: one that the file names or lists as an end, or a known end of turn.
    pub fn ends_generation(&self, id: u32) -> bool {
        self.generation_ends.binary_search(&id).is_ok()
    }

    /// The tokens that the file says must never be drawn. Each is below [`len`](Self::len).
    pub(crate) fn suppressed_tokens(&self) -> &[u32] {
        &self.suppressed
    }

    /// The beginning-of-sequence token, whether or not prompts start with it.
    pub fn bos(&self) -> Option<u32> {
        self.bos
    }

    /// The end-of-sequence token.
    pub fn eos(&self) -> Option<u32> {
        self.eos
    }

    /// Whether the model expects a prompt to start with [`bos`](Self::bos).
    pub fn adds_bos(&self) -> bool {
        self.adds_bos && self.bos.is_some()
    }

    /// The number of tokens.
    #[expect(clippy::len_without_is_empty, reason = "an empty vocabulary is refused")]
    pub fn len(&self) -> usize {
        self.vocabulary.len()
    }

    pub(super) fn control_tokens(&self) -> &AddedTokens {
        &self.control
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Tokenizer").field("len", &self.len()).finish_non_exhaustive()
    }
}

/// The id that the file gives for `bos`, `eos` and the like, checked against the `count` of tokens.
pub(super) fn named_token(metadata: &Metadata, name: &str, count: usize) -> Result<Option<u32>> {
    let key = format!("tokenizer.ggml.{name}_token_id");
    match metadata.optional::<u32>(&key)? {
        Some(id) if id as usize >= count => {
            Err(Error::BadModel(format!("{key} is {id}, but the vocabulary has only {count} tokens")))
        }
        id => Ok(id),
    }
}

fn read_space_prefix(metadata: &Metadata) -> Result<SpacePrefix> {
    if metadata.optional::<bool>("tokenizer.ggml.add_space_prefix")? == Some(false) {
        return Ok(SpacePrefix::Never);
    }
    match metadata.optional::<&str>("tokenizer.ggml.prepend_scheme")? {
        None => Ok(SpacePrefix::Always),
        Some("always") => Ok(SpacePrefix::UnlessSpaced),
        Some("first") => Ok(SpacePrefix::AtTheStart),
        Some("never") => Ok(SpacePrefix::Never),
        Some(other) => Err(Error::BadModel(format!(
            "tokenizer.ggml.prepend_scheme is {other:?}, but must be always, first or never"
        ))),
    }
}

fn read_kinds(metadata: &Metadata, count: usize) -> Result<Vec<Kind>> {
    let Some(codes) = metadata.optional::<Vec<i32>>("tokenizer.ggml.token_type")? else {
        return Ok(vec![Kind::Normal; count]);
    };
    check_count("token_type", codes.len(), count)?;
    codes.into_iter().map(Kind::from_code).collect()
}

fn check_count(name: &str, entries: usize, tokens: usize) -> Result<()> {
    if entries == tokens {
        return Ok(());
    }
    Err(Error::BadModel(format!("tokenizer.ggml.{name} has {entries} entries for {tokens} tokens")))
}
