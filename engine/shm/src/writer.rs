//! One sender's small datagrams, each written after the last with nothing worked out again.
//!
//! [`Inbox::push`] finds a chunk, gives pages their memory, annotates, and stalls a full inbox. A
//! [`Writer`] takes the same steps in shared memory, but only where none of that is needed. So it
//! keeps within pages that have memory and a stretch of the ring, and leaves the rest to `push`.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::doorbell::Doorbell;
use crate::layout::{CHUNK_STATES_AT, ChunkState, MAX_CHUNKS, PLACE_BYTES, RECORDS_AT};
use crate::prefetch::entry_at;
use crate::queue::{Allowance, Slot};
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
    /// Where the chunk starts among the records, and how far it may be filled.
    chunk_at: u32,
    chunk_limit: u32,
    allowance: Allowance,
    /// A deeper queue may be a new high-water mark.
    max_depth_bytes: u64,
}

impl Writer {
    /// Beside a longer copy, the work that it saves hardly counts.
    pub const MAX_BYTES: usize = 1023;

    /// It writes nothing until it has been renewed.
    pub fn new(inbox: Arc<Inbox>, record: Record, epoch: u32) -> Self {
        Self {
            id: inbox.writer_id(),
            inbox,
            record,
            epoch,
            flags: Flags::empty(),
            chunk: 0,
            chunk_at: 0,
            chunk_limit: 0,
            allowance: Allowance::default(),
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
            self.chunk_limit = 0;
            return false;
        }
        self.record.flags.set(RecordFlags::LOCATED, flags.contains(Flags::LOCATE));
        (self.flags, self.chunk) = (flags, chunk as u8);
        self.chunk_at = (chunk * inbox.shape.chunk_bytes) as u32;
        self.chunk_limit = inbox.appendable_bytes(chunk) as u32;
        self.allowance =
            inbox.queue().allowance(inbox.quota_datagrams()).ending_by(inbox.backed_entries());
        self.max_depth_bytes = inbox.depth_worth_noting().min(inbox.shape.max_quota_bytes as u64);
        true
    }

    /// Returns false if nothing was published. It makes no call of libc's but `memcpy`.
    #[inline(always)]
    pub fn write(&self, payload: &[u8]) -> bool {
        self.write_if(payload, |_| true)
    }

    /// Asks `is_wanted` just before it publishes.
    #[inline(always)]
    pub(crate) fn write_if(&self, payload: &[u8], is_wanted: impl FnOnce(Slot) -> bool) -> bool {
        let (inbox, size) = (&*self.inbox, size_with_header(payload.len()));
        let memory = &inbox.records().borrowed();
        let (control, queue) = (&header_of(memory).control, inbox.queue_in(memory));
        let chunks: &[ChunkState] = memory.slice(CHUNK_STATES_AT, MAX_CHUNKS);
        let chunk = &chunks[usize::from(self.chunk) % MAX_CHUNKS];
        let is_usual = control.epoch.load(SeqCst) == self.epoch
            && control.flags.load(Relaxed) == self.flags.bits()
            && control.stalled_since.load(SeqCst) == 0;
        if !is_usual || chunk.writer.compare_exchange(0, self.id, Acquire, Relaxed).is_err() {
            return false;
        }
        let used = chunk.used_bytes.load(Relaxed) as usize;
        let mut end = None;
        if used + size < self.chunk_limit as usize {
            let place = (self.chunk_at as usize + used) / PLACE_BYTES;
            let start = RECORDS_AT + place * PLACE_BYTES;
            // A spinning reader shares these lines.
            memory.prefetch_for_write(start + PLACE_BYTES);
            memory.prefetch_for_write(entry_at(queue.tail_hint.load(Relaxed)));
            memory.write_line_and_rest(start, zerocopy::transmute_ref!(&self.record), payload);
            let max_bytes = control.quota_bytes.load(Relaxed).min(self.max_depth_bytes);
            end = queue.publish_within(&self.allowance, max_bytes, place, payload.len(), is_wanted);
        }
        let Some(end) = end else {
            chunk.writer.store(0, Release);
            return false;
        };
        chunk.used_bytes.store((used + size) as u32, Relaxed);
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
