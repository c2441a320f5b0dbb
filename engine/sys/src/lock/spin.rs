//! A lock that takes one locked instruction, where a mutex takes two.
//!
//! Nobody sleeps on it, so a plain store releases it. `fork` need not take it: the word holds the
//! holder's process generation, and a child ignores its parent's threads.

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use zerocopy::FromZeros;

use crate::{process, sleep};

const SPINS: u32 = 100;

/// What the lock is built from, so that loom can stand in.
pub trait Word {
    fn swap(&self, value: u32, order: Ordering) -> u32;
    fn store(&self, value: u32, order: Ordering);
}

impl Word for AtomicU32 {
    #[inline(always)]
    fn swap(&self, value: u32, order: Ordering) -> u32 {
        self.swap(value, order)
    }

    #[inline(always)]
    fn store(&self, value: u32, order: Ordering) {
        self.store(value, order);
    }
}

/// One more than the holder's process generation, or 0.
#[derive(Default, FromZeros)]
#[repr(transparent)]
pub struct RawSpinLock<W = AtomicU32>(W);

pub struct Held<'a, W: Word = AtomicU32>(&'a W);

impl<W: Word> RawSpinLock<W> {
    #[inline(always)]
    pub fn try_lock(&self) -> Option<Held<'_, W>> {
        let mark = process::generation() + 1;
        (self.0.swap(mark, Acquire) != mark).then(|| Held(&self.0))
    }
}

impl RawSpinLock {
    #[inline(always)]
    pub fn lock(&self) -> Held<'_> {
        self.try_lock().unwrap_or_else(|| self.lock_when_free())
    }

    #[cold]
    fn lock_when_free(&self) -> Held<'_> {
        let mut spins = 0;
        loop {
            if self.0.load(Relaxed) != process::generation() + 1
                && let Some(held) = self.try_lock()
            {
                return held;
            }
            if spins < SPINS {
                spins += 1;
                std::hint::spin_loop();
            } else {
                // The holder has lost its processor, perhaps to this very thread.
                sleep::briefly(Duration::from_micros(1));
            }
        }
    }
}

impl<W: Word> Drop for Held<'_, W> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.store(0, Release);
    }
}

/// A child takes the value as it finds it. So change it only while also holding a lock that `fork` takes.
#[derive(Default)]
pub struct SpinLock<T> {
    lock: RawSpinLock,
    value: UnsafeCell<T>,
}

// SAFETY: only the holder of `lock` reaches `value`.
unsafe impl<T: Send> Sync for SpinLock<T> {}

impl<T> SpinLock<T> {
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        let _held = self.lock.lock();
        // SAFETY: the lock is held.
        work(unsafe { &mut *self.value.get() })
    }

    /// `None` also if another thread has the lock.
    #[inline(always)]
    pub fn try_with<R>(&self, work: impl FnOnce(&mut T) -> Option<R>) -> Option<R> {
        let _held = self.lock.try_lock()?;
        // SAFETY: the lock is held.
        work(unsafe { &mut *self.value.get() })
    }
}

#[cfg(test)]
mod models {
    use loom::cell::UnsafeCell;
    use loom::sync::Arc;
    use loom::thread::{JoinHandle, spawn, yield_now};

    use super::*;

    /// loom lets a plain store fall behind a swap that did not read it, which no processor does.
    impl Word for loom::sync::atomic::AtomicU32 {
        fn swap(&self, value: u32, order: Ordering) -> u32 {
            self.swap(value, order)
        }

        fn store(&self, value: u32, order: Ordering) {
            self.swap(value, order);
        }
    }

    /// A descriptor's lane. loom reports any access to a cell that is not ordered with a write.
    struct Lane {
        lock: RawSpinLock<loom::sync::atomic::AtomicU32>,
        is_attached: UnsafeCell<bool>,
        /// Stands for the socket's memory, which a close frees.
        calls: UnsafeCell<u32>,
    }

    impl Lane {
        fn new(word: u32) -> Arc<Self> {
            let (is_attached, calls) = (UnsafeCell::new(true), UnsafeCell::new(0));
            Arc::new(Self { lock: RawSpinLock(word.into()), is_attached, calls })
        }

        fn call(&self) -> bool {
            let Some(_held) = self.lock.try_lock() else { return false };
            // SAFETY: loom checks it.
            unsafe {
                let is_attached = self.is_attached.with(|it| *it);
                is_attached.then(|| self.calls.with_mut(|calls| *calls += 1)).is_some()
            }
        }

        /// Returns how many calls the socket has had.
        fn close(&self) -> u32 {
            let held = loop {
                match self.lock.try_lock() {
                    Some(held) => break held,
                    None => yield_now(),
                }
            };
            // SAFETY: loom checks it.
            unsafe {
                self.is_attached.with_mut(|it| *it = false);
                drop(held);
                self.calls.with_mut(|calls| *calls)
            }
        }
    }

    fn call_beside(lane: &Arc<Lane>) -> JoinHandle<bool> {
        let lane = Arc::clone(lane);
        spawn(move || lane.call())
    }

    #[test]
    fn a_call_ends_before_a_close_frees_the_socket_or_never_sees_it() {
        let mut builder = loom::model::Builder::new();
        builder.preemption_bound = Some(3);
        builder.check(|| {
            let lane = Lane::new(0);
            let callers = [call_beside(&lane), call_beside(&lane)];
            let calls = lane.close();
            assert_eq!(calls, callers.map(|it| u32::from(it.join().unwrap())).iter().sum());
        });
    }

    #[test]
    fn a_lock_that_a_parents_thread_held_goes_to_one_thread_at_a_time() {
        loom::model(|| {
            let lane = Lane::new(process::generation() + 2);
            let other = call_beside(&lane);
            let calls = u32::from(lane.call()) + u32::from(other.join().unwrap());
            assert!(calls > 0 && lane.close() == calls);
        });
    }
}
