//! What arrives on a session's data channel: reassembly and delivery.

use std::time::{Duration, Instant};

use slotmap::KeyData;

use super::engine::{Engine, Violation};
use super::host::{Host, Notice};
use super::sending::HOST_COOKIE;
use super::state::{INTERLEAVED_BYTES, SessionId};
use super::wire::control::{Bounce, Control};
use super::wire::data::{Data, Segment};
use super::wire::{Ends, Field};
use crate::envelope::{Kind, MAX_MESSAGE_BYTES, MAX_UDP_BYTES};
use crate::socket::remote::{Delivery, Mark};
use crate::stats::Counter;

const SPARE_BUFFERS: usize = 4;
/// How long after a new connection a flow is remembered if the peer does not open it again.
const UNOPENED_LIFETIME: Duration = Duration::from_secs(10);
/// The time between checks that the program still reads the socket where the library can see.
const HEARD_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// The receiving end of a flow. It outlives connections, so that nothing resent arrives twice.
pub struct Inbound<H: Host> {
    pub ends: Ends,
    /// `None` for pings.
    pub target: Option<(H::Inlet, H::Socket)>,
    cookie: u64,
    inbox: u64,
    pub delivered: u64,
    /// Whether segments count. They do not between a bounce and the next `Open`.
    is_open: bool,
    pub partial: Option<Partial>,
    checks_at: Instant,
}

pub struct Partial {
    sequence: u64,
    length: usize,
    bytes: Vec<u8>,
    pub grew_at: Instant,
}

/// The memory of datagrams that have arrived in part.
#[derive(Default)]
pub struct Reassembly {
    pub bytes: usize,
    pub datagrams: usize,
    spare: Vec<Vec<u8>>,
}

impl Reassembly {
    fn recycle(&mut self, mut partial: Partial) {
        self.bytes -= partial.length;
        self.datagrams -= 1;
        if self.spare.len() < SPARE_BUFFERS {
            partial.bytes.clear();
            self.spare.push(partial.bytes);
        }
    }
}

impl<H: Host> Engine<H> {
    pub(super) fn handle_data(&mut self, id: SessionId, mut bytes: &[u8]) -> Result<(), Violation> {
        let most_bounces = self.config.limits.flows * 2;
        let connection = self.connection(id)?;
        if connection.bounces.len() > most_bounces {
            return Err(Violation);
        }
        connection.packets_received += 1;
        let packet = connection.packets_received;
        let bounce = match Data::take(&mut bytes).ok_or(Violation)? {
            Data::Segment { segment } => {
                self.handle_acknowledgement(id, segment.acknowledged)?;
                self.owe_acknowledgement(id, segment.wants_acknowledgement);
                self.handle_segment(id, segment, bytes)?.map(|cause| (segment.flow, cause))
            }
            Data::Open { flow, ends, inbox, pass } => {
                self.handle_open(id, flow, ends, inbox, pass)?.map(|cause| (flow, cause))
            }
            Data::Retire { flow } => {
                self.forget_flow(id, flow);
                None
            }
        };
        if let Some((flow, cause)) = bounce {
            self.bounce(id, flow, packet, cause);
        }
        self.pressure.unmeasured_bytes += bytes.len();
        self.review_memory();
        Ok(())
    }

    fn handle_open(
        &mut self,
        id: SessionId,
        name: u64,
        ends: Ends,
        inbox: u64,
        pass: u64,
    ) -> Result<Option<Bounce>, Violation> {
        let session = self.sessions.get_mut(id).ok_or(Violation)?;
        if pass != self.secrets.pass(session.key.issued, name, ends) {
            return Err(Violation);
        }
        session.is_proved |= session.address == ends.destination.ip();
        if let Some(inbound) = session.inbound.get_mut(&name) {
            if inbound.is_open || inbound.ends != ends {
                return Err(Violation);
            }
            if inbound.inbox == inbox {
                inbound.is_open = true;
                return Ok(None);
            }
            self.forget_flow(id, name);
        } else if session.inbound.len() >= self.config.limits.flows {
            self.report_limit(ends.source.ip(), Counter::RefusedFlowLimit);
            return Ok(Some(Bounce::FlowLimit));
        }
        let target = if ends.is_ping() { None } else { self.host.open(ends) };
        let socket = target.as_ref().map(|(_, socket)| socket);
        let found = socket.map(|socket| self.secrets.of_socket::<H>(socket).inbox());
        if !ends.is_ping() && found != Some(inbox) {
            return Ok(Some(Bounce::Moved));
        }
        let cookie = socket.map_or(HOST_COOKIE, H::cookie);
        let inbound = Inbound {
            ends,
            target,
            cookie,
            inbox,
            delivered: 0,
            is_open: true,
            partial: None,
            checks_at: self.now + HEARD_CHECK_INTERVAL,
        };
        self.sessions.get_mut(id).ok_or(Violation)?.inbound.insert(name, inbound);
        self.inbound_by_socket.insert((cookie, name, id));
        Ok(None)
    }

    fn handle_segment(
        &mut self,
        id: SessionId,
        segment: Segment,
        payload: &[u8],
    ) -> Result<Option<Bounce>, Violation> {
        let session = self.sessions.get_mut(id).ok_or(Violation)?;
        let connection = session.connection.as_mut().ok_or(Violation)?;
        session.used_at = self.now;
        let inbound = session.inbound.get_mut(&segment.flow);
        let Some(inbound) = inbound.filter(|inbound| inbound.is_open) else { return Ok(None) };
        let length = segment.length as usize;
        let longest =
            if inbound.ends.kind == Kind::Udp { MAX_UDP_BYTES } else { MAX_MESSAGE_BYTES };
        if length > longest {
            return Err(Violation);
        }
        if inbound.partial.is_none() {
            if payload.len() == length {
                return Ok(self.deliver(id, segment, payload));
            }
            if connection.partial_bytes_received + length > INTERLEAVED_BYTES {
                return Err(Violation);
            }
            if self.reassembly.bytes + length > self.config.limits.reassembly_bytes {
                let peer = session.peer.address;
                self.report_limit(peer, Counter::RefusedReassembly);
                return Ok(Some(Bounce::Full));
            }
            connection.partial_bytes_received += length;
            self.reassembly.bytes += length;
            self.reassembly.datagrams += 1;
        }
        let partial = inbound.partial.get_or_insert_with(|| {
            let mut bytes = self.reassembly.spare.pop().unwrap_or_default();
            bytes.reserve_exact(length);
            Partial { sequence: segment.sequence, length, bytes, grew_at: self.now }
        });
        let is_same = (partial.sequence, partial.length) == (segment.sequence, length);
        if !is_same || payload.len() > length - partial.bytes.len() {
            return Err(Violation);
        }
        partial.bytes.extend_from_slice(payload);
        partial.grew_at = self.now;
        let Some(whole) = inbound.partial.take_if(|partial| partial.bytes.len() == length) else {
            return Ok(None);
        };
        connection.partial_bytes_received -= length;
        let bounce = self.deliver(id, segment, &whole.bytes);
        self.reassembly.recycle(whole);
        Ok(bounce)
    }

    fn deliver(&mut self, id: SessionId, segment: Segment, payload: &[u8]) -> Option<Bounce> {
        let session = self.sessions.get_mut(id)?;
        let link = session.connection.as_ref()?.path.link;
        let inbound = session.inbound.get_mut(&segment.flow)?;
        if segment.sequence <= inbound.delivered {
            self.host.count(Counter::Duplicates, 1);
            return None;
        }
        let Some((inlet, socket)) = &mut inbound.target else {
            inbound.delivered = segment.sequence;
            let ping = inbound.ends.envelope(segment.tos, segment.ttl);
            self.answer_ping(&ping);
            return None;
        };
        if self.now >= inbound.checks_at {
            inbound.checks_at = self.now + HEARD_CHECK_INTERVAL;
            if inbound.ends.kind == Kind::Udp && H::is_unheard(socket) {
                return Some(Bounce::Moved);
            }
        }
        if self.pressure.is_over_ration(|| H::backlog(socket)) {
            return Some(Bounce::Full);
        }
        let mark = Mark { flow: segment.flow, sequence: segment.sequence };
        let delivery = self.host.deliver(inlet, [segment.tos, segment.ttl], mark, link, payload);
        match delivery {
            Delivery::Accepted { .. } => session.totals.received += 1,
            Delivery::Duplicate => self.host.count(Counter::Duplicates, 1),
            Delivery::Dropped(reason) => {
                self.host.count(reason, 1);
                self.host.notify(Notice::Lost { ends: inbound.ends, datagrams: 1, reason });
            }
            Delivery::Full => return Some(Bounce::Full),
            Delivery::Moved => return Some(Bounce::Moved),
        }
        inbound.delivered = segment.sequence;
        if matches!(delivery, Delivery::Accepted { stalled: true }) {
            self.stall(id, segment.flow);
        }
        None
    }

    /// Sends a flow back to its sender, from this data packet on.
    pub(super) fn bounce(&mut self, id: SessionId, name: u64, packet: u64, cause: Bounce) {
        let Some(session) = self.sessions.get_mut(id) else { return };
        if session.inbound.get(&name).is_none_or(|inbound| inbound.is_open) {
            if let Some(connection) = &mut session.connection {
                connection.bounces.push_back(packet);
            }
            if cause == Bounce::Full {
                self.stall(id, name);
            }
            self.host.count(Counter::Bounces, 1);
            self.say(id, Control::Bounce { flow: name, packet, cause });
        }
        match cause {
            Bounce::Full => self.close_flow(id, name),
            Bounce::Moved | Bounce::FlowLimit => self.forget_flow(id, name),
        }
    }

    /// Bounces a flow from whatever packet comes next.
    pub(super) fn bounce_unprompted(&mut self, id: SessionId, name: u64, cause: Bounce) {
        let received = self.connection(id).map_or(0, |connection| connection.packets_received);
        self.bounce(id, name, received + 1, cause);
    }

    /// Lets go of a socket that this process no longer holds.
    pub(super) fn bounce_flows_into(&mut self, cookie: u64) {
        let first = (cookie, 0, KeyData::from_ffi(0).into());
        let flows = self.inbound_by_socket.range(first..).take_while(|flow| flow.0 == cookie);
        for (_, name, id) in flows.copied().collect::<Vec<_>>() {
            self.bounce_unprompted(id, name, Bounce::Moved);
        }
        self.review_stalls(Some(cookie));
    }

    fn close_flow(&mut self, id: SessionId, name: u64) {
        let Some(session) = self.sessions.get_mut(id) else { return };
        let Some(inbound) = session.inbound.get_mut(&name) else { return };
        inbound.is_open = false;
        if let Some(partial) = inbound.partial.take() {
            if let Some(connection) = &mut session.connection {
                connection.partial_bytes_received -= partial.length;
            }
            self.reassembly.recycle(partial);
        }
    }

    fn forget_flow(&mut self, id: SessionId, name: u64) {
        self.close_flow(id, name);
        let session = self.sessions.get_mut(id);
        if let Some(inbound) = session.and_then(|session| session.inbound.remove(&name)) {
            self.inbound_by_socket.remove(&(inbound.cookie, name, id));
        }
    }

    pub(super) fn inbound_names(
        &self,
        id: SessionId,
        wanted: impl Fn(&Inbound<H>) -> bool,
    ) -> Vec<u64> {
        let flows = self.sessions.get(id).into_iter().flat_map(|session| &session.inbound);
        flows.filter(|(_, inbound)| wanted(inbound)).map(|(name, _)| *name).collect()
    }

    /// The connection is going. Its flows must be opened again on the next.
    pub(super) fn close_inbound(&mut self, id: SessionId) {
        self.inbound_names(id, |_| true).into_iter().for_each(|name| self.close_flow(id, name));
    }

    pub(super) fn forget_inbound(&mut self, id: SessionId, wanted: impl Fn(&Inbound<H>) -> bool) {
        self.inbound_names(id, wanted).into_iter().for_each(|name| self.forget_flow(id, name));
    }

    /// A `Retire` can be lost with its connection, or never sent for a flow that was bounced.
    pub(super) fn forget_unopened(&mut self, id: SessionId) {
        let now = self.now;
        let Ok(connection) = self.connection(id) else { return };
        if now - connection.swept_at >= UNOPENED_LIFETIME {
            connection.swept_at = now;
            self.forget_inbound(id, |inbound| !inbound.is_open);
        }
    }
}
