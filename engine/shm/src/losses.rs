//! What a socket has lost, for `SO_RXQ_OVFL`.

use std::sync::atomic::Ordering::Relaxed;

use crate::store::Store;

impl Store {
    /// The count wraps, as Linux's does.
    pub fn note_drops(&self, datagrams: u32) {
        if datagrams != 0 {
            self.header().writers.drops.fetch_add(datagrams, Relaxed);
        }
    }

    pub fn note_kernel_drops(&self, total: u32) {
        self.header().writers.kernel_drops.store(total, Relaxed);
    }

    /// From the inbox and from the kernel's queue together.
    pub fn all_drops(&self) -> u32 {
        let writers = &self.header().writers;
        writers.drops.load(Relaxed).wrapping_add(writers.kernel_drops.load(Relaxed))
    }
}
