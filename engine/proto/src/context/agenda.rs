//! The sessions that have work of some kind, so that the others are not visited.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use super::{SessionId, Target, Timer, Timers};

/// Stalled sockets are polled, since their reader may be another process. The longer they have
/// been stalled, the less often.
const MIN_STALL_POLL: Duration = Duration::from_millis(1);
const MAX_STALL_POLL: Duration = Duration::from_millis(20);

pub(crate) struct Agenda {
    output: VecDeque<SessionId>,
    delayed_acks: Vec<SessionId>,
    ack_timer: Timer,
    /// Those that have told their peer of a full socket.
    stalling: BTreeSet<SessionId>,
    stall_timer: Timer,
    last_stall_at: Instant,
}

impl Agenda {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            output: VecDeque::new(),
            delayed_acks: Vec::new(),
            ack_timer: Timer::new(Target::DelayedAcks),
            stalling: BTreeSet::new(),
            stall_timer: Timer::new(Target::Stalls),
            last_stall_at: now,
        }
    }

    #[inline]
    pub(crate) fn add_output(&mut self, session: SessionId) {
        self.output.push_back(session);
    }

    #[inline]
    pub(crate) fn has_output(&self) -> bool {
        !self.output.is_empty()
    }

    #[inline]
    pub(crate) fn next_output(&mut self) -> Option<SessionId> {
        self.output.pop_front()
    }

    pub(crate) fn add_delayed_ack(&mut self, session: SessionId, timers: &mut Timers, at: Instant) {
        self.delayed_acks.push(session);
        timers.set(&mut self.ack_timer, at);
    }

    /// How many sessions have a delayed acknowledgement, if the entry due `at` is their timer's.
    pub(crate) fn due_acks(&mut self, at: Instant) -> usize {
        if self.ack_timer.fires(at) { self.delayed_acks.len() } else { 0 }
    }

    /// Takes out one of the sessions that [`Self::due_acks`] counted. Go from the last to the first.
    pub(crate) fn take_delayed_ack(&mut self, index: usize) -> SessionId {
        self.delayed_acks.swap_remove(index)
    }

    pub(crate) fn add_stalling(&mut self, session: SessionId) {
        self.stalling.insert(session);
    }

    pub(crate) fn remove_stalling(&mut self, session: SessionId) {
        self.stalling.remove(&session);
    }

    #[inline]
    pub(crate) fn has_stalling(&self) -> bool {
        !self.stalling.is_empty()
    }

    /// Walks the stalling sessions without holding a borrow.
    pub(crate) fn stalling_after(&self, previous: Option<SessionId>) -> Option<SessionId> {
        use std::ops::Bound::{Excluded, Unbounded};
        self.stalling.range((previous.map_or(Unbounded, Excluded), Unbounded)).next().copied()
    }

    pub(crate) fn poll_stalls_soon(&mut self, timers: &mut Timers, now: Instant) {
        self.last_stall_at = now;
        self.poll_stalls_again(timers, now);
    }

    pub(crate) fn poll_stalls_again(&mut self, timers: &mut Timers, now: Instant) {
        let pause = ((now - self.last_stall_at) / 4).clamp(MIN_STALL_POLL, MAX_STALL_POLL);
        timers.set(&mut self.stall_timer, now + pause);
    }

    pub(crate) fn is_stall_poll_due(&mut self, at: Instant) -> bool {
        self.stall_timer.fires(at)
    }
}
