//! A mutex that can be held across `fork`, and a cheaper lock for short holds.

mod spin;

use std::cell::UnsafeCell;
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

pub use spin::{RawSpinLock, SpinLock};

/// Ignores poisoning: a guest in another program carries on.
pub struct Lock<T: 'static> {
    mutex: Mutex<T>,
    held: UnsafeCell<Option<MutexGuard<'static, T>>>,
}

// SAFETY: `held` is touched only by the thread that holds `mutex`.
unsafe impl<T: Send> Sync for Lock<T> {}
// SAFETY: `held` is empty whenever the lock may move.
unsafe impl<T: Send> Send for Lock<T> {}

impl<T> Lock<T> {
    pub const fn new(value: T) -> Self {
        Self { mutex: Mutex::new(value), held: UnsafeCell::new(None) }
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.mutex.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.mutex.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(error)) => Some(error.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}

impl<T: Default> Default for Lock<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

/// Something that no other thread may be changing at the moment of a `fork`.
pub trait Freeze {
    /// # Safety
    /// The value must stay in place until this thread, or its copy in a child, calls `thaw`.
    unsafe fn freeze(&self);
    /// # Safety
    /// This thread must have called `freeze`.
    unsafe fn thaw(&self);
}

impl<T> Freeze for Lock<T> {
    unsafe fn freeze(&self) {
        // SAFETY: the caller keeps the lock in place, and the guard makes `held` ours.
        unsafe { *self.held.get() = Some((*std::ptr::from_ref(self)).lock()) }
    }

    unsafe fn thaw(&self) {
        // SAFETY: this thread holds the mutex until the taken guard drops.
        drop(unsafe { (*self.held.get()).take() });
    }
}
