//! The folder of downloaded and converted models.
//!
//! ```text
//! models-v1/OWNER--REPO/TYPE/NAME.gguf    from the hub; all the files of a split model
//! models-v1/OWNER--REPO/.default/         the same, for a repository that was given no type and lacks the default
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
use super::catalog::{CachedModel, Keeper, children, file_name};
use crate::checkpoint::{Checkpoint, GENERATION};
use crate::gguf::Gguf;
use crate::gguf::split::ShardName;
use crate::model::families::conversions;
use crate::os::cache_dir;
use crate::{Error, Result};

/// The tag of a model that was chosen for a user who named no type, where the repository lacks the default.
pub(super) const UNTAGGED: &str = ".default";
const MODELS: &str = "models-v1";
const DOWNLOADS: &str = ".downloads";
const LOCK: &str = ".lock";
const SHORT_HASH_DIGITS: usize = 16;

pub(super) struct Cache {
    pub root: PathBuf,
}

impl Cache {
    pub fn from_env() -> Result<Self> {
        let homeless = || Error::BadInput("this user has no cache folder; set WIDELANE_CACHE to one".into());
        Ok(Self { root: cache_dir().ok_or_else(homeless)? })
    }

    pub fn entry(&self, name: &str) -> Entry {
        Entry { folder: self.root.join(MODELS).join(name) }
    }

    /// Every model whose files are all there. None is opened, so this is quick.
    pub fn models(&self) -> Result<Vec<CachedModel>> {
        let mut models = Vec::new();
        for folder in list(&self.root.join(MODELS))? {
            let entry = Entry { folder };
            models.extend(entry.tags()?.iter().filter_map(|tag| entry.describe(tag)));
        }
        Ok(models)
    }

    /// Converts the checkpoint in `folder`, unless that was done since its files last changed.
    pub fn convert_folder(&self, folder: &Path, file_type: FileType) -> Result<PathBuf> {
        let checkpoint = Checkpoint::in_folder(folder)?;
        let whole_path = folder.canonicalize().map_err(Error::io("find", folder))?;
        // Release 0.1.0's stamp leaves out the settings for generation. Its file is good unless they are newer than it.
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
        let modified = |path: &Path| path.metadata().and_then(|found| found.modified()).ok();
        let settings_changed = modified(&folder.join(GENERATION));
        let is_current = |path: &PathBuf| {
            path.ends_with(&file_name) || path.ends_with(&first_name) && modified(path) >= settings_changed
        };
        let cached = || entry.model(&tag).filter(is_current);
        if let Some(path) = cached() {
            return Ok(path);
        }
        let _lock = entry.lock()?;
        cached().map_or_else(|| entry.convert(&checkpoint, file_type, &file_name), Ok)
    }
}

/// All that is cached of one model.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Entry {
    folder: PathBuf,
}

impl Entry {
    pub fn tags(&self) -> Result<Vec<String>> {
        let folders = list(&self.folder)?.into_iter().filter(|path| path.is_dir());
        Ok(folders.map(|path| file_name(&path)).filter(|tag| tag != DOWNLOADS).collect())
    }

    pub fn first_file(&self, tag: &str) -> Option<PathBuf> {
        let paths = children(&self.folder.join(tag)).ok()?;
        paths.into_iter().find(|path| path.extension().is_some_and(|extension| extension == "gguf"))
    }

    fn describe(&self, tag: &str) -> Option<CachedModel> {
        let path = self.first_file(tag)?;
        let (own_name, first_name) = (file_name(&self.folder), file_name(&path));
        let files = ShardName::parse(&first_name).map_or(vec![first_name.clone()], |name| name.all().collect());
        let size = |name: &String| Some(path.with_file_name(name).metadata().ok()?.len());
        let bytes = files.iter().map(size).sum::<Option<u64>>()?;

        let is_hash = |text: &str| text.len() == SHORT_HASH_DIGITS && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        let (base, title) = match own_name.rsplit_once('-') {
            Some((title, hash)) if is_hash(hash) && is_hash(first_name.trim_end_matches(".gguf")) => {
                (own_name.clone(), title)
            }
            // The hub allows no `--` within a name.
            _ => own_name.split_once("--").map(|(owner, title)| (format!("{owner}/{title}"), title))?,
        };
        let name = if tag == UNTAGGED { base } else { format!("{base}:{tag}") };
        let keeper = Keeper::Cache { entry: self.clone(), tag: tag.to_owned(), title: title.to_owned() };
        Some(CachedModel { name, path, bytes, keeper })
    }

    /// The model stored under `tag`, if it is whole.
    pub fn model(&self, tag: &str) -> Option<PathBuf> {
        let first = self.first_file(tag)?;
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
        let path = self.folder.join(LOCK);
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
        let was_removed = file.metadata().map_err(Error::io("lock", &path))?.len() > 0;
        if was_removed { self.lock() } else { Ok(file) }
    }

    /// Deletes the model under `tag`, and with the last model all else.
    pub fn remove(&self, tag: &str) -> Result<()> {
        let lock = self.lock()?;
        remove_folder(&self.folder.join(tag))?;
        self.remove_if_no_model(lock)
    }

    /// Deletes the whole entry, unless it holds a model.
    pub fn remove_if_no_model(&self, lock: File) -> Result<()> {
        if self.tags()?.iter().any(|tag| self.first_file(tag).is_some()) {
            return Ok(());
        }
        remove_folder(&self.folder)?;
        // A process that is waiting for the deleted lock learns from its length that it must make a new one.
        lock.set_len(1).map_err(Error::io("remove", &self.folder))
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
        self.folder.join(DOWNLOADS)
    }

    /// Needs the lock.
    pub fn remove_downloads(&self) -> Result<()> {
        remove_folder(&self.downloads())
    }
}

fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    children(folder).map_err(Error::io("list", folder))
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
    format!("{:.SHORT_HASH_DIGITS$x}", Sha256::digest(text))
}
