//! Holding senders back: one port when its socket is full, all ports when memory is short.

use std::collections::BTreeSet;
use std::time::Duration;

use super::engine::Engine;
use super::host::{Host, Notice};
use super::state::SessionId;
use super::timers::Target;
use super::wire::control::{Bounce, Control, Port};
use crate::envelope::Kind;
use crate::stats::Counter;

/// Stalled sockets are polled, since their reader may be another process. The longer they have
/// been stalled, the less often.
const SHORTEST_POLL: Duration = Duration::from_millis(1);
const LONGEST_POLL: Duration = Duration::from_millis(20);
/// While memory is short, a datagram that stops arriving for this long gives up its share.
const STUCK_AFTER: Duration = Duration::from_secs(1);

/// How full the receive memory is.
#[derive(Default)]
pub struct Pressure {
    /// Whether peers have been told to start no more datagrams.
    is_short: bool,
    unread_bytes: usize,
    /// Received since `unread_bytes` was measured, which is too slow to do for each datagram.
    pub unmeasured_bytes: usize,
}

impl<H: Host> Engine<H> {
    /// Stalls the port of an inbound flow, until its socket has room.
    pub(super) fn stall(&mut self, id: SessionId, name: u64) {
        let Some(session) = self.sessions.get_mut(id) else { return };
        let Some(inbound) = session.inbound.get(&name) else { return };
        let Some((_, socket)) = &inbound.target else { return };
        let port = inbound.ends.port();
        let mut sharers =
            session.local_stalls.iter().filter(|(other, _)| *other == port).peekable();
        let is_news = sharers.peek().is_none();
        if sharers.any(|(_, other)| H::cookie(other) == H::cookie(socket)) {
            return;
        }
        session.local_stalls.push((port, socket.clone()));
        if is_news {
            self.host.count(Counter::StallsSent, 1);
            self.say(id, Control::Stall { port });
        }
        self.stalling.insert(id);
        self.watch_stalls();
    }

    fn watch_stalls(&mut self) {
        self.stalled_at = self.now;
        self.schedule(Target::Stalls, self.now + SHORTEST_POLL);
    }

    /// Tells a new connection what the old one knew.
    pub(super) fn replay_stalls(&mut self, id: SessionId) {
        let stalls = self.sessions.get(id).into_iter().flat_map(|session| &session.local_stalls);
        for port in stalls.map(|(port, _)| *port).collect::<BTreeSet<Port>>() {
            self.say(id, Control::Stall { port });
        }
        if self.pressure.is_short {
            self.say(id, Control::StallPorts);
        }
    }

    /// A reader may have drained a stalled socket.
    #[inline]
    pub fn handle_reading(&mut self) {
        if !self.stalling.is_empty() {
            self.review_stalls(None);
        }
    }

    /// Releases the ports whose sockets have drained, and that of the socket just `closed`.
    pub(super) fn review_stalls(&mut self, closed: Option<u64>) {
        let has_recovered = |(port, socket): &(Port, H::Socket)| {
            !H::is_stalled(socket)
                || closed == Some(H::cookie(socket))
                // Its senders must send again to learn that they should use the kernel.
                || (port.kind == Kind::Udp && H::is_unheard(socket))
        };
        self.stalling.retain(|id| {
            let Some(session) = self.sessions.get_mut(*id) else { return false };
            while let Some(index) = session.local_stalls.iter().position(has_recovered) {
                let (port, _) = session.local_stalls.swap_remove(index);
                if session.local_stalls.iter().all(|(other, _)| *other != port) {
                    self.host.count(Counter::UnstallsSent, 1);
                    session.say(Control::Unstall { port });
                    session.mark_dirty(*id, &mut self.dirty);
                }
            }
            !session.local_stalls.is_empty()
        });
    }

    pub(super) fn tend_stalls(&mut self) {
        self.review_stalls(None);
        if self.pressure.is_short {
            let now = self.now;
            for id in self.session_ids() {
                let stuck = self.inbound_names(id, |inbound| {
                    inbound.partial.as_ref().is_some_and(|part| now - part.grew_at >= STUCK_AFTER)
                });
                stuck.into_iter().for_each(|name| self.bounce_unprompted(id, name, Bounce::Full));
            }
            self.measure_unread();
            self.review_memory();
        }
        if self.pressure.is_short || !self.stalling.is_empty() {
            let pause = ((self.now - self.stalled_at) / 4).clamp(SHORTEST_POLL, LONGEST_POLL);
            self.schedule(Target::Stalls, self.now + pause);
        }
    }

    fn measure_unread(&mut self) {
        (self.pressure.unread_bytes, self.pressure.unmeasured_bytes) =
            (self.host.unread_bytes(), 0);
    }

    /// Stalls every port when reassembly or the sockets reach three quarters of their limit, until
    /// both are down to half.
    pub(super) fn review_memory(&mut self) {
        let limits = self.config.limits;
        if self.pressure.unmeasured_bytes > limits.unread_bytes / 16 {
            self.measure_unread();
        }
        let quarters = if self.pressure.is_short { 2 } else { 3 };
        let is_short = self.reassembly.bytes > limits.reassembly_bytes / 4 * quarters
            || self.pressure.unread_bytes > limits.unread_bytes / 4 * quarters;
        if std::mem::replace(&mut self.pressure.is_short, is_short) == is_short {
            return;
        }
        if is_short {
            self.host.count(Counter::StallAllSent, 1);
            self.host.notify(Notice::ShortOfMemory);
            self.watch_stalls();
        }
        for id in self.session_ids() {
            self.say(id, if is_short { Control::StallPorts } else { Control::UnstallPorts });
        }
    }
}
