//! The names that a request may give, and their files. A name is only ever looked up among the cached models, so a
//! request can neither open another file nor start a download.

use std::path::{Path, PathBuf};

use axum::http::StatusCode;

use crate::import;
use crate::server::clock::unix_seconds;
use crate::server::error::{ApiError, ApiResult};

#[derive(Clone)]
pub struct Entry {
    pub name: String,
    pub path: PathBuf,
}

impl Entry {
    /// When its file was written, in Unix seconds.
    pub fn modified(&self) -> u64 {
        self.path.metadata().and_then(|file| file.modified()).map_or(0, unix_seconds)
    }
}

/// The name of a model that has no other.
fn file_name(path: &Path) -> String {
    path.file_stem().unwrap_or_default().to_string_lossy().into_owned()
}

/// The name of a server's only model: its file's, unless that is a hash, as with ollama's and with converted folders.
pub fn default_name(path: &Path) -> String {
    let stem = file_name(path);
    let is_hash = stem.trim_start_matches("sha256-").bytes().all(|byte| byte.is_ascii_hexdigit());
    let listed = || crate::import::cached_models().ok()?.into_iter().find(|model| model.path == path);
    is_hash.then(listed).flatten().map_or(stem, |model| model.name)
}

/// Each look-up reads the cache again, so a model that is pulled meanwhile is served at once.
pub struct Catalogue {
    /// The file for requests that name no model. It need not be in the cache.
    pub default: Option<PathBuf>,
}

impl Catalogue {
    /// The default comes first.
    pub fn list(&self) -> ApiResult<Vec<Entry>> {
        let cached = import::cached_models()?.into_iter();
        let mut entries: Vec<_> = cached.map(|model| Entry { name: model.name, path: model.path }).collect();
        if let Some(path) = &self.default {
            let cached = entries.iter().position(|entry| entry.path == *path).map(|index| entries.remove(index));
            entries.insert(0, cached.unwrap_or_else(|| Entry { name: file_name(path), path: path.clone() }));
        }
        Ok(entries)
    }

    /// An empty name is none.
    pub fn find(&self, name: &str) -> ApiResult<Entry> {
        let mut entries = self.list()?;
        if name.is_empty() {
            if self.default.is_none() && entries.len() != 1 {
                let problem = "name one of those at /v1/models, or start the server with a default, by -m";
                return Err(ApiError::field("model", problem).because("is missing"));
            }
            return Ok(entries.swap_remove(0));
        }
        // ollama's clients add the tag to a name that has none.
        let is_named = |entry: &&Entry| entry.name == name || Some(&*entry.name) == name.strip_suffix(":latest");
        if let Some(entry) = entries.iter().find(is_named) {
            return Ok(entry.clone());
        }
        let path = import::find_cached(name)?;
        entries.into_iter().find(|entry| Some(&entry.path) == path.as_ref()).ok_or_else(|| {
            let message =
                format!("model '{name}' not found; /v1/models lists the cached ones, and `widelane pull` adds one");
            ApiError::new(StatusCode::NOT_FOUND, message)
                .with_code("model_not_found")
                .with_reason("there is no such model")
        })
    }
}
