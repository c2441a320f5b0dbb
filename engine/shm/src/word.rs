//! The one kind of atomic that the queue and the doorbell are built from, so that loom can stand in.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Release, SeqCst};

/// `replace` orders every earlier access before every later `get`.
pub trait Word {
    fn get(&self) -> u64;
    fn set(&self, value: u64);
    fn replace(&self, expected: u64, value: u64) -> bool;
}

impl Word for AtomicU64 {
    #[inline(always)]
    fn get(&self) -> u64 {
        self.load(SeqCst)
    }

    #[inline(always)]
    fn set(&self, value: u64) {
        self.store(value, Release);
    }

    #[inline(always)]
    fn replace(&self, expected: u64, value: u64) -> bool {
        self.compare_exchange(expected, value, SeqCst, SeqCst).is_ok()
    }
}
