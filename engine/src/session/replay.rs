//! Sending a flow's queue through the kernel after all.
//!
//! In one burst it would overflow a socket that took the same datagrams at their own pace. So it keeps
//! that pace, only a little faster, until it has caught up with the program.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use super::engine::Engine;
use super::host::Host;
use super::state::FlowId;
use super::timers::Target;
use crate::stats::Counter;

/// A longer pause between two datagrams is cut to this.
const LONGEST_GAP: Duration = Duration::from_millis(100);
/// The most lateness of a timer that is made up for.
const SLACK: Duration = Duration::from_millis(16);
/// How soon a kernel socket whose send buffer was full is tried again.
const RETRY: Duration = Duration::from_millis(1);
/// Datagrams sent before other work gets a turn.
const BATCH: usize = 64;

/// When the next datagram is due.
#[derive(Clone, Copy, Debug)]
pub struct Pacer(Instant);

impl Pacer {
    pub fn new(now: Instant) -> Self {
        Self(now)
    }

    /// A datagram has left, and the program sent the next `gap` after it.
    fn advance(&mut self, gap: Duration, now: Instant) {
        let lateness = now - self.0;
        self.0 += lateness.saturating_sub(SLACK) + gap.min(LONGEST_GAP) * 4 / 5;
    }
}

impl<H: Host> Engine<H> {
    /// Sends what is due of a flow that has fallen back.
    pub(super) fn replay(&mut self, id: FlowId) {
        for _ in 0..BATCH {
            let Some(flow) = self.flows.get_mut(id).filter(|flow| flow.is_replaying()) else {
                return;
            };
            let (Some(reason), sequence) = (flow.fallback, flow.queue.first()) else { return };
            let is_unbound = reason == Counter::FallbackNoSocket;
            let loss = if is_unbound { Counter::LostNoSocket } else { Counter::LostNoLink };
            let origin = flow.origin.as_ref().filter(|_| self.config.fallback);
            let (Some(origin), Some(entry)) = (origin, flow.queue.get(sequence)) else {
                self.lose(id, u64::MAX, loss);
                return self.begin_afresh(id);
            };
            if self.now < flow.pacer.0 {
                break;
            }
            let payload = flow.queue.read(entry, 0, entry.length as usize).concat();
            let envelope = flow.ends.envelope(entry.tos, entry.ttl);
            let sent = self.host.send_from(origin, &envelope, &payload);
            if sent.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
                flow.pacer = Pacer(self.now + RETRY);
                break;
            }
            let next = flow.queue.get(sequence + 1);
            next.inspect(|next| flow.pacer.advance(next.queued_at - entry.queued_at, self.now));
            match sent {
                Ok(()) => {
                    self.release(id, sequence);
                    self.host.count(reason, 1);
                }
                Err(_) => self.lose(id, sequence, loss),
            }
            if next.is_none() {
                return self.begin_afresh(id);
            }
        }
        if let Some(at) = self.flows.get(id).map(|flow| flow.pacer.0) {
            self.schedule(Target::Flow(id), at.max(self.now + Duration::from_micros(10)));
        }
    }
}
