//! Sequences kept in a folder, which several processes and models can share.
//!
//! The model's thread never touches the folder. One thread searches it, one reads and one writes, so a prompt that is
//! not there does not wait for another's file.

mod files;
mod index;

use std::ffi::OsString;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{Receiver, Sender, SyncSender, TryRecvError, channel, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle, Thread};

use self::index::{Index, Prefixes, Summary};
use crate::model::stored::Identity;
use crate::{Error, Model, Result, Sequence};

/// A file is written or read whole, so it must save at least one in this many of its tokens.
const WORTHWHILE: usize = 8;
const MOST_WAITING_WRITES: usize = 8;

pub struct DiskCache {
    folder: Arc<Folder>,
    searches: Sender<Wanted>,
    writes: SyncSender<(Sequence, u64)>,
    skipped_writes: usize,
    /// It is dropped after the senders, whose end is the threads' signal to finish.
    _threads: Threads,
}

impl DiskCache {
    pub fn open(model: &Model, path: &Path, budget: u64) -> Result<Self> {
        let identity = Identity::of(model)?;
        std::fs::create_dir_all(path).map_err(Error::io("make the prompt cache", path))?;
        let (index, unwritten_bytes) = (Mutex::default(), AtomicU64::new(0));
        let folder = Arc::new(Folder { path: path.to_owned(), identity, budget, index, unwritten_bytes });
        let mut threads = Threads(Vec::new());
        let ((searches, to_search), (reads, to_read)) = (channel(), channel());
        let (writes, to_write) = sync_channel(MOST_WAITING_WRITES);
        threads.start(&folder, move |folder| folder.search_each(to_search, &reads))?;
        threads.start(&folder, move |folder| to_read.into_iter().for_each(|wanted| folder.read_best(wanted)))?;
        threads.start(&folder, move |folder| folder.write_each(to_write))?;
        Ok(Self { folder, searches, writes, skipped_writes: 0, _threads: threads })
    }

    /// Starts to look for a sequence of at most `most_bytes` that saves usefully more of `tokens` than the `known`
    /// ones, unless there can be none. The calling thread is unparked when it is found.
    pub fn search(&self, model: &Model, tokens: &[u32], known: usize, most_bytes: u64) -> Option<Search> {
        if tokens.len() <= known || (tokens.len() - known) * WORTHWHILE < tokens.len() {
            return None;
        }
        let ((sender, outcome), given_up) = (channel(), Arc::<AtomicBool>::default());
        let asker = Asker { sender, thread: thread::current(), given_up: Arc::clone(&given_up) };
        let wanted = Wanted { prefixes: Prefixes::of(tokens), known, most_bytes, empty: model.sequence(), asker };
        self.searches.send(wanted).ok()?;
        Some(Search { outcome, given_up, most_bytes })
    }

    /// Writes `sequence` in the background, unless the folder has nearly all of it.
    pub fn store(&mut self, sequence: Sequence) {
        let bytes = Sequence::bytes_held([&sequence]) as u64;
        self.folder.unwritten_bytes.fetch_add(bytes, Relaxed);
        if self.writes.try_send((sequence, bytes)).is_err() {
            self.folder.unwritten_bytes.fetch_sub(bytes, Relaxed);
            self.skipped_writes += 1;
            if self.skipped_writes.is_power_of_two() {
                tracing::warn!("the disk is not keeping up; sequences not written so far: {}", self.skipped_writes);
            }
        }
    }

    /// The memory of the sequences that are still to be written.
    pub fn unwritten_bytes(&self) -> u64 {
        self.folder.unwritten_bytes.load(Relaxed)
    }
}

/// A search in progress. Dropping it stops the read.
pub struct Search {
    outcome: Receiver<Option<Sequence>>,
    given_up: Arc<AtomicBool>,
    /// The most memory that the read may take.
    pub most_bytes: u64,
}

impl Search {
    /// `None` until it is over, and then what it found.
    pub fn outcome(&self) -> Option<Option<Sequence>> {
        match self.outcome.try_recv() {
            Err(TryRecvError::Empty) => None,
            outcome => Some(outcome.ok().flatten()),
        }
    }
}

impl Drop for Search {
    fn drop(&mut self) {
        self.given_up.store(true, Relaxed);
    }
}

/// The other end of a [`Search`].
struct Asker {
    sender: Sender<Option<Sequence>>,
    thread: Thread,
    given_up: Arc<AtomicBool>,
}

impl Asker {
    fn answer(&self, found: Option<Sequence>) {
        let _ = self.sender.send(found);
        self.thread.unpark();
    }
}

struct Wanted {
    prefixes: Prefixes,
    known: usize,
    most_bytes: u64,
    /// A sequence of the model's, to read into.
    empty: Sequence,
    asker: Asker,
}

impl Wanted {
    fn best_in(&self, index: &Index) -> Option<OsString> {
        let qualifies = |file: &Summary, saved: usize| {
            let worthwhile = saved > self.known && (saved - self.known) * WORTHWHILE >= file.tokens;
            worthwhile && file.file_bytes <= self.most_bytes
        };
        index.best(&self.prefixes, qualifies).map(|(name, _)| name)
    }
}

/// What the threads share.
struct Folder {
    path: PathBuf,
    identity: Identity,
    budget: u64,
    index: Mutex<Index>,
    unwritten_bytes: AtomicU64,
}

impl Folder {
    fn index(&self) -> MutexGuard<'_, Index> {
        self.index.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn fresh_index(&self) -> MutexGuard<'_, Index> {
        let mut index = self.index();
        index.refresh(&self.path, &self.identity);
        index
    }

    fn search_each(&self, searches: Receiver<Wanted>, reads: &Sender<Wanted>) {
        // The first scan reads every header, so it starts before anyone asks.
        drop(self.fresh_index());
        while let Ok(first) = searches.recv() {
            let batch: Vec<_> = std::iter::once(first).chain(searches.try_iter()).collect();
            let index = self.fresh_index();
            for wanted in batch {
                match wanted.best_in(&index) {
                    Some(_) => drop(reads.send(wanted)),
                    None => wanted.asker.answer(None),
                }
            }
        }
    }

    /// Reads the best file, or the next best if that one is damaged.
    fn read_best(&self, wanted: Wanted) {
        let found = loop {
            let (Some(name), Ok(empty)) = (wanted.best_in(&self.index()), wanted.empty.fork()) else { break None };
            let (path, given_up) = (self.path.join(&name), &*wanted.asker.given_up);
            match files::read(&path, |file| empty.read(&self.identity, &mut WhileWanted { file, given_up })) {
                Ok(sequence) => {
                    files::mark_used(&path);
                    break Some(sequence);
                }
                Err(error) if matches!(error.kind(), files::GIVEN_UP | io::ErrorKind::OutOfMemory) => break None,
                Err(_) => self.index().mark_unreadable(name),
            }
        };
        wanted.asker.answer(found);
    }

    fn write_each(&self, writes: Receiver<(Sequence, u64)>) {
        for (sequence, bytes) in writes {
            if let Err(error) = self.write(&sequence, bytes) {
                tracing::warn!("cannot add to the prompt cache in {}: {error}", self.path.display());
            }
            drop(sequence);
            self.unwritten_bytes.fetch_sub(bytes, Relaxed);
        }
    }

    fn write(&self, sequence: &Sequence, bytes: u64) -> io::Result<()> {
        let (len, prefixes) = (sequence.tokens().len(), Prefixes::of(sequence.tokens()));
        let has_nearly_all =
            |index: &Index| index.best(&prefixes, |_, saved| (len - saved) * WORTHWHILE < len).is_some();
        // Most sequences that are there are already in the index, which spares a scan.
        let is_known = has_nearly_all(&self.index());
        if is_known || has_nearly_all(&self.fresh_index()) {
            return Ok(());
        }
        if bytes > self.budget {
            return Err(io::Error::other("the sequence is larger than --cache-disk"));
        }
        files::write(&self.path, &self.identity, sequence)?;
        files::evict(&self.path, self.budget);
        Ok(())
    }
}

struct WhileWanted<'a, R> {
    file: R,
    given_up: &'a AtomicBool,
}

impl<R: Read> Read for WhileWanted<'_, R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.given_up.load(Relaxed) { Err(files::GIVEN_UP.into()) } else { self.file.read(out) }
    }
}

/// Dropping them waits for the writes that have been promised.
struct Threads(Vec<JoinHandle<()>>);

impl Threads {
    fn start(&mut self, folder: &Arc<Folder>, work: impl FnOnce(&Folder) + Send + 'static) -> Result<()> {
        let shared = Arc::clone(folder);
        let thread = thread::Builder::new().name("widelane-disk".into()).spawn(move || work(&shared));
        self.0.push(thread.map_err(Error::io("start a thread for", &folder.path))?);
        Ok(())
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.0.drain(..).for_each(|thread| drop(thread.join()));
    }
}
