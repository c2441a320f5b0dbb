//! An inbox's memory: writing and reading records. Everything in it is checked before use.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use keelgram_proto::Kind;
use keelgram_sys::memory::{self, Mapping, PAGE_BYTES, budget};
use keelgram_sys::{Errno, Result, process};
use once_cell::race::OnceBox;
use rustix::mm::MapFlags;
use zerocopy::IntoBytes;

use crate::backing::{Backing, Claim};
use crate::layout::{
    CHUNK_STATES_AT, ChunkState, ENTRIES, ENTRIES_AT, FILE_NAME, FLOWS_AT, Flow, Header,
    PLACE_BYTES, RECORDS_AT, Record, Shape,
};
use crate::prefetch::{PrefetchHints, entry_at};
use crate::queue::{PLACES, Queue, Rejected, Slot};

/// What a sender maps at first. Only a backlog, or a crowd of writers, takes it further.
const WINDOW_CHUNKS: usize = 2;
/// So many entries past the last have memory: readers look ahead, and other writers may take this one's.
const ENTRIES_AHEAD: u64 = 64;
/// A chunk that has outgrown the first of these gets its memory in steps of the second.
const QUIET_BYTES: usize = 16 << 10;
const GROWTH_BYTES: usize = 64 << 10;

pub struct Store {
    /// The whole file or, in a sender, its start.
    pub(crate) memory: Mapping<RECORDS_AT>,
    /// A sender's mapping of the whole file, once it has needed one.
    whole: OnceBox<Mapping<RECORDS_AT>>,
    pub(crate) backing: Backing,
    pub(crate) shape: Shape,
    pub(crate) last_chunk: AtomicUsize,
    /// How many flows this process has entered, and where the last of them is.
    flows_entered: AtomicUsize,
    last_flow_at: AtomicUsize,
    head_seen: AtomicU64,
    pub(crate) hints: PrefetchHints,
}

/// The memory holds something that no well-behaved writer leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Corrupt;

impl Store {
    pub fn create(kind: Kind) -> Result<(Self, OwnedFd)> {
        let shape = Shape::of(kind);
        // RDS has no kernel socket to leave the job to.
        if kind == Kind::Udp && budget::spare_address_space() < shape.file_bytes() {
            return Err(Errno::NOMEM);
        }
        let file = memory::create_file(FILE_NAME, shape.file_bytes())?;
        let store = Self::new(Mapping::new(&file, MapFlags::SHARED)?, shape);
        // What a reader touches in an empty inbox: the header, and the two ends of the ring.
        for offset in [0, ENTRIES_AT, FLOWS_AT - 1] {
            store.provide(offset, offset + 1, Claim::Regardless).or(Err(Errno::NOMEM))?;
        }
        store.format();
        Ok((store, file))
    }

    /// Maps an inbox of this version.
    pub fn open(file: impl AsFd, sharing: MapFlags) -> Result<Self> {
        let memory = Mapping::new(file, sharing)?;
        let shape = shape_of(memory.bytes())?;
        Self::new(memory, shape).if_intact()
    }

    /// Maps as much as a sender usually needs. Records beyond that cannot be read.
    pub fn open_for_writing(file: BorrowedFd<'_>) -> Result<Self> {
        let shape = shape_of(memory::fixed_size(file)?)?;
        Self::new(Mapping::window(file, Self::window_bytes(shape.kind))?, shape).if_intact()
    }

    /// The address space that `open_for_writing` takes.
    pub fn window_bytes(kind: Kind) -> usize {
        RECORDS_AT + WINDOW_CHUNKS * Shape::of(kind).chunk_bytes
    }

    fn if_intact(self) -> Result<Self> {
        if self.is_intact() { Ok(self) } else { Err(Errno::PROTO) }
    }

    fn new(memory: Mapping<RECORDS_AT>, shape: Shape) -> Self {
        Self {
            memory,
            whole: OnceBox::new(),
            backing: Backing::new(shape.file_bytes()),
            shape,
            last_chunk: AtomicUsize::new(0),
            flows_entered: AtomicUsize::new(0),
            last_flow_at: AtomicUsize::new(0),
            head_seen: AtomicU64::new(0),
            hints: PrefetchHints::default(),
        }
    }

    pub fn format(&self) {
        let control = &self.header().control;
        control.format.store(self.shape.format, Relaxed);
        control.pid_namespace.store(process::pid_namespace(), Relaxed);
    }

    /// Makes the inbox as it was when new, but for its format, if it has had so little use that this
    /// is quick. Nobody else may have it.
    pub fn wipe(&self) -> bool {
        const MAX_ENTRIES: usize = 64;
        const ZEROS: [u8; CHUNK_STATES_AT + size_of::<ChunkState>()] = [0; _];
        let is_light = self.queue().end_from(0) <= MAX_ENTRIES as u64
            && self.chunk_states()[0].used_bytes.load(Relaxed) <= 16 << 10
            && self.last_chunk.load(Relaxed) == 0
            && self.flows_entered.load(Relaxed) <= 1;
        if is_light {
            if self.flows_entered.swap(0, Relaxed) == 1 {
                self.memory.write(self.last_flow_at.load(Relaxed), &ZEROS[..size_of::<Flow>()]);
            }
            self.memory.write(0, &ZEROS);
            self.memory.write(ENTRIES_AT, &ZEROS[..MAX_ENTRIES * size_of::<AtomicU64>()]);
            self.head_seen.store(0, Relaxed);
            self.hints.forget();
        }
        is_light
    }

    /// A flow has been entered at this offset.
    pub(crate) fn note_flow(&self, at: usize) {
        self.flows_entered.fetch_add(1, Relaxed);
        self.last_flow_at.store(at, Relaxed);
    }

    #[inline]
    pub fn kind(&self) -> Kind {
        self.shape.kind
    }

    #[inline]
    pub fn is_intact(&self) -> bool {
        self.header().control.format.load(Relaxed) == self.shape.format
    }

    #[inline(always)]
    pub(crate) fn header(&self) -> &Header {
        header_of(&self.memory)
    }

    #[inline(always)]
    pub fn queue(&self) -> Queue<'_, AtomicU64> {
        self.queue_in(&self.memory)
    }

    #[inline(always)]
    pub(crate) fn queue_in<'a>(&'a self, memory: &'a Mapping<RECORDS_AT>) -> Queue<'a, AtomicU64> {
        let header = header_of(memory);
        Queue {
            entries: memory.slice(ENTRIES_AT, ENTRIES),
            head: &header.readers.head,
            tail_hint: &header.writers.tail_hint,
            head_seen: &self.head_seen,
        }
    }

    /// Allocates, fills and publishes. `bytes` is the length of `parts` together.
    #[inline(always)]
    pub(crate) fn append(
        &self,
        record: &Record,
        parts: &[IoSlice<'_>],
        bytes: usize,
        is_wanted: impl FnMut(Slot) -> bool,
    ) -> Result<u64, Rejected> {
        let (size, queue) = (size_with_header(bytes), self.queue());
        let space = self.allocate(size)?;
        let start = RECORDS_AT + space.offset;
        // A chunk fills from its start, so a record's last page vouches for the others.
        if !self.backing.covers(start + size - 1) || !self.backing.covers(self.entry_ahead()) {
            self.provide_record(space.offset, size, self.usual_claim())?;
        }
        self.fill(start, record, parts);
        let position = queue.publish(space.offset / PLACE_BYTES, bytes, is_wanted)?;
        space.keep_until(position.wrapping_add(1));
        Ok(position)
    }

    /// Gives memory to the place where the next datagram of this length is likely to go.
    pub(crate) fn insist_on_room(&self, bytes: usize) -> Result<(), Rejected> {
        let size = size_with_header(bytes);
        let space = self.allocate(size)?;
        self.provide_record(space.offset, size, Claim::Regardless)
    }

    fn usual_claim(&self) -> Claim {
        if self.kind() == Kind::Udp { Claim::WithinBudget } else { Claim::Regardless }
    }

    #[inline(always)]
    fn entry_ahead(&self) -> usize {
        entry_at(self.queue().tail_hint.load(Relaxed).wrapping_add(ENTRIES_AHEAD))
    }

    /// The position up to which a writer may publish, as far as the ring's memory goes.
    pub(crate) fn backed_entries(&self) -> u64 {
        let tail = self.queue().tail_hint.load(Relaxed);
        let ahead = entry_at(tail.wrapping_add(ENTRIES_AHEAD));
        let left_in_page = (PAGE_BYTES - ahead % PAGE_BYTES) / size_of::<AtomicU64>();
        if self.backing.covers(ahead) { tail.wrapping_add(left_in_page as u64) } else { 0 }
    }

    #[cold]
    fn provide_record(&self, offset: usize, size: usize, claim: Claim) -> Result<(), Rejected> {
        let entry = self.entry_ahead();
        self.provide(entry, entry + 1, claim)?;
        let (in_chunk, chunk_bytes) = (offset % self.shape.chunk_bytes, self.shape.chunk_bytes);
        let end = match in_chunk + size {
            end @ ..=QUIET_BYTES => end,
            end => end.next_multiple_of(GROWTH_BYTES).min(chunk_bytes),
        };
        self.provide(RECORDS_AT + offset, RECORDS_AT + offset - in_chunk + end, claim)
    }

    #[inline(always)]
    pub(crate) fn provide(&self, start: usize, end: usize, claim: Claim) -> Result<(), Rejected> {
        if self.backing.covers(start) && self.backing.covers(end - 1) {
            return Ok(());
        }
        self.backing.provide(self.records(), start, end, claim)
    }

    /// The mapping through which records are written.
    #[inline(always)]
    pub(crate) fn records(&self) -> &Mapping<RECORDS_AT> {
        self.whole.get().unwrap_or(&self.memory)
    }

    /// Makes sure that `records` includes this chunk.
    pub(crate) fn reach(&self, chunk: usize) -> Result<(), Rejected> {
        let bytes = self.shape.file_bytes();
        if RECORDS_AT + (chunk + 1) * self.shape.chunk_bytes <= self.records().bytes() {
            return Ok(());
        }
        if self.usual_claim() == Claim::WithinBudget && budget::spare_address_space() < bytes {
            return Err(Rejected::NoMemory);
        }
        let _ = self.whole.set(Box::new(self.memory.widened(bytes).or(Err(Rejected::NoMemory))?));
        Ok(())
    }

    /// Copies the record of `slot`. Like `copy_payload`, this holds only if the slot is still unread
    /// afterwards.
    #[inline(always)]
    pub fn record(&self, slot: Slot) -> Result<Record, Corrupt> {
        self.record_in(&self.memory, slot)
    }

    #[inline(always)]
    pub(crate) fn record_in(
        &self,
        memory: &Mapping<RECORDS_AT>,
        slot: Slot,
    ) -> Result<Record, Corrupt> {
        let start = self.start_of(slot);
        if start + PLACE_BYTES + slot.bytes > memory.bytes() || slot.bytes > self.shape.chunk_bytes
        {
            return Err(Corrupt);
        }
        memory.prefetch(start + PLACE_BYTES);
        let mut record = Record::default();
        memory.read(start, record.as_mut_bytes());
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

    /// Like `copy_payload`, for as much of the slot's end as fits.
    pub fn copy_tail(&self, slot: Slot, room: &mut [u8]) {
        let length = room.len().min(slot.bytes);
        let end = self.start_of(slot) + PLACE_BYTES + slot.bytes;
        self.memory.read(end - length, &mut room[..length]);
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
    pub(crate) fn start_of(&self, slot: Slot) -> usize {
        RECORDS_AT + slot.place % PLACES * PLACE_BYTES
    }
}

#[inline(always)]
pub(crate) fn header_of(memory: &Mapping<RECORDS_AT>) -> &Header {
    &memory.slice(0, 1)[0]
}

fn shape_of(file_bytes: usize) -> Result<Shape> {
    let shapes = [Kind::Udp, Kind::Rds].map(Shape::of);
    shapes.into_iter().find(|shape| shape.file_bytes() == file_bytes).ok_or(Errno::PROTO)
}

#[inline(always)]
pub(crate) fn size_with_header(payload_bytes: usize) -> usize {
    (payload_bytes + 2 * PLACE_BYTES - 1) & !(PLACE_BYTES - 1)
}
