//! The order in which locks nest, which builds with debug assertions check.

use std::cell::Cell;
use std::sync::MutexGuard;

use keelgram_sys::lock::{Freeze, Lock};

/// A thread may wait for a lock only while all those that it holds come earlier here. The locks of the
/// preloaded library's tables come before all of these, and those of `keelgram-sys` after them.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Rank {
    Leaving,
    Redelivery,
    DoorBuffer,
    AbsorberBuffer,
    DoorClient,
    DoorClientList,
    GroupOutput,
    /// One shard's, under which sessions call back into the sockets.
    Net,
    /// One multicast engine's, which sessions deliver to.
    Groups,
    Headroom,
    InboundRings,
    // `fork` takes the rest.
    Registry,
    InboxPool,
    Sender,
    Blocked,
    Descriptors,
    MappedInboxes,
    Warrant,
}

thread_local! {
    /// A bit for each rank that this thread holds.
    static HELD: Cell<u32> = const { Cell::new(0) };
}

impl Rank {
    /// Call before waiting for a lock of this rank.
    #[inline(always)]
    #[track_caller]
    pub fn check(self) {
        debug_assert!(HELD.get() >> self as u32 == 0, "{self:?} is locked after {:#b}", HELD.get());
    }

    /// Notes that this thread has a lock of this rank, until the result is dropped.
    #[inline(always)]
    pub fn enter(self) -> Entered {
        let bit = 1 << self as u32;
        Entered(if cfg!(debug_assertions) { bit & !HELD.replace(HELD.get() | bit) } else { 0 })
    }
}

/// The bit to clear, unless an outer guard has it.
pub(crate) struct Entered(u32);

impl Drop for Entered {
    #[inline(always)]
    fn drop(&mut self) {
        if cfg!(debug_assertions) {
            HELD.set(HELD.get() & !self.0);
        }
    }
}

/// A lock with a place in the order.
pub(crate) struct Ranked<T: 'static> {
    lock: Lock<T>,
    rank: Rank,
}

pub(crate) struct Guard<'a, T> {
    value: MutexGuard<'a, T>,
    _entered: Entered,
}

impl<T> Ranked<T> {
    pub const fn new(rank: Rank, value: T) -> Self {
        Self { lock: Lock::new(value), rank }
    }

    #[inline(always)]
    #[track_caller]
    pub fn lock(&self) -> Guard<'_, T> {
        self.rank.check();
        Guard { value: self.lock.lock(), _entered: self.rank.enter() }
    }

    /// Never waits, and so is allowed in any order.
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        Some(Guard { value: self.lock.try_lock()?, _entered: self.rank.enter() })
    }

    pub fn fork_lock(&self) -> &dyn Freeze {
        &self.lock
    }
}

impl<T> std::ops::Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> std::ops::DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// This also fails in a profile that has the assertions off, where no other test checks the order.
    #[test]
    #[should_panic(expected = "Registry is locked after")]
    fn a_lock_that_is_taken_out_of_order_is_caught() {
        let (early, late) = (Ranked::new(Rank::Registry, ()), Ranked::new(Rank::Sender, ()));
        let _held = (late.lock(), early.lock());
    }

    #[test]
    fn guards_may_be_dropped_in_any_order() {
        let (early, late) = (Ranked::new(Rank::Registry, ()), Ranked::new(Rank::Sender, ()));
        let (first, second) = (early.lock(), late.lock());
        drop(first);
        drop(early.try_lock());
        assert_eq!(HELD.get(), 1 << Rank::Sender as u32);
        drop(second);
        assert_eq!(HELD.get(), 0);
    }
}
