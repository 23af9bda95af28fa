//! Models from the Hugging Face hub.

mod choose;
mod client;
mod shared_cache;
#[cfg(test)]
mod tests;

use std::fs;
use std::path::{Path, PathBuf};

use indicatif::DecimalBytes;

use self::client::Client;
use self::shared_cache::SharedCache;
use super::cache::{Cache, Entry, UNTAGGED};
use super::{FileType, progress_bar};
use crate::checkpoint::{CONFIG, Checkpoint, Source, describes_model, holds_weights};
use crate::gguf::Gguf;
use crate::model::families::conversions;
use crate::os::env_var;
use crate::{Error, Result};

/// A file in a repository.
#[derive(Clone)]
struct RepoFile {
    /// The path within the repository, with `/` between folders.
    name: String,
    size: u64,
    /// Hexadecimal: the SHA-256 of a large file, or Git's name for a small one. Empty if the hub was not asked.
    id: String,
    /// A whole copy in the cache of Hugging Face's own tools.
    local: Option<PathBuf>,
}

pub(super) struct Hub {
    client: Client,
    cache: Cache,
    shared: Option<SharedCache>,
    offline: bool,
}

impl Hub {
    pub fn from_env() -> Result<Self> {
        let text = |name| env_var(name).and_then(|value| value.into_string().ok());
        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let token = text("HF_TOKEN").or_else(shared_cache::saved_token);
        let offline =
            text("HF_HUB_OFFLINE").is_some_and(|flag| ["1", "on", "yes", "true"].contains(&&*flag.to_lowercase()));
        Ok(Self {
            client: Client::new(&endpoint, token),
            cache: Cache::from_env()?,
            shared: SharedCache::from_env(),
            offline,
        })
    }

    /// The cached GGUF file of `repo`, which is first downloaded or converted if need be.
    pub fn resolve(&self, repo: &str, tag: Option<&str>) -> Result<PathBuf> {
        let entry = self.entry(repo);
        let default_tag = FileType::default().to_string();
        let wanted = tag.unwrap_or(&default_tag);
        let cached = || entry.model(wanted).or_else(|| tag.is_none().then(|| entry.model(UNTAGGED))?);
        if let Some(path) = cached() {
            return Ok(path);
        }
        // Listing comes first, so that a mistyped name leaves nothing in the cache.
        let files = self.list(repo)?;
        let _lock = entry.lock()?;
        if let Some(path) = cached() {
            return Ok(path);
        }

        let models = choose::gguf_models(&files);
        let path = match (choose::by_tag(&models, wanted), &models[..]) {
            (Some(model), _) => self.store_gguf(repo, &model.files()?, &entry, wanted)?,
            (None, _) if has_checkpoint(&files) => {
                let file_type = wanted.parse()?;
                let checkpoint = self.fetch_checkpoint(repo, &files, &entry)?;
                entry.convert(&checkpoint, file_type, &format!("{}-{file_type}.gguf", checkpoint.name))?
            }
            (None, [only]) if tag.is_none() => self.store_gguf(repo, &only.files()?, &entry, UNTAGGED)?,
            (None, _) => return Err(choose::no_match(repo, wanted, &models)),
        };
        entry.remove_downloads()?;
        Ok(path)
    }

    /// Writes the original weights of `repo` to `out` as `file_type`.
    pub fn quantize(&self, repo: &str, out: &Path, file_type: FileType) -> Result<()> {
        let files = self.list(repo)?;
        if !has_checkpoint(&files) {
            let models = choose::gguf_models(&files);
            let most_exact =
                ["F32", "BF16", "F16", "FP16", "Q8_0"].into_iter().find(|tag| choose::by_tag(&models, tag).is_some());
            return Source::from_gguf(&self.resolve(repo, most_exact)?)?.write(out, file_type);
        }
        let entry = self.entry(repo);
        let _lock = entry.lock()?;
        self.fetch_checkpoint(repo, &files, &entry)?.open(&conversions())?.write(out, file_type)?;
        entry.remove_downloads()
    }

    /// The hub ignores case in names.
    fn entry(&self, repo: &str) -> Entry {
        self.cache.entry(&repo.to_lowercase().replace('/', "--"))
    }

    fn list(&self, repo: &str) -> Result<Vec<RepoFile>> {
        let listing = if self.offline {
            Err(Error::Download(format!("{repo} is not in the cache, and HF_HUB_OFFLINE forbids a download")))
        } else {
            self.client.list(repo)
        };
        let Some(shared) = &self.shared else { return listing };
        match listing {
            Ok(files) => {
                Ok(files.into_iter().map(|file| RepoFile { local: shared.blob(repo, &file), ..file }).collect())
            }
            Err(error) => {
                let files = shared.snapshot(repo);
                if !has_checkpoint(&files) && choose::gguf_models(&files).is_empty() {
                    return Err(error);
                }
                tracing::warn!(
                    "the hub is not available, so only the files of {repo} in the Hugging Face cache are used"
                );
                Ok(files)
            }
        }
    }

    fn store_gguf(&self, repo: &str, files: &[&RepoFile], entry: &Entry, tag: &str) -> Result<PathBuf> {
        announce(repo, files, entry);
        let sources = self.fetch(repo, files, entry)?;
        let folder = entry.empty_folder(tag)?;
        let mut paths = Vec::new();
        for (file, source) in files.iter().zip(sources) {
            let path = folder.join(Path::new(&file.name).file_name().unwrap_or_default());
            link_or_copy(&source, &path)?;
            paths.push(path);
        }
        Ok(Gguf::open(&paths[0])?.path().to_owned())
    }

    fn fetch_checkpoint(&self, repo: &str, files: &[RepoFile], entry: &Entry) -> Result<Checkpoint> {
        let named = |wanted: fn(&str) -> bool| Vec::from_iter(files.iter().filter(|file| wanted(&file.name)));
        let (descriptions, weights) = (named(describes_model), named(holds_weights));
        announce(repo, &[&descriptions[..], &weights].concat(), entry);
        let fetch = |files: &[&RepoFile]| -> Result<Vec<_>> {
            Ok(files.iter().map(|file| file.name.clone()).zip(self.fetch(repo, files, entry)?).collect())
        };
        let name = repo.rsplit('/').next().unwrap_or(repo).to_owned();
        let mut checkpoint =
            Checkpoint { label: repo.to_owned(), name, files: fetch(&descriptions)?.into_iter().collect() };
        checkpoint.check_supported(&conversions())?;
        checkpoint.files.extend(fetch(&weights)?);
        Ok(checkpoint)
    }

    /// The path of a whole copy of each file.
    fn fetch(&self, repo: &str, files: &[&RepoFile], entry: &Entry) -> Result<Vec<PathBuf>> {
        let folder = entry.downloads();
        fs::create_dir_all(&folder).map_err(Error::io("create", &folder))?;
        let fetch_one = |file: &&RepoFile| {
            let path = file.local.clone().unwrap_or_else(|| folder.join(&file.id));
            if !path.exists() {
                self.client.download(repo, file, &path, &progress_bar(file.name.clone(), file.size))?;
            }
            Ok(path)
        };
        files.iter().map(fetch_one).collect()
    }
}

fn has_checkpoint(files: &[RepoFile]) -> bool {
    files.iter().any(|file| file.name == CONFIG) && files.iter().any(|file| holds_weights(&file.name))
}

/// Says how much is about to be downloaded.
fn announce(repo: &str, files: &[&RepoFile], entry: &Entry) {
    let missing = |file: &&&RepoFile| file.local.is_none() && !entry.downloads().join(&file.id).exists();
    let bytes = files.iter().filter(missing).fold(0u64, |sum, file| sum.saturating_add(file.size));
    if bytes > 0 {
        tracing::info!("downloading {} of {repo}", DecimalBytes(bytes));
    }
}

/// Gives the file `source` the second name `target`, whole or not at all, with no copy where the file system allows.
fn link_or_copy(source: &Path, target: &Path) -> Result<()> {
    let source = source.canonicalize().map_err(Error::io("find", source))?;
    let copy = |_| {
        tracing::info!("copying {}, which cannot be linked into the cache", source.display());
        let partial = target.with_extension("partial");
        fs::copy(&source, &partial).and_then(|_| fs::rename(&partial, target))
    };
    fs::hard_link(&source, target).or_else(copy).map_err(Error::io("write", target))
}
