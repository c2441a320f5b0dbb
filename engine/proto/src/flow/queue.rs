//! A flow's datagrams, from the send call to the acknowledgement.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::time::Instant;

/// What a datagram is charged beyond its payload, so that empty ones are bounded too.
pub(crate) const OVERHEAD_BYTES: usize = 32;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    /// Of the payload, counted from the flow's first byte.
    position: u64,
    /// Datagrams dropped before it. Its number on the wire leaves that many out.
    pub skipped: u64,
    pub queued_at: Instant,
    pub length: u32,
    pub tos: u8,
    pub ttl: u8,
}

/// Two rings, which stop allocating once they have grown to the flow's window.
#[derive(Debug, Default)]
pub(crate) struct Queue {
    bytes: VecDeque<u8>,
    entries: VecDeque<Entry>,
    released_bytes: u64,
    /// The sequence number of the last datagram removed.
    released: u64,
    skipped: u64,
}

impl Queue {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(crate) fn len(&self) -> u64 {
        self.entries.len() as u64
    }

    #[inline]
    pub(crate) fn charged_bytes(&self) -> usize {
        self.bytes.len() + self.entries.len() * OVERHEAD_BYTES
    }

    #[inline]
    pub(crate) fn first(&self) -> u64 {
        self.released + 1
    }

    #[inline]
    pub(crate) fn last(&self) -> u64 {
        self.released + self.entries.len() as u64
    }

    #[inline(always)]
    pub(super) fn push(
        &mut self,
        tos: u8,
        ttl: u8,
        payload: &[IoSlice<'_>],
        now: Instant,
    ) -> Entry {
        let start = self.bytes.len();
        payload.iter().for_each(|part| self.bytes.extend(&**part));
        let length = (self.bytes.len() - start) as u32;
        let position = self.released_bytes + start as u64;
        let entry = Entry { position, skipped: self.skipped, queued_at: now, length, tos, ttl };
        self.entries.push_back(entry);
        entry
    }

    /// Notes a dropped datagram, which the receiver will see as a gap.
    pub(super) fn skip(&mut self) {
        self.skipped += u64::from(self.last() > 0);
    }

    /// The last datagram whose number on the wire is at most `number`.
    pub(crate) fn last_up_to(&self, number: u64) -> u64 {
        let sequences = self.entries.iter().zip(self.first()..);
        let covered = sequences.take_while(|(entry, sequence)| sequence + entry.skipped <= number);
        self.released + covered.count() as u64
    }

    #[inline]
    pub(crate) fn get(&self, sequence: u64) -> Option<Entry> {
        self.entries.get(sequence.checked_sub(self.first())? as usize).copied()
    }

    /// Part of a payload, in two pieces where the ring wraps.
    #[inline]
    pub(crate) fn read(&self, entry: Entry, offset: usize, length: usize) -> [&[u8]; 2] {
        let start = (entry.position - self.released_bytes) as usize + offset;
        let end = start + length;
        let (front, back) = self.bytes.as_slices();
        let seam = front.len();
        [
            &front[start.min(seam)..end.min(seam)],
            &back[start.max(seam) - seam..end.max(seam) - seam],
        ]
    }

    /// Removes datagrams up to and including `sequence`, and returns their number and bytes.
    #[inline]
    pub(super) fn release(&mut self, sequence: u64) -> (u64, usize) {
        let count = sequence.min(self.last()).saturating_sub(self.released);
        let kept = self.entries.get(count as usize);
        let kept_from = kept.map(|entry| (entry.position - self.released_bytes) as usize);
        let bytes = kept_from.unwrap_or(self.bytes.len());
        if kept_from.is_some() {
            self.entries.drain(..count as usize);
            self.bytes.drain(..bytes);
        } else {
            // This also keeps a conversation at the start of the rings, and so in the cache.
            self.entries.clear();
            self.bytes.clear();
        }
        self.released_bytes += bytes as u64;
        self.released += count;
        (count, bytes)
    }

    pub(super) fn shrink(&mut self) {
        self.bytes.shrink_to_fit();
        self.entries.shrink_to_fit();
    }
}
