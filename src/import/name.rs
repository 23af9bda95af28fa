//! Tells a path from the name of a model on the hub.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::gguf::split::ShardName;
use crate::{Error, Result};

const HUB_HOSTS: [&str; 3] = ["hf.co", "huggingface.co", "www.huggingface.co"];

/// What a user's model argument stands for. The optional tag is the text after a colon, in upper case.
#[derive(Debug, PartialEq)]
pub(super) enum ModelName {
    File(PathBuf),
    Folder(PathBuf, Option<String>),
    Hub(String, Option<String>),
    /// It can only be the name of a model that is already on this machine.
    Other,
}

impl ModelName {
    /// What exists on the disk wins. Only a well-formed `owner/repo` that names no model file goes to the hub.
    pub fn parse(model: &str) -> Result<Self> {
        let path = Path::new(model);
        match path.metadata() {
            Ok(found) if found.is_dir() => return Ok(Self::Folder(path.into(), None)),
            Ok(_) => return Ok(Self::File(path.into())),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => return Err(Error::io("open", path)(error)),
            Err(_) => {}
        }
        let (name, tag) = match model.rsplit_once(':') {
            Some((name, tag)) if is_word(tag) => (name, Some(tag)),
            _ => (model, None),
        };
        if Path::new(name).is_dir() {
            return Ok(Self::Folder(name.into(), tag.map(str::to_ascii_uppercase)));
        }
        let on_hub = without_hub_host(name);
        let has_host = on_hub != name;
        let names_file = [".gguf", ".safetensors", ".bin"].iter().any(|end| name.to_ascii_lowercase().ends_with(end));
        let parts: Vec<&str> = on_hub.trim_end_matches('/').split('/').collect();
        let (owner, repo, tag) = match parts[..] {
            [owner, repo] if has_host || !names_file => (owner, repo, tag),
            [owner, repo, "tree", "main"] if has_host => (owner, repo, tag),
            [owner, repo, "blob" | "resolve", "main", .., file] if has_host => {
                (owner, repo, Some(file.trim_end_matches("?download=true")))
            }
            _ => return Ok(Self::Other),
        };
        if ![owner, repo].into_iter().chain(tag).all(is_word) {
            return Ok(Self::Other);
        }
        // ollama's users write `latest` for no tag, or a file's whole name.
        let tag = tag.filter(|tag| !tag.eq_ignore_ascii_case("latest"));
        let tag = tag.map(|tag| ShardName::parse(tag).map_or(tag.trim_end_matches(".gguf"), |shard| shard.stem));
        Ok(Self::Hub(format!("{owner}/{repo}"), tag.map(str::to_ascii_uppercase)))
    }
}

/// `name` without the address with which the hub's pages, and their commands for ollama, begin it.
pub(super) fn without_hub_host(name: &str) -> &str {
    let address = name.strip_prefix("https://").or_else(|| name.strip_prefix("http://")).unwrap_or(name);
    match address.split_once('/') {
        Some((host, rest)) if HUB_HOSTS.iter().any(|known| host.eq_ignore_ascii_case(known)) => rest,
        _ => name,
    }
}

/// Whether the hub allows `text` as one part of a name. Such a word is also safe as one part of a path or a URL.
fn is_word(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
        && text.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
}
