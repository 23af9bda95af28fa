//! A sequence as bytes, for the prompt cache on disk.
//!
//! In order: the magic number, the version (u32), the model's [`Identity`], the count of tokens and the earliest length
//! that the sequence can go back to (u32 each), the tokens, each sublayer's state in the form that its block gives it,
//! and the SHA-256 of all before it.

use std::io::{self, Read, Write};

use sha2::{Digest, Sha256};

use super::Sequence;
pub(crate) use super::identity::Identity;
use super::state::damaged;

const MAGIC: [u8; 8] = *b"widelseq";
const VERSION: u32 = 1;

/// What is needed to tell whether a stored sequence is of use.
pub(crate) struct Header {
    pub tokens: Vec<u32>,
    /// The shortest length to which the sequence can be truncated.
    pub earliest: usize,
}

impl Header {
    pub fn read(identity: &Identity, source: &mut impl Read) -> io::Result<Self> {
        if bytes(source)? != MAGIC || number(source)? != VERSION || !identity.accepts(bytes(source)?) {
            return Err(damaged("it does not start as this model's sequences do"));
        }
        let (len, earliest) = (number(source)?, number(source)? as usize);
        // The list grows as it is read, so a false count allocates no more than the file holds.
        Ok(Self { tokens: (0..len).map(|_| number(source)).collect::<io::Result<_>>()?, earliest })
    }
}

impl Sequence {
    pub(crate) fn write(&self, identity: &Identity, sink: &mut impl Write) -> io::Result<()> {
        let mut digest = Sha256::new();
        let mut put = |bytes: &[u8]| {
            digest.update(bytes);
            sink.write_all(bytes)
        };
        let len = self.tokens.len();
        let earliest = (1..len).find(|&len| self.can_truncate(len)).unwrap_or(len);
        put(&[&MAGIC[..], &VERSION.to_le_bytes(), &identity.current].concat())?;
        [len as u32, earliest as u32].iter().chain(&self.tokens).try_for_each(|number| put(&number.to_le_bytes()))?;
        self.store_states(&mut put)?;
        sink.write_all(&digest.finalize())
    }

    /// Makes an empty sequence of the model that has `identity` into the stored one.
    pub(crate) fn read(mut self, identity: &Identity, source: &mut impl Read) -> io::Result<Self> {
        let source = &mut Digesting { source, digest: Sha256::new() };
        self.tokens = Header::read(identity, source)?.tokens;
        self.restore_states(source)?;
        let expected: [u8; 32] = source.digest.finalize_reset().into();
        if bytes(source)? == expected { Ok(self) } else { Err(damaged("its checksum is wrong")) }
    }
}

struct Digesting<R> {
    source: R,
    digest: Sha256,
}

impl<R: Read> Read for Digesting<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.source.read(out).inspect(|&count| self.digest.update(&out[..count]))
    }
}

fn bytes<const N: usize>(source: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    source.read_exact(&mut bytes).map(|()| bytes)
}

fn number(source: &mut impl Read) -> io::Result<u32> {
    bytes(source).map(u32::from_le_bytes)
}
