//! Deadlines, found without visiting what is not due.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::{Duration, Instant};

use super::{FlowId, SessionId};
use crate::link::{ChannelId, LinkKind};

/// Whose deadline it is. The numbers are those of connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Target {
    Flow(FlowId),
    Session(SessionId),
    Call(SessionId, u64),
    Handshake(u64),
    Closing(LinkKind, ChannelId),
    DelayedAcks,
    Stalls,
}

/// A deadline that can be brought forward. The heap keeps the entries that this makes stale, and the
/// timer tells them from the live one.
#[derive(Debug)]
pub(crate) struct Timer {
    target: Target,
    due: Option<Instant>,
}

impl Timer {
    pub(crate) fn new(target: Target) -> Self {
        Self { target, due: None }
    }

    /// Whether the entry that was due `at` is the live one. If so the timer is spent.
    pub(crate) fn fires(&mut self, at: Instant) -> bool {
        self.due.take_if(|due| *due == at).is_some()
    }
}

pub(crate) struct Timers {
    heap: BinaryHeap<Reverse<(Instant, Target)>>,
    epoch: Instant,
}

impl Timers {
    pub(crate) fn new(epoch: Instant) -> Self {
        Self { heap: BinaryHeap::new(), epoch }
    }

    /// Makes `timer` fire no later than `at`.
    pub(crate) fn set(&mut self, timer: &mut Timer, at: Instant) {
        if timer.due.is_none_or(|due| at < due) {
            timer.due = Some(at);
            self.set_once(timer.target, at);
        }
    }

    /// Sets a deadline that never moves, and so needs no [`Timer`].
    pub(crate) fn set_once(&mut self, target: Target, at: Instant) {
        self.heap.push(Reverse((at, target)));
    }

    #[inline]
    pub(crate) fn next(&self) -> Option<Instant> {
        self.heap.peek().map(|Reverse((at, _))| *at)
    }

    #[inline(always)]
    pub(crate) fn pop_due(&mut self, now: Instant) -> Option<(Instant, Target)> {
        self.next().filter(|at| *at <= now)?;
        self.heap.pop().map(|Reverse(entry)| entry)
    }

    pub(super) fn next_multiple(&self, period: Duration, now: Instant) -> Instant {
        let phase = (now - self.epoch).as_nanos() % period.as_nanos().max(1);
        now + period - Duration::from_nanos(phase as u64)
    }
}
