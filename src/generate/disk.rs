//! Sequences kept in a folder, which several processes and models can share. The folder itself is the index.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::JoinHandle;
use std::time::SystemTime;

use sha2::{Digest, Sha256};

use super::common_prefix;
use crate::model::stored::{Header, Identity};
use crate::{Error, Model, Result, Sequence};

const SUFFIX: &str = ".widelane-sequence";
/// A file is written or read whole, so it must save at least one in this many of its tokens.
const WORTHWHILE: usize = 8;
const MOST_WAITING_WRITES: usize = 8;

pub struct DiskCache {
    folder: PathBuf,
    identity: Identity,
    /// This model's files. `None` is one that could not be read, and has been warned of.
    headers: HashMap<PathBuf, Option<Header>>,
    writer: Option<(SyncSender<Sequence>, JoinHandle<()>)>,
}

impl DiskCache {
    pub fn open(model: &Model, folder: &Path, budget: u64) -> Result<Self> {
        let identity = Identity::of(model)?;
        fs::create_dir_all(folder).map_err(Error::io("make the prompt cache", folder))?;
        let (sender, sequences) = sync_channel::<Sequence>(MOST_WAITING_WRITES);
        let target = folder.to_owned();
        let thread = std::thread::Builder::new().name("widelane-disk".into()).spawn(move || {
            for sequence in sequences {
                if let Err(error) = write(&target, &identity, &sequence, budget) {
                    tracing::warn!("cannot add to the prompt cache in {}: {error}", target.display());
                }
            }
        });
        let writer = Some((sender, thread.map_err(Error::io("start a thread to write to", folder))?));
        Ok(Self { folder: folder.to_owned(), identity, headers: HashMap::new(), writer })
    }

    /// A stored sequence that saves usefully more of `wanted` than the `known` tokens.
    pub fn load(&mut self, model: &Model, wanted: &[u32], known: usize) -> Option<Sequence> {
        self.refresh();
        loop {
            let (path, _) = self
                .best(wanted, |header, saved| saved > known && (saved - known) * WORTHWHILE >= header.tokens.len())?;
            match read(&path, |file| model.sequence().read(&self.identity, file)) {
                Some(sequence) => {
                    // The time orders eviction. A folder that is read-only is still of use.
                    let _ = File::options().append(true).open(&path).map(|file| file.set_modified(SystemTime::now()));
                    return Some(sequence);
                }
                None => self.headers.insert(path, None),
            };
        }
    }

    /// Writes `sequence` in the background, unless the folder has nearly all of it.
    pub fn store(&mut self, sequence: &Sequence) -> Result<()> {
        self.refresh();
        let tokens = sequence.tokens();
        let known = self.best(tokens, |_, _| true).map_or(0, |(_, saved)| saved);
        if (tokens.len() - known) * WORTHWHILE >= tokens.len()
            && let Some((sender, _)) = &self.writer
            && sender.try_send(sequence.fork()?).is_err()
        {
            tracing::warn!("the disk is not keeping up, so {} tokens are cached only in memory", tokens.len());
        }
        Ok(())
    }

    fn best(&self, wanted: &[u32], qualifies: impl Fn(&Header, usize) -> bool) -> Option<(PathBuf, usize)> {
        let savings = self.headers.iter().filter_map(|(path, header)| {
            let header = header.as_ref()?;
            let saved = common_prefix(&header.tokens, wanted);
            (saved >= header.earliest && qualifies(header, saved)).then_some((path, saved, header.tokens.len()))
        });
        let (path, saved, _) = savings.max_by_key(|&(_, saved, len)| (saved, std::cmp::Reverse(len)))?;
        Some((path.clone(), saved))
    }

    fn refresh(&mut self) {
        let mut before = std::mem::take(&mut self.headers);
        for entry in files(&self.folder).filter(|entry| self.identity.owns(&entry.file_name().to_string_lossy())) {
            let path = entry.path();
            let header = before.remove(&path).unwrap_or_else(|| read(&path, |file| Header::read(&self.identity, file)));
            self.headers.insert(path, header);
        }
        self.headers.retain(|path, header| header.is_some() || path.exists());
    }
}

impl Drop for DiskCache {
    /// Waits for the writes that have been promised.
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.writer.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}

fn files(folder: &Path) -> impl Iterator<Item = fs::DirEntry> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_name().to_string_lossy().ends_with(SUFFIX))
}

fn short_hex(digest: &[u8]) -> String {
    digest[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A damaged file is removed, so that a sound one can take its name.
fn read<T>(path: &Path, parse: impl FnOnce(&mut BufReader<File>) -> std::io::Result<T>) -> Option<T> {
    use std::io::ErrorKind::{InvalidData, UnexpectedEof};
    match File::open(path).and_then(|file| parse(&mut BufReader::new(file))) {
        Ok(parsed) => return Some(parsed),
        Err(error) if matches!(error.kind(), InvalidData | UnexpectedEof) => {
            tracing::warn!("ignoring {}, which is damaged: {error}", path.display());
            let _ = fs::remove_file(path);
        }
        Err(error) => tracing::warn!("ignoring {}: {error}", path.display()),
    }
    None
}

/// Writes under a temporary name and renames, then removes the oldest files until the folder is within `budget`.
fn write(folder: &Path, identity: &Identity, sequence: &Sequence, budget: u64) -> std::io::Result<()> {
    if Sequence::bytes_held([sequence]) as u64 > budget {
        return Err(std::io::Error::other("the sequence is larger than --cache-disk"));
    }
    // With this suffix, what a killed process leaves behind is evicted like any other file.
    let mut file = tempfile::Builder::new().prefix("partial-").suffix(SUFFIX).tempfile_in(folder)?;
    let mut buffered = BufWriter::new(&mut file);
    sequence.write(identity, &mut buffered)?;
    buffered.flush()?;
    drop(buffered);
    let tokens = Sha256::digest(bytemuck::cast_slice(sequence.tokens()));
    file.persist(folder.join(format!("{}-{}{SUFFIX}", identity.name_prefix(), short_hex(&tokens))))?;

    let described = |entry: fs::DirEntry| {
        let metadata = entry.metadata().ok()?;
        Some((metadata.modified().ok()?, metadata.len(), entry.path()))
    };
    let mut files: Vec<_> = files(folder).filter_map(described).collect();
    files.sort();
    let mut total = 0;
    for (_, bytes, path) in files.iter().rev() {
        total += bytes;
        if total > budget {
            // Another process may have removed it first.
            let _ = fs::remove_file(path);
        }
    }
    Ok(())
}
