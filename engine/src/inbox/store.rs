//! An inbox's memory: writing and reading records. Everything in it is checked before use.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use rustix::mm::MapFlags;
use zerocopy::IntoBytes;

use super::layout::{
    CHUNK_STATES_AT, ChunkState, ENTRIES, ENTRIES_AT, FILE_NAME, Header, PLACE_BYTES, RECORDS_AT,
    Record, Shape,
};
use super::lines::Foresight;
use super::queue::{Queue, Rejected, Slot};
use crate::envelope::Kind;
use crate::sys::memory::{self, Mapping};
use crate::sys::{Errno, Result, process};

pub struct Store {
    pub(super) memory: Mapping<RECORDS_AT>,
    pub(super) shape: Shape,
    pub(super) last_chunk: AtomicUsize,
    head_seen: AtomicU64,
    pub(super) foresight: Foresight,
}

/// The memory holds something that no well-behaved writer leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Corrupt;

impl Store {
    pub fn create(kind: Kind) -> Result<(Self, OwnedFd)> {
        let shape = Shape::of(kind);
        let file = memory::create_file(FILE_NAME, shape.file_bytes())?;
        let store = Self::new(Mapping::new(&file, MapFlags::SHARED)?, shape);
        store.format();
        Ok((store, file))
    }

    /// Maps an inbox of this version.
    pub fn open(file: impl AsFd, sharing: MapFlags) -> Result<Self> {
        let memory = Mapping::new(file, sharing)?;
        let shapes = [Kind::Udp, Kind::Rds].map(Shape::of);
        let shape = shapes.into_iter().find(|shape| shape.file_bytes() == memory.bytes());
        let store = Self::new(memory, shape.ok_or(Errno::PROTO)?);
        if store.is_intact() { Ok(store) } else { Err(Errno::PROTO) }
    }

    fn new(memory: Mapping<RECORDS_AT>, shape: Shape) -> Self {
        Self {
            memory,
            shape,
            last_chunk: AtomicUsize::new(0),
            head_seen: AtomicU64::new(0),
            foresight: Foresight::default(),
        }
    }

    pub fn format(&self) {
        let notices = &self.header().notices;
        notices.format.store(self.shape.format, Relaxed);
        notices.pid_namespace.store(process::pid_namespace(), Relaxed);
    }

    /// Makes the inbox as it was when new, but for its format, if it has had so little use that this
    /// is quick. Nobody else may have it.
    pub fn wipe(&self) -> bool {
        const MOST_ENTRIES: usize = 64;
        const ZEROS: [u8; CHUNK_STATES_AT + size_of::<ChunkState>()] = [0; _];
        let is_light = self.queue().end_from(0) <= MOST_ENTRIES as u64
            && self.chunk_states()[0].used_bytes.load(Relaxed) <= 16 << 10
            && self.last_chunk.load(Relaxed) == 0;
        if is_light {
            self.memory.write(0, &ZEROS);
            self.memory.write(ENTRIES_AT, &ZEROS[..MOST_ENTRIES * size_of::<AtomicU64>()]);
            self.head_seen.store(0, Relaxed);
            self.foresight.forget();
        }
        is_light
    }

    #[inline]
    pub fn kind(&self) -> Kind {
        self.shape.kind
    }

    #[inline]
    pub fn is_intact(&self) -> bool {
        self.header().notices.format.load(Relaxed) == self.shape.format
    }

    #[inline(always)]
    pub fn header(&self) -> &Header {
        &self.memory.slice(0, 1)[0]
    }

    #[inline(always)]
    pub fn queue(&self) -> Queue<'_, AtomicU64> {
        let header = self.header();
        Queue {
            entries: self.memory.slice(ENTRIES_AT, ENTRIES),
            head: &header.readers.head,
            tail_hint: &header.writers.tail_hint,
            head_seen: &self.head_seen,
        }
    }

    /// Allocates, fills and publishes. `bytes` is the length of `parts` together.
    #[inline(always)]
    pub(super) fn append(
        &self,
        record: &Record,
        parts: &[IoSlice<'_>],
        bytes: usize,
        is_wanted: impl FnMut(Slot) -> bool,
    ) -> Result<u64, Rejected> {
        let (size, queue) = (size_with_header(bytes), self.queue());
        let space = self.allocate(size).ok_or(Rejected::Full)?;
        let start = RECORDS_AT + space.offset;
        self.fill(start, record, parts);
        let position = queue.publish(space.offset / PLACE_BYTES, bytes, is_wanted)?;
        space.keep_until(position.wrapping_add(1));
        Ok(position)
    }

    /// Copies the record of `slot`. Like `copy_payload`, this holds only if the slot is still unread
    /// afterwards.
    #[inline(always)]
    pub fn record(&self, slot: Slot) -> Result<Record, Corrupt> {
        let start = self.start_of(slot);
        if start + PLACE_BYTES + slot.bytes > self.memory.bytes()
            || slot.bytes > self.shape.chunk_bytes
        {
            return Err(Corrupt);
        }
        self.memory.prefetch(start + PLACE_BYTES);
        let mut record = Record::default();
        self.memory.read(start, record.as_mut_bytes());
        Ok(record)
    }

    /// For a slot that `record` accepted. Returns how many bytes fitted.
    #[inline(always)]
    pub fn copy_payload(&self, slot: Slot, parts: &mut [IoSliceMut<'_>]) -> usize {
        let start = self.start_of(slot) + PLACE_BYTES;
        let mut copied = 0;
        for part in parts {
            let length = part.len().min(slot.bytes - copied);
            self.memory.read(start + copied, &mut part[..length]);
            copied += length;
        }
        copied
    }

    /// The unread records and their lengths, for an observer.
    pub fn unread(&self) -> impl Iterator<Item = (Slot, Record)> {
        let head = self.queue().head.load(Relaxed);
        (0..ENTRIES as u64).map_while(move |offset| {
            let slot = self.queue().slot(head.wrapping_add(offset))?;
            Some((slot, self.record(slot).ok()?))
        })
    }

    #[inline(always)]
    pub(super) fn start_of(&self, slot: Slot) -> usize {
        RECORDS_AT + slot.place * PLACE_BYTES
    }
}

#[inline(always)]
pub(super) fn size_with_header(payload_bytes: usize) -> usize {
    (payload_bytes + 2 * PLACE_BYTES - 1) & !(PLACE_BYTES - 1)
}
