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
    /// Each digit, and each match of a pattern in the text between digits.
    DigitsThenWords(Words),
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

    pub fn digits_then_words(pattern: &str) -> Self {
        Self::DigitsThenWords(Words::new(pattern, false))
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
            Self::DigitsThenWords(words) => {
                let mut start = 0;
                for (at, digit) in text.match_indices(char::is_numeric) {
                    words.try_for_each(&text[start..at], visit)?;
                    visit(digit)?;
                    start = at + digit.len();
                }
                words.try_for_each(&text[start..], visit)
            }
        }
    }
}

impl Words {
    fn new(pattern: &str, line_ends: bool) -> Self {
        let white_space = if line_ends { r"\s*[\r\n]+|\s+" } else { r"\s+" };
        let regex = Regex::new(&format!(r"\A(?:{pattern}|{white_space})")).expect("the patterns are constants");
        Self { regex, line_ends }
    }

    fn try_for_each(&self, mut text: &str, visit: &mut impl FnMut(&str) -> Result<()>) -> Result<()> {
        while !text.is_empty() {
            let mut end = self.regex.find(text).expect("each pattern matches any character").end();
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
