//! The options for caches and speculation.

use std::path::PathBuf;

/// How answers are sped up. None of these changes an answer. Start from the default and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EngineOptions {
    /// Whether to guess tokens ahead and check them in one pass, where that pays. True by default.
    pub speculate: bool,
    /// The memory for prompts that have been read; by default 2 GB, or a quarter of what is free if that is less.
    /// They give way when answers need the memory.
    pub cache_bytes: Option<u64>,
    /// A folder in which they are also kept, for later processes.
    pub cache_folder: Option<PathBuf>,
    /// The most that the folder holds. Default 10 GB.
    pub cache_folder_bytes: u64,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self { speculate: true, cache_bytes: None, cache_folder: None, cache_folder_bytes: 10_000_000_000 }
    }
}
