//! Bytes that are lent out and waited for, in the order of asking. The futures need no particular runtime.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, Waker};

#[derive(Clone)]
pub(crate) struct Account(Arc<Mutex<Ledger>>);

struct Ledger {
    capacity: u64,
    lent: u64,
    /// The ticket of each one that waits, and how to wake it. Only the first may borrow, so none is passed for ever.
    waiting: VecDeque<(u64, Waker)>,
    tickets: u64,
}

impl Ledger {
    fn has(&self, bytes: u64) -> bool {
        self.lent.saturating_add(bytes) <= self.capacity
    }

    fn wake_first(&self) {
        if let Some((_, waker)) = self.waiting.front() {
            waker.wake_by_ref();
        }
    }
}

impl Account {
    pub fn new(capacity: u64) -> Self {
        Self(Arc::new(Mutex::new(Ledger { capacity, lent: 0, waiting: VecDeque::new(), tickets: 0 })))
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn capacity(&self) -> u64 {
        self.ledger().capacity
    }

    pub fn lent(&self) -> u64 {
        self.ledger().lent
    }

    /// A lease of no bytes, to be grown.
    pub fn empty_lease(&self) -> Lease {
        Lease { account: self.clone(), bytes: AtomicU64::new(0) }
    }

    /// Waits until `bytes` are free and all who asked earlier have been served. `None` if they never can be.
    pub async fn borrow(&self, bytes: u64) -> Option<Lease> {
        if bytes > self.capacity() {
            return None;
        }
        let turn = Turn::take(self);
        poll_fn(|context| {
            let mut ledger = self.ledger();
            let place = ledger.waiting.partition_point(|&(ticket, _)| ticket < turn.ticket);
            if place == 0 && ledger.has(bytes) {
                ledger.lent += bytes;
                return Poll::Ready(Some(Lease { account: self.clone(), bytes: AtomicU64::new(bytes) }));
            }
            ledger.waiting[place].1.clone_from(context.waker());
            Poll::Pending
        })
        .await
    }
}

/// A place in the line, which is given up when its owner is served or stops waiting.
struct Turn<'a> {
    account: &'a Account,
    ticket: u64,
}

impl<'a> Turn<'a> {
    fn take(account: &'a Account) -> Self {
        let mut ledger = account.ledger();
        ledger.tickets += 1;
        let ticket = ledger.tickets;
        ledger.waiting.push_back((ticket, Waker::noop().clone()));
        Self { account, ticket }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut ledger = self.account.ledger();
        ledger.waiting.retain(|&(ticket, _)| ticket != self.ticket);
        ledger.wake_first();
    }
}

/// Borrowed bytes, which go back when it is dropped.
pub(crate) struct Lease {
    account: Account,
    /// Changed only under the ledger's lock.
    bytes: AtomicU64,
}

impl Lease {
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// Records what is in fact held. If that overdraws the account, later borrowers wait the longer.
    pub fn set(&self, bytes: u64) {
        self.change(|_| bytes);
    }

    pub fn shrink(&self, by: u64) {
        self.change(|held| held.saturating_sub(by));
    }

    /// Grows without waiting, if the account has the bytes or the lease stays within `assured`.
    pub fn try_grow(&self, by: u64, assured: u64) -> bool {
        let allowed = self.bytes() + by <= assured || self.account.ledger().has(by);
        if allowed {
            self.change(|held| held + by);
        }
        allowed
    }

    /// Whether anyone is waiting for the account's bytes.
    pub fn is_wanted(&self) -> bool {
        !self.account.ledger().waiting.is_empty()
    }

    fn change(&self, new: impl FnOnce(u64) -> u64) {
        let mut ledger = self.account.ledger();
        let before = self.bytes();
        let after = new(before);
        self.bytes.store(after, Relaxed);
        ledger.lent = ledger.lent - before + after;
        ledger.wake_first();
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.set(0);
    }
}

/// Two accounts, so that small requests never wait behind large ones.
pub(crate) struct Lanes {
    small: Account,
    large: Account,
}

impl Lanes {
    pub fn new(capacity: u64) -> Self {
        Self { small: Account::new(capacity / 8), large: Account::new(capacity - capacity / 8) }
    }

    /// The most that one request can borrow.
    pub fn largest(&self) -> u64 {
        self.large.capacity()
    }

    pub fn lent(&self) -> u64 {
        self.small.lent() + self.large.lent()
    }

    pub async fn borrow(&self, bytes: u64) -> Option<Lease> {
        let lane = if bytes <= self.small.capacity() / 4 { &self.small } else { &self.large };
        lane.borrow(bytes).await
    }
}

#[cfg(test)]
mod tests {
    use std::pin::{Pin, pin};
    use std::task::Context;

    use super::*;

    fn served(borrowing: Pin<&mut impl Future<Output = Option<Lease>>>) -> Option<Lease> {
        match borrowing.poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(lease) => Some(lease.expect("it is within the capacity")),
            Poll::Pending => None,
        }
    }

    #[test]
    fn borrowers_are_served_in_order_and_one_that_leaves_holds_up_nobody() {
        let account = Account::new(100);
        let first = served(pin!(account.borrow(60))).unwrap();
        let (mut large, mut small) = (Box::pin(account.borrow(90)), Box::pin(account.borrow(10)));
        assert!(served(large.as_mut()).is_none() && served(small.as_mut()).is_none() && first.is_wanted());
        drop(large);
        let small = served(small.as_mut()).unwrap();
        let mut large = pin!(account.borrow(90));
        first.set(1);
        assert!(served(large.as_mut()).is_none());
        drop(first);
        let large = served(large).unwrap();
        assert!(!small.try_grow(1, 10) && small.try_grow(1, 11));
        drop((small, large));
        assert_eq!(account.lent(), 0);
    }

    #[test]
    fn a_small_borrower_passes_large_ones_and_an_impossible_one_does_not_wait() {
        let lanes = Lanes::new(800);
        let _held = served(pin!(lanes.borrow(700))).unwrap();
        let mut waiting = pin!(lanes.borrow(26));
        assert!(served(waiting.as_mut()).is_none() && served(pin!(lanes.borrow(25))).is_some());
        let impossible = pin!(lanes.borrow(701)).poll(&mut Context::from_waker(Waker::noop()));
        assert!(matches!(impossible, Poll::Ready(None)));
    }
}
