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
    /// The most layers to keep on the device, counted from the last; by default, as many as fit.
    pub layers: Option<usize>,
    /// The most bytes of the device's memory to use; by default, what is free.
    pub memory_limit: Option<u64>,
    /// Whether a [`batch`](crate::LoadOptions::batch) that was left at its default may grow, up to 4,096, when weights
    /// are streamed to the device. Each pass sends them once, so longer passes read a long prompt faster.
    pub grows_batch: bool,
    /// Where the lm head runs.
    pub head: HeadPlacement,
    /// One of the plugin's devices; by default, the plugin chooses.
    pub device: Option<String>,
    /// A folder to search for plugins before the usual ones.
    pub plugin_dir: Option<PathBuf>,
}

impl Default for OffloadOptions {
    fn default() -> Self {
        Self {
            plugin: "auto".to_owned(),
            layers: None,
            memory_limit: None,
            grows_batch: true,
            head: HeadPlacement::Auto,
            device: None,
            plugin_dir: None,
        }
    }
}

impl OffloadOptions {
    /// Whether some option makes sense only if a device is used.
    pub(super) fn asks_for_a_device(&self) -> bool {
        let limits = self.layers.is_some() || self.memory_limit.is_some();
        limits || self.device.is_some() || self.head == HeadPlacement::Device
    }
}
