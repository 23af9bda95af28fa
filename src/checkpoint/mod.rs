//! Reads a model as the transformers library saves it: safetensors weights, `config.json` and a tokenizer.
//!
//! It knows no family. Each gives a [`Conversion`], made of the parts that are offered here.

mod config;
mod delta;
mod experts;
mod generation;
mod layout;
mod mamba;
mod model_keys;
mod mxfp4;
mod pooling;
mod rope;
mod source;
mod vocabulary;
mod weights;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

pub use self::config::{CONFIG, Config, Fields, Size};
pub use self::delta::DeltaSizes;
pub use self::experts::{ExpertSizes, RoutingRule};
pub use self::generation::GENERATION;
pub use self::layout::Layout;
pub use self::mamba::MambaSizes;
pub use self::model_keys::ModelKeys;
pub use self::source::{Source, SourceTensor};
use self::weights::Weights;
pub use self::weights::{View, holds_weights};
use crate::{Error, Result};

/// The largest JSON text that is read. The largest tokenizers take about 35 MB.
const MAX_TEXT_BYTES: u64 = 128 << 20;

/// How one kind of checkpoint becomes a GGUF file.
pub struct Conversion {
    /// What `config.json` calls it.
    pub model_type: &'static str,
    /// What GGUF calls it.
    pub architecture: &'static str,
    /// Gives the fields of `config.json` their usual names and the family's defaults, and removes those that would be
    /// refused but that the family handles.
    pub adapt: fn(&mut Fields),
    /// Refuses what would change the model's results and has no key in GGUF.
    pub keys: fn(&Config) -> Result<ModelKeys>,
    /// Takes every tensor.
    pub tensors: fn(&mut Layout<'_>) -> Result<()>,
}

impl Conversion {
    /// One whose `config.json` needs no adapting.
    pub const fn new(
        model_type: &'static str,
        architecture: &'static str,
        keys: fn(&Config) -> Result<ModelKeys>,
        tensors: fn(&mut Layout<'_>) -> Result<()>,
    ) -> Self {
        Self { model_type, architecture, adapt: |_| (), keys, tensors }
    }
}

/// The files of a checkpoint, which need not lie in one folder.
pub struct Checkpoint {
    /// What the user called it.
    pub label: String,
    /// The value for `general.name`.
    pub name: String,
    /// Where each file is, by its name in the checkpoint.
    pub files: BTreeMap<String, PathBuf>,
}

/// Whether a conversion reads the file `name` for anything but weights.
pub fn describes_model(name: &str) -> bool {
    [CONFIG, GENERATION, weights::INDEX].contains(&name)
        || vocabulary::FILES.contains(&name)
        || pooling::FILES.contains(&name)
}

impl Checkpoint {
    pub fn in_folder(folder: &Path) -> Result<Self> {
        let mut files = BTreeMap::new();
        for entry in folder.read_dir().map_err(Error::io("list", folder))? {
            let path = entry.map_err(Error::io("list", folder))?.path();
            let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            if describes_model(&name) || holds_weights(&name) {
                files.insert(name, path);
            }
        }
        let within_folders = pooling::FILES.map(|name| (name.to_owned(), folder.join(name)));
        files.extend(within_folders.into_iter().filter(|(_, path)| path.is_file()));
        if !files.keys().any(|name| holds_weights(name)) {
            return Err(Error::BadInput(format!(
                "the folder {} has no safetensors weights; give a GGUF file by its own path",
                folder.display()
            )));
        }
        let whole_path = folder.canonicalize().map_err(Error::io("find", folder))?;
        let name = whole_path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Ok(Self { label: folder.display().to_string(), name, files })
    }

    /// Checks all that can be checked without the weights, so that none are downloaded for nothing.
    pub fn check_supported(&self, known: &[&Conversion]) -> Result<()> {
        let (conversion, config) = Config::read(self, known)?;
        (conversion.keys)(&config)?;
        pooling::read(self)?;
        vocabulary::check_supported(self)
    }

    pub fn open(&self, known: &[&Conversion]) -> Result<Source> {
        let (conversion, config) = Config::read(self, known)?;
        let (mut keys, pooling) = ((conversion.keys)(&config)?, pooling::read(self)?);
        pooling.into_iter().for_each(|pooling| keys.set_size("pooling_type", pooling));
        if let Some(window) = keys.context_cut_to {
            tracing::warn!("{} attends to a sliding window, so its context is cut to {window} tokens", self.label);
        }
        let mut metadata = keys.into_metadata(conversion.architecture);
        metadata.insert("general.name", self.name.as_str());
        // The shapes bound the sizes in the configuration, so they are checked before anything is allocated.
        let mut layout = Layout::new(&config, Weights::open(self)?);
        layout.writes_text = pooling.is_none();
        (conversion.tensors)(&mut layout)?;
        let tensors = layout.finish()?;
        vocabulary::write_keys(self, &config, &mut metadata)?;
        generation::write_keys(self, &config, &mut metadata)?;
        Ok(Source { metadata, tensors })
    }

    fn path(&self, name: &str) -> Result<&Path> {
        let missing = || Error::BadModel(format!("{} has no {name}, which the conversion needs", self.label));
        self.files.get(name).map(PathBuf::as_path).ok_or_else(missing)
    }

    fn text(&self, name: &str) -> Result<String> {
        let path = self.path(name)?;
        if path.metadata().map_err(Error::io("read", path))?.len() > MAX_TEXT_BYTES {
            return Err(self.damaged(name, format!("it is past the limit of {} MiB", MAX_TEXT_BYTES >> 20)));
        }
        let text = std::fs::read_to_string(path).map_err(Error::io("read", path))?;
        if text.starts_with(LFS_POINTER) {
            return Err(self.damaged(name, LFS_REMEDY));
        }
        Ok(text.trim_start_matches('\u{feff}').to_owned())
    }

    fn json<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        serde_json::from_str(&self.text(name)?).map_err(|error| self.damaged(name, error))
    }

    fn optional_json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.files.contains_key(name).then(|| self.json(name)).transpose()
    }

    fn damaged(&self, name: &str, cause: impl std::fmt::Display) -> Error {
        damaged(&self.label, name, cause)
    }
}

fn damaged(label: &str, name: &str, cause: impl std::fmt::Display) -> Error {
    Error::BadModel(format!("cannot use {name} of {label}: {cause}"))
}

const LFS_POINTER: &str = "version https://git-lfs";
const LFS_REMEDY: &str = "it is a Git LFS pointer, not the file itself; run `git lfs pull`";

pub fn unsupported(what: impl std::fmt::Display) -> Error {
    Error::Unsupported(format!("cannot convert {what}; use a GGUF version of the model"))
}
