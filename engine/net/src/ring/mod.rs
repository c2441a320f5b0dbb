//! Rings of records in memory shared with a peer that is not trusted.
//!
//! A ring has one writer and one reader. Each keeps its own position in private memory, and treats
//! what it finds in the file as input: a record is copied out before anyone looks at it. No operation
//! waits or retries, so the peer cannot hold a thread here either.
//!
//! ```text
//! first page     for each ring, `state` and `head` on cache lines of their own
//! then, each     records: u32 length, u32 tag, payload, padding to a cache line
//! ```
//!
//! `state` is the end of the published records, with flags in its low bits. Publishing, arming and
//! closing are each one read-modify-write of it, so any two of them have an order that both ends see.

#[cfg(any(test, fuzzing))]
pub mod fuzz;
#[cfg(test)]
mod tests;

use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use keelgram_sys::memory::budget::{self, Charge};
use keelgram_sys::memory::{self, LINE_BYTES, Mapping, PAGE_BYTES};
use keelgram_sys::{Errno, Result};

/// The longest payload of a record.
pub const MAX_RECORD_BYTES: usize = (64 << 10) + 64;
const RING_BYTES: usize = 256 << 10;
const HEADER_BYTES: usize = 8;
/// How much of a ring is given its memory at a time.
const POPULATE_BYTES: usize = 16 << 10;
/// Processors fetch lines in pairs.
const WORD_SPACING: usize = 2 * LINE_BYTES;

/// The reader wants to be woken for the next record.
const ARMED: u64 = 1;
/// The reader takes nothing that is published from now on.
const CLOSED: u64 = 2;
/// The writer wants to be woken when there is room.
const WANTS_ROOM: u64 = 4;
/// The writer will publish no more.
const ABANDONED: u64 = 8;
const FLAGS: u64 = LINE_BYTES as u64 - 1;

/// A mapped file of `N` rings.
#[derive(Clone)]
pub struct Rings<const N: usize>(Arc<Memory>);

struct Memory {
    mapping: Mapping<PAGE_BYTES>,
    charge: Charge,
}

impl<const N: usize> Rings<N> {
    const FILE_BYTES: usize = PAGE_BYTES + N * RING_BYTES;

    /// Also returns the file, for the peer.
    pub fn create() -> Result<(Self, OwnedFd)> {
        let file = memory::create_file(c"keelgram-rings", Self::FILE_BYTES)?;
        Ok((Self::open(file.as_fd())?, file))
    }

    /// Refuses a file that could fault: one that can shrink, or that is of huge pages.
    pub fn open(file: BorrowedFd<'_>) -> Result<Self> {
        if memory::fixed_size(file)? != Self::FILE_BYTES
            || rustix::fs::fstatfs(file)?.f_type != libc::TMPFS_MAGIC
        {
            return Err(Errno::PROTO);
        }
        if budget::spare_address_space() < Self::FILE_BYTES || !budget::can_charge(Self::FILE_BYTES)
        {
            return Err(Errno::NOMEM);
        }
        let mapping = Mapping::window(file, Self::FILE_BYTES)?;
        mapping.populate(0, PAGE_BYTES)?;
        Ok(Self(Arc::new(Memory { mapping, charge: Charge::default() })))
    }

    /// Leaves the rings out of forked children.
    ///
    /// # Safety
    /// A child must neither use nor drop these rings, their writers or their readers.
    pub unsafe fn keep_from_children(&self) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.mapping.keep_from_children() }
    }

    pub fn writer(&self, index: usize) -> Writer {
        Writer { ring: self.ring(index), end: 0, published: 0, head: 0, populated: 0 }
    }

    pub fn reader(&self, index: usize) -> Reader {
        Reader { ring: self.ring(index), head: 0, end: 0, is_closed: false }
    }

    fn ring(&self, index: usize) -> Ring {
        assert!(index < N);
        let memory = Arc::clone(&self.0);
        Ring { memory, words: 2 * index * WORD_SPACING, start: PAGE_BYTES + index * RING_BYTES }
    }
}

/// Positions count bytes since the ring was made.
struct Ring {
    memory: Arc<Memory>,
    words: usize,
    start: usize,
}

impl Ring {
    #[inline]
    fn state(&self) -> &AtomicU64 {
        &self.memory.mapping.slice(self.words, 1)[0]
    }

    /// How far the reader has come.
    #[inline]
    fn head(&self) -> &AtomicU64 {
        &self.memory.mapping.slice(self.words + WORD_SPACING, 1)[0]
    }

    #[inline]
    fn write(&self, position: u64, bytes: &[u8]) {
        let offset = position as usize % RING_BYTES;
        let (front, back) = bytes.split_at(bytes.len().min(RING_BYTES - offset));
        self.memory.mapping.write(self.start + offset, front);
        if !back.is_empty() {
            self.memory.mapping.write(self.start, back);
        }
    }

    #[inline]
    fn read(&self, position: u64, into: &mut [u8]) {
        let offset = position as usize % RING_BYTES;
        let (front, back) = into.split_at_mut(into.len().min(RING_BYTES - offset));
        self.memory.mapping.read(self.start + offset, front);
        if !back.is_empty() {
            self.memory.mapping.read(self.start, back);
        }
    }

    /// The header of the record at `position`, which never wraps.
    #[inline]
    fn header(&self, position: u64) -> &AtomicU64 {
        &self.memory.mapping.slice(self.start + position as usize % RING_BYTES, 1)[0]
    }
}

const fn footprint(payload_bytes: usize) -> u64 {
    (HEADER_BYTES + payload_bytes).next_multiple_of(LINE_BYTES) as u64
}

/// Why a record was not written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PushError {
    Full,
    NoMemory,
}

/// The reader has closed the ring, and has not taken the records just published.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Closed;

/// The peer wrote what no writer would.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Corrupt;

/// Whether the other end must be woken, by whatever means the two have.
#[must_use]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wake {
    No,
    Peer,
}

pub struct Writer {
    ring: Ring,
    end: u64,
    published: u64,
    /// As last read. A false one can cost the reader only its own records.
    head: u64,
    populated: u64,
}

impl Writer {
    /// Whether a record of this length fits.
    #[inline]
    pub fn has_room(&mut self, payload_bytes: usize) -> bool {
        let needed = self.end + footprint(payload_bytes);
        let fits = |head: u64| needed.wrapping_sub(head) <= RING_BYTES as u64;
        fits(self.head) || {
            self.head = self.ring.head().load(Acquire);
            fits(self.head)
        }
    }

    /// Writes a record, which the reader sees after [`Self::publish`].
    #[inline]
    pub fn push(&mut self, tag: u32, parts: &[IoSlice<'_>]) -> std::result::Result<(), PushError> {
        let length = parts.iter().map(|part| part.len()).sum();
        if length > MAX_RECORD_BYTES || !self.has_room(length) {
            return Err(PushError::Full);
        }
        let end = self.end + footprint(length);
        if self.populated < end.min(RING_BYTES as u64) {
            self.populate(end).or(Err(PushError::NoMemory))?;
        }
        // A spinning reader shares the line that publishing will need.
        self.ring.memory.mapping.prefetch_for_write(self.ring.words);
        self.ring.header(self.end).store(u64::from(tag) << 32 | length as u64, Release);
        let mut position = self.end + HEADER_BYTES as u64;
        for part in parts {
            self.ring.write(position, part);
            position += part.len() as u64;
        }
        self.end = end;
        Ok(())
    }

    #[cold]
    fn populate(&mut self, end: u64) -> Result<()> {
        let first = self.populated as usize;
        let bytes = (end as usize).next_multiple_of(POPULATE_BYTES).min(RING_BYTES) - first;
        self.ring.memory.mapping.populate(self.ring.start + first, bytes)?;
        self.ring.memory.charge.add(bytes);
        self.populated += bytes as u64;
        Ok(())
    }

    /// Whether [`Self::publish`] would probably ask for the reader to be woken.
    #[inline]
    pub fn is_reader_asleep(&self) -> bool {
        self.ring.state().load(Acquire) & ARMED != 0
    }

    #[inline]
    pub fn publish(&mut self) -> std::result::Result<Wake, Closed> {
        let bytes = self.end - std::mem::replace(&mut self.published, self.end);
        let state = self.ring.state().fetch_add(bytes, AcqRel);
        if state & CLOSED != 0 { Err(Closed) } else { Ok(self.disarm(state)) }
    }

    /// Asks the reader for a wake-up once it has taken what is published.
    pub fn ask_for_room(&mut self) -> Wake {
        self.disarm(self.ring.state().fetch_or(WANTS_ROOM, AcqRel))
    }

    pub fn abandon(&mut self) {
        self.ring.state().fetch_or(ABANDONED, AcqRel);
    }

    #[inline]
    fn disarm(&self, state: u64) -> Wake {
        if state & ARMED == 0 {
            return Wake::No;
        }
        self.ring.state().fetch_and(!ARMED, AcqRel);
        Wake::Peer
    }
}

pub struct Reader {
    ring: Ring,
    head: u64,
    /// Of the records that are known to be published.
    end: u64,
    is_closed: bool,
}

impl Reader {
    /// Whether [`Self::drain`] has anything to do. Cheap enough to spin on.
    #[inline]
    pub fn has_news(&self) -> bool {
        // The record's first lines then come beside that of `state`, and not after it.
        for line in [0, LINE_BYTES] {
            self.ring
                .memory
                .mapping
                .prefetch(self.ring.start + (self.head as usize + line) % RING_BYTES);
        }
        self.ring.state().load(Acquire) & !(ARMED | CLOSED | ABANDONED) != self.head
    }

    /// Gives `take` the tag and a copy of each record that is published now, and so ends even if the
    /// writer never does. `room` must hold [`MAX_RECORD_BYTES`].
    #[inline]
    pub fn drain(
        &mut self,
        room: &mut [u8],
        mut take: impl FnMut(u32, &[u8]),
    ) -> std::result::Result<Wake, Corrupt> {
        let mut state = self.ring.state().load(Acquire);
        if state & WANTS_ROOM != 0 {
            state = self.ring.state().fetch_and(!WANTS_ROOM, AcqRel);
        }
        if !self.is_closed {
            self.end = state & !FLAGS;
        }
        if self.end.wrapping_sub(self.head) > RING_BYTES as u64 {
            return Err(Corrupt);
        }
        while self.head != self.end {
            let header = self.ring.header(self.head).load(Acquire);
            let length = header as u32 as usize;
            if length > MAX_RECORD_BYTES || footprint(length) > self.end.wrapping_sub(self.head) {
                return Err(Corrupt);
            }
            self.ring.read(self.head + HEADER_BYTES as u64, &mut room[..length]);
            self.head += footprint(length);
            self.ring.head().store(self.head, Release);
            take((header >> 32) as u32, &room[..length]);
        }
        Ok(if state & WANTS_ROOM == 0 { Wake::No } else { Wake::Peer })
    }

    /// Asks to be woken for the next record. Drain once more before sleeping.
    #[inline]
    pub fn arm(&self) {
        self.ring.state().fetch_or(ARMED, AcqRel);
    }

    pub fn is_abandoned(&self) -> bool {
        self.ring.state().load(Acquire) & ABANDONED != 0
    }

    /// Closes the ring, and takes nothing more from it.
    pub fn discard(&mut self) {
        self.close();
        self.end = self.head;
    }

    /// After one more [`Self::drain`], each record has been either taken here or refused to the writer.
    pub fn close(&mut self) {
        if !std::mem::replace(&mut self.is_closed, true) {
            self.end = self.ring.state().fetch_or(CLOSED, AcqRel) & !FLAGS;
        }
    }
}
