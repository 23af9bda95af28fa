//! Finds out from its headers alone whether a GGUF model can be run, before its weights are fetched.
//!
//! The loader itself is asked. It is shown a stand-in for each file, which has the header and the right length, and a
//! hole where the weights would be.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::download::Download;
use crate::gguf::Gguf;
use crate::import::FileType;
use crate::report::MemoryNeed;
use crate::text::Tokenizer;
use crate::{Error, LoadOptions, Result};

/// This holds the header of any part of a split model but the first, which alone has the vocabulary.
const FIRST_BYTES: u64 = 256 << 10;
/// The largest vocabularies take about this much.
const LARGEST_STEP: u64 = 16 << 20;
/// There is nothing to save on files this small. They may be made for tests, and fetched only to be inspected.
const LARGEST_UNCHECKED: u64 = 1 << 20;
/// How the reader says that it needs more of a file to reach the end of the header.
const HEADER_IS_CUT: &str = "cut short within its metadata";

/// Why the model that `downloads` make up cannot be run, if it cannot. The stand-ins are made under `scratch`.
pub(super) fn refusal(repo: &str, downloads: &[Download], scratch: &Path) -> Result<Option<Error>> {
    if downloads.iter().all(|download| download.is_done() || download.file().size <= LARGEST_UNCHECKED) {
        return Ok(None);
    }
    let folder = tempfile::tempdir_in(scratch).map_err(Error::io("write in", scratch))?;
    let stand_ins = downloads.iter().map(|download| stand_in(download, folder.path())).collect::<Result<Vec<_>>>()?;
    let checked = Gguf::open(&stand_ins[0]).and_then(|file| {
        MemoryNeed::of(&file, &LoadOptions::default())?;
        if let Err(error) = Tokenizer::from_metadata(file.metadata()) {
            tracing::warn!("{repo} will take token ids but no text: {error}");
        }
        Ok(())
    });
    let reworded = |message: String| {
        let place = format!("{}{}", folder.path().display(), std::path::MAIN_SEPARATOR);
        // The loader's remedies are for a file on the disk. Nothing is gained by fetching this one again, and the
        // repository may lack the default type, or this may be it.
        let futile = [
            "; download it again".to_owned(),
            "; download or convert it again".to_owned(),
            format!(", such as {}", FileType::default()),
        ];
        futile.iter().fold(message.replace(&place, &format!("{repo}/")), |message, advice| message.replace(advice, ""))
    };
    Ok(match checked {
        Ok(()) => None,
        Err(Error::Unsupported(message)) => Some(Error::Unsupported(reworded(message))),
        Err(Error::BadModel(message)) => Some(Error::BadModel(reworded(message))),
        Err(error) => {
            tracing::warn!("cannot tell before the download whether {repo} will run: {error}");
            None
        }
    })
}

fn stand_in(download: &Download, folder: &Path) -> Result<PathBuf> {
    let (size, path) = (download.file().size, folder.join(download.file().base_name()));
    let mut bytes = FIRST_BYTES;
    loop {
        let copy = copy_start(&download.start(bytes)?, bytes, &path).map_err(Error::io("write", &path))?;
        // The reader's own limit on the size of a header ends this loop.
        let is_cut = matches!(Gguf::open(&path), Err(Error::BadModel(message)) if message.contains(HEADER_IS_CUT));
        if !is_cut || bytes >= size {
            copy.set_len(size).map_err(Error::io("write", &path))?;
            return Ok(path);
        }
        bytes += LARGEST_STEP.min(3 * bytes);
    }
}

fn copy_start(source: &Path, bytes: u64, target: &Path) -> io::Result<File> {
    let mut copy = File::create(target)?;
    io::copy(&mut File::open(source)?.take(bytes), &mut copy)?;
    Ok(copy)
}
