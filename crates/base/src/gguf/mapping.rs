//! One open file and its read-only memory map.

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use memmap2::Mmap;

use crate::{Error, Result, os};

#[derive(Debug)]
pub(super) enum Mapping {
    File {
        path: PathBuf,
        file: File,
        map: Mmap,
    },
    /// Data that was worked out at load. The words keep it as aligned as a file's.
    Memory(Vec<u64>),
}

impl Mapping {
    pub fn open(path: &Path) -> Result<Self> {
        // Checked before opening, which would wait for ever on a pipe with no writer.
        let kind = path.metadata().map_err(Error::io("open", path))?.file_type();
        if !kind.is_file() {
            let what = if kind.is_dir() { "a folder" } else { "a pipe or a device" };
            return Err(Error::BadInput(format!("{} is {what}; give the path of a GGUF file", path.display())));
        }
        let file = File::open(path).map_err(Error::io("open", path))?;
        // SAFETY: the map is read-only, and valid while no process shortens or rewrites the file. This crate replaces
        // files only by renaming, which leaves a mapped file intact; the docs ask the same of other programs.
        let map = unsafe { Mmap::map(&file) }.map_err(Error::io("map", path))?;
        Ok(Self::File { path: path.to_owned(), file, map })
    }

    pub fn in_memory(bytes: &[u8]) -> Self {
        Self::Memory(bytemuck::pod_collect_to_vec(bytes))
    }

    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::File { map, .. } => map,
            Self::Memory(words) => bytemuck::cast_slice(words),
        }
    }

    /// Drops a file's pages in `range` from the resident set. They are read again if they are touched.
    pub fn release(&self, range: Range<usize>) {
        if let Self::File { map, .. } = self
            && !range.is_empty()
            && range.end <= map.len()
        {
            // SAFETY: the range is within the map, which is of a file.
            unsafe { os::release_pages(map, range) };
        }
    }

    pub fn request(&self, range: Range<usize>) {
        if let Self::File { map, .. } = self {
            os::request_pages(map, range);
        }
    }

    pub fn read_at(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        match self {
            Self::File { path, file, .. } => {
                os::read_exact_at(file, offset as u64, out).map_err(Error::io("read", path))
            }
            Self::Memory(_) => {
                out.copy_from_slice(&self.bytes()[offset..][..out.len()]);
                Ok(())
            }
        }
    }
}
