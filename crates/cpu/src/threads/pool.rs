//! The thread pool: parallel loops whose items are claimed one at a time.
//!
//! Each thread starts on its own contiguous share of the items, so it streams the same weights on every token (and
//! packed them, which puts them on its NUMA node), and then helps its neighbours. A loop ends when its items are
//! done, not when every thread has arrived, so a thread that the system has put aside holds up nobody.

use std::any::Any;
use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use widelane_base::{Error, Result};

/// A waiting thread spins for this long before it starts to yield its core.
const SPIN: Duration = Duration::from_micros(30);
/// An idle worker sleeps after this long, which covers the sampling between two tokens.
const STAY_AWAKE: Duration = Duration::from_millis(2);
/// Shares that a worker looks at after its own. The caller looks at all, so none is missed.
const NEIGHBOURS: usize = 8;

const IDLE: u8 = 0;
const ASLEEP: u8 = 1;
const INVITED: u8 = 2;
const WORKING: u8 = 3;
const DISMISSED: u8 = 4;

/// One thread's mailbox and share, on cache lines of their own.
#[derive(Default)]
#[repr(align(128))]
struct Seat {
    state: AtomicU8,
    next: AtomicUsize,
    end: AtomicUsize,
    busy_nanos: AtomicU64,
}

type Body<'a, S> = dyn Fn(usize, &mut S) + Sync + 'a;

struct Shared<S: 'static> {
    seats: Box<[Seat]>,
    /// The running loop and its number of threads. Written only while no worker is invited or working.
    task: UnsafeCell<Option<(*const Body<'static, S>, usize)>>,
    timed: AtomicBool,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

// SAFETY: `task` is handed over through the seats' states, with release and acquire, and the body is `Sync`.
unsafe impl<S> Sync for Shared<S> {}
// SAFETY: as for `Sync`.
unsafe impl<S> Send for Shared<S> {}

/// Time in parallel loops, while it is being kept.
#[derive(Clone, Copy, Default)]
pub struct PoolTime {
    pub wall: Duration,
    /// The part of `wall` for which the average thread had no item.
    pub waiting: Duration,
}

/// The caller's thread and some workers, each with scratch memory `S` of its own.
pub struct Pool<S: 'static> {
    shared: Arc<Shared<S>>,
    workers: Vec<JoinHandle<()>>,
    scratch: S,
    active: usize,
    time: PoolTime,
}

impl<S: Default> Pool<S> {
    pub fn new(threads: usize) -> Result<Self> {
        let shared = Arc::new(Shared {
            seats: (0..threads).map(|_| Seat::default()).collect(),
            task: UnsafeCell::new(None),
            timed: AtomicBool::new(false),
            panic: Mutex::new(None),
        });
        let mut pool =
            Self { shared, workers: Vec::new(), scratch: S::default(), active: threads, time: PoolTime::default() };
        for seat in 1..threads {
            let shared = Arc::clone(&pool.shared);
            let worker = thread::Builder::new().name(format!("widelane-{seat}")).spawn(move || shared.serve(seat));
            let context = || format!("cannot start {threads} threads");
            pool.workers.push(worker.map_err(|source| Error::Io { context: context(), source })?);
        }
        Ok(pool)
    }

    pub fn active(&self) -> usize {
        self.active
    }

    /// Limits the following loops to `threads`.
    pub fn set_active(&mut self, threads: usize) {
        self.active = threads.clamp(1, self.shared.seats.len());
    }

    pub fn keep_time(&mut self, timed: bool) {
        self.shared.timed.store(timed, Relaxed);
    }

    pub fn take_time(&mut self) -> PoolTime {
        std::mem::take(&mut self.time)
    }

    /// Calls `body` once for each of `0..items`, and returns when all calls have.
    pub fn run(&mut self, items: usize, body: &Body<'_, S>) {
        let threads = self.active.min(items);
        if threads <= 1 {
            return (0..items).for_each(|item| body(item, &mut self.scratch));
        }
        let shared = &*self.shared;
        let started = shared.timed.load(Relaxed).then(Instant::now);
        let seats = &shared.seats[..threads];
        // SAFETY: no worker is invited or working between loops. The lifetime may be erased because this function
        // does not return or unwind until that holds again.
        unsafe {
            let body = std::mem::transmute::<*const Body<'_, S>, *const Body<'static, S>>(body);
            *shared.task.get() = Some((body, threads));
        }
        for (index, seat) in seats.iter().enumerate() {
            seat.next.store(index * items / threads, Relaxed);
            seat.end.store((index + 1) * items / threads, Relaxed);
        }
        for (seat, worker) in seats[1..].iter().zip(&self.workers) {
            if seat.state.swap(INVITED, AcqRel) == ASLEEP {
                worker.thread().unpark();
            }
        }
        shared.work(0, threads, &mut self.scratch);
        for seat in &seats[1..] {
            if seat.state.compare_exchange(INVITED, IDLE, Acquire, Acquire) == Err(WORKING) {
                wait_until(Duration::MAX, || seat.state.load(Acquire) != WORKING);
            }
        }
        if let Some(started) = started {
            let wall = started.elapsed();
            let busy: u64 = seats.iter().map(|seat| seat.busy_nanos.swap(0, Relaxed)).sum();
            self.time.wall += wall;
            self.time.waiting += wall.saturating_sub(Duration::from_nanos(busy / self.active as u64));
        }
        let panic = shared.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
    }
}

impl<S: Default> Shared<S> {
    fn serve(&self, index: usize) {
        let state = &self.seats[index].state;
        let mut scratch = S::default();
        loop {
            if !wait_until(STAY_AWAKE, || state.load(Relaxed) != IDLE) {
                let _ = state.compare_exchange(IDLE, ASLEEP, Relaxed, Relaxed);
                while state.load(Relaxed) == ASLEEP {
                    thread::park();
                }
            }
            match state.compare_exchange(INVITED, WORKING, Acquire, Relaxed) {
                Ok(_) => {
                    self.work(index, 1 + NEIGHBOURS, &mut scratch);
                    state.store(IDLE, Release);
                }
                Err(DISMISSED) => return,
                Err(_) => {}
            }
        }
    }

    /// Empties up to `shares` shares, starting with that of seat `index`.
    fn work(&self, index: usize, shares: usize, scratch: &mut S) {
        let started = self.timed.load(Relaxed).then(Instant::now);
        // SAFETY: only the caller of `run` and workers marked as working get here, and `run` outlasts both.
        let Some((body, threads)) = (unsafe { (*self.task.get()).map(|(body, threads)| (&*body, threads)) }) else {
            return;
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            for seat in (index..index + shares.min(threads)).map(|seat| &self.seats[seat % threads]) {
                let end = seat.end.load(Relaxed);
                while seat.next.load(Relaxed) < end {
                    let item = seat.next.fetch_add(1, Relaxed);
                    if item < end {
                        body(item, scratch);
                    }
                }
            }
        }));
        if let Err(panic) = outcome {
            *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
        }
        if let Some(started) = started {
            self.seats[index].busy_nanos.store(started.elapsed().as_nanos() as u64, Relaxed);
        }
    }
}

/// Spins, then yields, until `ready` or the timeout. Returns whether it is ready.
fn wait_until(timeout: Duration, ready: impl Fn() -> bool) -> bool {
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

impl<S> Drop for Pool<S> {
    fn drop(&mut self) {
        for (seat, worker) in self.shared.seats[1..].iter().zip(self.workers.drain(..)) {
            seat.state.store(DISMISSED, Release);
            worker.thread().unpark();
            // A worker catches the panics of the loops that it runs, so there is nothing to learn from it.
            let _ = worker.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_item_runs_once_whatever_the_thread_count() {
        for threads in [1, 2, 3, 24] {
            let mut pool = Pool::<()>::new(threads).unwrap();
            for items in (0..200).chain([10_000]) {
                let visits: Vec<AtomicUsize> = (0..items).map(|_| AtomicUsize::new(0)).collect();
                pool.run(items, &|item, ()| _ = visits[item].fetch_add(1, Relaxed));
                assert!(visits.iter().all(|count| count.load(Relaxed) == 1), "{threads} threads, {items} items");
            }
        }
    }

    #[test]
    fn idle_workers_fall_asleep_and_wake_for_work() {
        let mut pool = Pool::<()>::new(3).unwrap();
        let asleep = || pool.shared.seats[1..].iter().all(|seat| seat.state.load(Relaxed) == ASLEEP);
        assert!(wait_until(Duration::from_secs(60), asleep));
        let all_three = std::sync::Barrier::new(3);
        pool.run(3, &|_, ()| _ = all_three.wait());
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_goes_on() {
        let mut pool = Pool::<()>::new(2).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(8, &|item, ()| assert_ne!(item, 6)))).is_err());
        let count = AtomicUsize::new(0);
        pool.run(8, &|_, ()| _ = count.fetch_add(1, Relaxed));
        assert_eq!(count.into_inner(), 8);
    }
}
