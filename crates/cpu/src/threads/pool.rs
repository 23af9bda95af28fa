//! The thread pool: parallel loops whose items are claimed one at a time.
//!
//! Each thread starts on its own contiguous share of the items, so that it streams consecutive weights, and then helps
//! its neighbours. A loop does not wait for a worker that has yet to join it: the others take its share, and the caller
//! withdraws its invitation. It does wait for one that has joined, even if the system puts that worker aside.
//!
//! Seats take turns among the NUMA nodes, so that any number of them is spread evenly. Shares go node by node, so a
//! node's threads start on one part of a loop, and help each other first.
//!
//! A seat's state hands the loop over. The caller writes the task and then releases `INVITED`. A worker acquires that as
//! it sets `WORKING`, and releases `IDLE` when it has finished, which the caller acquires before it returns.
//! `crates/cpu/loom` checks this file against the memory model, so all that threads share comes from `super::sync`.

use std::any::Any;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use super::sync::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize, Mutex, UnsafeCell, thread, wait_until};

/// An idle worker sleeps after this long, which covers the sampling between two tokens.
const STAY_AWAKE: Duration = Duration::from_millis(2);
/// Shares that a worker looks at after its own. The caller looks at all, so none is missed.
const NEIGHBOURS: usize = 8;

const IDLE: u8 = 0;
const ASLEEP: u8 = 1;
const INVITED: u8 = 2;
const WORKING: u8 = 3;
const DISMISSED: u8 = 4;

/// One thread's mailbox, and one share of the loop, on cache lines of their own.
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
    nodes: usize,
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
    workers: Vec<thread::JoinHandle<()>>,
    set_up: fn(),
    scratch: S,
    active: usize,
    time: PoolTime,
}

impl<S: Default> Pool<S> {
    /// `set_up` readies a thread for the loops' bodies. A worker calls it once. The caller's thread is only borrowed,
    /// and may be another each time, so it calls it before each loop.
    ///
    /// Each worker first gives `enter_node` the number of its node. The caller counts as one of the first node's threads.
    pub fn new(
        threads: usize,
        set_up: fn(),
        nodes: usize,
        enter_node: impl Fn(usize) + Clone + Send + 'static,
    ) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            seats: (0..threads).map(|_| Seat::default()).collect(),
            nodes,
            task: UnsafeCell::new(None),
            timed: AtomicBool::new(false),
            panic: Mutex::new(None),
        });
        let (scratch, time) = (S::default(), PoolTime::default());
        let mut pool = Self { shared, workers: Vec::new(), set_up, scratch, active: threads, time };
        for seat in 1..threads {
            let (shared, enter_node) = (Arc::clone(&pool.shared), enter_node.clone());
            pool.workers.push(thread::Builder::new().name(format!("widelane-{seat}")).spawn(move || {
                enter_node(seat % nodes);
                set_up();
                shared.serve(seat);
            })?);
        }
        Ok(pool)
    }

    pub fn active(&self) -> usize {
        self.active
    }

    pub fn nodes(&self) -> usize {
        self.shared.nodes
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
        (self.set_up)();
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
            shared.task.with_mut(|task| *task = Some((body, threads)));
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
        let Some((body, threads)) = self.task.with(|task| unsafe { (*task).map(|(body, threads)| (&*body, threads)) })
        else {
            return;
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let node = index % self.nodes;
            let own = node * (threads / self.nodes) + node.min(threads % self.nodes) + index / self.nodes;
            for seat in (own..own + shares.min(threads)).map(|seat| &self.seats[seat % threads]) {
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

impl<S> Drop for Pool<S> {
    fn drop(&mut self) {
        for (seat, worker) in self.shared.seats[1..].iter().zip(self.workers.drain(..)) {
            // A store would do, but loom does not order one against the exchange by which a worker falls asleep.
            seat.state.swap(DISMISSED, Release);
            worker.thread().unpark();
            // A worker catches the panics of the loops that it runs, so there is nothing to learn from it.
            let _ = worker.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_one_node(threads: usize, set_up: fn()) -> Pool<()> {
        Pool::new(threads, set_up, 1, |_| ()).unwrap()
    }

    #[test]
    fn the_threads_of_a_node_start_on_consecutive_items() {
        thread_local!(static NODE: std::cell::Cell<usize> = const { std::cell::Cell::new(0) });
        let mut pool = Pool::<()>::new(7, || (), 3, |node| NODE.set(node)).unwrap();
        for expected in [&[0, 0, 0, 1, 1, 2, 2][..], &[0, 0, 1, 1, 2], &[0, 1, 2], &[0, 1]] {
            pool.set_active(expected.len());
            // No thread can go on to another's item until each has one.
            let (all, nodes) = (std::sync::Barrier::new(expected.len()), Mutex::new(vec![9; expected.len()]));
            pool.run(expected.len(), &|item, ()| {
                nodes.lock().unwrap()[item] = NODE.get();
                all.wait();
            });
            assert_eq!(nodes.into_inner().unwrap(), expected);
        }
    }

    #[test]
    fn each_item_runs_once_whatever_the_thread_count() {
        for threads in [1, 2, 3, 24] {
            let mut pool = on_one_node(threads, || ());
            for items in (0..200).chain([10_000]) {
                let visits: Vec<AtomicUsize> = (0..items).map(|_| AtomicUsize::new(0)).collect();
                pool.run(items, &|item, ()| _ = visits[item].fetch_add(1, Relaxed));
                assert!(visits.iter().all(|count| count.load(Relaxed) == 1), "{threads} threads, {items} items");
            }
        }
    }

    #[test]
    fn idle_workers_fall_asleep_and_wake_for_work() {
        let mut pool = on_one_node(3, || ());
        let asleep = || pool.shared.seats[1..].iter().all(|seat| seat.state.load(Relaxed) == ASLEEP);
        assert!(wait_until(Duration::from_secs(60), asleep));
        let all_three = std::sync::Barrier::new(3);
        pool.run(3, &|_, ()| _ = all_three.wait());
    }

    #[test]
    fn every_thread_that_runs_an_item_is_set_up() {
        thread_local!(static SET_UP: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });
        let mut pool = on_one_node(3, || SET_UP.set(true));
        // One item stays on the caller's thread, and the barrier spreads three over all. Each has a new caller.
        for items in [1, 3] {
            let all = std::sync::Barrier::new(items);
            let body = |_, (): &mut ()| {
                all.wait();
                assert!(SET_UP.get());
            };
            thread::scope(|scope| _ = scope.spawn(|| pool.run(items, &body)));
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_goes_on() {
        let mut pool = on_one_node(2, || ());
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(8, &|item, ()| assert_ne!(item, 6)))).is_err());
        let count = AtomicUsize::new(0);
        pool.run(8, &|_, ()| _ = count.fetch_add(1, Relaxed));
        assert_eq!(count.into_inner(), 8);
    }
}
