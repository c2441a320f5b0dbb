//! What non-blocking calls have sent while a feed was pausing for a member.
//!
//! Such a call may not sleep, and few programs would try again after `EAGAIN`. Plain members cannot
//! slow the feed, so the datagrams leave at about the pace at which they came.

use std::collections::VecDeque;
use std::time::Instant;

use keelgram_proto::Pacer;

use super::census::Stamp;

/// The most that a feed holds, with a charge for each datagram.
const MAX_BYTES: usize = 4 << 20;
const OVERHEAD_BYTES: usize = size_of::<Held>();

pub(super) struct Held {
    pub tos: u8,
    pub payload: Vec<u8>,
    pub moment: Stamp,
    sent_at: Instant,
}

pub(super) struct Backlog {
    datagrams: VecDeque<Held>,
    bytes: usize,
    pacer: Pacer,
}

impl Backlog {
    pub fn new(now: Instant) -> Self {
        Self { datagrams: VecDeque::new(), bytes: 0, pacer: Pacer::new(now) }
    }

    pub fn is_empty(&self) -> bool {
        self.datagrams.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= MAX_BYTES
    }

    pub fn push(&mut self, tos: u8, payload: Vec<u8>, moment: Stamp, now: Instant) {
        self.bytes += payload.len() + OVERHEAD_BYTES;
        self.datagrams.push_back(Held { tos, payload, moment, sent_at: now });
    }

    pub fn front(&self) -> Option<&Held> {
        self.datagrams.front()
    }

    pub fn is_due(&self, now: Instant) -> bool {
        self.pacer.next_at() <= now
    }

    pub fn postpone(&mut self, now: Instant) {
        self.pacer.postpone(now);
    }

    /// The first datagram has left.
    pub fn pop(&mut self, now: Instant) {
        let Some(gone) = self.datagrams.pop_front() else { return };
        self.bytes -= gone.payload.len() + OVERHEAD_BYTES;
        if let Some(next) = self.datagrams.front() {
            self.pacer.advance(next.sent_at - gone.sent_at, now);
        }
    }
}
