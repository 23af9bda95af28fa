//! A schema's regular expressions, which are JavaScript's: for checking a string, and for the grammar.

use std::fmt::Display;
use std::sync::LazyLock;

use fancy_regex::RegexBuilder;
use regex::Regex;

use super::{past_limit, refusal};
use crate::Result;

/// The longest that zod writes has under 1,000 bytes.
const LONGEST_PATTERN: usize = 4096;
const MOST_PATTERN_BYTES: usize = 16 << 10;
/// The ways in which a pattern is compiled, in turn: the limit on an automaton's bytes, and whether repeats are counted
/// as it runs. An automaton has a copy of `\p{L}` for each repeat in `\p{L}{1,255}`.
const ATTEMPTS: [(usize, bool); 5] =
    [(16 << 10, false), (128 << 10, false), (1 << 20, false), (128 << 10, true), (8 << 20, false)];
pub(super) const MOST_COMPILED_BYTES: usize = 32 << 20;
const MOST_BACKTRACKS: usize = 100_000;
/// A group that matches nothing can be repeated with no backtracking, so the repeats of groups have their own limit.
const MOST_GROUP_REPEATS: usize = 10_000;

/// The formats that are left to llguidance. Any that is neither here nor in [`of_format`] is only a remark.
pub(super) const GRAMMAR_FORMATS: [&str; 6] = ["duration", "email", "hostname", "ipv4", "ipv6", "uri"];

/// The pattern of a format. llguidance's dates have 29 February in any year, and a year 0, which pydantic refuses.
pub(super) fn of_format(name: &str) -> Option<&'static str> {
    static FORMATS: LazyLock<Vec<(String, String)>> = LazyLock::new(|| {
        let year = r"(?:[1-9]\d\d\d|0[1-9]\d\d|00[1-9]\d|000[1-9])";
        let day = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)";
        let by_four = "(?:0[48]|[2468][048]|[13579][26])";
        let date = format!(r"(?:{year}-{day}|(?:\d\d{by_four}|{by_four}00)-02-29)");
        let minute = r"(?:[01]\d|2[0-3]):[0-5]\d";
        let time = format!(r"{minute}:[0-5]\d(?:\.\d+)?(?:Z|[+-]{minute})");
        let hex = "[0-9a-fA-F]";
        let uuid = |version: &str, variant| {
            format!("{hex}{{8}}-{hex}{{4}}-{version}{hex}{{3}}-{variant}{hex}{{3}}-{hex}{{12}}")
        };
        let digit = "[A-Za-z0-9+/]";
        let formats = [
            ("date-time", format!("{date}T{time}")),
            ("date", date),
            ("time", time),
            ("uuid", uuid(hex, hex)),
            ("base64", format!("(?:{digit}{{4}})*(?:{digit}{{2}}==|{digit}{{3}}=)?")),
        ];
        let versions = (1..=8).map(|version| (format!("uuid{version}"), uuid(&version.to_string(), "[89abAB]")));
        let all = formats.into_iter().map(|(name, body)| (name.to_owned(), body)).chain(versions);
        all.map(|(name, body)| (name, format!("^{body}$"))).collect()
    });
    FORMATS.iter().find(|(known, _)| known == name).map(|(_, pattern)| pattern.as_str())
}

/// What one schema's patterns have taken so far.
#[derive(Default)]
pub(super) struct Budget {
    source_bytes: usize,
    pub compiled_bytes: usize,
}

pub(super) struct Pattern {
    regex: fancy_regex::Regex,
    /// The work of matching one byte, for a pattern of this size.
    steps_per_byte: usize,
    backtracks: bool,
    /// Patterns with no look-around, all of which are found in any string that this is found in.
    pub for_grammar: Vec<String>,
    /// Whether the reverse holds too.
    pub is_regular: bool,
}

impl Pattern {
    /// `place` is where in the schema `source` is.
    pub fn new(source: &str, place: &str, budget: &mut Budget) -> Result<Self> {
        if source.len() > LONGEST_PATTERN {
            return Err(past_limit(LONGEST_PATTERN, "bytes in one pattern"));
        }
        budget.source_bytes += source.len();
        if budget.source_bytes > MOST_PATTERN_BYTES {
            return Err(past_limit(MOST_PATTERN_BYTES, "bytes in all its patterns"));
        }
        let translation = Translation::of(source);
        let unusable = |why: &dyn Display| refusal(format_args!("has a pattern at {place} that {why}"));
        if translation.folds_a_wide_class() {
            return Err(unusable(&"ignores case in a class of Unicode, which takes too long; remove the flag i"));
        }
        let mut cause = String::from("its groups repeat too often");
        for (size, counting) in ATTEMPTS {
            let backtracks = counting || translation.irregular_parts > 0;
            if backtracks && translation.group_repeats > MOST_GROUP_REPEATS {
                continue;
            }
            // The size holds for each stretch that is compiled by itself. A look-ahead at the end makes every class one.
            let stretches = if counting { 8 + translation.classes.len() } else { 1 + 2 * translation.irregular_parts };
            let whole = if counting { &format!(r"(?:{})(?![^\s\S])", translation.whole) } else { &translation.whole };
            if budget.compiled_bytes + size * stretches > MOST_COMPILED_BYTES {
                return Err(past_limit(MOST_COMPILED_BYTES, "bytes of compiled patterns"));
            }
            let mut builder = RegexBuilder::new(whole);
            builder.delegate_size_limit(size).delegate_dfa_size_limit(size).backtrack_limit(MOST_BACKTRACKS);
            match builder.build() {
                Ok(regex) => {
                    budget.compiled_bytes += size * stretches;
                    let steps_per_byte = size * stretches / ATTEMPTS[0].0;
                    let is_regular = translation.irregular_parts == 0;
                    let for_grammar = translation.for_grammar();
                    return Ok(Self { regex, steps_per_byte, backtracks, for_grammar, is_regular });
                }
                Err(error @ fancy_regex::Error::ParseError(..)) => {
                    return Err(unusable(&format!("is malformed: {error}")));
                }
                Err(error) => cause = error.to_string(),
            }
        }
        Err(unusable(&format!("is malformed or too large: {cause}")))
    }

    /// The work of a search in a text of `bytes`. With backtracking, the text may be read again from each place.
    pub fn steps(&self, bytes: usize) -> usize {
        let rereading = if self.backtracks { 4000 + bytes.saturating_mul(bytes) / 64 } else { 0 };
        ((1 + bytes) * self.steps_per_byte).saturating_add(rereading)
    }

    /// Whether the pattern is found anywhere in `text`, or `None` if that takes too long to tell.
    pub fn is_found_in(&self, text: &str) -> Option<bool> {
        self.regex.is_match(text).ok()
    }
}

/// A pattern in the syntax of Rust's engines.
#[derive(Default)]
struct Translation {
    whole: String,
    /// `whole` with what no automaton can do left out, so that it allows more.
    regular: String,
    /// How many look-arounds, back-references and word boundaries there are.
    irregular_parts: usize,
    /// The look-aheads that come straight after a first `^`, each with its brackets.
    leading: Vec<String>,
    /// Whether the pattern is a choice at its top level, so that `leading` binds only its first option.
    is_choice: bool,
    /// Each class and escape, and each dot.
    classes: Vec<String>,
    /// The product of the least counts of all groups that have one, as in `(ab){3,5}`.
    group_repeats: usize,
}

impl Translation {
    fn of(mut source: &str) -> Self {
        static COUNTS: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\A\{[0-9]+(,[0-9]*)?\}").expect("a constant"));
        let mut translation = Self { group_repeats: 1, ..Self::default() };
        let mut depth = 0_usize;
        // The depth outside the look-around that is open, and where in `whole` it starts.
        let mut look_around: Option<(usize, usize)> = None;
        while let Some(first) = source.chars().next() {
            if first == '(' && ["(?=", "(?!", "(?<=", "(?<!"].iter().any(|open| source.starts_with(open)) {
                translation.irregular_parts += 1;
                look_around.get_or_insert((depth, translation.whole.len()));
            }
            let (piece, rest) = match first {
                '\\' => escape(source),
                '[' => class(source),
                '{' => match COUNTS.find(source) {
                    Some(counts) => (counts.as_str().to_owned(), &source[counts.end()..]),
                    None => (r"\{".to_owned(), &source[1..]),
                },
                _ => (first.to_string(), &source[first.len_utf8()..]),
            };
            source = rest;
            translation.note_size(first, &piece);
            translation.whole += &piece;
            translation.is_choice |= first == '|' && depth == 0;
            depth = (depth + usize::from(first == '(')).saturating_sub(usize::from(first == ')'));

            let relaxed = match piece.as_bytes() {
                [b'\\', b'b' | b'B'] => Some(""),
                [b'\\', b'1'..=b'9' | b'k', ..] => Some(r"(?:[\s\S]*)"),
                _ => None,
            };
            translation.irregular_parts += usize::from(relaxed.is_some());
            match look_around {
                None => translation.regular += relaxed.unwrap_or(&piece),
                Some((outside, start)) if depth == outside => {
                    look_around = None;
                    if translation.regular == "^" {
                        translation.leading.push(translation.whole[start..].to_owned());
                    }
                }
                Some(_) => {}
            }
        }
        translation
    }

    /// Takes account of `piece`, which came from source that starts with `first`, and is about to join `whole`.
    fn note_size(&mut self, first: char, piece: &str) {
        if matches!(first, '[' | '\\' | '.') {
            self.classes.push(piece.to_owned());
        } else if first == '{' && self.whole.ends_with([')', '}']) {
            let least = piece[1..].split([',', '}']).next().and_then(|least| least.parse().ok());
            self.group_repeats = self.group_repeats.saturating_mul(least.unwrap_or(1_usize).max(1));
        }
    }

    /// JavaScript has no `(?i)`, but pydantic's patterns may. Case is folded one character of a class at a time.
    fn folds_a_wide_class(&self) -> bool {
        static FLAG: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\(\?[a-zA-Z\s]*i").expect("a constant"));
        static WIDE: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"\\[pP]|\[.*(\\[xuUS]|\[:?\^|[^\x00-\x{7FF}])").expect("a constant"));
        FLAG.is_match(&self.whole) && self.classes.iter().any(|class| WIDE.is_match(&class.replace('\n', "")))
    }

    /// A leading look-ahead is a second pattern that the string must match.
    fn for_grammar(self) -> Vec<String> {
        let as_pattern = |look: &String| {
            let wanted = || Some(format!("^(?:{})", look.strip_prefix("(?=")?.strip_suffix(')')?));
            // pydantic's decimals may not be made only of signs and points, so they hold some other character.
            let not_only = || {
                Some(format!(
                    "[^[{}]]",
                    look.strip_prefix("(?!^[")?.strip_suffix("]*$)").filter(|set| !set.contains(']'))?
                ))
            };
            wanted().or_else(not_only)
        };
        let leading = self.leading.iter().filter(|_| !self.is_choice).filter_map(as_pattern);
        [self.regular.clone()].into_iter().chain(leading).collect()
    }
}

/// Translates the escape at the start of `source`, and returns what follows it. `\d` and `\w` are ASCII alone.
fn escape(source: &str) -> (String, &str) {
    let Some(letter) = source[1..].chars().next() else { return (source.to_owned(), "") };
    let rest = &source[1 + letter.len_utf8()..];
    let translated = match letter {
        'd' => "[0-9]",
        'D' => "[^0-9]",
        'w' => "[0-9A-Za-z_]",
        'W' => "[^0-9A-Za-z_]",
        '0' => r"\x00",
        'Z' => r"\z",
        'p' | 'P' | 'u' | 'x' | 'k' if rest.starts_with(['{', '<']) => {
            let (whole, rest) = source.split_at(source.find(['}', '>']).map_or(source.len(), |close| close + 1));
            return (whole.to_owned(), rest);
        }
        _ if letter.is_ascii_alphanumeric() => &source[..2],
        _ => return (regex::escape(&letter.to_string()), rest),
    };
    (translated.to_owned(), rest)
}

/// The same for a class. In JavaScript's, `[`, `&&`, `~~` and `--` mean nothing special, and `]` closes even an empty one.
fn class(source: &str) -> (String, &str) {
    for (empty, meaning) in [("[^]", r"[\s\S]"), ("[]", r"[^\s\S]")] {
        if let Some(rest) = source.strip_prefix(empty) {
            return (meaning.to_owned(), rest);
        }
    }
    let is_set = |text: &str| matches!(text.as_bytes(), [b'\\', letter, ..] if b"dDwWsSpP".contains(letter));
    let (opening, mut rest) = source.split_at(if source.starts_with("[^") { 2 } else { 1 });
    let mut translated = opening.to_owned();
    // Whether the last thing was one character that a range may start from, and whether it was a range's dash.
    let (mut may_start_range, mut in_range) = (false, false);
    while let Some(first) = rest.chars().next() {
        let after_first = &rest[first.len_utf8()..];
        let is_dash = first == '-' && may_start_range && !after_first.starts_with(']') && !is_set(after_first);
        (may_start_range, in_range) = (!is_dash && !in_range && !is_set(rest), is_dash);
        // Python's and Rust's users may write a named class, such as `[:alpha:]`.
        let named = rest.strip_prefix("[:").and_then(|name| name.find(":]")).filter(|&length| length <= 7);
        let (piece, after) = match (first, named) {
            (']', _) => return (translated + "]", after_first),
            (_, Some(length)) => (rest[..length + 4].to_owned(), &rest[length + 4..]),
            ('-', _) if is_dash => ("-".to_owned(), after_first),
            ('\\', _) if after_first.starts_with('b') => (r"\x08".to_owned(), &rest[2..]),
            // Two digits or four follow these, and are one character with them.
            ('\\', _) if after_first.starts_with(['x', 'u']) && !after_first[1..].starts_with('{') => {
                let (whole, after) =
                    rest.split_at(rest.floor_char_boundary(if rest.starts_with(r"\x") { 4 } else { 6 }));
                (whole.to_owned(), after)
            }
            ('\\', _) => escape(rest),
            _ => (regex::escape(&first.to_string()), after_first),
        };
        translated += &piece;
        rest = after;
    }
    (translated, rest)
}
