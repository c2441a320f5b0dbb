//! The stall of a full inbox. It begins above the quota. It ends below half of that or, for a UDP
//! reader that takes more than a tick to get there, as soon as there is any room.
//!
//! Waiting senders take turns. The end of a stall wakes only the one that has slept longest, and an
//! empty inbox the next. Woken together, they would leave the room to whichever the scheduler favours.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use keelgram_ops::stats::{self, Counter};
use keelgram_proto::Kind;
use keelgram_sys::clock::Tick;
use keelgram_sys::sleep;

use crate::Flags;
use crate::layout::{ENTRIES, QUOTA_DATAGRAMS};
use crate::queue::Depth;
use crate::store::Store;

/// What the door and the links may add to a stalled port.
const UNDER_WAY_BYTES: usize = 4 << 20;
/// What the chunks are sure to hold, whatever the size of the datagrams.
const MAX_OVERDRAWN_BYTES: usize = 22 << 20;
/// How long a server keeps its queue short after it last turned from one peer to another.
const SHORT_QUEUE_LIFE: Duration = Duration::from_secs(1);
/// A reader that has paused for this long gets its whole quota back: nobody is answered meanwhile.
const PAUSE: Duration = Duration::from_millis(100);

/// How full a stalled inbox is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// Within its quota. It is draining, or is a server's and kept short.
    Busy,
    Full,
    /// Too far past its quota for any but an overdraft.
    Overdrawn,
    Spent,
}

impl Store {
    /// Returns the quota that the inbox can honour.
    pub fn set_quota(&self, bytes: usize) -> usize {
        let bytes = bytes.min(self.shape.max_quota_bytes);
        self.header().control.quota_bytes.store(bytes as u64, Relaxed);
        bytes
    }

    #[inline(always)]
    pub fn quota_bytes(&self) -> usize {
        (self.header().control.quota_bytes.load(Relaxed) as usize).min(self.shape.max_quota_bytes)
    }

    #[inline(always)]
    pub fn stalled_since(&self) -> Option<Tick> {
        let since = self.header().control.stalled_since.load(SeqCst);
        (since != 0).then_some(Tick(since))
    }

    /// Like `stalled_since`, but right even if a reader died before it could end the stall.
    pub fn confirm_stall(&self) -> Option<Tick> {
        let (since, now) = (self.stalled_since()?, Tick::now());
        let control = &self.header().control;
        if self.is_kept_short()
            && (now.since(since) >= PAUSE || now.0 >= control.withheld_until.load(Relaxed))
        {
            control.withheld_datagrams.store(0, Relaxed);
        }
        self.end_stall_if_drained(now != since);
        self.stalled_since()
    }

    pub fn level(&self) -> Level {
        let (depth, quota) = (self.queue().depth(), self.quota_bytes());
        let exceeds = |bytes, datagrams| depth.bytes > bytes || depth.datagrams > datagrams;
        if exceeds(MAX_OVERDRAWN_BYTES, ENTRIES / 8 * 7) {
            Level::Spent
        } else if exceeds(quota + UNDER_WAY_BYTES / 2, ENTRIES / 8 * 5) {
            Level::Overdrawn
        } else if exceeds(quota, QUOTA_DATAGRAMS) {
            Level::Full
        } else {
            Level::Busy
        }
    }

    /// Makes the inbox stall at `datagrams` for a while, so that one peer's flood does not become
    /// every other peer's delay.
    pub fn keep_short(&self, datagrams: usize, now: Tick) {
        let control = &self.header().control;
        let withheld = QUOTA_DATAGRAMS.saturating_sub(datagrams) as u64;
        // Every writer reads this cache line, so it is written only a few times a second.
        if control.withheld_until.load(Relaxed) < now.after(SHORT_QUEUE_LIFE / 2).0
            || control.withheld_datagrams.load(Relaxed) != withheld
        {
            control.withheld_until.store(now.after(SHORT_QUEUE_LIFE).0, Relaxed);
            control.withheld_datagrams.store(withheld, Relaxed);
        }
    }

    fn is_kept_short(&self) -> bool {
        self.quota_datagrams() < QUOTA_DATAGRAMS
    }

    /// Whether a queue that is kept short has grown to twice its mark.
    pub fn is_too_long(&self) -> bool {
        self.is_kept_short() && self.queue().depth().datagrams > 2 * self.quota_datagrams()
    }

    #[inline(always)]
    pub(crate) fn quota_datagrams(&self) -> usize {
        QUOTA_DATAGRAMS
            - self.header().control.withheld_datagrams.load(Relaxed) as usize % QUOTA_DATAGRAMS
    }

    /// Whether a whole door connection's datagrams are sure to fit, and would not keep a stall from
    /// ever ending. `is_urgent`: a new holder may be waiting behind them.
    pub fn has_room_for_door(&self, is_urgent: bool) -> bool {
        let share = if self.is_kept_short() { 0 } else { self.quota_bytes() / 2 };
        let has_had_share = self.confirm_stall().is_some()
            && self.header().readers.door_bytes.load(Relaxed) as usize > share;
        let depth = self.queue().depth();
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
    pub(crate) fn stall_if_full(&self, position: u64) {
        let depth = self.queue().depth_at_most(position);
        self.note_depth(depth.bytes);
        if self.is_over_quota(depth) {
            self.stall_if_really_full();
        }
    }

    #[cold]
    fn stall_if_really_full(&self) {
        let since = &self.header().control.stalled_since;
        if self.is_over_quota(self.queue().depth())
            && since.compare_exchange(0, Tick::now().0.max(1), SeqCst, Relaxed).is_ok()
        {
            stats::add(Counter::StallsTriggered, 1);
            // The readers may have drained everything before they could see the bit.
            self.end_stall_if_drained(false);
        }
    }

    #[inline(always)]
    fn is_over_quota(&self, depth: Depth) -> bool {
        depth.bytes > self.quota_bytes() || depth.datagrams > self.quota_datagrams()
    }

    /// Returns whether this call ended the stall. `is_slow`: it has outlasted a tick.
    fn end_stall_if_drained(&self, is_slow: bool) -> bool {
        let depth = self.queue().depth();
        // RDS keeps to Linux's rule for the end of congestion.
        let is_drained = if is_slow && self.kind() == Kind::Udp {
            !self.is_over_quota(depth)
        } else {
            depth.bytes < (self.quota_bytes() / 2).max(1)
                && depth.datagrams < self.quota_datagrams().div_ceil(2)
        };
        let ended = is_drained && self.header().control.stalled_since.swap(0, SeqCst) != 0;
        if ended {
            self.header().readers.door_bytes.store(0, Relaxed);
            if self.has(Flags::SHEDS) {
                self.set(Flags::SHEDS, false);
            }
            stats::add(Counter::UnstallsTriggered, 1);
            self.wake_senders(1);
        }
        ended
    }

    /// Call after taking a datagram. Returns whether that ended a stall.
    #[inline(always)]
    pub fn make_room(&self) -> bool {
        if let Some(since) = self.stalled_since() {
            return self.note_progress(since, Tick::now());
        }
        if self.has_sleeping_senders() && self.queue().front().is_none() {
            self.wake_senders(1);
        }
        false
    }

    /// Restarts the stall's clock, or ends the stall and returns true.
    #[inline(never)]
    pub(crate) fn note_progress(&self, since: Tick, now: Tick) -> bool {
        let has_ended = self.end_stall_if_drained(now != since);
        if !has_ended && now != since {
            let clock = &self.header().control.stalled_since;
            let _ = clock.compare_exchange(since.0, now.0.max(1), SeqCst, Relaxed);
        }
        has_ended
    }

    #[inline(always)]
    pub fn has_sleeping_senders(&self) -> bool {
        self.header().control.has_sleepers.load(SeqCst) != 0
    }

    #[cold]
    pub(crate) fn wake_senders(&self, most: u32) {
        let control = &self.header().control;
        if self.has_sleeping_senders() {
            control.has_sleepers.store(0, SeqCst);
            if sleep::wake(&control.reliefs, most) {
                control.has_sleepers.store(1, SeqCst);
            }
        }
    }

    /// Sleeps until the stall may have ended.
    pub fn await_relief(&self, longest: Duration) {
        let control = &self.header().control;
        let seen = control.reliefs.load(SeqCst);
        control.has_sleepers.store(1, SeqCst);
        if self.stalled_since().is_some() {
            sleep::on_word(&control.reliefs, seen, longest);
        }
    }
}
