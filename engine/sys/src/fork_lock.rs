//! Locks that `fork` takes, and the rule that comes with them.
//!
//! The library's fork handler runs last, when the others have taken their locks: those of the
//! program's `malloc` among them. So the holder of a lock that it waits for must run no foreign code,
//! which may allocate, and must not wait for a thread that does.

use std::ops::{Deref, DerefMut};
use std::sync::MutexGuard;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::lock::{Freeze, Lock};
use super::postponed::{Hold, Postponed};

static FORKS_WAITING: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static POSTPONED: Postponed = const { Postponed::new() };
}

/// Says that this thread holds a lock that `fork` takes. The result must outlive that lock's guard.
#[inline(always)]
pub fn hold() -> Hold {
    POSTPONED.with(Postponed::hold)
}

pub fn is_held() -> bool {
    POSTPONED.with(Postponed::is_held)
}

/// Runs `job`, which may call foreign code, as soon as this thread holds no lock that `fork` takes.
pub fn when_free(job: impl FnOnce() + 'static) {
    POSTPONED.with(|postponed| postponed.when_free(job));
}

/// Runs `take`, in which a forking thread takes its locks.
pub fn for_fork<R>(take: impl FnOnce() -> R) -> R {
    FORKS_WAITING.fetch_add(1, Relaxed);
    let taken = take();
    FORKS_WAITING.fetch_sub(1, Relaxed);
    taken
}

/// How a holder takes a lock under which foreign code runs.
pub fn lock_unless_forking<T>(lock: &Lock<T>) -> Option<MutexGuard<'_, T>> {
    const SPINS: u32 = 200;
    (0..).take_while(|_| FORKS_WAITING.load(Relaxed) == 0).find_map(|turn: u32| {
        if turn < SPINS {
            std::hint::spin_loop();
        } else {
            super::sleep::briefly(Duration::from_micros(1));
        }
        lock.try_lock()
    })
}

pub fn begin_child() {
    FORKS_WAITING.store(0, Relaxed);
}

/// A lock whose guard includes a [`Hold`], for those under which much of the library can run.
#[derive(Default)]
pub struct ForkLock<T: 'static>(Lock<T>);

pub struct Guard<'a, T> {
    value: MutexGuard<'a, T>,
    _hold: Hold,
}

impl<T> ForkLock<T> {
    pub const fn new(value: T) -> Self {
        Self(Lock::new(value))
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        Guard { value: self.0.lock(), _hold: hold() }
    }

    pub fn freezable(&self) -> &impl Freeze {
        &self.0
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::rc::Rc;

    use super::*;

    #[test]
    fn a_job_waits_for_the_last_lock_and_finds_it_free() {
        static OUTER: ForkLock<()> = ForkLock::new(());
        let (inner, runs) = (ForkLock::new(()), Rc::new(Cell::new(0)));
        let job = || {
            let runs = Rc::clone(&runs);
            move || runs.set(runs.get() + u32::from(OUTER.0.try_lock().is_some()))
        };
        let (first, second) = (OUTER.lock(), inner.lock());
        when_free(job());
        drop(second);
        assert_eq!(runs.get(), 0);
        drop(first);
        assert_eq!(runs.get(), 1);
        when_free(job());
        assert_eq!(runs.get(), 2);
    }
}
