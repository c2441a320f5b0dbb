//! The tap's ring: one writer that overwrites, and readers that find out afterwards.
//!
//! ```text
//! | header | entry, payload | entry, payload | ...
//! ```
//!
//! Positions count bytes and never repeat. The writer announces how far it is about to write, and
//! a reader trusts its copy only if that is still less than a lap ahead.

use std::ffi::CStr;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use keelgram_proto::{Envelope, Kind};
use keelgram_sys::fd::{Fork, PrivateFd};
use keelgram_sys::memory::{self, Atomics, Mapping};
use keelgram_sys::{Result, sockaddr};
use rustix::mm::MapFlags;
use zerocopy::{FromBytes, Immutable, IntoBytes};
pub(super) const FILE_NAME: &CStr = c"keelgram-tap";
const FORMAT: u64 = u64::from_le_bytes(*b"KGtap\0\0\x01");
const ENTRIES_AT: usize = 64;
const CAPACITY: usize = 4 << 20;
const FILE_BYTES: usize = ENTRIES_AT + CAPACITY;
/// Only an RDS message can be longer, and no IP packet could show more of it.
const MOST_COPIED_BYTES: usize = u16::MAX as usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Sent,
    Received,
}

/// A datagram, but for its payload, as one process saw it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sighting {
    pub envelope: Envelope,
    pub direction: Direction,
    /// Nanoseconds since 1970.
    pub time: u64,
    pub bytes: usize,
    /// Not 0: the payload is several datagrams of this size.
    pub segment_bytes: u16,
}

#[derive(FromBytes)]
#[repr(C)]
struct Header {
    format: AtomicU64,
    /// The process's datagram counters when the ring was made.
    counted_before: AtomicU64,
    writing_until: AtomicU64,
    written_until: AtomicU64,
    entries: AtomicU64,
    is_closed: AtomicU64,
}

// SAFETY: its fields are atomics.
unsafe impl Atomics for Header {}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Entry {
    number: u64,
    time: u64,
    ips: [[u8; 16]; 2],
    ports: [u16; 2],
    bytes: u32,
    copied_bytes: u16,
    segment_bytes: u16,
    is_rds: u8,
    is_sent: u8,
    tos: u8,
    ttl: u8,
}

struct Ring(Mapping<FILE_BYTES>);

impl Ring {
    fn header(&self) -> &Header {
        &self.0.slice(0, 1)[0]
    }

    /// Returns the position after `bytes`.
    fn write(&self, position: u64, bytes: &[u8]) -> u64 {
        let start = position as usize % CAPACITY;
        let (first, wrapped) = bytes.split_at(bytes.len().min(CAPACITY - start));
        self.0.write(ENTRIES_AT + start, first);
        self.0.write(ENTRIES_AT, wrapped);
        position + bytes.len() as u64
    }

    fn read(&self, position: u64, into: &mut [u8]) {
        let start = position as usize % CAPACITY;
        let (first, wrapped) = into.split_at_mut(into.len().min(CAPACITY - start));
        self.0.read(ENTRIES_AT + start, first);
        self.0.read(ENTRIES_AT, wrapped);
    }
}

/// Reads nothing back from the ring, so nothing written there can harm it.
pub(super) struct Writer {
    ring: Ring,
    position: u64,
    entries: u64,
    /// Readers find the ring through this.
    _file: PrivateFd,
}

impl Writer {
    /// The result belongs in a `PerProcess`.
    pub fn create(counted_before: u64) -> Result<Self> {
        if !memory::budget::can_charge(FILE_BYTES) {
            return Err(keelgram_sys::Errno::NOMEM);
        }
        let file = memory::create_file(FILE_NAME, FILE_BYTES)?;
        let ring = Ring(Mapping::new(&file, MapFlags::SHARED)?);
        ring.0.populate(0, FILE_BYTES)?;
        // SAFETY: a child neither sees nor drops what is in a `PerProcess`.
        unsafe { ring.0.keep_from_children() }?;
        ring.header().counted_before.store(counted_before, Relaxed);
        ring.header().format.store(FORMAT, Release);
        let file = PrivateFd::duplicate(file.as_fd(), Fork::Close)?;
        Ok(Self { ring, position: 0, entries: 0, _file: file })
    }

    pub fn append<'a>(&mut self, seen: &Sighting, parts: impl Iterator<Item = &'a [u8]>) {
        let header = self.ring.header();
        let start = self.position + size_of::<Entry>() as u64;
        let limit = start + seen.bytes.min(MOST_COPIED_BYTES) as u64;
        header.writing_until.store(limit, Relaxed);
        fence(Release);
        let end =
            parts.fold(start, |at, part| self.ring.write(at, prefix(part, (limit - at) as usize)));
        let entry = Entry::new(self.entries, seen, (end - start) as u16);
        self.ring.write(self.position, entry.as_bytes());
        (self.position, self.entries) = (end, self.entries + 1);
        header.written_until.store(self.position, Release);
        header.entries.store(self.entries, Release);
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.ring.header().is_closed.store(1, Release);
    }
}

fn prefix(bytes: &[u8], most: usize) -> &[u8] {
    bytes.get(..most).unwrap_or(bytes)
}

/// Checks all that it reads: the writer may be another user's.
pub(super) struct Reader {
    ring: Ring,
    position: u64,
    next_number: u64,
}

impl Reader {
    pub fn open(file: impl AsFd) -> Option<Self> {
        let ring = Ring(Mapping::new(file, MapFlags::PRIVATE).ok()?);
        let is_ring = ring.header().format.load(Acquire) == FORMAT;
        is_ring.then_some(Self { ring, position: 0, next_number: 0 })
    }

    pub fn skip_to_present(&mut self) {
        self.position = self.ring.header().written_until.load(Acquire);
        self.next_number = self.ring.header().entries.load(Acquire);
    }

    pub fn is_closed(&self) -> bool {
        self.ring.header().is_closed.load(Acquire) != 0
    }

    /// The process's datagram counters, as they stood at the last entry that was read or missed.
    pub fn counted(&self) -> u64 {
        self.ring.header().counted_before.load(Relaxed).wrapping_add(self.next_number)
    }

    /// Visits what is new. Returns how many entries were overwritten first.
    pub fn drain(&mut self, mut visit: impl FnMut(Sighting, &[u8])) -> u64 {
        let entries = self.ring.header().entries.load(Acquire);
        let (copy, first, mut visited) = (self.take_new(), self.next_number, 0);
        let mut rest = &copy[..];
        while let Ok((entry, after)) = Entry::read_from_prefix(rest)
            && let Some((payload, after)) = after.split_at_checked(entry.copied_bytes.into())
        {
            rest = after;
            if entry.number >= self.next_number {
                (self.next_number, visited) = (entry.number.saturating_add(1), visited + 1);
                visit(entry.sighting(), payload);
            }
        }
        self.next_number = self.next_number.max(entries);
        (self.next_number - first).saturating_sub(visited)
    }

    /// Nothing, if the writer has lapped this reader.
    fn take_new(&mut self) -> Vec<u8> {
        let header = self.ring.header();
        let end = header.written_until.load(Acquire);
        let start = std::mem::replace(&mut self.position, end);
        let within_lap = |end: u64| end.checked_sub(start).filter(|&it| it <= CAPACITY as u64);
        let mut copy = vec![0; within_lap(end).unwrap_or(0) as usize];
        self.ring.read(start, &mut copy);
        fence(Acquire);
        within_lap(header.writing_until.load(Relaxed)).map_or(Vec::new(), |_| copy)
    }
}

impl Entry {
    fn new(number: u64, seen: &Sighting, copied_bytes: u16) -> Self {
        let Envelope { kind, source, destination, tos, ttl } = seen.envelope;
        Self {
            number,
            time: seen.time,
            ips: [source, destination].map(|end| sockaddr::octets(end.ip())),
            ports: [source.port(), destination.port()],
            bytes: seen.bytes as u32,
            copied_bytes,
            segment_bytes: seen.segment_bytes,
            is_rds: (kind == Kind::Rds).into(),
            is_sent: (seen.direction == Direction::Sent).into(),
            tos,
            ttl,
        }
    }

    fn sighting(&self) -> Sighting {
        let end =
            |end: usize| SocketAddr::new(sockaddr::from_octets(self.ips[end]), self.ports[end]);
        let kind = if self.is_rds != 0 { Kind::Rds } else { Kind::Udp };
        let Self { tos, ttl, time, segment_bytes, .. } = *self;
        Sighting {
            envelope: Envelope { kind, source: end(0), destination: end(1), tos, ttl },
            direction: if self.is_sent != 0 { Direction::Sent } else { Direction::Received },
            time,
            bytes: self.bytes.max(self.copied_bytes.into()) as usize,
            segment_bytes,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn numbered(number: u64) -> (Sighting, Vec<u8>) {
        let (source, destination) = (([10, 0, 0, 1], 53).into(), ([10, 0, 0, 2], 9).into());
        let envelope = Envelope { kind: Kind::Udp, source, destination, tos: 4, ttl: 64 };
        let (direction, bytes) = (Direction::Sent, number as usize * 7919 % 60_000);
        let seen = Sighting { envelope, direction, time: number, bytes, segment_bytes: 0 };
        (seen, vec![number as u8; bytes])
    }

    fn append(writer: &mut Writer, numbers: std::ops::Range<u64>) {
        numbers
            .map(numbered)
            .for_each(|(seen, payload)| writer.append(&seen, payload.chunks(9000)));
    }

    /// How many came whole, and how many were missed.
    fn drain(reader: &mut Reader) -> (u64, u64) {
        let mut whole = 0;
        let missed = reader.drain(|seen, payload| {
            assert!((seen, payload.to_vec()) == numbered(seen.time), "{seen:?}");
            whole += 1;
        });
        (whole, missed)
    }

    #[test]
    fn a_reader_misses_only_what_was_overwritten() {
        let mut writer = Writer::create(0).unwrap();
        let mut reader = Reader::open(&writer._file).unwrap();
        for first in (0..500).step_by(50) {
            append(&mut writer, first..first + 50);
            assert_eq!(drain(&mut reader), (50, 0));
        }
        append(&mut writer, 500..1000);
        assert_eq!(drain(&mut reader), (0, 500));
        append(&mut writer, 1000..1001);
        assert_eq!(drain(&mut reader), (1, 0));
    }

    #[test]
    fn beside_a_running_writer_each_entry_is_whole_or_counted_as_missed() {
        let mut writer = Writer::create(0).unwrap();
        let mut reader = Reader::open(&writer._file).unwrap();
        let flood = std::thread::spawn(move || append(&mut writer, 0..20_000));
        let (mut accounted, mut is_last) = (0, false);
        while !is_last {
            is_last = flood.is_finished();
            let (whole, missed) = drain(&mut reader);
            accounted += whole + missed;
        }
        assert_eq!((accounted, reader.is_closed()), (20_000, true));
    }

    #[test]
    fn a_scribbled_ring_harms_neither_side() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut writer = Writer::create(0).unwrap();
        for number in 0..2000 {
            let mut reader = Reader::open(&writer._file).unwrap();
            append(&mut writer, number % 2..number % 2 + 1);
            writer.ring.0.write(random.usize(8..160), &random.u64(..).to_le_bytes());
            reader.drain(|seen, payload| assert!(payload.len() <= seen.bytes));
            writer.position = 0;
        }
    }
}
