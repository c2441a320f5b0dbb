//! Getting records from one processor's cache to another's.
//!
//! A line's crossing costs more than all the rest of a send, and publishing waits for the lines just
//! written. So lines are asked for early, and many at a time.

use std::io::IoSlice;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use keelgram_sys::memory::LINE_BYTES;

use crate::layout::{ENTRIES, ENTRIES_AT, PLACE_BYTES, RECORDS_AT, Record};
use crate::long_copy::{LongCopies, Way};
use crate::queue::{Queue, Slot};
use crate::store::{Store, size_with_header};

/// A stream of payloads this long may be quicker through memory than from cache to cache.
const LONG_BYTES: usize = 1024;
/// A record's header and the start of its payload. A copy of more fetches ahead by itself.
const START_BYTES: usize = 2 * LINE_BYTES;
const BURST_BYTES: usize = 2048;
const BURST_DATAGRAMS: u64 = 32;

/// This process's guesses. A wrong one costs only time.
#[derive(Default)]
pub struct PrefetchHints {
    /// Where the next record will be if the same writer goes on.
    next_record: AtomicUsize,
    fetched_until: AtomicU64,
    is_streaming: AtomicBool,
    headers_repeat: AtomicBool,
    long_copies: LongCopies,
}

impl PrefetchHints {
    pub fn forget(&self) {
        self.fetched_until.store(0, Relaxed);
    }
}

impl Store {
    /// Writes a record.
    #[inline(always)]
    pub(crate) fn fill(&self, start: usize, record: &Record, parts: &[IoSlice<'_>]) {
        let (memory, mut at) = (self.records(), start + PLACE_BYTES);
        // A spinning reader shares these lines.
        memory.prefetch_for_write(at);
        memory.prefetch_for_write(entry_at(self.queue().tail_hint.load(Relaxed)));
        // Datagrams of one size land where earlier ones did, so their headers often repeat.
        let repeats = memory.write_line_and_rest(start, zerocopy::transmute_ref!(record), &[]);
        self.hints.headers_repeat.store(repeats, Relaxed);
        for part in parts {
            if part.len() >= LONG_BYTES && self.hints.is_streaming.load(Relaxed) {
                self.hints.long_copies.write(part.len(), move |way| match way {
                    Way::PastCache => memory.write_past_cache(at, part),
                    Way::ThroughCache => memory.write(at, part),
                });
            } else {
                memory.write(at, part);
            }
            at += part.len();
        }
    }

    /// Call after publishing `bytes`, saying whether more is likely to follow at once.
    #[inline(always)]
    pub fn expect_more(&self, is_streaming: bool, bytes: usize) {
        self.hints.is_streaming.store(is_streaming, Relaxed);
        if is_streaming && bytes < LONG_BYTES {
            let (size, next) = (size_with_header(bytes), self.next_space());
            if next.wrapping_sub(size) % BURST_BYTES < size {
                // The burst after next, so that its lines have crossed before they are needed.
                self.claim_records(RECORDS_AT + next + BURST_BYTES.next_multiple_of(size), size);
            }
        }
    }

    #[inline(never)]
    fn claim_records(&self, first: usize, size: usize) {
        let memory = self.records();
        let kept = if self.hints.headers_repeat.load(Relaxed) { PLACE_BYTES } else { 0 };
        for start in (first..first + BURST_BYTES).step_by(size) {
            memory.prefetch(start);
            lines(start + kept, size - kept).for_each(|line| memory.prefetch_for_write(line));
        }
        let entries = entry_at(self.queue().tail_hint.load(Relaxed).wrapping_add(8));
        lines(entries, 3 * LINE_BYTES).for_each(|line| memory.prefetch_for_write(line));
    }

    /// Lets a record cross together with its entry, rather than after it.
    #[inline(always)]
    pub fn prefetch_next_record(&self) {
        self.fetch_start(self.hints.next_record.load(Relaxed));
    }

    /// Call after taking `slot`.
    #[inline(always)]
    pub fn look_past(&self, slot: Slot) {
        self.look_past_in(self.queue(), slot);
    }

    /// Returns whether more has come, but less than two bursts.
    #[inline(always)]
    pub(crate) fn look_past_in(&self, queue: Queue<'_, AtomicU64>, slot: Slot) -> bool {
        let PrefetchHints { next_record, fetched_until, .. } = &self.hints;
        next_record.store(self.start_of(slot) + size_with_header(slot.bytes), Relaxed);
        let next = slot.position.wrapping_add(1);
        next >= fetched_until.load(Relaxed)
            && queue.slot(next).is_some()
            && self.fetch_backlog(next)
    }

    /// Returns whether the backlog is short.
    #[inline(never)]
    fn fetch_backlog(&self, first: u64) -> bool {
        lines(entry_at(first), (BURST_DATAGRAMS as usize + 8) * size_of::<AtomicU64>())
            .for_each(|line| self.memory.prefetch(line));
        let slots = (0..BURST_DATAGRAMS).map_while(|it| self.queue().slot(first.wrapping_add(it)));
        let count = slots.map(|slot| self.fetch_start(self.start_of(slot))).count() as u64;
        self.hints.fetched_until.store(first.wrapping_add(count), Relaxed);
        count < BURST_DATAGRAMS || self.queue().slot(first.wrapping_add(2 * count - 1)).is_none()
    }

    #[inline(always)]
    fn fetch_start(&self, record_at: usize) {
        lines(record_at, START_BYTES).for_each(|line| self.memory.prefetch(line));
    }
}

#[inline(always)]
pub(crate) fn entry_at(position: u64) -> usize {
    ENTRIES_AT + position as usize % ENTRIES * size_of::<AtomicU64>()
}

#[inline(always)]
fn lines(start: usize, bytes: usize) -> impl Iterator<Item = usize> {
    (0..bytes / LINE_BYTES).map(move |line| start + line * LINE_BYTES)
}
