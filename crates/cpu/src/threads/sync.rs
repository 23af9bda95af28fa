//! What the pool's threads share, and how they wait. `crates/cpu/loom` puts loom's models in the place of this file.

pub use std::sync::Mutex;
pub use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize};
pub use std::thread;
use std::time::{Duration, Instant};

/// A waiting thread spins for this long before it starts to yield its core.
const SPIN: Duration = Duration::from_micros(30);

/// The standard cell, with loom's interface, which marks where each access starts and ends.
pub struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    pub fn new(value: T) -> Self {
        Self(std::cell::UnsafeCell::new(value))
    }

    pub fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
        read(self.0.get())
    }

    pub fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
        write(self.0.get())
    }
}

/// Spins, then yields, until `ready` or the timeout. Returns whether it is ready.
pub fn wait_until(timeout: Duration, ready: impl Fn() -> bool) -> bool {
    let mut since = None;
    loop {
        for _ in 0..32 {
            if ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        let waited = since.get_or_insert_with(Instant::now).elapsed();
        if waited > timeout {
            return false;
        }
        if waited > SPIN {
            thread::yield_now();
        }
    }
}
