//! Moving cache lines between processors before they are needed. Nothing here affects what is read
//! or written.
//!
//! A line's crossing costs more than all the rest of a send, and an atomic instruction waits for every
//! crossing begun before it. So lines are asked for many at a time, to share one wait.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use super::layout::{ENTRIES, ENTRIES_AT, PLACE_BYTES, RECORDS_AT};
use super::queue::Slot;
use super::store::{Store, size_with_header};

const LINE_BYTES: usize = PLACE_BYTES;
/// A record's header and the start of its payload. A copy of more fetches ahead by itself.
const START_BYTES: usize = 2 * LINE_BYTES;
const BURST_BYTES: usize = 2048;
const BURST_DATAGRAMS: u64 = 32;

/// A reader's guesses.
#[derive(Default)]
pub struct Foresight {
    /// Where the next record will be if the same writer goes on.
    next_record: AtomicUsize,
    fetched_until: AtomicU64,
}

impl Foresight {
    pub fn forget(&self) {
        self.fetched_until.store(0, Relaxed);
    }
}

impl Store {
    /// A spinning reader shares the lines that a writer is about to fill.
    #[inline(always)]
    pub(super) fn claim_lines(&self, record_at: usize) {
        self.memory.prefetch_for_write(entry_at(self.queue().tail_hint.load(Relaxed)));
        lines(record_at, START_BYTES).for_each(|line| self.memory.prefetch_for_write(line));
    }

    /// For a writer that has just published `bytes`, and is likely to go on.
    #[inline(always)]
    pub fn claim_ahead(&self, bytes: usize) {
        let (size, next) = (size_with_header(bytes), self.next_space());
        if next.wrapping_sub(size) % BURST_BYTES < size && size < BURST_BYTES / 2 {
            let position = self.queue().tail_hint.load(Relaxed);
            let records = lines(RECORDS_AT + next, BURST_BYTES);
            let entries = lines(entry_at(position.wrapping_add(8)), 3 * LINE_BYTES);
            records.chain(entries).for_each(|line| self.memory.prefetch_for_write(line));
        }
    }

    /// Lets a record cross together with its entry, rather than after it.
    #[inline(always)]
    pub fn fetch_next_record(&self) {
        self.fetch_start(self.foresight.next_record.load(Relaxed));
    }

    /// Call after taking `slot`.
    #[inline(always)]
    pub fn look_past(&self, slot: Slot) {
        let Foresight { next_record, fetched_until } = &self.foresight;
        next_record.store(self.start_of(slot) + size_with_header(slot.bytes), Relaxed);
        let next = slot.position.wrapping_add(1);
        if next >= fetched_until.load(Relaxed) && self.queue().slot(next).is_some() {
            self.fetch_backlog(next);
        }
    }

    #[inline(never)]
    fn fetch_backlog(&self, first: u64) {
        lines(entry_at(first), (BURST_DATAGRAMS as usize + 8) * size_of::<AtomicU64>())
            .for_each(|line| self.memory.prefetch(line));
        let slots = (0..BURST_DATAGRAMS).map_while(|it| self.queue().slot(first.wrapping_add(it)));
        let count = slots.map(|slot| self.fetch_start(self.start_of(slot))).count();
        self.foresight.fetched_until.store(first.wrapping_add(count as u64), Relaxed);
    }

    #[inline(always)]
    fn fetch_start(&self, record_at: usize) {
        lines(record_at, START_BYTES).for_each(|line| self.memory.prefetch(line));
    }
}

#[inline(always)]
fn entry_at(position: u64) -> usize {
    ENTRIES_AT + position as usize % ENTRIES * size_of::<AtomicU64>()
}

#[inline(always)]
fn lines(start: usize, bytes: usize) -> impl Iterator<Item = usize> {
    (0..bytes / LINE_BYTES).map(move |line| start + line * LINE_BYTES)
}
