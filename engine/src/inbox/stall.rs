//! The loopback stall bit: set above the quota, cleared below half of it.
//!
//! Waiting senders take turns. The end of a stall wakes only the one that has slept longest, and an
//! empty inbox the next. Woken together, they would leave the room to whichever the scheduler favours.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use super::layout::{ENTRIES, QUOTA_DATAGRAMS};
use super::queue::Depth;
use super::store::Store;
use crate::stats::{self, Counter};
use crate::sys::clock::Tick;
use crate::sys::sleep;

/// What the door and the links may add to a stalled port.
const UNDER_WAY_BYTES: usize = 4 << 20;

impl Store {
    /// Returns the quota that the inbox can honour.
    pub fn set_quota(&self, bytes: usize) -> usize {
        let bytes = bytes.min(self.shape.most_quota_bytes);
        self.header().notices.quota_bytes.store(bytes as u64, Relaxed);
        bytes
    }

    #[inline(always)]
    pub fn quota_bytes(&self) -> usize {
        (self.header().notices.quota_bytes.load(Relaxed) as usize).min(self.shape.most_quota_bytes)
    }

    #[inline(always)]
    pub fn stalled_since(&self) -> Option<Tick> {
        let since = self.header().notices.stalled_since.load(SeqCst);
        (since != 0).then_some(Tick(since))
    }

    /// Like `stalled_since`, but right even if a reader died before it could end the stall.
    pub fn confirm_stall(&self) -> Option<Tick> {
        self.stalled_since()?;
        self.end_stall_if_drained();
        self.stalled_since()
    }

    /// Whether a whole door connection's datagrams are sure to fit, and would not keep a stall from
    /// ever ending. `is_urgent`: a new holder may be waiting behind them.
    pub fn has_room_for_door(&self, is_urgent: bool) -> bool {
        let depth = self.queue().depth();
        let has_had_share = self.stalled_since().is_some()
            && self.header().readers.door_bytes.load(Relaxed) as usize > self.quota_bytes() / 2;
        (is_urgent || !has_had_share)
            && depth.bytes < self.quota_bytes() + UNDER_WAY_BYTES
            && depth.datagrams < ENTRIES / 4 * 3
    }

    pub fn note_from_door(&self, bytes: usize) {
        if self.stalled_since().is_some() {
            self.header().readers.door_bytes.fetch_add(bytes as u64, Relaxed);
        }
    }

    /// Call after publishing `position`.
    #[inline(always)]
    pub(super) fn stall_if_full(&self, position: u64) {
        if self.is_over_quota(self.queue().depth_at_most(position)) {
            self.stall_if_really_full();
        }
    }

    #[cold]
    fn stall_if_really_full(&self) {
        let since = &self.header().notices.stalled_since;
        if self.is_over_quota(self.queue().depth())
            && since.compare_exchange(0, Tick::now().0.max(1), SeqCst, Relaxed).is_ok()
        {
            stats::add(Counter::StallsTriggered, 1);
            // The readers may have drained everything before they could see the bit.
            self.end_stall_if_drained();
        }
    }

    #[inline(always)]
    fn is_over_quota(&self, depth: Depth) -> bool {
        depth.bytes > self.quota_bytes() || depth.datagrams > QUOTA_DATAGRAMS
    }

    /// Returns whether this call ended the stall.
    pub fn end_stall_if_drained(&self) -> bool {
        let depth = self.queue().depth();
        let notices = &self.header().notices;
        let is_drained =
            depth.bytes < (self.quota_bytes() / 2).max(1) && depth.datagrams < QUOTA_DATAGRAMS / 2;
        let ended = is_drained && notices.stalled_since.swap(0, SeqCst) != 0;
        if ended {
            self.header().readers.door_bytes.store(0, Relaxed);
            stats::add(Counter::UnstallsTriggered, 1);
            self.wake_senders(1);
        }
        ended
    }

    /// Call after taking a datagram. Returns whether that ended a stall.
    #[inline(always)]
    pub fn make_room(&self) -> bool {
        if self.stalled_since().is_some() {
            return self.end_stall_if_drained();
        }
        if self.has_sleeping_senders() && self.queue().front().is_none() {
            self.wake_senders(1);
        }
        false
    }

    #[inline(always)]
    pub fn has_sleeping_senders(&self) -> bool {
        self.header().notices.has_sleepers.load(SeqCst) != 0
    }

    #[cold]
    pub(super) fn wake_senders(&self, most: u32) {
        let notices = &self.header().notices;
        if self.has_sleeping_senders() {
            notices.has_sleepers.store(0, SeqCst);
            if sleep::wake(&notices.reliefs, most) {
                notices.has_sleepers.store(1, SeqCst);
            }
        }
    }

    /// Sleeps until the stall may have ended.
    pub fn await_relief(&self, longest: Duration) {
        let notices = &self.header().notices;
        let seen = notices.reliefs.load(SeqCst);
        notices.has_sleepers.store(1, SeqCst);
        if self.stalled_since().is_some() {
            sleep::on_word(&notices.reliefs, seen, longest);
        }
    }
}
