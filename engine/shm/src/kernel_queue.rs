//! Who may read the kernel's queue of a socket whose datagrams are also moved from there to its inbox.
//!
//! A reader that took a datagram from the kernel while an earlier one was being moved, or lay in the
//! inbox, would get them out of order. So readers and the mover announce themselves in shared memory,
//! and each then looks for the other. Either may be stopped or killed, so neither waits for long.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use keelgram_sys::clock::Tick;
use keelgram_sys::sleep;
use zerocopy::FromBytes;

use crate::Store;

/// A move takes microseconds, unless the mover loses its processor.
const LONGEST_MOVE: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_micros(20);
const MOVERS_TRIES: usize = 8;

#[derive(FromBytes)]
#[repr(C)]
pub struct KernelQueueState {
    /// The tick at which the present move began, or 0.
    moving_since: AtomicU64,
    /// The position after the last datagram that was moved.
    moved_until: AtomicU64,
    /// How many readers are in a system call.
    readers: AtomicU32,
    /// Counts those calls.
    reads: AtomicU32,
    /// The kernel's count of the socket's drops, as far as some holder has reported it.
    reported_drops: AtomicU32,
}

#[derive(Clone, Copy)]
pub struct KernelQueue<'a> {
    inbox: &'a Store,
    state: &'a KernelQueueState,
}

/// While this lives, the kernel's next datagram is the oldest unread one that the kernel received.
pub struct Reading<'a>(Option<&'a AtomicU32>);

/// While this lives, no reader is at the kernel's queue.
pub struct Moving<'a> {
    queue: KernelQueue<'a>,
    since: u64,
}

impl<'a> KernelQueue<'a> {
    #[inline]
    pub fn of(inbox: &'a Store) -> Self {
        Self { inbox, state: &inbox.header().readers.kernel_queue }
    }

    /// `None` if the inbox has datagrams that must be read first.
    pub fn begin_reading(self) -> Option<Reading<'a>> {
        if !self.inbox.has(super::Flags::ABSORBS) {
            return Some(Reading(None));
        }
        while !self.has_moved_datagrams() {
            self.state.readers.fetch_add(1, SeqCst);
            let reading = Reading(Some(&self.state.readers));
            if !self.is_moving() && !self.has_moved_datagrams() {
                self.state.reads.fetch_add(1, SeqCst);
                return Some(reading);
            }
            drop(reading);
            sleep::briefly(RETRY);
        }
        None
    }

    /// `None` if another mover, or a reader, is in the way.
    pub fn begin_moving(self) -> Option<Moving<'a>> {
        let since = Tick::now().0.max(1);
        (!self.is_moving()).then_some(())?;
        self.state.moving_since.compare_exchange(0, since, SeqCst, SeqCst).ok()?;
        let moving = Moving { queue: self, since };
        for _ in 0..MOVERS_TRIES {
            if self.state.readers.load(SeqCst) == 0 {
                return Some(moving);
            }
            sleep::briefly(RETRY);
        }
        None
    }

    /// For when one seems to have died in its system call.
    pub fn forget_readers(self) {
        self.state.readers.store(0, SeqCst);
    }

    /// A number that changes with every read.
    pub fn reads(self) -> u32 {
        self.state.reads.load(SeqCst)
    }

    pub fn has_moved_datagrams(self) -> bool {
        self.inbox
            .queue()
            .front()
            .is_some_and(|it| it.position < self.state.moved_until.load(SeqCst))
    }

    /// How much of the kernel's `total` no holder has yet been given.
    pub fn take_new_drops(self, total: u32) -> u32 {
        let advance = |known: u32| (total.wrapping_sub(known) as i32 > 0).then_some(total);
        let known = self.state.reported_drops.fetch_update(SeqCst, SeqCst, advance);
        known.map_or(0, |known| total.wrapping_sub(known))
    }

    fn is_moving(self) -> bool {
        let since = self.state.moving_since.load(SeqCst);
        let is_live =
            since != 0 && Duration::from_nanos(Tick::now().0.abs_diff(since)) < LONGEST_MOVE;
        if since != 0 && !is_live {
            self.end_move(since);
        }
        is_live
    }

    fn end_move(self, since: u64) {
        let _ = self.state.moving_since.compare_exchange(since, 0, SeqCst, SeqCst);
    }
}

impl Moving<'_> {
    /// Call after each push.
    pub fn note_moved(&self) {
        self.queue.state.moved_until.store(self.queue.inbox.queue().end(), SeqCst);
    }
}

impl Drop for Moving<'_> {
    fn drop(&mut self) {
        self.queue.end_move(self.since);
    }
}

impl Drop for Reading<'_> {
    fn drop(&mut self) {
        if let Some(readers) = self.0 {
            let _ = readers.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
        }
    }
}
