//! Holding senders back: those of a full socket, and those who hold the memory when it is short.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::engine::Engine;
use super::host::{Backlog, Host, Notice};
use super::state::SessionId;
use super::timers::Target;
use super::wire::control::{Bounce, Control, Port};
use crate::envelope::Kind;
use crate::stats::Counter;

/// Stalled sockets are polled, since their reader may be another process. The longer they have
/// been stalled, the less often.
const SHORTEST_POLL: Duration = Duration::from_millis(1);
const LONGEST_POLL: Duration = Duration::from_millis(20);
/// How often the senders to a stalled port are told that its reader is making progress.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(25);
/// What a socket may hold unread however short memory is, unless the limit itself is tiny.
const ASSURED_BYTES: usize = 64 << 10;
/// While memory is short, a datagram that stops arriving for this long gives up its share.
const STUCK_AFTER: Duration = Duration::from_secs(1);

/// How full the receive memory is.
#[derive(Default)]
pub struct Pressure {
    /// Whether peers have been told to start no more datagrams that need reassembly.
    is_short: bool,
    /// `Some` while sockets hold too much unread: the most that each may hold then.
    ration_bytes: Option<usize>,
    unread_bytes: usize,
    /// Received since `unread_bytes` was measured, which is too slow to do for each datagram.
    pub unmeasured_bytes: usize,
}

impl Pressure {
    #[inline]
    pub fn is_over_ration(&self, backlog: impl FnOnce() -> Backlog) -> bool {
        self.ration_bytes.is_some_and(|ration| backlog().unread_bytes > ration)
    }

    fn is_on(&self) -> bool {
        self.is_short || self.ration_bytes.is_some()
    }
}

/// A full socket that a peer has been told of.
pub struct LocalStall<S> {
    port: Port,
    socket: S,
    /// How far its reader had come when the peer was last told, and when that was.
    datagrams_read: u64,
    told_at: Instant,
}

impl<H: Host> Engine<H> {
    /// Stalls the port of an inbound flow, until its socket has room.
    pub(super) fn stall(&mut self, id: SessionId, name: u64) {
        let Some(session) = self.sessions.get_mut(id) else { return };
        let Some(inbound) = session.inbound.get(&name) else { return };
        let Some((_, socket)) = &inbound.target else { return };
        let port = inbound.ends.port();
        let mut sharers = session.local_stalls.iter().filter(|it| it.port == port).peekable();
        let is_news = sharers.peek().is_none();
        if sharers.any(|other| H::cookie(&other.socket) == H::cookie(socket)) {
            return;
        }
        let (datagrams_read, socket) = (H::backlog(socket).datagrams_read, socket.clone());
        session.local_stalls.push(LocalStall { port, socket, datagrams_read, told_at: self.now });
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
        for port in stalls.map(|stall| stall.port).collect::<BTreeSet<Port>>() {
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

    /// Releases the ports whose sockets have drained, and that of the socket just `closed`. The others'
    /// senders hear of any progress, so that they do not take a slow reader for a stuck one.
    pub(super) fn review_stalls(&mut self, closed: Option<u64>) {
        self.stalling.retain(|id| {
            let Some(session) = self.sessions.get_mut(*id) else { return false };
            let mut index = 0;
            while let Some(stall) = session.local_stalls.get_mut(index) {
                let (port, backlog) = (stall.port, H::backlog(&stall.socket));
                let has_recovered = !backlog.is_stalled && !self.pressure.is_over_ration(|| backlog)
                    || closed == Some(H::cookie(&stall.socket))
                    // Its senders must send again to learn that they should use the kernel.
                    || (port.kind == Kind::Udp && H::is_unheard(&stall.socket));
                let news = if has_recovered {
                    session.local_stalls.swap_remove(index);
                    let is_last = session.local_stalls.iter().all(|other| other.port != port);
                    self.host.count(Counter::UnstallsSent, is_last.into());
                    is_last.then_some(Control::Unstall { port })
                } else {
                    index += 1;
                    let is_due = backlog.datagrams_read != stall.datagrams_read
                        && self.now - stall.told_at >= PROGRESS_INTERVAL;
                    is_due.then(|| {
                        (stall.datagrams_read, stall.told_at) = (backlog.datagrams_read, self.now);
                        Control::Stall { port }
                    })
                };
                // A stopped peer reads nothing, and reports of progress must not pile up for it.
                let is_heard = session.connection.as_ref().is_some_and(|it| it.outbox.is_empty());
                if let Some(news) = news.filter(|_| has_recovered || is_heard) {
                    session.say(news);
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
        }
        if self.pressure.is_on() {
            self.measure_unread();
            self.review_memory();
        }
        if self.pressure.is_on() || !self.stalling.is_empty() {
            let pause = ((self.now - self.stalled_at) / 4).clamp(SHORTEST_POLL, LONGEST_POLL);
            self.schedule(Target::Stalls, self.now + pause);
        }
    }

    fn measure_unread(&mut self) {
        (self.pressure.unread_bytes, self.pressure.unmeasured_bytes) =
            (self.host.unread_bytes(), 0);
    }

    /// Memory is short from three quarters of a limit until it is down to half. Too much unread
    /// holds back only the sockets that have it, and too much in reassembly only long datagrams.
    pub(super) fn review_memory(&mut self) {
        let limits = self.config.limits;
        if self.pressure.unmeasured_bytes > limits.unread_bytes / 16 {
            self.measure_unread();
        }
        let exceeds =
            |bytes, limit: usize, was_short| bytes > limit / 4 * (3 - usize::from(was_short));
        let (was_short, was_rationed) =
            (self.pressure.is_short, self.pressure.ration_bytes.is_some());
        let is_short = exceeds(self.reassembly.bytes, limits.reassembly_bytes, was_short);
        let is_rationed = exceeds(self.pressure.unread_bytes, limits.unread_bytes, was_rationed);
        if (is_short, is_rationed) == (was_short, was_rationed) {
            return;
        }
        self.pressure.is_short = is_short;
        self.pressure.ration_bytes =
            is_rationed.then_some(ASSURED_BYTES.min(limits.unread_bytes / 64));
        if is_short && !was_short || is_rationed && !was_rationed {
            self.host.count(Counter::StallAllSent, 1);
            self.host.notify(Notice::ShortOfMemory);
            self.watch_stalls();
        }
        for id in self.session_ids().into_iter().filter(|_| is_short != was_short) {
            self.say(id, if is_short { Control::StallPorts } else { Control::UnstallPorts });
        }
    }
}
