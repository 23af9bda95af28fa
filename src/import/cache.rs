//! The folder of downloaded and converted models.
//!
//! ```text
//! models-v1/OWNER--REPO/TYPE/NAME.gguf    from the hub; all the files of a split model
//! models-v1/OWNER--REPO/.downloads/       unfinished downloads, and safetensors that await conversion
//! models-v1/NAME-HASH/TYPE/STAMP.gguf     from a folder; HASH is of its path, STAMP of its files' sizes and times
//! ```
//!
//! A file gets its name only when it is whole, so a reader needs no lock. A writer holds the model's `.lock`, which
//! the system releases if the process dies.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::FileType;
use crate::checkpoint::{Checkpoint, GENERATION};
use crate::gguf::Gguf;
use crate::model::families::conversions;
use crate::os::cache_dir;
use crate::{Error, Result};

pub(super) struct Cache {
    pub root: PathBuf,
}

impl Cache {
    pub fn from_env() -> Result<Self> {
        let homeless = || Error::BadInput("this user has no cache folder; set WIDELANE_CACHE to one".into());
        Ok(Self { root: cache_dir().ok_or_else(homeless)? })
    }

    pub fn entry(&self, name: &str) -> Entry {
        Entry { folder: self.root.join("models-v1").join(name) }
    }

    /// Converts the checkpoint in `folder`, unless that was done since its files last changed.
    pub fn convert_folder(&self, folder: &Path, file_type: FileType) -> Result<PathBuf> {
        let checkpoint = Checkpoint::in_folder(folder)?;
        let whole_path = folder.canonicalize().map_err(Error::io("find", folder))?;
        // The first release did not read the settings for generation, and what it converted is still good.
        let (mut stamp, mut first_stamp) = (String::new(), String::new());
        for (name, path) in &checkpoint.files {
            let found = path.metadata().map_err(Error::io("read", path))?;
            let line = format!("{name} {} {:?}\n", found.len(), found.modified().ok());
            first_stamp += if name == GENERATION { "" } else { &line };
            stamp += &line;
        }
        let entry = self.entry(&format!("{}-{}", checkpoint.name, short_hash(&whole_path.to_string_lossy())));
        let [file_name, first_name] = [stamp, first_stamp].map(|stamp| format!("{}.gguf", short_hash(&stamp)));
        let tag = file_type.to_string();
        let cached = || entry.model(&tag).filter(|path| path.ends_with(&file_name) || path.ends_with(&first_name));
        if let Some(path) = cached() {
            return Ok(path);
        }
        let _lock = entry.lock()?;
        cached().map_or_else(|| entry.convert(&checkpoint, file_type, &file_name), Ok)
    }
}

/// All that is cached of one model.
pub(super) struct Entry {
    folder: PathBuf,
}

impl Entry {
    /// The model stored under `tag`, if it is whole.
    pub fn model(&self, tag: &str) -> Option<PathBuf> {
        let paths = self.folder.join(tag).read_dir().ok()?.filter_map(|entry| Some(entry.ok()?.path()));
        let first = paths.filter(|path| path.extension().is_some_and(|extension| extension == "gguf")).min()?;
        match Gguf::open(&first) {
            // Fetching again would not help a file that this build cannot read, or cannot map just now.
            Ok(_) | Err(Error::Unsupported(_) | Error::Io { .. }) => Some(first),
            Err(error) => {
                tracing::warn!("the cached model is incomplete, and will be replaced: {error}");
                None
            }
        }
    }

    /// Waits until no other process is writing this entry. The lock lasts as long as the result.
    pub fn lock(&self) -> Result<File> {
        let path = self.folder.join(".lock");
        fs::create_dir_all(&self.folder).map_err(cannot_create(&self.folder))?;
        let file = File::create(&path).map_err(cannot_create(&path))?;
        match file.try_lock() {
            Ok(()) => Ok(()),
            Err(TryLockError::WouldBlock) => {
                tracing::info!("waiting for another process that is filling {}", self.folder.display());
                file.lock()
            }
            Err(TryLockError::Error(error)) => Err(error),
        }
        .map_err(Error::io("lock", &path))?;
        Ok(file)
    }

    /// The folder for `tag`, emptied of an outdated model and of what a killed process left. Needs the lock.
    pub fn empty_folder(&self, tag: &str) -> Result<PathBuf> {
        let folder = self.folder.join(tag);
        remove_folder(&folder)?;
        fs::create_dir_all(&folder).map_err(cannot_create(&folder))?;
        Ok(folder)
    }

    /// Stores `checkpoint` as `file_type`. Needs the lock.
    pub fn convert(&self, checkpoint: &Checkpoint, file_type: FileType, file_name: &str) -> Result<PathBuf> {
        let source = checkpoint.open(&conversions())?;
        let path = self.empty_folder(&file_type.to_string())?.join(file_name);
        tracing::info!("converting {} to {file_type}, once, as {}", checkpoint.label, path.display());
        source.write(&path, file_type)?;
        Ok(path)
    }

    pub fn downloads(&self) -> PathBuf {
        self.folder.join(".downloads")
    }

    /// Needs the lock.
    pub fn remove_downloads(&self) -> Result<()> {
        remove_folder(&self.downloads())
    }
}

fn remove_folder(folder: &Path) -> Result<()> {
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(Error::io("remove", folder)(error)),
        _ => Ok(()),
    }
}

fn cannot_create(path: &Path) -> impl FnOnce(std::io::Error) -> Error {
    let context = format!("cannot create {} (set WIDELANE_CACHE to use another folder)", path.display());
    |source| Error::Io { context, source }
}

fn short_hash(text: &str) -> String {
    format!("{:.16x}", Sha256::digest(text))
}
