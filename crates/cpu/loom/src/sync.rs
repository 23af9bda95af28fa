//! Loom's models of what `crates/cpu/src/threads/sync.rs` gives the pool.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub use loom::cell::UnsafeCell;
pub use loom::sync::Mutex;
pub use loom::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize};
pub use loom::thread;

/// A model has no clock, so a wait that has a timeout ends either at its first look or never. This is a setting of the
/// whole check, and no part of what is modelled.
pub static TIMES_OUT: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);

pub fn wait_until(timeout: Duration, ready: impl Fn() -> bool) -> bool {
    while !ready() {
        if timeout < Duration::MAX && TIMES_OUT.load(Relaxed) {
            return false;
        }
        thread::yield_now();
    }
    true
}
