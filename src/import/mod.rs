//! Finds a model by path or by name, and converts models to GGUF.

mod cache;
mod catalog;
mod convert;
mod file_type;
mod hub;
mod name;
mod ollama;

use std::path::{Path, PathBuf};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use self::cache::Cache;
pub use self::catalog::CachedModel;
use self::catalog::{Catalog, Likeness};
pub use self::file_type::FileType;
use self::hub::Hub;
use self::name::ModelName;
use crate::checkpoint::{Checkpoint, Source};
use crate::model::families::conversions;
pub use crate::os::cache_dir;
use crate::{Error, Result};

/// The model that is used when none is named.
pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_K_M";

/// The path of a GGUF file for `model`, which is a file, a safetensors `folder[:TYPE]`, or `owner/repo[:TYPE]` on the
/// Hugging Face hub. The last two are downloaded or converted into [`cache_dir`] once, and then need no network.
/// It may also be anything that [`find_cached`] takes.
pub fn resolve(model: &str) -> Result<PathBuf> {
    match ModelName::parse(model)? {
        ModelName::File(path) => Ok(path),
        ModelName::Folder(folder, tag) => {
            let file_type = tag.as_deref().map_or(Ok(FileType::default()), str::parse)?;
            Cache::from_env()?.convert_folder(&folder, file_type)
        }
        ModelName::Hub(repo, tag) => match pulled_by_ollama(model)? {
            Some(path) => Ok(path),
            None => Hub::from_env()?.resolve(&repo, tag.as_deref()),
        },
        ModelName::Other => find_cached(model)?.ok_or_else(|| {
            Error::BadInput(format!(
                "there is no file or folder `{model}`; give a GGUF file, a safetensors folder, owner/repo[:TYPE] on \
                 the Hugging Face hub, or a name from `widelane list`"
            ))
        }),
    }
}

/// ollama's names may have an owner too, and then win over the hub's.
fn pulled_by_ollama(name: &str) -> Result<Option<PathBuf>> {
    let catalog = Catalog::from_env()?;
    let found = catalog.find(name, Likeness::Implied)?;
    Ok(found.filter(|model| model.belongs_to_ollama()).map(CachedModel::use_path))
}

/// The models in [`cache_dir`], and then those that ollama has pulled, each in order of name. No file is opened.
pub fn cached_models() -> Result<Vec<CachedModel>> {
    Ok(Catalog::from_env()?.models)
}

/// The file of one of the [`cached_models`]. Nothing is downloaded or converted, and `name` is never taken as a path.
///
/// Case does not matter, and the name may lack its owner, its tag, or all from one of its hyphens on. Of several types
/// of one model the default wins; any other name that could be several models is an error.
pub fn find_cached(name: &str) -> Result<Option<PathBuf>> {
    Ok(Catalog::from_env()?.find(name, Likeness::Start)?.map(CachedModel::use_path))
}

/// Deletes one of the [`cached_models`], and returns what it was. The name may lack its owner or its tag, if it can
/// still be only one model. ollama's models are refused.
pub fn remove_cached(name: &str) -> Result<CachedModel> {
    Catalog::from_env()?.remove(name)
}

/// Writes `source` to `out` as a GGUF file of `file_type`, whole or not at all.
///
/// `source` is named as for [`resolve`]. With no `:TYPE`, a folder or a repository gives its original weights.
/// Memory use does not grow with the number of weights, and the same source gives the same bytes on every machine.
pub fn quantize(source: &str, out: &Path, file_type: FileType) -> Result<()> {
    match ModelName::parse(source)? {
        ModelName::Folder(folder, None) => Checkpoint::in_folder(&folder)?.open(&conversions())?.write(out, file_type),
        ModelName::Hub(repo, None) => match pulled_by_ollama(source)? {
            Some(path) => Source::from_gguf(&path)?.write(out, file_type),
            None => Hub::from_env()?.quantize(&repo, out, file_type),
        },
        _ => Source::from_gguf(&resolve(source)?)?.write(out, file_type),
    }
}

/// A bar of bytes on standard error, if that is a terminal. It is cleared when it is dropped.
fn progress_bar(label: String, total_bytes: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes}, {eta} left");
    let bar = ProgressBar::new(total_bytes).with_style(style.expect("the template is valid"));
    bar.with_message(label).with_finish(ProgressFinish::AndClear)
}
