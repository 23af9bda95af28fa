//! The models that ollama has pulled, which are read where they lie and never written.
//!
//! ```text
//! manifests/HOST/OWNER/MODEL/TAG    JSON that lists the model's layers, each with a media type and a digest
//! blobs/sha256-HEX                  one layer; the model's own is a GGUF file
//! ```

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::catalog::{CachedModel, Keeper, children, file_name};
use crate::os::env_var;

/// What ollama's names leave out, in this order.
const IMPLIED_PREFIXES: [&str; 2] = ["registry.ollama.ai/", "library/"];
/// Where ollama keeps models when it runs as a service: from its own installer, a distribution's package, or a snap.
const SERVICE_FOLDERS: [&str; 4] = [
    "/usr/share/ollama/.ollama/models",
    "/var/lib/ollama/.ollama/models",
    "/var/lib/ollama",
    "/var/snap/ollama/common/models",
];
const MEDIA_TYPE_PREFIX: &str = "application/vnd.ollama.image.";

#[derive(Deserialize)]
struct Manifest {
    layers: Option<Vec<Layer>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Layer {
    media_type: String,
    digest: String,
}

/// `OLLAMA_MODELS` takes the place of the usual folders, as it does for ollama.
pub(super) fn folders() -> Vec<PathBuf> {
    if let Some(folder) = env_var("OLLAMA_MODELS") {
        return vec![folder.into()];
    }
    let own = dirs::home_dir().map(|home| home.join(".ollama").join("models"));
    own.into_iter().chain(SERVICE_FOLDERS.map(PathBuf::from)).collect()
}

/// Every model in `folder` by its name, or why it cannot be run.
pub(super) fn pulled(folder: &Path) -> Vec<(String, Result<CachedModel, String>)> {
    let mut manifests = vec![(String::new(), folder.join("manifests"))];
    for separator in ["", "/", "/", ":"] {
        let step_down = |(name, path): (String, PathBuf)| {
            // A folder that is absent, or is another user's, holds nothing that could be run.
            let inside = children(&path).unwrap_or_default().into_iter();
            inside.map(move |child| (format!("{name}{separator}{}", file_name(&child)), child))
        };
        manifests = manifests.into_iter().flat_map(step_down).collect();
    }
    let read = |(full_name, manifest): (String, PathBuf)| {
        let name = shortened(&full_name).to_owned();
        (name.clone(), read_model(name, &manifest, &folder.join("blobs")))
    };
    manifests.into_iter().map(read).collect()
}

/// The name as `ollama list` shows it.
pub(super) fn shortened(name: &str) -> &str {
    let [host, owner] = IMPLIED_PREFIXES;
    name.strip_prefix(host).map_or(name, |rest| rest.strip_prefix(owner).unwrap_or(rest))
}

fn read_model(name: String, manifest: &Path, blobs: &Path) -> Result<CachedModel, String> {
    let unreadable = |error: &dyn std::fmt::Display| format!("{} cannot be read: {error}", manifest.display());
    let json = std::fs::read(manifest).map_err(|error| unreadable(&error))?;
    let layers = serde_json::from_slice::<Manifest>(&json).map_err(|error| unreadable(&error))?.layers;
    let of_kind = |kind: &str| -> Vec<&Layer> {
        layers.iter().flatten().filter(|layer| layer.media_type.strip_prefix(MEDIA_TYPE_PREFIX) == Some(kind)).collect()
    };
    let [weights] = of_kind("model")[..] else {
        return Err("its weights are not one GGUF file on this machine".into());
    };
    if !of_kind("adapter").is_empty() {
        return Err("it has a LoRA adapter, which widelane cannot apply".into());
    }
    let hash = weights.digest.strip_prefix("sha256:").filter(|hash| hash.bytes().all(|byte| byte.is_ascii_hexdigit()));
    let path = blobs.join(format!("sha256-{}", hash.ok_or_else(|| unreadable(&"its digest is not a SHA-256"))?));
    let bytes = path.metadata().map_err(|error| format!("{} cannot be read: {error}", path.display()))?.len();

    let settings = [("system", "system message"), ("messages", "opening messages"), ("params", "parameters")];
    let unused = settings.into_iter().filter(|(kind, _)| !of_kind(kind).is_empty()).map(|(_, words)| words);
    Ok(CachedModel { name, path, bytes, keeper: Keeper::Ollama { unused_settings: unused.collect() } })
}
