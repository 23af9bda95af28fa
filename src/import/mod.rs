//! Finds a model by path or by name, and converts models to GGUF.

mod cache;
mod convert;
mod file_type;
mod hub;
mod name;

use std::path::{Path, PathBuf};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use self::cache::Cache;
pub use self::file_type::FileType;
use self::hub::Hub;
use self::name::ModelName;
use crate::Result;
use crate::checkpoint::{Checkpoint, Source};
use crate::model::families::conversions;
pub use crate::os::cache_dir;

/// The model that is used when none is named.
pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_K_M";

/// The path of a GGUF file for `model`, which is a file, a safetensors `folder[:TYPE]`, or `owner/repo[:TYPE]` on the
/// Hugging Face hub. The last two are downloaded or converted into [`cache_dir`] once, and then need no network.
pub fn resolve(model: &str) -> Result<PathBuf> {
    match ModelName::parse(model)? {
        ModelName::File(path) => Ok(path),
        ModelName::Folder(folder, tag) => {
            let file_type = tag.as_deref().map_or(Ok(FileType::default()), str::parse)?;
            Cache::from_env()?.convert_folder(&folder, file_type)
        }
        ModelName::Hub(repo, tag) => Hub::from_env()?.resolve(&repo, tag.as_deref()),
    }
}

/// Writes `source` to `out` as a GGUF file of `file_type`, whole or not at all.
///
/// `source` is named as for [`resolve`]. With no `:TYPE`, a folder or a repository gives its original weights.
/// Memory use does not grow with the number of weights, and the same source gives the same bytes on every machine.
pub fn quantize(source: &str, out: &Path, file_type: FileType) -> Result<()> {
    match ModelName::parse(source)? {
        ModelName::Folder(folder, None) => Checkpoint::in_folder(&folder)?.open(&conversions())?.write(out, file_type),
        ModelName::Hub(repo, None) => Hub::from_env()?.quantize(&repo, out, file_type),
        _ => Source::from_gguf(&resolve(source)?)?.write(out, file_type),
    }
}

/// A bar of bytes on standard error, if that is a terminal. It is cleared when it is dropped.
fn progress_bar(label: String, total_bytes: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes}, {eta} left");
    let bar = ProgressBar::new(total_bytes).with_style(style.expect("the template is valid"));
    bar.with_message(label).with_finish(ProgressFinish::AndClear)
}
