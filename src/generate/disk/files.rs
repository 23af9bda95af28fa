//! Reading, writing and evicting the files of a prompt cache.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, ErrorKind, Write};
use std::path::Path;
use std::time::SystemTime;

use sha2::{Digest, Sha256};

use crate::Sequence;
use crate::model::stored::Identity;

const SUFFIX: &str = ".widelane-sequence";
/// What a reader gives once its result is no longer wanted. It says nothing against the file.
pub const GIVEN_UP: ErrorKind = ErrorKind::ConnectionAborted;

/// The stored sequences of every model.
pub fn list(folder: &Path) -> impl Iterator<Item = fs::DirEntry> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_name().to_string_lossy().ends_with(SUFFIX))
}

/// Warns of any failure. A damaged file is removed, so that a sound one can take its name.
pub fn read<T>(path: &Path, parse: impl FnOnce(BufReader<File>) -> io::Result<T>) -> io::Result<T> {
    File::open(path).and_then(|file| parse(BufReader::new(file))).inspect_err(|error| match error.kind() {
        ErrorKind::InvalidData | ErrorKind::UnexpectedEof => {
            tracing::warn!("ignoring {}, which is damaged: {error}", path.display());
            let _ = fs::remove_file(path);
        }
        GIVEN_UP => {}
        _ => tracing::warn!("ignoring {}: {error}", path.display()),
    })
}

/// Puts a file last in the order of eviction. A folder that is read-only is still of use, so this may fail.
pub fn mark_used(path: &Path) {
    let _ = File::options().append(true).open(path).map(|file| file.set_modified(SystemTime::now()));
}

/// Writes under a temporary name, and renames.
pub fn write(folder: &Path, identity: &Identity, sequence: &Sequence) -> io::Result<()> {
    // With this suffix, what a killed process leaves behind is evicted like any other file.
    let mut file = tempfile::Builder::new().prefix("partial-").suffix(SUFFIX).tempfile_in(folder)?;
    let mut buffered = BufWriter::new(&mut file);
    sequence.write(identity, &mut buffered)?;
    buffered.flush()?;
    drop(buffered);
    let digest = Sha256::digest(bytemuck::cast_slice(sequence.tokens()));
    let tokens: String = digest[..8].iter().map(|byte| format!("{byte:02x}")).collect();
    file.persist(folder.join(format!("{}-{tokens}{SUFFIX}", identity.name_prefix())))?;
    Ok(())
}

/// Removes the least recently used files until the folder is within `budget`.
pub fn evict(folder: &Path, budget: u64) {
    let described = |entry: fs::DirEntry| {
        let metadata = entry.metadata().ok()?;
        Some((metadata.modified().ok()?, metadata.len(), entry.path()))
    };
    let mut files: Vec<_> = list(folder).filter_map(described).collect();
    files.sort();
    let mut total = 0;
    for (_, bytes, path) in files.iter().rev() {
        total += bytes;
        if total > budget {
            // Another process may have removed it first.
            let _ = fs::remove_file(path);
        }
    }
}
