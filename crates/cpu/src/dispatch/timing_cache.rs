//! Keeps kernel timings on disk, for each CPU model and build. Losing them costs only the time to measure again.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::dispatch::Timing;
use crate::{Host, Isa};

const FORMAT_VERSION: u32 = 1;

#[derive(Default, Serialize, Deserialize)]
struct Stored {
    version: u32,
    build: String,
    timings: BTreeMap<String, Vec<Timing>>,
}

pub struct TimingCache {
    path: Option<PathBuf>,
    stored: Stored,
}

impl TimingCache {
    /// Each CPU model has its own file, since machines may share a home folder.
    pub fn open(folder: Option<PathBuf>, host: &Host) -> Self {
        let cpu = format!("{:x}", Sha256::digest(format!("{} {:?}", host.cpu, host.features)));
        let path = folder.map(|folder| folder.join(format!("kernel-timings-{}.json", &cpu[..16])));
        let program = std::env::current_exe().and_then(std::fs::metadata);
        let build =
            format!("{} {:?}", env!("CARGO_PKG_VERSION"), program.map(|file| (file.len(), file.modified().ok())));
        let stored = path
            .as_ref()
            .and_then(|path| serde_json::from_slice::<Stored>(&std::fs::read(path).ok()?).ok())
            .filter(|stored| stored.version == FORMAT_VERSION && stored.build == build)
            .unwrap_or(Stored { version: FORMAT_VERSION, build, timings: BTreeMap::new() });
        Self { path, stored }
    }

    /// The timings of `job`, which must be those of exactly `candidates`.
    pub fn get_or_measure(
        &mut self,
        job: &str,
        candidates: &[Isa],
        measure: impl FnOnce() -> Vec<Timing>,
    ) -> Vec<Timing> {
        let fits = |timings: &&Vec<Timing>| timings.iter().map(|timing| &timing.isa).eq(candidates);
        if let Some(timings) = self.stored.timings.get(job).filter(fits) {
            return timings.clone();
        }
        let timings = measure();
        self.stored.timings.insert(job.to_owned(), timings.clone());
        if let Some(path) = &self.path
            && let Err(error) = self.save(path)
        {
            tracing::info!("kernel timings are not kept: cannot write {}: {error}", path.display());
            self.path = None;
        }
        timings
    }

    fn save(&self, path: &Path) -> io::Result<()> {
        let folder = path.parent().unwrap_or(path);
        std::fs::create_dir_all(folder)?;
        let file = tempfile::NamedTempFile::new_in(folder)?;
        std::fs::write(file.path(), serde_json::to_vec(&self.stored)?)?;
        file.persist(path)?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the rate that is in force after offering to measure `gmacs`.
    fn rate(folder: &Path, host: &Host, gmacs: f64) -> f64 {
        let mut cache = TimingCache::open(Some(folder.to_owned()), host);
        cache.get_or_measure("job", &[Isa::Avx2], || vec![Timing { isa: Isa::Avx2, gmacs }])[0].gmacs
    }

    #[test]
    fn timings_are_kept_for_one_cpu_and_survive_damage() {
        let (folder, host) = (tempfile::tempdir().unwrap(), Host::detect());
        assert_eq!(rate(folder.path(), &host, 1.0), 1.0);
        assert_eq!(rate(folder.path(), &host, 2.0), 1.0);
        let file = folder.path().read_dir().unwrap().next().unwrap().unwrap().path();
        assert_eq!(rate(folder.path(), &Host { cpu: "another".to_owned(), ..host.clone() }, 3.0), 3.0);

        std::fs::write(&file, b"{\"version\": 1, \"bu").unwrap();
        assert_eq!(rate(folder.path(), &host, 4.0), 4.0);
        assert_eq!(rate(folder.path(), &host, 5.0), 4.0);
        assert_eq!(rate(&file.join("not a folder"), &host, 6.0), 6.0);
    }
}
