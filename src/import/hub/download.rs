//! The download of one file, which resumes what an earlier one left and is checked against the listing.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use indicatif::ProgressBar;
use ring::digest;

use super::client::{ATTEMPTS, Client, Failure, pause_after};
use super::{Checksum, RepoFile};
use crate::{Error, Result};

/// Where a server sends the whole of a file when asked for its start, one this small is taken, to spare a second request.
const SMALL_FILE_BYTES: u64 = 16 << 20;
const BUFFER_BYTES: usize = 1 << 18;

pub(super) struct Download<'a> {
    client: &'a Client,
    repo: &'a str,
    file: &'a RepoFile,
    /// It appears only once it is whole.
    path: PathBuf,
}

impl<'a> Download<'a> {
    pub fn new(client: &'a Client, repo: &'a str, file: &'a RepoFile, folder: &Path) -> Self {
        Self { client, repo, file, path: file.local.clone().unwrap_or_else(|| folder.join(&file.id)) }
    }

    pub fn file(&self) -> &RepoFile {
        self.file
    }

    pub fn is_done(&self) -> bool {
        self.path.exists()
    }

    fn partial_path(&self) -> PathBuf {
        self.path.with_extension("partial")
    }

    /// The path of a file that starts with the first `bytes` of this one, which are not checked yet.
    pub fn start(&self, bytes: u64) -> Result<PathBuf> {
        if self.is_done() {
            return Ok(self.path.clone());
        }
        let path = self.partial_path();
        if !path.metadata().is_ok_and(|found| found.len() >= bytes) {
            self.fill(bytes.min(self.file.size), &ProgressBar::hidden())?;
        }
        Ok(path)
    }

    /// The path of the whole file.
    pub fn finish(&self) -> Result<PathBuf> {
        if self.is_done() {
            return Ok(self.path.clone());
        }
        let progress = crate::import::progress_bar(self.file.name.clone(), self.file.size);
        let Partial { path, file, len, hash } = self.fill(self.file.size, &progress)?;
        file.sync_all().map_err(Error::io("write", &path))?;
        drop(file);
        let hash: String = hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        if len != self.file.size || self.file.checksum.is_some() && !hash.eq_ignore_ascii_case(&self.file.id) {
            fs::remove_file(&path).map_err(Error::io("remove", &path))?;
            let url = self.client.url_of(self.repo, self.file);
            return Err(Error::Download(format!("{url} arrived with the wrong size or checksum; run again to retry")));
        }
        fs::rename(&path, &self.path).map_err(Error::io("write", &self.path))?;
        Ok(self.path.clone())
    }

    /// Deletes what has been downloaded. A copy in Hugging Face's cache stays.
    pub fn discard(&self) -> Result<()> {
        let paths = [self.partial_path(), self.path.clone()];
        let mut own = paths.iter().filter(|path| self.file.local.is_none() && path.exists());
        own.try_for_each(|path| fs::remove_file(path).map_err(Error::io("remove", path)))
    }

    /// Makes requests until there are `wanted` bytes.
    fn fill(&self, wanted: u64, progress: &ProgressBar) -> Result<Partial> {
        let (url, path) = (self.client.url_of(self.repo, self.file), self.partial_path());
        let mut partial = Partial::open(&path, self.file).map_err(Error::io("write", &path))?;
        let (mut furthest, mut idle_attempts) = (partial.len, 0);
        while partial.len < wanted {
            match self.request_more(&url, wanted, &mut partial, progress) {
                Ok(()) => {}
                Err(Failure::Lasting(error)) => return Err(error),
                Err(Failure::Passing(_)) if partial.len > furthest => (furthest, idle_attempts) = (partial.len, 0),
                Err(Failure::Passing(cause)) => {
                    idle_attempts += 1;
                    if idle_attempts == ATTEMPTS {
                        return Err(Error::Download(format!(
                            "the download of {url} stopped at {} of {} bytes: {cause}; run again to resume it",
                            partial.len, self.file.size
                        )));
                    }
                    std::thread::sleep(pause_after(idle_attempts));
                }
            }
        }
        Ok(partial)
    }

    /// One request for what `partial` lacks. It stops early if the server sends more than was asked for.
    fn request_more(
        &self,
        url: &str,
        wanted: u64,
        partial: &mut Partial,
        progress: &ProgressBar,
    ) -> Result<(), Failure> {
        let (size, path) = (self.file.size, self.partial_path());
        let cannot_write = |error| Failure::Lasting(Error::io("write", &path)(error));
        let range = match partial.len {
            from if wanted < size => Some(format!("bytes={from}-{}", wanted - 1)),
            0 => None,
            from => Some(format!("bytes={from}-")),
        };
        let response = self.client.get(self.repo, url, range.as_deref())?;
        let starts_again = response.status() != 206;
        if starts_again && partial.len > 0 {
            progress.suspend(|| tracing::info!("the server cannot resume {url}, so the download starts again"));
            partial.file.set_len(0).map_err(cannot_write)?;
            *partial = Partial::open(&path, self.file).map_err(cannot_write)?;
        }
        let wanted = if starts_again && size <= SMALL_FILE_BYTES { size } else { wanted };
        // One byte past the end shows a file that is longer than the listing says.
        let most = wanted - partial.len + u64::from(wanted == size);
        let (mut body, mut buffer) = (response.into_body().into_reader().take(most), vec![0; BUFFER_BYTES]);
        loop {
            progress.set_position(partial.len);
            match body.read(&mut buffer).map_err(|error| Failure::Passing(error.to_string()))? {
                0 if partial.len < wanted => return Err(Failure::Passing("the server ended the file early".into())),
                0 => return Ok(()),
                count => partial.append(&buffer[..count]).map_err(cannot_write)?,
            }
        }
    }
}

/// An unfinished download, with the length and hash of what it holds.
struct Partial {
    path: PathBuf,
    file: File,
    len: u64,
    hash: digest::Context,
}

impl Partial {
    fn open(path: &Path, of: &RepoFile) -> io::Result<Self> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        let mut hash = digest::Context::new(&digest::SHA256);
        if of.checksum == Some(Checksum::GitBlob) {
            hash = digest::Context::new(&digest::SHA1_FOR_LEGACY_USE_ONLY);
            hash.update(format!("blob {}\0", of.size).as_bytes());
        }
        let (mut partial, mut buffer) = (Self { path: path.to_owned(), file, len: 0, hash }, vec![0; BUFFER_BYTES]);
        while let count @ 1.. = partial.file.read(&mut buffer)? {
            partial.count_in(&buffer[..count]);
        }
        Ok(partial)
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)?;
        self.count_in(bytes);
        Ok(())
    }

    fn count_in(&mut self, bytes: &[u8]) {
        self.hash.update(bytes);
        self.len += bytes.len() as u64;
    }
}
