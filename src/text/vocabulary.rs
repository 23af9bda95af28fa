//! A file's tokens as plain bytes, in one buffer, with an index from bytes to ids.

use std::hash::{BuildHasher, Hasher, RandomState};

use crate::{Error, Result};

/// The most bytes in one token. It bounds the work for each byte of a prompt; real tokens have a few hundred at most.
const MAX_TOKEN_BYTES: usize = 4096;
/// SentencePiece's sign for a space.
pub(super) const SPACE_SIGN: char = '\u{2581}';
const VACANT: u32 = u32::MAX;

/// How a file writes a token's bytes as a string.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Spelling {
    /// GPT-2's: one printable character for each byte.
    ByteLevel,
    /// UTF-8, with [`SPACE_SIGN`] for a space.
    SentencePiece,
}

impl Spelling {
    /// Appends the bytes that `spelled` stands for. False if no text is ever spelled this way.
    pub fn append_bytes(self, spelled: &str, bytes: &mut Vec<u8>) -> bool {
        let mut reachable = true;
        for character in spelled.chars() {
            match (self, u32::from(character)) {
                (Self::SentencePiece, _) if character == SPACE_SIGN => bytes.push(b' '),
                // Printable Latin-1 stands for itself; the other 68 bytes follow in order from U+0100.
                (Self::ByteLevel, code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff)) => bytes.push(code as u8),
                (Self::ByteLevel, code @ 0x100..=0x120) => bytes.push((code - 0x100) as u8),
                (Self::ByteLevel, code @ 0x121..=0x142) => bytes.push((code - 0x121 + 0x7f) as u8),
                (Self::ByteLevel, 0x143) => bytes.push(0xad),
                _ => {
                    reachable &= self == Self::SentencePiece && character != ' ';
                    bytes.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes());
                }
            }
        }
        reachable
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Normal,
    /// Markup, which users' text never becomes.
    Control,
    /// Matched whole, wherever its text appears.
    UserDefined,
    /// Padding of the vocabulary, with no text.
    Unused,
    /// `<0xAB>`: one byte of a character that has no token.
    Byte,
}

impl Kind {
    /// From a value of `tokenizer.ggml.token_type`.
    pub fn from_code(code: i32) -> Result<Self> {
        Ok(match code {
            1 => Self::Normal,
            2 | 3 => Self::Control,
            4 => Self::UserDefined,
            0 | 5 => Self::Unused,
            6 => Self::Byte,
            _ => return Err(Error::BadModel(format!("the vocabulary has a token of unknown type {code}"))),
        })
    }
}

pub(super) struct Vocabulary {
    bytes: Vec<u8>,
    /// Token `i` is `bytes[offsets[i]..offsets[i + 1]]`.
    offsets: Vec<u32>,
    kinds: Vec<Kind>,
    /// Open addressing, at most half full, over the tokens that merges may produce. Control tokens are not among
    /// them. Holding only ids, it takes a tenth of the memory of a map with owned keys.
    slots: Vec<u32>,
    hasher: RandomState,
    byte_tokens: [Option<u32>; 256],
}

impl Vocabulary {
    /// `tokens` and `kinds` have the same length.
    pub fn new(tokens: &[&str], kinds: Vec<Kind>, spelling: Spelling) -> Result<Self> {
        let mut vocabulary = Self {
            bytes: Vec::new(),
            offsets: Vec::with_capacity(tokens.len() + 1),
            kinds,
            slots: vec![VACANT; (2 * tokens.len()).next_power_of_two()],
            hasher: RandomState::new(),
            byte_tokens: [None; 256],
        };
        vocabulary.offsets.push(0);
        for (id, token) in (0..).zip(tokens) {
            vocabulary.push(id, token, spelling)?;
        }
        vocabulary.bytes.shrink_to_fit();
        Ok(vocabulary)
    }

    fn push(&mut self, id: u32, token: &str, spelling: Spelling) -> Result<()> {
        if token.len() > MAX_TOKEN_BYTES {
            return Err(Error::BadModel(format!("token {id} is longer than the limit of {MAX_TOKEN_BYTES} bytes")));
        }
        let mut mergeable = false;
        match (self.kinds[id as usize], spelling) {
            (Kind::Normal, _) | (Kind::UserDefined, Spelling::SentencePiece) => {
                mergeable = spelling.append_bytes(token, &mut self.bytes);
            }
            (Kind::Control | Kind::UserDefined, _) => self.bytes.extend_from_slice(token.as_bytes()),
            (Kind::Unused, _) => {}
            (Kind::Byte, _) => {
                let digits = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
                let byte = digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()).ok_or_else(|| {
                    Error::BadModel(format!("token {id} is marked as a byte, but its text is {token:?}"))
                })?;
                self.bytes.push(byte);
                self.byte_tokens[usize::from(byte)] = Some(id);
            }
        }
        let end = u32::try_from(self.bytes.len());
        self.offsets.push(end.map_err(|_| Error::BadModel("the vocabulary is larger than 4 GiB".into()))?);
        if mergeable {
            let slot = self.slot(self.bytes(id));
            self.slots[slot] = id;
        }
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.kinds.len()
    }

    pub fn kind(&self, id: u32) -> Option<Kind> {
        self.kinds.get(id as usize).copied()
    }

    /// `id` is below `len`.
    pub fn bytes(&self, id: u32) -> &[u8] {
        &self.bytes[self.offsets[id as usize] as usize..self.offsets[id as usize + 1] as usize]
    }

    /// The ordinary token with exactly these bytes.
    pub fn find(&self, bytes: &[u8]) -> Option<u32> {
        Some(self.slots[self.slot(bytes)]).filter(|&id| id != VACANT)
    }

    /// The bytes of each token that [`find`](Self::find) can give.
    pub fn ordinary_tokens(&self) -> impl Iterator<Item = &[u8]> {
        self.slots.iter().filter(|&&id| id != VACANT).map(|&id| self.bytes(id))
    }

    /// The token for one byte of a character that has none.
    pub fn byte_token(&self, byte: u8) -> Option<u32> {
        self.byte_tokens[usize::from(byte)].or_else(|| self.find(&[byte]))
    }

    /// The slot that holds the token with these bytes, or the vacant one where it belongs.
    fn slot(&self, bytes: &[u8]) -> usize {
        let mask = self.slots.len() - 1;
        let mut hasher = self.hasher.build_hasher();
        hasher.write(bytes);
        let mut slot = hasher.finish() as usize & mask;
        while self.slots[slot] != VACANT && self.bytes(self.slots[slot]) != bytes {
            slot = (slot + 1) & mask;
        }
        slot
    }
}
