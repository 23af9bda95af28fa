//! Runs the thread pool's own source under loom, which tries the interleavings and the stale reads that the memory
//! model allows, and fails on a data race or a deadlock.
//!
//! `cargo run --locked --manifest-path crates/cpu/loom/Cargo.toml`

#[allow(dead_code, reason = "the models keep no time")]
#[path = "../../src/threads/pool.rs"]
mod pool;
mod sync;

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use pool::Pool;
use sync::{TIMES_OUT, UnsafeCell};

/// Plain memory, as a loop's inputs and outputs are. Loom panics if two accesses to it are not ordered.
struct Plain(UnsafeCell<usize>);

// SAFETY: loom runs one thread at a time, and checks each access.
unsafe impl Sync for Plain {}

impl Plain {
    /// Returns the new value.
    fn add(&self, amount: usize) -> usize {
        // SAFETY: as for `Sync`.
        self.0.with_mut(|value| unsafe {
            *value += amount;
            *value
        })
    }
}

/// In each loop the caller writes every item's memory, the item changes it once, and the caller reads it back.
fn hand_over(threads: usize, loops: usize) {
    let mut pool = Pool::<()>::new(threads, || (), 1, |_| ()).expect("loom starts threads");
    let values: Vec<Plain> = (0..threads).map(|_| Plain(UnsafeCell::new(0))).collect();
    for step in 1..=loops {
        let before: Vec<usize> = values.iter().map(|value| value.add(100)).collect();
        pool.run(values.len(), &|item, ()| _ = values[item].add(step));
        for (value, before) in values.iter().zip(before) {
            assert_eq!(value.add(0), before + step, "each item runs once");
        }
    }
}

fn main() {
    static RUNS: AtomicUsize = AtomicUsize::new(0);
    // Loom lets two spinning workers yield to each other for ever, so with three threads idle workers must sleep.
    for (threads, loops, sleep, preemptions) in [(2, 2, false, 3), (2, 2, true, 3), (3, 1, true, 1)] {
        TIMES_OUT.store(sleep, Relaxed);
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(preemptions);
        model.check(move || {
            RUNS.fetch_add(1, Relaxed);
            hand_over(threads, loops);
        });
        let (runs, idle) = (RUNS.swap(0, Relaxed), if sleep { "sleep" } else { "spin" });
        println!("ok: {threads} threads, {loops} loops, idle workers {idle}: {runs} executions");
    }
}
