//! The cache of Hugging Face's own tools, which is read and never written.
//!
//! Under `models--OWNER--REPO`, `blobs/ID` holds each whole file, `refs/main` names a commit, and `snapshots/COMMIT`
//! has that commit's downloaded files under their own names.

use std::fs;
use std::path::{Path, PathBuf};

use super::RepoFile;
use crate::os::env_var;

pub(super) struct SharedCache {
    pub root: PathBuf,
}

fn home() -> Option<PathBuf> {
    let caches = || env_var("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(dirs::home_dir()?.join(".cache")));
    env_var("HF_HOME").map(PathBuf::from).or_else(|| Some(caches()?.join("huggingface")))
}

/// The token that `hf auth login` saved.
pub(super) fn saved_token() -> Option<String> {
    fs::read_to_string(home()?.join("token")).ok()
}

impl SharedCache {
    pub fn from_env() -> Option<Self> {
        let root = env_var("HF_HUB_CACHE").map(PathBuf::from).or_else(|| Some(home()?.join("hub")))?;
        Some(Self { root })
    }

    /// Case does not matter to the hub, but a folder has that of whoever made it.
    fn folder(&self, repo: &str) -> PathBuf {
        let name = format!("models--{}", repo.replace('/', "--"));
        let exact = self.root.join(&name);
        if exact.exists() {
            return exact;
        }
        let mut entries = self.root.read_dir().into_iter().flatten().flatten();
        entries.find(|entry| entry.file_name().eq_ignore_ascii_case(&name)).map_or(exact, |entry| entry.path())
    }

    /// A whole copy of `file`.
    pub fn blob(&self, repo: &str, file: &RepoFile) -> Option<PathBuf> {
        let path = self.folder(repo).join("blobs").join(&file.id);
        path.metadata().is_ok_and(|found| found.len() == file.size).then_some(path)
    }

    /// The files of `repo` that are here.
    pub fn snapshot(&self, repo: &str) -> Vec<RepoFile> {
        let (folder, mut files) = (self.folder(repo), Vec::new());
        if let Ok(commit) = fs::read_to_string(folder.join("refs/main")) {
            add_files(&folder.join("snapshots").join(commit.trim()), "", &mut files);
        }
        files
    }
}

fn add_files(folder: &Path, prefix: &str, files: &mut Vec<RepoFile>) {
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let (path, name) = (entry.path(), format!("{prefix}{}", entry.file_name().to_string_lossy()));
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            add_files(&path, &format!("{name}/"), files);
        } else if let Ok(found) = path.metadata() {
            files.push(RepoFile { name, size: found.len(), id: String::new(), checksum: None, local: Some(path) });
        }
    }
}
