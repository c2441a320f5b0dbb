//! One sender's small datagrams, each written after the last with nothing worked out again.
//!
//! [`Inbox::push`] finds a chunk, gives pages their memory, annotates, and stalls a full inbox. A
//! [`Writer`] takes the same steps in shared memory, but only where none of that is needed. So it
//! keeps within a page that is in use and a stretch of the ring, and leaves the rest to `push`.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use keelgram_sys::memory::PAGE_BYTES;

use crate::doorbell::Doorbell;
use crate::layout::{CHUNK_STATES_AT, ChunkState, MAX_CHUNKS, PLACE_BYTES, RECORDS_AT};
use crate::prefetch::entry_at;
use crate::queue::Allowance;
use crate::store::{header_of, size_with_header};
use crate::{Flags, Inbox, Record, RecordFlags};

/// It has the process's id, so a forked child must not use its parent's.
pub struct Writer {
    inbox: Arc<Inbox>,
    record: Record,
    epoch: u32,
    id: u32,
    flags: Flags,
    chunk: u8,
    /// Where the chunk starts in the file.
    chunk_at: u32,
    allowance: Allowance,
    /// A deeper queue may be a new high-water mark.
    max_depth_bytes: u64,
}

impl Writer {
    /// It writes nothing until it has been renewed.
    pub fn new(inbox: Arc<Inbox>, record: Record, epoch: u32) -> Self {
        let (id, flags, allowance) = (inbox.writer_id(), Flags::empty(), Allowance::default());
        Self {
            inbox,
            record,
            epoch,
            id,
            flags,
            chunk: 0,
            chunk_at: 0,
            allowance,
            max_depth_bytes: 0,
        }
    }

    #[inline(always)]
    pub fn inbox(&self) -> &Inbox {
        &self.inbox
    }

    /// Call after a `push`, to go on from there. Returns false if this inbox needs a `push` every time.
    pub fn renew(&mut self) -> bool {
        let inbox = &*self.inbox;
        let (flags, chunk) = (inbox.flags(), inbox.last_chunk.load(Acquire));
        let needs_push = (Flags::ANNOTATIONS - Flags::LOCATE) | Flags::NOTIFY_ALWAYS;
        if flags.intersects(needs_push) || !flags.contains(Flags::READER_SEEN) {
            self.allowance = Allowance::default();
            return false;
        }
        self.record.flags.set(RecordFlags::LOCATED, flags.contains(Flags::LOCATE));
        (self.flags, self.chunk) = (flags, chunk as u8);
        self.chunk_at = (RECORDS_AT + chunk * inbox.shape.chunk_bytes) as u32;
        self.allowance =
            inbox.queue().allowance(inbox.quota_datagrams()).ending_by(inbox.backed_entries());
        self.max_depth_bytes = inbox.depth_worth_noting().min(inbox.shape.max_quota_bytes as u64);
        true
    }

    /// Returns false if nothing was published. It makes no call of libc's but `memcpy`.
    #[inline(always)]
    pub fn write(&self, payload: &[u8]) -> bool {
        let (inbox, size) = (&*self.inbox, size_with_header(payload.len()));
        let memory = inbox.records();
        let (control, queue) = (&header_of(memory).control, inbox.queue_in(memory));
        let chunks: &[ChunkState] = memory.slice(CHUNK_STATES_AT, MAX_CHUNKS);
        let chunk = &chunks[usize::from(self.chunk) % MAX_CHUNKS];
        let used = chunk.used_bytes.load(Relaxed);
        let (start, in_page) = (self.chunk_at as usize + used as usize, used as usize % PAGE_BYTES);
        let is_usual = in_page != 0
            && in_page.is_multiple_of(PLACE_BYTES)
            && in_page + size < PAGE_BYTES
            && (used as usize) < inbox.shape.chunk_bytes
            && control.epoch.load(SeqCst) == self.epoch
            && control.flags.load(Relaxed) == self.flags.bits()
            && control.stalled_since.load(SeqCst) == 0;
        if !is_usual || chunk.writer.compare_exchange(0, self.id, Acquire, Relaxed).is_err() {
            return false;
        }
        let mut end = None;
        if chunk.used_bytes.load(Relaxed) == used {
            // A spinning reader shares these lines.
            memory.prefetch_for_write(start + PLACE_BYTES);
            memory.prefetch_for_write(entry_at(queue.tail_hint.load(Relaxed)));
            memory.write_line_and_rest(start, zerocopy::transmute_ref!(&self.record), payload);
            let max_bytes = control.quota_bytes.load(Relaxed).min(self.max_depth_bytes);
            let place = (start - RECORDS_AT) / PLACE_BYTES;
            end = queue.publish_within(&self.allowance, max_bytes, place, payload.len());
        }
        let Some(end) = end else {
            chunk.writer.store(0, Release);
            return false;
        };
        chunk.used_bytes.store(used + size as u32, Relaxed);
        chunk.needed_until.store(end, Relaxed);
        chunk.writer.store(0, Release);
        let doorbell = Doorbell { state: &control.doorbell, eventfd: &inbox.doorbell };
        if doorbell.is_armed() || control.flags.load(SeqCst) != self.flags.bits() {
            self.notify();
        }
        true
    }

    #[cold]
    #[inline(never)]
    fn notify(&self) {
        self.inbox.notify_readers();
    }
}
