//! Keeping glibc's allocator from holding memory that a budget counts on. Other allocators are left as they are.

pub(crate) use self::allocator::{fit_address_limit, has_address_limit, release_free_memory};

#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod allocator {
    /// A block of this size is mapped by itself, so its address space is free again as soon as it is.
    const OWN_MAPPING_BYTES: libc::c_int = 256 << 10;

    /// Whether `ulimit -v` is set, so that mappings count even if they are never touched.
    pub fn has_address_limit() -> bool {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
        // SAFETY: the pointer is to a live value of the type that the call fills.
        unsafe { libc::getrlimit(libc::RLIMIT_AS, &raw mut limit) };
        limit.rlim_cur != libc::RLIM_INFINITY
    }

    /// Under such a limit, makes all threads share one heap. Otherwise each reserves 64 MB of it for its own.
    pub fn fit_address_limit() {
        if has_address_limit() {
            // SAFETY: these take the allocator's lock, and change only how later requests are met.
            unsafe {
                libc::mallopt(libc::M_ARENA_MAX, 1);
                libc::mallopt(libc::M_MMAP_THRESHOLD, OWN_MAPPING_BYTES);
            }
        }
    }

    /// Gives the system the pages of blocks that have been freed. It walks the heap, so it is for after large frees.
    pub fn release_free_memory() {
        // SAFETY: it takes the allocator's locks, and touches no block that is in use.
        unsafe { libc::malloc_trim(0) };
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
mod allocator {
    pub fn has_address_limit() -> bool {
        false
    }

    pub fn fit_address_limit() {}

    pub fn release_free_memory() {}
}
