//! Room for records.
//!
//! A writer locks one of many chunks and appends to it. It never waits: if a chunk is locked it takes
//! another, so a stopped writer pins one chunk and delays nobody. Readers free nothing; a chunk
//! starts again once the head has passed the last record published from it.

use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use keelgram_sys::memory::PAGE_BYTES;
use keelgram_sys::process;

use crate::backing::Claim;
use crate::layout::{CHUNK_STATES_AT, ChunkState, ENTRIES_AT, MAX_CHUNKS, RECORDS_AT};
use crate::queue::Rejected;
use crate::store::Store;

/// A chunk whose records have all been read starts again at these marks, which keeps a quiet socket
/// in the cache and out of memory.
const RESTART_BYTES: usize = 16 << 10;
/// A writer whose process id means nothing to the others.
const STRANGER: u32 = u32::MAX;

/// Space in a locked chunk.
pub struct Space<'a> {
    chunk: &'a ChunkState,
    /// From the start of the first chunk.
    pub offset: usize,
    end_in_chunk: usize,
}

impl Space<'_> {
    #[inline(always)]
    pub fn keep_until(self, position: u64) {
        self.chunk.used_bytes.store(self.end_in_chunk as u32, Relaxed);
        self.chunk.needed_until.store(position, Relaxed);
    }
}

impl Drop for Space<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.chunk.writer.store(0, Release);
    }
}

impl Store {
    #[inline(always)]
    pub(crate) fn allocate<'a>(&'a self, bytes: usize) -> Result<Space<'a>, Rejected> {
        // Taken apart, so that the usual case stays in registers.
        let parts = |space: Space<'a>| {
            let space = ManuallyDrop::new(space);
            (space.chunk, space.offset, space.end_in_chunk)
        };
        let (chunk, offset, end_in_chunk) =
            match self.append_to(self.last_chunk.load(Acquire), bytes) {
                Some(space) => parts(space),
                None => parts(self.search(bytes)?),
            };
        Ok(Space { chunk, offset, end_in_chunk })
    }

    /// Where `allocate` is likely to find room next.
    #[inline(always)]
    pub(crate) fn next_space(&self) -> usize {
        let index = self.last_chunk.load(Relaxed);
        index * self.shape.chunk_bytes + self.chunk_state(index).used_bytes.load(Relaxed) as usize
    }

    /// How far a chunk can be filled with no page to provide, and no mark at which it might restart.
    pub(crate) fn appendable_bytes(&self, index: usize) -> usize {
        let used = self.chunk_state(index).used_bytes.load(Relaxed) as usize;
        let mark = (used + 1).next_multiple_of(RESTART_BYTES).min(self.shape.chunk_bytes);
        let pages = (used.saturating_sub(1) / PAGE_BYTES * PAGE_BYTES..mark).step_by(PAGE_BYTES);
        let chunk_at = RECORDS_AT + index * self.shape.chunk_bytes;
        let backed = pages.take_while(|page| self.backing.covers(chunk_at + page));
        backed.last().map_or(0, |page| page + PAGE_BYTES)
    }

    #[cold]
    fn search(&self, bytes: usize) -> Result<Space<'_>, Rejected> {
        // Only the first and last pages of the chunk states have had memory from the start.
        self.provide(PAGE_BYTES, ENTRIES_AT - ENTRIES_AT % PAGE_BYTES, Claim::Regardless)?;
        let first_fit = || {
            for index in 0..self.shape.chunks {
                self.reach(index)?;
                if let Some(space) = self.append_to(index, bytes) {
                    self.last_chunk.store(index, Release);
                    return Ok(space);
                }
            }
            Err(Rejected::Full)
        };
        first_fit().or_else(|_| {
            self.recover_from_dead_writers();
            first_fit()
        })
    }

    #[inline(always)]
    fn append_to(&self, index: usize, bytes: usize) -> Option<Space<'_>> {
        let chunk = self.chunk_state(index);
        chunk.writer.compare_exchange(0, self.writer_id(), Acquire, Relaxed).ok()?;
        let mut space = Space { chunk, offset: index * self.shape.chunk_bytes, end_in_chunk: 0 };
        let mut start = (chunk.used_bytes.load(Relaxed) as usize).next_multiple_of(64);
        let at_mark =
            start % RESTART_BYTES + bytes >= RESTART_BYTES || start >= self.shape.chunk_bytes;
        if at_mark && self.queue().has_passed(chunk.needed_until.load(Relaxed)) {
            start = 0;
        }
        space.offset += start;
        space.end_in_chunk = start + bytes;
        (start + bytes <= self.shape.chunk_bytes).then_some(space)
    }

    fn recover_from_dead_writers(&self) {
        let own = self.writer_id();
        for chunk in self.chunk_states().iter().filter(|_| own != STRANGER) {
            let writer = chunk.writer.load(Relaxed);
            if !matches!(writer, 0 | STRANGER)
                && process::is_gone(writer)
                && chunk.writer.compare_exchange(writer, own, Acquire, Relaxed).is_ok()
            {
                // It may have published a record that the chunk's state does not show.
                let space = Space { chunk, offset: 0, end_in_chunk: self.shape.chunk_bytes };
                space.keep_until(self.queue().end_from(0));
            }
        }
    }

    #[inline(always)]
    pub(crate) fn writer_id(&self) -> u32 {
        if self.shares_pid_namespace() { process::id() } else { STRANGER }
    }

    #[inline(always)]
    fn chunk_state(&self, index: usize) -> &ChunkState {
        &self.memory.slice(CHUNK_STATES_AT, MAX_CHUNKS)[index % MAX_CHUNKS]
    }

    pub(crate) fn chunk_states(&self) -> &[ChunkState] {
        self.memory.slice(CHUNK_STATES_AT, self.shape.chunks)
    }
}
