//! What writers note for `keelgram stat` and `keelgram capture`.

use std::sync::atomic::Ordering::Relaxed;

use super::Flag;
use super::store::Store;

/// A lower mark is only sampled: to keep it exact, writers would have to watch the readers' cache line.
const EXACT_ABOVE_BYTES: u64 = 16 << 10;

impl Store {
    /// The most payload that has waited unread.
    pub fn high_water_bytes(&self) -> usize {
        let noted = self.header().writers.high_water_bytes.load(Relaxed) as usize;
        noted.max(self.queue().depth().bytes)
    }

    #[inline(always)]
    pub(super) fn note_depth(&self, at_most_bytes: usize) {
        let mark = &self.header().writers.high_water_bytes;
        if at_most_bytes as u64 > mark.load(Relaxed).max(EXACT_ABOVE_BYTES) {
            self.raise_high_water();
        }
    }

    #[cold]
    fn raise_high_water(&self) {
        let bytes = self.queue().depth().bytes as u64;
        self.header().writers.high_water_bytes.fetch_max(bytes, Relaxed);
    }

    /// Has writers note each arrival until `time`, since the holder may read it much later.
    pub fn stamp_until(&self, time: u64) {
        self.header().writers.captured_until.store(time, Relaxed);
        self.set(Flag::Captured, true);
    }

    pub(super) fn stop_stamping_if_due(&self, now: u64) {
        if now > self.header().writers.captured_until.load(Relaxed) {
            self.set(Flag::Captured, false);
        }
    }
}
