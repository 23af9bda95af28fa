//! Tokenizers on small made-up vocabularies, against a slow reference that follows the published definitions.

use fancy_regex::Regex;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use widelane::Error;
use widelane::gguf::Metadata;
use widelane::text::{MAX_PROMPT_BYTES, Tokenizer, prompt_from_bytes};

const NAMES: [&str; 8] = ["gpt-2", "smollm", "llama-bpe", "qwen2", "qwen35", "tekken", "llama", "gemma4"];
const ALPHABET: [char; 16] =
    ['Z', ' ', '.', '\n', 'a', 's', 'S', '\'', '1', '2', '\r', '/', '\t', 'é', '\u{301}', '中'];
const CONTROL: &str = "<s>";
const USER_DEFINED: &str = "<note>";

/// A vocabulary as plain bytes. After the 256 bytes come the ordinary tokens, then `CONTROL` and `USER_DEFINED`.
struct Made {
    name: &'static str,
    tokens: Vec<Vec<u8>>,
    /// In order of priority.
    merges: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Made {
    /// Has a token for most pairs of the alphabet, some triples, and runs of 2, 4 and 8 of its first four characters.
    fn new(name: &'static str) -> Self {
        let mut made = Self { name, tokens: (0..=255).map(|byte| vec![byte]).collect(), merges: Vec::new() };
        let letters = ALPHABET.map(|letter| letter.to_string().into_bytes());
        for letter in &letters {
            if made.byte_level() {
                (1..letter.len()).for_each(|at| made.add(&letter[..at], &letter[at..=at]));
            } else {
                made.tokens.push(letter.clone());
            }
        }
        for letter in &letters[..4] {
            [1, 2, 4].into_iter().for_each(|count| made.add(&letter.repeat(count), &letter.repeat(count)));
        }
        for index in (0..230).map(|step| step * 77 % 256) {
            let (left, right, third) = (&letters[index / 16], &letters[index % 16], &letters[index % 13]);
            made.add(left, right);
            if left != right {
                made.add(&[&left[..], right].concat(), third);
            }
        }
        // No merge makes these two. Only a lookup of the whole word finds them.
        made.tokens.extend([b"saSa".to_vec(), b"\n\n\n\n\n\n\n".to_vec()]);
        made.add(b"<", b"s");
        made.merges.push((b"<s".into(), b">".into()));
        made
    }

    fn add(&mut self, left: &[u8], right: &[u8]) {
        self.merges.push((left.into(), right.into()));
        let token = [left, right].concat();
        if !self.tokens.contains(&token) {
            self.tokens.push(token);
        }
    }

    fn byte_level(&self) -> bool {
        !matches!(self.name, "llama" | "gemma4")
    }

    fn id(&self, bytes: &[u8]) -> Option<u32> {
        self.tokens.iter().rposition(|token| token == bytes).map(|id| id as u32)
    }

    fn control_id(&self) -> u32 {
        self.tokens.len() as u32
    }

    fn spell(&self, bytes: &[u8]) -> String {
        if !self.byte_level() {
            return str::from_utf8(bytes).unwrap().replace(' ', "▁");
        }
        let hidden = |byte: &u8| !matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..);
        let code = |&byte| if hidden(&byte) { 256 + (0..byte).filter(hidden).count() as u32 } else { byte.into() };
        bytes.iter().map(|byte| char::from_u32(code(byte)).unwrap()).collect()
    }

    fn metadata(&self) -> Metadata {
        let spell = |(id, token): (usize, &Vec<u8>)| match id {
            ..256 if !self.byte_level() => (format!("<0x{id:02X}>"), 6),
            _ => (self.spell(token), 1),
        };
        let added = [(CONTROL.to_owned(), 3), (USER_DEFINED.to_owned(), 4)];
        let (tokens, types): (Vec<String>, Vec<i32>) = self.tokens.iter().enumerate().map(spell).chain(added).unzip();
        let merges = self.merges.iter().map(|(left, right)| format!("{} {}", self.spell(left), self.spell(right)));
        let mut metadata = Metadata::default();
        metadata.insert("tokenizer.ggml.model", if self.byte_level() { "gpt2" } else { self.name });
        metadata.insert("tokenizer.ggml.pre", self.name);
        metadata.insert("tokenizer.ggml.scores", (0..tokens.len()).map(|id| 300.0 - id as f32).collect::<Vec<_>>());
        metadata.insert("tokenizer.ggml.tokens", tokens);
        metadata.insert("tokenizer.ggml.token_type", types);
        metadata.insert("tokenizer.ggml.merges", merges.collect::<Vec<_>>());
        metadata.insert("tokenizer.ggml.bos_token_id", self.control_id());
        metadata
    }

    fn tokenizer(&self) -> Tokenizer {
        Tokenizer::from_metadata(&self.metadata()).unwrap()
    }

    /// The models' own patterns, look-ahead included, for a backtracking engine. Each cuts the words of the one before.
    fn patterns(&self) -> Vec<Regex> {
        let gpt2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
        let contractions = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
        let (lead, spaces) = (r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+");
        let usual = |letter: &str, digits: &str| {
            format!(r"{contractions}|{lead}[{letter}]+|{digits}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{spaces}")
        };
        let (upper, lower) = (r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]");
        let patterns: Vec<String> = match self.name {
            "gpt-2" => vec![gpt2.into()],
            "smollm" => vec![r"\p{N}|\P{N}+".into(), gpt2.into()],
            "llama-bpe" => vec![usual(r"\p{L}", r"\p{N}{1,3}")],
            "qwen2" => vec![usual(r"\p{L}", r"\p{N}")],
            "qwen35" => vec![usual(r"\p{L}\p{M}", r"\p{N}")],
            "tekken" => vec![format!(
                r"{lead}{upper}*{lower}+|{lead}{upper}+{lower}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{spaces}"
            )],
            "gemma4" => vec![r"[^\n]+|\n+".into()],
            _ => Vec::new(),
        };
        patterns.iter().map(|pattern| Regex::new(pattern).unwrap()).collect()
    }

    fn reference(&self, patterns: &[Regex], text: &str) -> Vec<u32> {
        let text = if self.name == "llama" && !text.is_empty() { format!(" {text}") } else { text.into() };
        let mut words = vec![&text[..]];
        for pattern in patterns {
            words =
                words.iter().flat_map(|word| pattern.find_iter(word).map(|found| found.unwrap().as_str())).collect();
        }
        words.into_iter().flat_map(|word| self.merge(word)).collect()
    }

    fn merge(&self, word: &str) -> Vec<u32> {
        let whole = matches!(self.name, "llama-bpe" | "tekken") || (self.name == "gemma4" && word.starts_with('\n'));
        if whole && let Some(id) = self.id(word.as_bytes()) {
            return vec![id];
        }
        let mut symbols: Vec<Vec<u8>> = match self.byte_level() {
            true => word.bytes().map(|byte| vec![byte]).collect(),
            false => word.chars().map(|character| character.to_string().into()).collect(),
        };
        let rank = |pair: &[Vec<u8>]| match self.name {
            "llama" => self.id(&pair.concat()).map(|id| id as usize),
            _ => self.merges.iter().position(|(left, right)| *left == pair[0] && *right == pair[1]),
        };
        while let Some((_, at)) = symbols.windows(2).zip(0..).filter_map(|(pair, at)| Some((rank(pair)?, at))).min() {
            let right = symbols.remove(at + 1);
            symbols[at].extend(right);
        }
        let bytes = |symbol: &[u8]| symbol.iter().map(|&byte| u32::from(byte)).collect();
        symbols.iter().flat_map(|symbol| self.id(symbol).map_or_else(|| bytes(symbol), |id| vec![id])).collect()
    }
}

#[test]
fn ids_equal_the_reference_and_decode_to_the_text() {
    let mut fragments = ALPHABET.map(String::from).to_vec();
    fragments.extend(["  ", "1212", "saSa", "\n\n\n\n\n\n\n", "🦙", "\u{a0}", "²", "\0", "\u{ad}"].map(String::from));
    let texts = prop::collection::vec(prop::sample::select(fragments), 0..24).prop_map(|parts| parts.concat());
    for made in NAMES.map(Made::new) {
        let (tokenizer, patterns) = (made.tokenizer(), made.patterns());
        let config = Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
        let agree = |text: String| {
            let ids = tokenizer.encode(&text).unwrap();
            prop_assert_eq!(&ids, &made.reference(&patterns, &text), "{}", made.name);
            let prefix = if made.name == "llama" && !text.is_empty() { " " } else { "" };
            prop_assert_eq!(tokenizer.decode(&ids), format!("{prefix}{text}"));
            Ok(())
        };
        TestRunner::new(config).run(&texts, agree).unwrap();
    }
}

/// A quadratic merge would take hours over these, and a recursive one would overflow the test's stack.
#[test]
fn long_runs_of_one_character_give_the_longest_tokens() {
    for made in NAMES.map(Made::new) {
        let mut metadata = made.metadata();
        metadata.insert("tokenizer.ggml.add_space_prefix", false);
        let tokenizer = Tokenizer::from_metadata(&metadata).unwrap();
        for character in ["Z", " ", ".", "\n"] {
            let eight = made.id(character.repeat(8).as_bytes()).unwrap();
            let ids = tokenizer.encode(&character.repeat(131_072)).unwrap();
            assert!(ids == [eight].repeat(16_384), "{character:?} in {}", made.name);
        }
    }
}

#[test]
fn control_text_stays_text_and_user_defined_tokens_are_whole() {
    for made in NAMES.map(Made::new) {
        let (tokenizer, control) = (made.tokenizer(), made.control_id());
        let ids = tokenizer.encode(CONTROL).unwrap();
        assert!(!ids.contains(&control));
        assert_eq!(tokenizer.decode(&ids).trim_start(), CONTROL);
        let letter = tokenizer.encode("a").unwrap();
        assert_eq!(tokenizer.encode("a<note>a").unwrap(), [&letter[..], &[control + 1], &letter].concat());
        assert_eq!(tokenizer.encode_markup("<s>a<s>").unwrap(), [&[control], &letter[..], &[control]].concat());
        assert_eq!(
            [CONTROL, USER_DEFINED, "<s>a"].map(|text| tokenizer.token_id(text)),
            [Some(control), Some(control + 1), None]
        );
        assert!(tokenizer.is_control(control) && !tokenizer.is_control(control + 1));
        assert_eq!(tokenizer.token_bytes(control + 2), b"");
    }
}

#[test]
fn a_raw_prompt_starts_with_bos_if_the_file_asks() {
    for (name, asks, expected) in [
        ("qwen2", None, false),
        ("qwen2", Some(true), true),
        ("llama-bpe", None, true),
        ("llama", None, true),
        ("llama", Some(false), false),
        ("gemma4", Some(false), true),
    ] {
        let made = Made::new(name);
        let mut metadata = made.metadata();
        if let Some(asks) = asks {
            metadata.insert("tokenizer.ggml.add_bos_token", asks);
        }
        let tokenizer = Tokenizer::from_metadata(&metadata).unwrap();
        let ids: Vec<u32> = expected.then_some(made.control_id()).into_iter().collect();
        assert_eq!(tokenizer.encode_raw_prompt("a").unwrap(), [ids, tokenizer.encode("a").unwrap()].concat());
    }
}

fn listed(tokens: &[&str]) -> Metadata {
    let mut metadata = Metadata::default();
    metadata.insert("tokenizer.ggml.model", "gpt2");
    metadata.insert("tokenizer.ggml.pre", "smollm");
    metadata.insert("tokenizer.ggml.tokens", tokens.iter().map(|&token| token.to_owned()).collect::<Vec<_>>());
    metadata.insert("tokenizer.ggml.merges", Vec::<String>::new());
    metadata
}

#[test]
fn a_byte_with_no_token_is_left_out() {
    assert_eq!(Tokenizer::from_metadata(&listed(&["a", "b"])).unwrap().encode("a\x04b").unwrap(), [0, 1]);
}

#[test]
fn named_and_known_tokens_end_generation() {
    let mut metadata = listed(&["a", "<stop>", "<pause>", "<|im_end|>", "</s>"]);
    metadata.insert("tokenizer.ggml.eos_token_id", 1_u32);
    metadata.insert("tokenizer.ggml.eom_token_id", 2_u32);
    let tokenizer = Tokenizer::from_metadata(&metadata).unwrap();
    assert_eq!([0, 1, 2, 3, 4].map(|id| tokenizer.ends_generation(id)), [false, true, true, true, false]);
    assert!(tokenizer.is_control(3));
}

#[test]
fn unknown_or_damaged_vocabularies_are_refused() {
    let strings = |items: &[&str]| items.iter().map(|&item| item.to_owned()).collect::<Vec<_>>().into();
    let cases: [(&str, widelane::gguf::Value, &str); 10] = [
        ("model", "t5".into(), "\"t5\" is not supported"),
        ("pre", "default".into(), "\"default\" is not supported"),
        ("model", "llama".into(), "tokenizer.ggml.scores"),
        ("tokens", strings(&[]), "is empty"),
        ("tokens", strings(&[&"a".repeat(5000)]), "limit of 4096 bytes"),
        ("merges", strings(&["ab"]), "not a pair"),
        ("token_type", vec![1_i32].into(), "1 entries for 2 tokens"),
        ("token_type", vec![1_i32, 9].into(), "unknown type 9"),
        ("token_type", vec![1_i32, 6].into(), "marked as a byte"),
        ("eos_token_id", 2_u32.into(), "only 2 tokens"),
    ];
    for (key, value, expected) in cases {
        let mut metadata = listed(&["a", "b"]);
        metadata.insert(format!("tokenizer.ggml.{key}"), value);
        let message = Tokenizer::from_metadata(&metadata).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_prompt_past_the_limit_is_refused() {
    let long = "a".repeat(MAX_PROMPT_BYTES + 1);
    let tokenizer = Tokenizer::from_metadata(&listed(&["a"])).unwrap();
    assert!(matches!(tokenizer.encode(&long), Err(Error::BadInput(message)) if message.contains("8 MiB")));
    assert!(tokenizer.encode_markup(&long).is_err());
    assert!(prompt_from_bytes(long.into()).is_err());
}

#[test]
fn prompt_files_are_read_as_they_are() {
    for text in ["Hi\n", "Hi\r\n", r"C:\new\table", " a\u{feff}b ", ""] {
        assert_eq!(prompt_from_bytes(text.into()).unwrap(), text);
        assert_eq!(prompt_from_bytes(format!("\u{feff}{text}").into()).unwrap(), text);
    }
    let message = |bytes: &[u8]| prompt_from_bytes(bytes.into()).unwrap_err().to_string();
    assert!(message(b"\xe6\xad").contains("offset 0"));
    assert!(message(b"\xef\xbb\xbfHi\xe6\xad").contains("offset 5"));
    assert!(message(b"\xff\xfeH\0i\0").contains("UTF-16 or another encoding, save it as UTF-8"));
}

#[test]
fn a_tokenizer_serves_many_threads() {
    let tokenizer = Made::new("qwen2").tokenizer();
    let expected = tokenizer.encode("a saSa 12").unwrap();
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| assert_eq!(tokenizer.encode("a saSa 12").unwrap(), expected));
        }
    });
}

#[test]
fn listed_tokens_and_those_that_end_code_end_generation() {
    let ends = |tokens: &[&str], keys: &[(&str, widelane::gguf::Value)]| {
        let mut metadata = listed(tokens);
        for (key, value) in keys {
            metadata.insert(format!("tokenizer.ggml.{key}"), value.clone());
        }
        let tokenizer = Tokenizer::from_metadata(&metadata).unwrap();
        (0..tokens.len() as u32).filter(|&id| tokenizer.ends_generation(id)).collect::<Vec<_>>()
    };
    assert_eq!(ends(&["a", "b", "c"], &[("eos_token_ids", vec![2, -1, 99, 1].into())]), [1, 2]);
    assert_eq!(ends(&["a", "<|file_sep|>", "<fim_pad>", "[EOT]"], &[]), [1, 2, 3]);
    assert_eq!(ends(&["a", "b", "[PAD]"], &[("fim_pad_token_id", 1_u32.into())]), [1]);
    assert_eq!(ends(&["a", "<|end|>"], &[]), [1]);
    assert_eq!(ends(&["a", "<|end|>", "<|call|>", "<|return|>"], &[]), [2, 3]);
}

/// The expected texts are those of the tokenizers library's `Metaspace`, and of SentencePiece for no scheme.
#[test]
fn the_prepend_scheme_says_which_text_gets_a_space() {
    for (scheme, expected) in
        [(None, " a<s> a<note>  a"), (Some("always"), " a<s> a<note> a"), (Some("first"), " a<s>a<note> a")]
    {
        let mut metadata = Made::new("llama").metadata();
        metadata.insert("tokenizer.ggml.add_bos_token", false);
        if let Some(scheme) = scheme {
            metadata.insert("tokenizer.ggml.prepend_scheme", scheme);
        }
        let tokenizer = Tokenizer::from_metadata(&metadata).unwrap();
        assert_eq!(tokenizer.decode(&tokenizer.encode_markup("a<s>a<note> a").unwrap()), expected);
    }
}

/// A word of more than 4,096 bytes is merged in pieces. The reference is quadratic, so it gets one line at a time.
#[test]
fn a_long_word_has_the_ids_of_its_lines() {
    let made = Made::new("llama");
    let mut metadata = made.metadata();
    metadata.insert("tokenizer.ggml.add_space_prefix", false);
    let tokenizer = Tokenizer::from_metadata(&metadata).unwrap();
    // No token has a `#`, so none reaches from one line to the next.
    let line =
        |seed: usize| (0..20).map(|at| ALPHABET[(seed * at + at * at / 3) % 16]).chain(['#']).collect::<String>();
    let lines: Vec<String> = (0..250).map(line).collect();
    let expected: Vec<u32> = lines.iter().flat_map(|line| made.merge(line)).collect();
    assert_eq!(tokenizer.encode(&lines.concat()).unwrap(), expected);
}
