//! One prompt on its way to ids. The work stops early if the prompt cannot fit.

use std::borrow::Cow;

use super::pairs::Pairs;
use super::{SpacePrefix, Tokenizer};
use crate::text::merge::Merger;
use crate::text::split::Split;
use crate::text::vocabulary::{SPACE_SIGN, Spelling};
use crate::{Error, Result};

/// Merging takes tens of bytes for each byte of a word, so a word of more bytes than this is cut and sized first.
const LONG_WORD: usize = 4096;

pub(in crate::text) struct Encoder<'a> {
    tokenizer: &'a Tokenizer,
    merger: Merger<'a>,
    ids: Vec<u32>,
    context: usize,
    /// The count at which to give up. It is twice the context, so that a client that has overshot learns by how much.
    most_ids: usize,
    dropped_bytes: usize,
}

impl<'a> Encoder<'a> {
    /// An encoder whose result may have at most `context` ids.
    pub fn new(tokenizer: &'a Tokenizer, context: usize) -> Self {
        let merger = Merger::new(&tokenizer.vocabulary, &tokenizer.order, tokenizer.scheme.spelling);
        Self { tokenizer, merger, ids: Vec::new(), context, most_ids: context.saturating_mul(2), dropped_bytes: 0 }
    }

    pub fn push_token(&mut self, id: u32) -> Result<()> {
        self.ids.push(id);
        self.check_room()
    }

    /// Appends text, whose size the caller has checked. The text of a control token stays text.
    pub fn push_text(&mut self, mut text: &str) -> Result<()> {
        while let Some(found) = self.tokenizer.user_defined.find(text) {
            self.push_words(found.before)?;
            self.push_token(found.id)?;
            text = found.after;
        }
        self.push_words(text)
    }

    /// The ids as they are.
    pub fn finish(self) -> Result<Vec<u32>> {
        if self.ids.len() > self.context {
            return Err(Error::ContextFull { needed: self.ids.len(), context: self.context });
        }
        if self.dropped_bytes > 0 {
            let count = self.dropped_bytes;
            tracing::warn!("left out {count} byte(s) of the text, for which the model's vocabulary has no token");
        }
        Ok(self.ids)
    }

    /// The ids, with BOS first if the model expects it and it is not there already.
    pub fn finish_prompt(mut self) -> Result<Vec<u32>> {
        if self.tokenizer.adds_bos && self.ids.first() != self.tokenizer.bos.as_ref() {
            self.ids.splice(..0, self.tokenizer.bos);
        }
        self.finish()
    }

    fn check_room(&self) -> Result<()> {
        let needed = self.ids.len();
        if needed > self.most_ids { Err(Error::ContextFull { needed, context: self.context }) } else { Ok(()) }
    }

    fn push_words(&mut self, text: &str) -> Result<()> {
        let Tokenizer { scheme, vocabulary, .. } = self.tokenizer;
        if let Some(word_piece) = &scheme.word_piece {
            return word_piece.encode(vocabulary, text, |ids| ids.iter().try_for_each(|&id| self.push_token(id)));
        }
        let is_swallowed = self.ids.last().is_some_and(|last| self.tokenizer.swallowing.binary_search(last).is_ok());
        let mut text = Cow::Borrowed(if is_swallowed { text.trim_ascii_start() } else { text });
        if scheme.spelling == Spelling::SentencePiece && !text.is_empty() {
            let spaced = text.starts_with([' ', SPACE_SIGN]);
            let adds_space = match self.tokenizer.space_prefix {
                SpacePrefix::Never => false,
                SpacePrefix::Always => true,
                SpacePrefix::UnlessSpaced => !spaced,
                SpacePrefix::AtTheStart => !spaced && self.ids.is_empty(),
            };
            let mut plain = text.replace(SPACE_SIGN, " ");
            if adds_space {
                plain.insert(0, ' ');
            }
            text = plain.into();
        }
        scheme.split.try_for_each(&text, &mut |word| self.push_word(word))
    }

    fn push_word(&mut self, mut word: &str) -> Result<()> {
        let Tokenizer { scheme, vocabulary, pairs, .. } = self.tokenizer;
        if word.len() <= LONG_WORD {
            let whole = scheme.whole_words || (matches!(scheme.split, Split::Lines) && word.starts_with('\n'));
            return match whole.then(|| vocabulary.find(word.as_bytes())).flatten() {
                Some(id) => self.push_token(id),
                None => self.merge(word),
            };
        }
        let pairs = pairs.get_or_init(|| Pairs::new(vocabulary));
        while !word.is_empty() {
            let (piece, rest) = word.split_at(pairs.first_cut(word));
            if piece.len() > LONG_WORD && piece.len() > self.context {
                let fewest = pairs.fewest_tokens(piece.as_bytes(), vocabulary, self.most_ids);
                if self.ids.len() + fewest > self.context {
                    return Err(Error::ContextFull { needed: self.ids.len() + fewest, context: self.context });
                }
            }
            self.merge(piece)?;
            word = rest;
        }
        Ok(())
    }

    fn merge(&mut self, word: &str) -> Result<()> {
        let (vocabulary, ids) = (&self.tokenizer.vocabulary, &mut self.ids);
        self.merger.merge(word, |symbol| match vocabulary.find(symbol) {
            Some(id) => ids.push(id),
            None => {
                let before = ids.len();
                ids.extend(symbol.iter().filter_map(|&byte| vocabulary.byte_token(byte)));
                self.dropped_bytes += symbol.len() - (ids.len() - before);
            }
        });
        self.check_room()
    }
}
