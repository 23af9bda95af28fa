//! What a folder's files hold, in a kilobyte or two for each, however long its sequence.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::DirEntry;
use std::path::Path;

use super::files;
use crate::model::stored::{Header, Identity};

/// A digest of each beginning of some tokens, by its length. A collision costs only a read that was of no use.
pub struct Prefixes(Vec<u64>);

impl Prefixes {
    pub fn of(tokens: &[u32]) -> Self {
        let mut digests = Vec::with_capacity(tokens.len() + 1);
        digests.push(1_u64);
        for (before, &token) in tokens.iter().enumerate() {
            digests.push((digests[before] ^ u64::from(token)).wrapping_mul(0x9E37_79B9_7F4A_7C15).rotate_left(29));
        }
        Self(digests)
    }
}

/// One stored sequence.
pub struct Summary {
    pub tokens: usize,
    pub file_bytes: u64,
    /// Some lengths to which it can go back, each a sixteenth more than the last, with their digests.
    marks: Vec<(usize, u64)>,
}

impl Summary {
    fn read(entry: &DirEntry, identity: &Identity) -> Option<Self> {
        let header = files::read(&entry.path(), |mut file| Header::read(identity, &mut file)).ok()?;
        let file_bytes = entry.metadata().ok()?.len();
        let (tokens, prefixes) = (header.tokens.len(), Prefixes::of(&header.tokens));
        let next = |&len: &usize| (len < tokens).then(|| tokens.min(len + 1 + len / 16));
        let lengths = std::iter::successors(Some(header.earliest.min(tokens)), next);
        Some(Self { tokens, file_bytes, marks: lengths.map(|len| (len, prefixes.0[len])).collect() })
    }

    /// How many of the wanted tokens it saves, rounded down to a mark.
    fn saves(&self, wanted: &Prefixes) -> usize {
        let matching = self.marks.iter().take_while(|(len, digest)| wanted.0.get(*len) == Some(digest));
        matching.last().map_or(0, |&(len, _)| len)
    }
}

/// The folder's files by name. `None` is another model's, or one that could not be read and has been warned of.
#[derive(Default)]
pub struct Index(HashMap<OsString, Option<Summary>>);

impl Index {
    /// Follows the folder, which other processes change too. Only the headers of new files are read.
    pub fn refresh(&mut self, folder: &Path, identity: &Identity) {
        let capacity = self.0.len();
        let mut before = std::mem::replace(&mut self.0, HashMap::with_capacity(capacity));
        for entry in files::list(folder) {
            let name = entry.file_name();
            if let Some(summary) = before.remove(&name) {
                self.0.insert(name, summary);
                continue;
            }
            let summary = identity.owns(&name.to_string_lossy()).then(|| Summary::read(&entry, identity)).flatten();
            // A damaged file has been removed, and a sound one may take its name.
            if summary.is_some() || entry.path().exists() {
                self.0.insert(name, summary);
            }
        }
    }

    /// Of the files that qualify given what they save, the shortest of those that save most.
    pub fn best(&self, wanted: &Prefixes, qualifies: impl Fn(&Summary, usize) -> bool) -> Option<(OsString, usize)> {
        let savings = self.0.iter().filter_map(|(name, summary)| {
            let summary = summary.as_ref()?;
            let saved = summary.saves(wanted);
            qualifies(summary, saved).then_some((name, saved, summary.tokens))
        });
        let (name, saved, _) = savings.max_by_key(|&(_, saved, len)| (saved, std::cmp::Reverse(len)))?;
        Some((name.clone(), saved))
    }

    pub fn mark_unreadable(&mut self, name: OsString) {
        self.0.insert(name, None);
    }
}
