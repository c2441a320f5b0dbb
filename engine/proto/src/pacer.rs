//! Lets held datagrams leave at the pace at which they came, only a little faster, until they have
//! caught up with their program.

use std::time::{Duration, Instant};

/// A longer pause between two datagrams is cut to this.
const MAX_GAP: Duration = Duration::from_millis(100);
/// The most lateness of a timer that is made up for.
const SLACK: Duration = Duration::from_millis(16);

#[derive(Clone, Copy, Debug)]
pub struct Pacer {
    next_at: Instant,
}

impl Pacer {
    pub fn new(now: Instant) -> Self {
        Self { next_at: now }
    }

    /// When the next datagram may leave.
    pub fn next_at(&self) -> Instant {
        self.next_at
    }

    /// Nothing can leave before `at`, which is not to be made up for.
    pub fn postpone(&mut self, at: Instant) {
        self.next_at = self.next_at.max(at);
    }

    /// A datagram has left, and the program sent the next `gap` after it.
    pub fn advance(&mut self, gap: Duration, now: Instant) {
        let lateness = now - self.next_at;
        self.next_at += lateness.saturating_sub(SLACK) + gap.min(MAX_GAP) * 4 / 5;
    }
}
