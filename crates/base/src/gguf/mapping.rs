//! One open file and its read-only memory map.

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use memmap2::Mmap;

use crate::{Error, Result, os};

#[derive(Debug)]
pub(super) struct Mapping {
    path: PathBuf,
    file: File,
    map: Mmap,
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
        Ok(Self { path: path.to_owned(), file, map })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.map
    }

    /// Drops the pages of `range` from the resident set. They are read again if they are touched.
    pub fn release(&self, range: Range<usize>) {
        if !range.is_empty() && range.end <= self.map.len() {
            // SAFETY: the range is within the map, which is of a file.
            unsafe { os::release_pages(&self.map, range) };
        }
    }

    pub fn request(&self, range: Range<usize>) {
        os::request_pages(&self.map, range);
    }

    pub fn read_at(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        os::read_exact_at(&self.file, offset as u64, out).map_err(Error::io("read", &self.path))
    }
}
