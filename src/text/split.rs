//! Pre-tokenization: cutting text into the words that merges may not cross.

use regex::Regex;

use crate::Result;

pub(super) enum Split {
    /// The whole text is one word.
    Never,
    /// Runs of newlines, and the runs between them.
    Lines,
    /// Each match of a pattern.
    Words(Words),
    /// Each match of a pattern, and each stretch between matches, is split further.
    Cut(Regex, Box<Split>),
}

/// A published pre-tokenizer pattern, all of which end in `\s+(?!\S)|\s+`.
///
/// That look-ahead would need a backtracking engine, which gives up on long runs of spaces. So the pattern is
/// compiled with `\s+` alone, as a finite automaton, and `try_for_each` hands the last space to the next word.
pub(super) struct Words {
    regex: Regex,
    /// White space up to a line end is a word of its own, which keeps its last character.
    line_ends: bool,
}

impl Split {
    pub fn words(pattern: &str) -> Self {
        Self::Words(Words::new(pattern, false))
    }

    pub fn words_and_line_ends(pattern: &str) -> Self {
        Self::Words(Words::new(pattern, true))
    }

    /// Cuts by each of `patterns` in turn, and then by `last`.
    pub fn cuts(patterns: &[&str], last: Self) -> Self {
        patterns.iter().rev().fold(last, |rest, pattern| Self::Cut(compile(pattern), Box::new(rest)))
    }

    /// Visits the words of `text` in order, until `visit` fails. None is empty, and together they are `text`.
    pub fn try_for_each(&self, text: &str, visit: &mut impl FnMut(&str) -> Result<()>) -> Result<()> {
        match self {
            Self::Never if text.is_empty() => Ok(()),
            Self::Never => visit(text),
            Self::Lines => {
                let mut start = 0;
                for run in text.as_bytes().chunk_by(|a, b| (*a == b'\n') == (*b == b'\n')) {
                    visit(&text[start..start + run.len()])?;
                    start += run.len();
                }
                Ok(())
            }
            Self::Words(words) => words.try_for_each(text, visit),
            Self::Cut(pattern, rest) => {
                let mut start = 0;
                for found in pattern.find_iter(text) {
                    rest.try_for_each(&text[start..found.start()], visit)?;
                    rest.try_for_each(found.as_str(), visit)?;
                    start = found.end();
                }
                rest.try_for_each(&text[start..], visit)
            }
        }
    }
}

fn compile(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the patterns are constants")
}

impl Words {
    fn new(pattern: &str, line_ends: bool) -> Self {
        let white_space = if line_ends { r"\s*[\r\n]+|\s+" } else { r"\s+" };
        let regex = compile(&format!(r"\A(?:{pattern}|{white_space})"));
        Self { regex, line_ends }
    }

    fn try_for_each(&self, mut text: &str, visit: &mut impl FnMut(&str) -> Result<()>) -> Result<()> {
        while !text.is_empty() {
            let Some(mut end) = self.regex.find(text).map(|word| word.end()) else {
                // What the pattern passes over is a word too.
                let starts_a_word = |&at: &usize| self.regex.is_match(&text[at..]);
                let end = text.char_indices().map(|(at, _)| at).find(starts_a_word).unwrap_or(text.len());
                visit(&text[..end])?;
                text = &text[end..];
                continue;
            };
            if end < text.len()
                && let Some((last_start, last)) = text[..end].char_indices().next_back()
                && last_start > 0
                && last.is_whitespace()
                && !(self.line_ends && matches!(last, '\r' | '\n'))
            {
                end = last_start;
            }
            visit(&text[..end])?;
            text = &text[end..];
        }
        Ok(())
    }
}
