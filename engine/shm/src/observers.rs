//! What writers note for `keelgram stat` and `keelgram capture`.

use std::sync::atomic::Ordering::Relaxed;

use keelgram_ops::stats::files::MemoryFile;
use rustix::fs::OFlags;
use rustix::mm::MapFlags;

use crate::store::Store;
use crate::{FILE_NAME, Flags};

/// A lower mark is only sampled: to keep it exact, writers would have to watch the readers' cache line.
const EXACT_ABOVE_BYTES: u64 = 16 << 10;

/// If `file` is an inbox, has its writers note each arrival until `time`, since the holder may read
/// it much later.
pub fn stamp_until(file: &MemoryFile, time: u64) {
    let file = file.open_if(FILE_NAME, OFlags::RDWR);
    if let Some(inbox) = file.and_then(|file| Store::open(file, MapFlags::SHARED).ok()) {
        inbox.header().writers.captured_until.store(time, Relaxed);
        inbox.set(Flags::CAPTURED, true);
    }
}

impl Store {
    /// The most payload that has waited unread.
    pub fn high_water_bytes(&self) -> usize {
        let noted = self.header().writers.high_water_bytes.load(Relaxed) as usize;
        noted.max(self.queue().depth().bytes)
    }

    #[inline(always)]
    pub(crate) fn note_depth(&self, at_most_bytes: usize) {
        if at_most_bytes as u64 > self.depth_worth_noting() {
            self.raise_high_water();
        }
    }

    #[inline(always)]
    pub(crate) fn depth_worth_noting(&self) -> u64 {
        self.header().writers.high_water_bytes.load(Relaxed).max(EXACT_ABOVE_BYTES)
    }

    #[cold]
    fn raise_high_water(&self) {
        let bytes = self.queue().depth().bytes as u64;
        self.header().writers.high_water_bytes.fetch_max(bytes, Relaxed);
    }

    pub(crate) fn stop_stamping_if_due(&self, now: u64) {
        if now > self.header().writers.captured_until.load(Relaxed) {
            self.set(Flags::CAPTURED, false);
        }
    }
}
