//! What a folder's files hold, in a kilobyte or two for each, however long its sequence.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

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
    fn new(header: &Header, file_bytes: u64) -> Self {
        let (tokens, prefixes) = (header.tokens.len(), Prefixes::of(&header.tokens));
        let next = |&len: &usize| (len < tokens).then(|| tokens.min(len + 1 + len / 16));
        let lengths = std::iter::successors(Some(header.earliest.min(tokens)), next);
        Self { tokens, file_bytes, marks: lengths.map(|len| (len, prefixes.0[len])).collect() }
    }

    /// How many of the wanted tokens it saves, rounded down to a mark.
    fn saves(&self, wanted: &Prefixes) -> usize {
        let matching = self.marks.partition_point(|(len, digest)| wanted.0.get(*len) == Some(digest));
        self.marks[..matching].last().map_or(0, |&(len, _)| len)
    }
}

/// This model's files. `None` is one that could not be read, and has been warned of.
#[derive(Default)]
pub struct Index(HashMap<PathBuf, Option<Summary>>);

impl Index {
    /// Follows the folder, which other processes change too. Only the headers of new files are read.
    pub fn refresh(&mut self, folder: &Path, identity: &Identity) {
        let mut before = std::mem::take(&mut self.0);
        for entry in files::list(folder).filter(|entry| identity.owns(&entry.file_name().to_string_lossy())) {
            let path = entry.path();
            let summary = before.remove(&path).unwrap_or_else(|| {
                let header = files::read(&path, |mut file| Header::read(identity, &mut file)).ok()?;
                Some(Summary::new(&header, entry.metadata().ok()?.len()))
            });
            if summary.is_some() || path.exists() {
                self.0.insert(path, summary);
            }
        }
    }

    /// Of the files that qualify given what they save, the shortest of those that save most.
    pub fn best(&self, wanted: &Prefixes, qualifies: impl Fn(&Summary, usize) -> bool) -> Option<(PathBuf, usize)> {
        let savings = self.0.iter().filter_map(|(path, summary)| {
            let summary = summary.as_ref()?;
            let saved = summary.saves(wanted);
            qualifies(summary, saved).then_some((path, saved, summary.tokens))
        });
        let (path, saved, _) = savings.max_by_key(|&(_, saved, len)| (saved, std::cmp::Reverse(len)))?;
        Some((path.clone(), saved))
    }

    pub fn mark_unreadable(&mut self, path: PathBuf) {
        self.0.insert(path, None);
    }
}
