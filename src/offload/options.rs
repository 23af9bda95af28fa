//! What a user may ask of plugins.

use std::path::PathBuf;

/// Where the lm head runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum HeadPlacement {
    /// Wherever alternating timings say that it is faster.
    #[default]
    Auto,
    /// On the CPU.
    Host,
    /// On the plugin's device.
    Device,
}

/// Which plugin takes over how much. Start from the default and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OffloadOptions {
    /// A plugin's name, such as `cuda`; `none`; or `auto`, for the first exact plugin whose device is there.
    pub plugin: String,
    /// The most layers to offload, counted from the last; by default, as many as fit.
    pub layers: Option<usize>,
    /// Where the lm head runs.
    pub head: HeadPlacement,
    /// One of the plugin's devices; by default, the plugin chooses.
    pub device: Option<String>,
    /// A folder to search for plugins before the usual ones.
    pub plugin_dir: Option<PathBuf>,
}

impl Default for OffloadOptions {
    fn default() -> Self {
        Self { plugin: "auto".to_owned(), layers: None, head: HeadPlacement::Auto, device: None, plugin_dir: None }
    }
}
