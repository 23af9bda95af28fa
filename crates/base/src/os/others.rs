//! The host's CPUs and memory on macOS, Windows and other systems than Linux.

use memmap2::MmapRaw;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use super::{CpuSet, LogicalCpu};

/// macOS has no such request, and Windows grants one only with a privilege that users lack.
pub fn prefer_huge_pages(_: &MmapRaw) {}

/// One for each physical core. All are taken to be as fast, but for a Mac's efficiency cores.
pub fn allowed_cpus() -> Vec<LogicalCpu> {
    #[cfg(target_os = "macos")]
    if let Some(cores) = super::apple_cores::cores(super::apple_cores::sysctl) {
        return cores;
    }
    (0..System::physical_core_count().unwrap_or(0)).map(|core| LogicalCpu { core, capacity: 1024 }).collect()
}

/// Only Linux is asked for its nodes.
pub fn numa_nodes() -> Vec<CpuSet> {
    Vec::new()
}

pub fn pin_thread(_: &[usize]) -> std::io::Result<()> {
    Err(std::io::ErrorKind::Unsupported.into())
}

#[cfg(not(target_arch = "x86_64"))]
pub fn cpu_identity() -> Option<String> {
    let system = System::new_with_specifics(RefreshKind::nothing().with_cpu(sysinfo::CpuRefreshKind::nothing()));
    system.ok()?.cpus().first().map(|cpu| cpu.brand().to_owned())
}

/// Bytes that this process could still take without swapping.
pub fn free_memory() -> Option<u64> {
    let system =
        System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()));
    let system = system.ok()?;
    // What macOS calls available takes in other programs' active pages. What it calls used is their own memory, the
    // wired and the compressed, so the rest is free pages and caches.
    let free = if cfg!(target_os = "macos") {
        system.total_memory().saturating_sub(system.used_memory())
    } else {
        system.available_memory()
    };
    Some(free).filter(|&bytes| bytes > 0)
}
