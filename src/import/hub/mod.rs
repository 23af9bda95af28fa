//! Models from the Hugging Face hub.

mod agent;
mod choose;
mod client;
mod download;
mod headers;
mod shared_cache;
#[cfg(test)]
mod tests;

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use indicatif::DecimalBytes;

use self::choose::GgufModel;
use self::client::Client;
use self::download::Download;
use self::shared_cache::SharedCache;
use super::FileType;
use super::cache::{Cache, Entry, UNTAGGED};
use super::catalog::{children, file_name};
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
    /// What kind of hash of the contents `id` is, if it is one.
    checksum: Option<Checksum>,
    /// A whole copy in the cache of Hugging Face's own tools.
    local: Option<PathBuf>,
}

impl RepoFile {
    fn base_name(&self) -> &str {
        Path::new(&self.name).file_name().and_then(OsStr::to_str).unwrap_or_default()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Checksum {
    Sha256,
    /// The SHA-1 of `blob SIZE`, a zero byte and the contents.
    GitBlob,
}

/// What a GGUF model is fetched for.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Run,
    /// Its architecture need not be known for this.
    Requantise,
}

fn env_text(name: &str) -> Option<String> {
    env_var(name)?.into_string().ok()
}

pub(super) struct Hub {
    client: Client,
    cache: Cache,
    shared: Option<SharedCache>,
    offline: bool,
}

impl Hub {
    pub fn from_env() -> Result<Self> {
        let endpoint = env_text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let token = env_text("HF_TOKEN").or_else(shared_cache::saved_token);
        let offline =
            env_text("HF_HUB_OFFLINE").is_some_and(|flag| ["1", "on", "yes", "true"].contains(&&*flag.to_lowercase()));
        Ok(Self {
            client: Client::new(&endpoint, token),
            cache: Cache::from_env()?,
            shared: SharedCache::from_env(),
            offline,
        })
    }

    /// The cached GGUF file of `repo`, which is first downloaded or converted if need be.
    pub fn resolve(&self, repo: &str, tag: Option<&str>) -> Result<PathBuf> {
        self.resolve_for(Purpose::Run, repo, tag)
    }

    fn resolve_for(&self, purpose: Purpose, repo: &str, tag: Option<&str>) -> Result<PathBuf> {
        let entry = self.entry(repo);
        if let Some(path) = cached(&entry, tag) {
            return Ok(path);
        }
        // Listing comes first, so that a mistyped name leaves nothing in the cache.
        let files = self.list(repo)?;
        with_lock(&entry, || cached(&entry, tag).map_or_else(|| self.store(purpose, repo, tag, &files, &entry), Ok))
    }

    fn store(
        &self,
        purpose: Purpose,
        repo: &str,
        tag: Option<&str>,
        files: &[RepoFile],
        entry: &Entry,
    ) -> Result<PathBuf> {
        let (models, default_tag) = (choose::gguf_models(files), FileType::default().to_string());
        let wanted = tag.unwrap_or(&default_tag);
        let path = match (choose::by_tag(&models, wanted), choose::nearest(&models)) {
            (Some(model), _) => {
                self.store_gguf(purpose, repo, model, entry, choose::cache_tag(&models, model, wanted))?
            }
            (None, _) if has_checkpoint(files) => {
                let file_type = wanted.parse()?;
                let checkpoint = self.fetch_checkpoint(repo, files, entry)?;
                entry.convert(&checkpoint, file_type, &format!("{}-{file_type}.gguf", checkpoint.name))?
            }
            (None, Some(nearest)) if tag.is_none() => {
                tracing::info!("{repo} has no {wanted} file, so the nearest is used: {}", nearest.stem);
                self.store_gguf(purpose, repo, nearest, entry, UNTAGGED)?
            }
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
            return Source::from_gguf(&self.resolve_for(Purpose::Requantise, repo, most_exact)?)?.write(out, file_type);
        }
        let entry = self.entry(repo);
        with_lock(&entry, || {
            self.fetch_checkpoint(repo, &files, &entry)?.open(&conversions())?.write(out, file_type)?;
            entry.remove_downloads()
        })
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

    fn store_gguf(&self, purpose: Purpose, repo: &str, model: &GgufModel, entry: &Entry, tag: &str) -> Result<PathBuf> {
        let downloads = self.downloads(repo, model.files()?, entry)?;
        if purpose == Purpose::Run
            && let Some(refusal) = headers::refusal(repo, &downloads, &entry.downloads())?
        {
            return refuse(refusal, &downloads);
        }
        announce(repo, &downloads);
        let sources = downloads.iter().map(Download::finish).collect::<Result<Vec<_>>>()?;
        let folder = entry.empty_folder(tag)?;
        let path_of = |download: &Download| folder.join(download.file().base_name());
        for (download, source) in downloads.iter().zip(sources) {
            link_or_copy(&source, &path_of(download))?;
        }
        Ok(Gguf::open(&path_of(&downloads[0]))?.path().to_owned())
    }

    fn fetch_checkpoint(&self, repo: &str, files: &[RepoFile], entry: &Entry) -> Result<Checkpoint> {
        let named =
            |wanted: fn(&str) -> bool| self.downloads(repo, files.iter().filter(|file| wanted(&file.name)), entry);
        let (descriptions, weights) = (named(describes_model)?, named(holds_weights)?);
        let fetch = |download: &Download| Ok((download.file().name.clone(), download.finish()?));
        let name = repo.rsplit('/').next().unwrap_or(repo).to_owned();
        let files = descriptions.iter().map(fetch).collect::<Result<_>>()?;
        let mut checkpoint = Checkpoint { label: repo.to_owned(), name, files };
        if let Err(refusal) = checkpoint.check_supported(&conversions()) {
            return refuse(refusal, &descriptions);
        }
        announce(repo, &weights);
        checkpoint.files.extend(weights.iter().map(fetch).collect::<Result<Vec<_>>>()?);
        Ok(checkpoint)
    }

    /// No request is made yet.
    fn downloads<'a>(
        &'a self,
        repo: &'a str,
        files: impl IntoIterator<Item = &'a RepoFile>,
        entry: &Entry,
    ) -> Result<Vec<Download<'a>>> {
        let folder = entry.downloads();
        fs::create_dir_all(&folder).map_err(Error::io("create", &folder))?;
        Ok(files.into_iter().map(|file| Download::new(&self.client, repo, file, &folder)).collect())
    }
}

fn cached(entry: &Entry, tag: Option<&str>) -> Option<PathBuf> {
    let Some(tag) = tag else { return entry.model(UNTAGGED).or_else(|| entry.model(&FileType::default().to_string())) };
    let has_file_for_it = |stored: &String| {
        let name = entry.first_file(stored).map(|path| file_name(&path)).unwrap_or_default();
        // What was chosen for a user who named no type may be of this one.
        choose::is_named(&name, tag) || stored == UNTAGGED && choose::has_tag(&name, tag)
    };
    entry.model(tag).or_else(|| entry.model(&entry.tags().ok()?.into_iter().find(has_file_for_it)?))
}

/// Does `work` as the only writer of `entry`. An entry that is left with no model and no download is deleted.
fn with_lock<T>(entry: &Entry, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let lock = entry.lock()?;
    let outcome = work();
    if children(&entry.downloads()).is_ok_and(|downloads| downloads.is_empty())
        && let Err(error) = entry.remove_downloads().and_then(|()| entry.remove_if_no_model(lock))
    {
        tracing::warn!("{error}");
    }
    outcome
}

/// Fails with `refusal`, and keeps nothing of the model.
fn refuse<T>(refusal: Error, downloads: &[Download]) -> Result<T> {
    downloads.iter().try_for_each(Download::discard)?;
    Err(refusal)
}

fn has_checkpoint(files: &[RepoFile]) -> bool {
    files.iter().any(|file| file.name == CONFIG) && files.iter().any(|file| holds_weights(&file.name))
}

/// Says how much is about to be downloaded.
fn announce(repo: &str, downloads: &[Download]) {
    let missing = downloads.iter().filter(|download| !download.is_done());
    let bytes = missing.fold(0u64, |sum, download| sum.saturating_add(download.file().size));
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
