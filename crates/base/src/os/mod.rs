//! What is particular to an operating system. Where a system does not tell, the answer is empty.

#[cfg(any(target_os = "macos", test))]
mod apple_cores;
#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "others.rs")]
mod host;

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::PathBuf;

use memmap2::Mmap;

pub use self::host::*;

/// A CPU that this process may run on.
pub struct LogicalCpu {
    /// The same for SMT siblings.
    pub core: usize,
    /// Relative speed; 1024 is the fastest.
    pub capacity: usize,
}

/// The numbers of some logical CPUs.
pub type CpuSet = Vec<usize>;

/// An environment variable that is set and not empty.
pub fn env_var(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

/// Where models and tuning results are kept: `$WIDELANE_CACHE`, or `widelane` in the user's cache folder.
pub fn cache_dir() -> Option<PathBuf> {
    env_var("WIDELANE_CACHE").map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("widelane")))
}

/// Fills `out` from `offset`. Several threads may read one file at once.
#[cfg(unix)]
pub fn read_exact_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, out, offset)
}

#[cfg(windows)]
pub fn read_exact_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    let mut done = 0;
    while done < out.len() {
        match std::os::windows::fs::FileExt::seek_read(file, &mut out[done..], offset + done as u64)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => done += count,
        }
    }
    Ok(())
}

/// Drops pages from the resident set. Windows has no such request, and trims them itself when memory is short.
///
/// # Safety
/// `range` must be within `map`, which must be of a file, so that a dropped page comes back with the same bytes.
pub unsafe fn release_pages(map: &Mmap, range: Range<usize>) {
    #[cfg(unix)]
    // SAFETY: the caller's promise. A refusal only leaves the pages resident.
    let _ = unsafe { map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, range.start, range.len()) };
    #[cfg(not(unix))]
    let _ = (map, range);
}

/// Asks for pages to be read from the file, without waiting for them. Only speed depends on the answer, and only Unix is asked.
pub fn request_pages(map: &Mmap, range: Range<usize>) {
    // Linux cuts a request down to what the disk reads at once, which can be as little as this.
    #[cfg(unix)]
    const STEP: usize = 128 << 10;
    #[cfg(unix)]
    for start in range.clone().step_by(STEP) {
        let _ = map.advise_range(memmap2::Advice::WillNeed, start, STEP.min(range.end - start));
    }
    #[cfg(not(unix))]
    let _ = (map, range);
}

/// A count that grows when this process reads from a disk, on a page fault or ahead of one.
pub fn disk_reads() -> Option<u64> {
    cfg_select! {
        any(target_os = "linux", target_os = "macos") => {
            // SAFETY: zeros are a valid `rusage`, and the call only writes to it.
            let usage = unsafe {
                let mut usage: libc::rusage = std::mem::zeroed();
                (libc::getrusage(libc::RUSAGE_SELF, &mut usage) == 0).then_some(usage)?
            };
            Some(usage.ru_majflt as u64 + usage.ru_inblock as u64)
        }
        _ => None,
    }
}
