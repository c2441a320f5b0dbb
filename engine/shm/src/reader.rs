//! One plain read: the front datagram, whole, into one buffer.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use keelgram_sys::memory::BorrowedMapping;

use crate::layout::{Header, PLACE_BYTES, RECORDS_AT};
use crate::queue::{Queue, Slot};
use crate::store::{Store, header_of};
use crate::{Flags, Peeked, Record, SocketState};

/// Keeps the inbox's address at hand for the length of one call.
pub struct Reader<'a> {
    store: &'a Store,
    memory: BorrowedMapping<'a, RECORDS_AT>,
}

impl Store {
    #[inline(always)]
    pub fn reader(&self) -> Reader<'_> {
        Reader { store: self, memory: self.memory.borrowed() }
    }
}

impl Reader<'_> {
    #[inline(always)]
    fn header(&self) -> &Header {
        header_of(&self.memory)
    }

    #[inline(always)]
    fn queue(&self) -> Queue<'_, AtomicU64> {
        self.store.queue_in(&self.memory)
    }

    #[inline(always)]
    pub fn state(&self) -> &SocketState {
        &self.header().socket
    }

    /// One look, which another reader can make miss.
    #[inline(always)]
    pub fn front(&self) -> Option<Slot> {
        self.queue().slot(self.queue().position())
    }

    /// Whether a read need neither follow a peek nor tell anyone.
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        let flags = Flags::from_bits_retain(self.header().control.flags.load(SeqCst));
        flags & (Flags::READER_SEEN | Flags::NOTIFY_ALWAYS) == Flags::READER_SEEN
            && self.header().readers.peeked.load(Relaxed) == Peeked::Neither as u32
    }

    /// Like [`Store::record`].
    #[inline(always)]
    pub fn record(&self, slot: Slot) -> Option<Record> {
        self.store.record_in(&self.memory, slot).ok()
    }

    /// Copies the payload of a slot that `record` accepted, which `buffer` is just long enough for.
    /// False if another reader got it.
    #[inline(always)]
    pub fn take(&self, slot: Slot, buffer: &mut [u8]) -> bool {
        self.memory.read(self.store.start_of(slot) + PLACE_BYTES, buffer);
        self.queue().take(slot)
    }

    /// Call after `take`. Returns whether the reader is now on the heels of a writer.
    #[inline(always)]
    pub fn look_past(&self, slot: Slot) -> bool {
        self.store.look_past_in(self.queue(), slot)
    }

    /// If so, call [`Store::make_room`] after `take`.
    #[inline(always)]
    pub fn has_waiting_senders(&self) -> bool {
        let control = &self.header().control;
        control.stalled_since.load(SeqCst) != 0 || control.has_sleepers.load(SeqCst) != 0
    }
}
