//! Finds plugins, and chooses among them.

use std::cell::Cell;
use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::path::{Path, PathBuf};

use super::table::Table;
use super::{Device, OffloadOptions, Traffic};
use crate::{Error, Result};

/// A plugin that was found, and what became of it.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct PluginRow {
    /// What `--offload` calls it.
    pub name: String,
    /// Its library.
    pub path: String,
    /// `used`; `available`, if it works and holds nothing; `rejected`; or `unused`, if it was not tried.
    pub status: &'static str,
    /// What it holds, or why it holds nothing.
    pub reason: String,
    /// Its device, if that was opened.
    pub device: Option<String>,
    /// Whether that device gives the CPU's bits.
    pub exact: Option<bool>,
    /// The bytes of weights that it had converted or sent when the model was loaded.
    pub weight_bytes_loaded: u64,
    /// Those that it has converted or sent since, apart from what it streams or caches by design.
    pub weight_bytes_since_load: u64,
    /// Its counts while the report's prompt was read, if it keeps any.
    pub prefill: Option<Traffic>,
    /// The same for the tokens that were decoded.
    pub decode: Option<Traffic>,
}

/// A plugin of a known version.
pub struct Candidate<'a> {
    pub name: &'a str,
    pub(super) table: Table,
    /// Set if opening it shows that the machine has no such kind of device, which is not worth a line of log.
    pub(super) lacks_driver: &'a Cell<bool>,
}

/// Every plugin in the search path.
#[derive(Clone, Default)]
pub struct Survey {
    pub rows: Vec<PluginRow>,
}

impl Survey {
    /// Offers `take` each plugin that the options allow, until it succeeds with one. `take` notes what it did in the
    /// row. The failure of a plugin that was asked for by name is an error; under `auto` it is one line of log, or
    /// none if the machine has no driver for it.
    pub fn choose<T>(
        &mut self,
        options: &OffloadOptions,
        mut take: impl FnMut(&Candidate<'_>, &mut PluginRow) -> Result<T>,
    ) -> Result<Option<T>> {
        let (wanted, folders) = (options.plugin.as_str(), folders(options)?);
        let (auto, mut chosen, mut failures) = (wanted == "auto", None, Vec::new());
        for (name, path) in libraries(&folders) {
            let mut row = PluginRow::unused(&name, &path);
            if self.rows.iter().any(|earlier| earlier.name == name) {
                row.reason = "an earlier folder has a plugin of this name".to_owned();
            } else if wanted == "none" || !auto && name != wanted {
                row.reason = format!("--offload is {wanted}");
            } else if chosen.is_some() {
                row.reason = "another plugin was chosen".to_owned();
            } else {
                let lacks_driver = &Cell::new(false);
                let outcome = Table::load(&path).and_then(|table| {
                    let allowed = !auto || table.is_exact();
                    allowed.then(|| take(&Candidate { name: &name, table, lacks_driver }, &mut row)).transpose()
                });
                match outcome {
                    Ok(Some(taken)) => chosen = Some(taken),
                    Ok(None) => row.reason = format!("its results are not the CPU's, so only --offload {name} uses it"),
                    Err(Error::Device(cause)) if !auto => {
                        return Err(Error::Device(format!("cannot offload to {name}: {cause}")));
                    }
                    Err(Error::Device(cause)) => {
                        if options.asks_for_a_device() || !lacks_driver.get() {
                            failures.push(format!("{name}: {cause}"));
                        }
                        (row.status, row.reason) = ("rejected", cause);
                    }
                    Err(error) => return Err(error),
                }
            }
            self.rows.push(row);
        }
        if chosen.is_some() || wanted == "none" {
            return Ok(chosen);
        }
        if !auto {
            return Err(self.missing(wanted, &folders));
        }
        if !failures.is_empty() {
            tracing::info!("running on the CPU; {}", failures.join("; "));
        } else if options.asks_for_a_device() {
            tracing::warn!("running on the CPU, since no exact plugin is installed; --offload NAME asks for one");
        }
        Ok(None)
    }

    fn missing(&self, name: &str, folders: &[PathBuf]) -> Error {
        let folders: Vec<String> = folders.iter().map(|folder| folder.display().to_string()).collect();
        let names: Vec<&str> = self.rows.iter().map(|row| row.name.as_str()).collect();
        let others = if names.is_empty() { String::new() } else { format!(" (found: {})", names.join(", ")) };
        Error::Device(format!(
            "there is no plugin named {name}{others}; put {DLL_PREFIX}widelane_{name}{DLL_SUFFIX} in {}, or name its \
             folder with --plugin-dir",
            folders.join(" or ")
        ))
    }
}

impl PluginRow {
    fn unused(name: &str, path: &Path) -> Self {
        Self {
            name: name.to_owned(),
            path: path.display().to_string(),
            status: "unused",
            reason: String::new(),
            device: None,
            exact: None,
            weight_bytes_loaded: 0,
            weight_bytes_since_load: 0,
            prefill: None,
            decode: None,
        }
    }

    pub(crate) fn note_opened(&mut self, device: &Device) {
        self.status = "available";
        self.device = Some(format!("{} ({})", device.name, device.description));
        self.exact = Some(device.exact);
    }
}

/// Loading a library runs its code, so the working directory is searched only if the user names it.
fn folders(options: &OffloadOptions) -> Result<Vec<PathBuf>> {
    if let Some(folder) = &options.plugin_dir {
        std::fs::read_dir(folder).map_err(Error::io("read the plugin folder", folder))?;
    }
    let named = options.plugin_dir.clone().into_iter().chain(crate::os::env_var("WIDELANE_PLUGIN_DIR").map(Into::into));
    let mut folders: Vec<PathBuf> = named.filter_map(|folder| std::path::absolute(folder).ok()).collect();
    if let Some(beside) = std::env::current_exe().ok().as_deref().and_then(Path::parent) {
        folders.push(beside.to_owned());
        folders.extend(beside.parent().map(|prefix| prefix.join("lib").join("widelane")));
    }
    let mut seen = std::collections::HashSet::new();
    folders.retain(|folder| seen.insert(folder.clone()));
    Ok(folders)
}

/// Names and paths, in the order of the folders and then of the names.
fn libraries(folders: &[PathBuf]) -> Vec<(String, PathBuf)> {
    let plugin = |entry: std::fs::DirEntry| {
        let file = entry.file_name();
        let name = file.to_str()?.strip_prefix(DLL_PREFIX)?.strip_prefix("widelane_")?.strip_suffix(DLL_SUFFIX)?;
        Some((name.to_owned(), entry.path()))
    };
    let within = |folder: &PathBuf| {
        let mut found: Vec<_> = std::fs::read_dir(folder).into_iter().flatten().flatten().filter_map(plugin).collect();
        found.sort();
        found
    };
    folders.iter().flat_map(within).collect()
}
