//! The memory that peers can fill: datagrams that have arrived in part, and those that wait unread.
//!
//! Either is short from three quarters of its limit until it is down to half. Too much unread holds
//! back only the sockets that have it, and too much in reassembly only long datagrams.

use std::time::Instant;

use super::Violation;
use crate::config::Limits;
use crate::host::Backlog;

const SPARE_BUFFERS: usize = 4;
/// What a socket may hold unread however short memory is, unless the limit itself is tiny.
const ASSURED_BYTES: usize = 64 << 10;

/// A datagram of which only some segments have arrived.
pub(crate) struct Partial {
    sequence: u64,
    length: usize,
    bytes: Vec<u8>,
    grew_at: Instant,
}

impl Partial {
    /// Adds the next piece of the datagram with this number and whole length.
    pub(crate) fn extend(
        &mut self,
        sequence: u64,
        length: usize,
        piece: &[u8],
        now: Instant,
    ) -> Result<(), Violation> {
        let is_same = (self.sequence, self.length) == (sequence, length);
        if !is_same || piece.len() > length - self.bytes.len() {
            return Err(Violation);
        }
        self.bytes.extend_from_slice(piece);
        self.grew_at = now;
        Ok(())
    }

    pub(crate) fn length(&self) -> usize {
        self.length
    }

    pub(crate) fn is_whole(&self) -> bool {
        self.bytes.len() == self.length
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(crate) fn grew_at(&self) -> Instant {
        self.grew_at
    }
}

pub(crate) struct Change {
    pub is_new_shortage: bool,
    pub concerns_reassembly: bool,
}

#[derive(Default)]
pub(crate) struct ReceiveMemory {
    reassembly_bytes: usize,
    partial_datagrams: usize,
    spare_buffers: Vec<Vec<u8>>,
    /// Whether peers have been told to start no more datagrams that need reassembly.
    is_reassembly_short: bool,

    unread_bytes: usize,
    /// Received since `unread_bytes` was measured, which is too slow to do for each datagram.
    unmeasured_bytes: usize,
    /// `Some` while sockets hold too much unread: the most that each may hold then.
    ration_bytes: Option<usize>,
}

impl ReceiveMemory {
    pub(crate) fn reassembly_bytes(&self) -> usize {
        self.reassembly_bytes
    }

    pub(crate) fn partial_datagrams(&self) -> usize {
        self.partial_datagrams
    }

    pub(crate) fn is_reassembly_short(&self) -> bool {
        self.is_reassembly_short
    }

    pub(crate) fn is_short(&self) -> bool {
        self.is_reassembly_short || self.ration_bytes.is_some()
    }

    #[inline]
    pub(crate) fn is_over_ration(&self, backlog: impl FnOnce() -> Backlog) -> bool {
        self.ration_bytes.is_some_and(|ration| backlog().unread_bytes > ration)
    }

    pub(crate) fn begin_partial(&mut self, sequence: u64, length: usize, now: Instant) -> Partial {
        self.reassembly_bytes += length;
        self.partial_datagrams += 1;
        let mut bytes = self.spare_buffers.pop().unwrap_or_default();
        bytes.reserve_exact(length);
        Partial { sequence, length, bytes, grew_at: now }
    }

    pub(crate) fn end_partial(&mut self, mut partial: Partial) {
        self.reassembly_bytes -= partial.length;
        self.partial_datagrams -= 1;
        if self.spare_buffers.len() < SPARE_BUFFERS {
            partial.bytes.clear();
            self.spare_buffers.push(partial.bytes);
        }
    }

    #[inline]
    pub(crate) fn note_received(&mut self, bytes: usize) {
        self.unmeasured_bytes += bytes;
    }

    pub(crate) fn set_unread(&mut self, bytes: usize) {
        (self.unread_bytes, self.unmeasured_bytes) = (bytes, 0);
    }

    #[inline]
    pub(super) fn check(
        &mut self,
        limits: &Limits,
        measure_unread: impl FnOnce() -> usize,
    ) -> Option<Change> {
        if self.unmeasured_bytes > limits.unread_bytes / 16 {
            self.set_unread(measure_unread());
        }
        let exceeds =
            |bytes, limit: usize, was_short| bytes > limit / 4 * (3 - usize::from(was_short));
        let (was_short, was_rationed) = (self.is_reassembly_short, self.ration_bytes.is_some());
        let is_short = exceeds(self.reassembly_bytes, limits.reassembly_bytes, was_short);
        let is_rationed = exceeds(self.unread_bytes, limits.unread_bytes, was_rationed);
        if (is_short, is_rationed) == (was_short, was_rationed) {
            return None;
        }
        self.is_reassembly_short = is_short;
        self.ration_bytes = is_rationed.then_some(ASSURED_BYTES.min(limits.unread_bytes / 64));
        Some(Change {
            is_new_shortage: is_short && !was_short || is_rationed && !was_rationed,
            concerns_reassembly: is_short != was_short,
        })
    }
}
