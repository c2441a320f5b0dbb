//! Deadlines, found without visiting what is not due.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Instant;

use super::state::{ConnectionId, FlowId, SessionId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    Flow(FlowId),
    Session(SessionId),
    Handshake(ConnectionId),
    Acknowledgements,
    Stalls,
}

/// When a target's one live entry is due. Its other entries are stale.
#[derive(Clone, Copy, Debug, Default)]
pub struct Alarm(Option<Instant>);

impl Alarm {
    /// Brings the alarm forward to `at`, and says whether that needs a new entry.
    pub fn advance(&mut self, at: Instant) -> bool {
        let is_earlier = self.0.is_none_or(|due| at < due);
        if is_earlier {
            self.0 = Some(at);
        }
        is_earlier
    }

    /// Whether the entry due `at` is the live one. If so the alarm is spent.
    pub fn rings(&mut self, at: Instant) -> bool {
        self.0.take_if(|due| *due == at).is_some()
    }
}

#[derive(Default)]
pub struct Timers(BinaryHeap<Reverse<(Instant, Target)>>);

impl Timers {
    pub fn push(&mut self, at: Instant, target: Target) {
        self.0.push(Reverse((at, target)));
    }

    pub fn next(&self) -> Option<Instant> {
        self.0.peek().map(|Reverse((at, _))| *at)
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<(Instant, Target)> {
        self.next().filter(|at| *at <= now)?;
        self.0.pop().map(|Reverse(entry)| entry)
    }
}
