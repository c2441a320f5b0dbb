//! Taking datagrams from sockets: admission, and the life of a flow.

use std::io::IoSlice;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::engine::Engine;
use super::flow::{Fate, Flow};
use super::host::{Host, Notice, Terms};
use super::queue::Queue;
use super::state::{FlowId, Session};
use super::timers::Target;
use super::wire::Ends;
use super::wire::greeting::Cause;
use crate::envelope::{Envelope, Kind};
use crate::stats::Counter;

/// How often a flow with nothing else to do is looked at.
const FLOW_REVIEW: Duration = Duration::from_secs(4);
/// How long an unused flow is kept if it has no route, and a closed socket's datagrams are tried.
const FLOW_LIFETIME: Duration = Duration::from_secs(60);
/// What a flow may queue past its window rather than hold up its socket's other peers.
const OVERDRAFT_BYTES: usize = 16 << 20;
/// What a flow may queue when memory for sending is nearly used up.
const ASSURED_BYTES: usize = 16 << 10;
/// Stands for the socket that answers pings.
pub const HOST_COOKIE: u64 = 0;

/// Why a datagram is not taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hindrance {
    /// The destination port is stalled.
    Stalled,
    /// Too much is unacknowledged.
    QueueFull,
    /// No link can carry this UDP datagram, for the reason that the counter names.
    Kernel(Counter),
}

enum Admission {
    Queue,
    Drop(Counter),
    Refuse(Hindrance),
}

impl<H: Host> Engine<H> {
    pub fn send(
        &mut self,
        origin: &H::Socket,
        envelope: &Envelope,
        payload: &[IoSlice<'_>],
    ) -> Result<(), Hindrance> {
        let (owner, ends) = (H::cookie(origin), Ends::of(envelope));
        let is_same =
            |flow: &Flow<_>| flow.owner == owner && flow.ends == ends && flow.origin.is_some();
        if !self.flows.get(self.last_flow).is_some_and(|flow| is_same(flow)) {
            self.last_flow = self.find_or_create_flow(owner, ends, Some(origin))?;
        }
        let id = self.last_flow;
        match self.admission(id, origin) {
            Admission::Queue => self.enqueue(id, envelope, payload),
            Admission::Drop(reason) => {
                self.flows.get_mut(id).into_iter().for_each(|flow| flow.queue.skip());
                self.report_loss(ends, 1, reason);
            }
            Admission::Refuse(hindrance) => {
                self.seek_route(id);
                return Err(hindrance);
            }
        }
        Ok(())
    }

    /// What [`Self::send`] would refuse with now.
    pub fn hindrance(&self, origin: &H::Socket, ends: Ends) -> Option<Hindrance> {
        let (owner, send_limit) = (H::cookie(origin), H::send_limit(origin));
        let Some(id) = self.find_flow(owner, ends) else {
            let is_full = self.unacknowledged_bytes(owner) >= send_limit || self.has_all_flows();
            return (ends.kind == Kind::Rds && is_full).then_some(Hindrance::QueueFull);
        };
        match self.admission(id, origin) {
            Admission::Refuse(hindrance) => Some(hindrance),
            Admission::Queue | Admission::Drop(_) => None,
        }
    }

    pub fn unacknowledged_bytes(&self, owner: u64) -> usize {
        self.flows_by_owner.get(&owner).map_or(0, |owner| owner.payload_bytes)
    }

    /// Forgets a socket's unacknowledged messages to one destination.
    pub fn cancel(&mut self, owner: u64, destination: SocketAddr) {
        for id in self.flows_from(owner) {
            if self.flows.get(id).is_some_and(|flow| flow.ends.destination == destination) {
                let datagrams = self.release(id, u64::MAX);
                self.host.count(Counter::LostCancelled, datagrams);
                self.remove_flow(id);
            }
        }
    }

    /// Whether a socket has datagrams whose way is not yet known. Until it is, they need the
    /// kernel socket, to prove their source or to fall back.
    pub fn is_resolving(&self, owner: u64) -> bool {
        self.flows_from(owner).iter().filter_map(|id| self.flows.get(*id)).any(|flow| {
            let is_settled = flow.route.is_some() && flow.was_carried && flow.inquiry.is_none();
            flow.ends.kind == Kind::Udp && !flow.queue.is_empty() && !is_settled
        })
    }

    /// Begins discovery for a flow, without a datagram, and says whether it is still going on.
    pub fn resolve(&mut self, origin: &H::Socket, ends: Ends) -> bool {
        let Ok(id) = self.find_or_create_flow(H::cookie(origin), ends, Some(origin)) else {
            return false;
        };
        self.seek_route(id);
        self.flows.get(id).is_some_and(|flow| !flow.was_carried && flow.fallback.is_none())
    }

    /// This process has closed the socket. What it sent still goes to the socket that granted the
    /// flow, whoever comes to hold that, but to no other and not through the kernel.
    pub fn handle_socket_closed(&mut self, cookie: u64) {
        for id in self.flows_from(cookie) {
            if let Some(flow) = self.flows.get_mut(id) {
                flow.origin = None;
                flow.progressed_at = self.now;
            }
            self.tend_flow(id);
        }
        self.bounce_flows_into(cookie);
    }

    pub(super) fn answer_ping(&mut self, ping: &Envelope) {
        let pong = Envelope { source: ping.destination, destination: ping.source, ..*ping };
        // The answer to a ping from port 0 would be a ping.
        if Ends::of(&pong).is_ping() {
            return;
        }
        let Ok(id) = self.find_or_create_flow(HOST_COOKIE, Ends::of(&pong), None) else { return };
        let window = self.config.limits.window_bytes;
        if self.flows.get(id).is_some_and(|flow| flow.queue.charged_bytes() < window) {
            self.host.count(Counter::RdsPings, 1);
            self.enqueue(id, &pong, &[]);
        } else {
            self.report_loss(Ends::of(&pong), 1, Counter::LostStallTimeout);
        }
    }

    fn flows_from(&self, owner: u64) -> Vec<FlowId> {
        let owner = self.flows_by_owner.get(&owner);
        owner.into_iter().flat_map(|owner| owner.flows.values()).copied().collect()
    }

    fn find_flow(&self, owner: u64, ends: Ends) -> Option<FlowId> {
        self.flows_by_owner.get(&owner)?.flows.get(&ends).copied()
    }

    fn has_all_flows(&self) -> bool {
        self.flows.len() >= self.config.limits.flows
    }

    fn find_or_create_flow(
        &mut self,
        owner: u64,
        ends: Ends,
        origin: Option<&H::Socket>,
    ) -> Result<FlowId, Hindrance> {
        if let Some(id) = self.find_flow(owner, ends) {
            // A process that closed a socket can be handed it again.
            if let Some(flow) = self.flows.get_mut(id).filter(|flow| flow.origin.is_none()) {
                flow.origin = origin.cloned();
            }
            return Ok(id);
        }
        if ends.kind == Kind::Rds && !self.has_had_link {
            return Err(Hindrance::Kernel(Counter::FallbackNoLink));
        }
        if !self.config.admits(&self.locality, ends.destination.ip()) {
            if ends.kind == Kind::Udp {
                return Err(Hindrance::Kernel(Counter::FallbackNotAPeer));
            }
            // The messages wait, as for a host that is down: its subnet may yet be attached.
            self.report_refusal(ends.destination.ip(), Cause::NotAPeer);
        }
        if self.has_all_flows() {
            self.report_limit(ends.destination.ip(), Counter::RefusedFlowLimit);
            return Err(match ends.kind {
                Kind::Udp => Hindrance::Kernel(Counter::FallbackResources),
                Kind::Rds => Hindrance::QueueFull,
            });
        }
        let mut flow = Flow::new(self.secrets.random(), ends, owner, origin.cloned(), self.now);
        if let Some(absence) = self.absences.find(ends, self.now) {
            (flow.fallback, flow.ask_at) = (Some(absence.reason), absence.ask_at);
        }
        let name = flow.name;
        let id = self.flows.insert(Box::new(flow));
        self.flows_by_owner.entry(owner).or_default().flows.insert(ends, id);
        self.flows_by_name.insert(name, id);
        self.schedule(Target::Flow(id), self.next_beat(FLOW_REVIEW));
        Ok(id)
    }

    #[inline]
    fn admission(&self, id: FlowId, origin: &H::Socket) -> Admission {
        let Some(flow) = self.flows.get(id) else { return Admission::Drop(Counter::LostNoLink) };
        if let Some(reason) = flow.fallback.filter(|_| flow.queue.is_empty()) {
            return Admission::Refuse(Hindrance::Kernel(reason));
        }
        let send_limit = H::send_limit(origin);
        let Some((hindrance, since)) = self.obstacle(flow, send_limit) else {
            return Admission::Queue;
        };
        if flow.ends.kind == Kind::Rds {
            return Admission::Refuse(hindrance);
        }
        let Terms { may_overdraw, never_waits } = H::terms(origin, flow.ends);
        let has_overdraft = flow.queue.charged_bytes() < send_limit + OVERDRAFT_BYTES
            && self.queued_bytes < self.config.limits.send_bytes / 2;
        let is_stuck = self.config.stall_timeout.is_some_and(|timeout| self.now - since >= timeout);
        // Until a flow has found its way, a full queue is no sign of a full receiver.
        let is_starting = !flow.was_carried && (never_waits || is_stuck);
        if has_overdraft && (is_starting || may_overdraw && !is_stuck) {
            Admission::Queue
        } else if never_waits {
            Admission::Drop(Counter::LostNoWait)
        } else if is_stuck {
            Admission::Drop(Counter::LostStallTimeout)
        } else {
            Admission::Refuse(hindrance)
        }
    }

    fn obstacle(&self, flow: &Flow<H::Socket>, send_limit: usize) -> Option<(Hindrance, Instant)> {
        let stall = |session: &Session<H>| session.remote_stalls.get(&flow.ends.port()).copied();
        let stalled_since = match (flow.session(), flow.ends.kind) {
            (Some(id), _) => self.sessions.get(id).and_then(|session| stall(session)),
            // An RDS port has one socket, so what others have heard of it holds for a new sender.
            (None, Kind::Rds) => (self.sessions_to(flow.ends.destination.ip()))
                .find_map(|(_, session)| stall(session).filter(|_| session.is_up())),
            (None, Kind::Udp) => None,
        };
        if let Some(since) = stalled_since {
            return Some((Hindrance::Stalled, since));
        }
        let is_full = match flow.ends.kind {
            // A UDP socket's other destinations must not wait for this one.
            Kind::Udp => {
                flow.queue.charged_bytes() >= send_limit.max(self.config.limits.window_bytes)
            }
            Kind::Rds => self.unacknowledged_bytes(flow.owner) >= send_limit,
        };
        if is_full {
            return Some((Hindrance::QueueFull, flow.progressed_at));
        }
        // The last quarter is kept for flows whose peers keep up.
        let quarters = if flow.queue.charged_bytes() > ASSURED_BYTES { 3 } else { 4 };
        let is_exhausted = self.queued_bytes >= self.config.limits.send_bytes / 4 * quarters;
        let since = if quarters == 3 { flow.progressed_at } else { self.exhausted_at };
        is_exhausted.then_some((Hindrance::QueueFull, since))
    }

    fn enqueue(&mut self, id: FlowId, envelope: &Envelope, payload: &[IoSlice<'_>]) {
        let Some(flow) = self.flows.get_mut(id) else { return };
        if flow.queue.is_empty() {
            flow.progressed_at = self.now;
        }
        let (charged, payload_bytes) = (flow.queue.charged_bytes(), flow.queue.payload_bytes());
        flow.queue.push(envelope.tos, envelope.ttl, payload, self.now);
        self.queued_bytes += flow.queue.charged_bytes() - charged;
        self.exhausted_at = self.now;
        if let Some(owner) = self.flows_by_owner.get_mut(&flow.owner) {
            owner.payload_bytes += flow.queue.payload_bytes() - payload_bytes;
        }
        if flow.fallback.is_some() {
            self.replay(id);
        } else if !self.make_ready(id) {
            self.seek_route(id);
        }
    }

    /// Puts a flow in line on its session, and says whether that is up.
    pub(super) fn make_ready(&mut self, id: FlowId) -> bool {
        let Some(flow) = self.flows.get_mut(id) else { return false };
        let Some(session_id) = flow.session() else { return false };
        let Some(session) = self.sessions.get_mut(session_id) else { return false };
        if flow.has_unsent() {
            if !std::mem::replace(&mut flow.is_ready, true) {
                session.ready.push_back(id);
            }
            session.used_at = self.now;
            session.mark_dirty(session_id, &mut self.dirty);
        }
        session.is_up()
    }

    /// Frees a flow's datagrams up to `sequence`, and returns how many there were.
    pub(super) fn release(&mut self, id: FlowId, sequence: u64) -> u64 {
        if self.flows.get(id).is_some_and(|flow| sequence >= flow.next_sequence()) {
            self.abandon_partial(id);
        }
        let Some(flow) = self.flows.get_mut(id) else { return 0 };
        let (charged, payload_bytes) = (flow.queue.charged_bytes(), flow.queue.payload_bytes());
        let datagrams = flow.queue.release(sequence);
        self.queued_bytes -= charged - flow.queue.charged_bytes();
        if let Some(owner) = self.flows_by_owner.get_mut(&flow.owner) {
            owner.payload_bytes -= payload_bytes - flow.queue.payload_bytes();
        }
        flow.progressed_at = self.now;
        datagrams
    }

    /// Returns the share of its connection's interleaving that a half-sent datagram holds.
    pub(super) fn abandon_partial(&mut self, id: FlowId) {
        let Some(flow) = self.flows.get_mut(id) else { return };
        let session = flow.session().and_then(|id| self.sessions.get_mut(id));
        if let Some(connection) = session.and_then(|session| session.connection.as_mut()) {
            connection.partial_bytes_sent -= flow.partial_bytes();
        }
        flow.cursor.offset = 0;
    }

    /// Gives up a flow's datagrams up to `sequence`.
    pub(super) fn lose(&mut self, id: FlowId, sequence: u64, reason: Counter) {
        let Some(ends) = self.flows.get(id).map(|flow| flow.ends) else { return };
        let datagrams = self.release(id, sequence);
        self.report_loss(ends, datagrams, reason);
    }

    pub(super) fn report_loss(&mut self, ends: Ends, datagrams: u64, reason: Counter) {
        if datagrams > 0 {
            self.host.count(reason, datagrams);
            self.host.notify(Notice::Lost { ends, datagrams, reason });
        }
    }

    /// Takes a flow off its session.
    pub(super) fn detach(&mut self, id: FlowId, fate: Fate) {
        self.abandon_partial(id);
        let Some(flow) = self.flows.get_mut(id) else { return };
        let Some(route) = flow.route.take() else { return };
        let was_open = flow.cursor.is_open;
        flow.rewind(fate);
        let Some(session) = self.sessions.get_mut(route.session) else { return };
        session.flows.remove(&id);
        if !flow.queue.is_empty() {
            session.in_flight().for_each(|in_flight| in_flight.retain(|sent| sent.flow != id));
        }
        if std::mem::take(&mut flow.is_ready) {
            session.ready.retain(|ready| *ready != id);
        }
        if let Some(connection) = session.connection.as_mut().filter(|_| was_open) {
            connection.retired.push_back(flow.name);
            session.mark_dirty(route.session, &mut self.dirty);
        }
    }

    /// Numbers an empty, detached flow from 1 again, under a new name. That tells its receiver to
    /// read first what has gone through the kernel.
    pub(super) fn begin_afresh(&mut self, id: FlowId) {
        let Some(flow) = self.flows.get_mut(id).filter(|flow| flow.queue.last() > 0) else {
            return;
        };
        self.flows_by_name.remove(&flow.name);
        (flow.name, flow.queue, flow.doubtful) = (self.secrets.random(), Queue::default(), 0);
        (flow.carrier, flow.is_throttled) = (None, false);
        self.flows_by_name.insert(flow.name, id);
    }

    pub(super) fn remove_flow(&mut self, id: FlowId) {
        self.end_inquiry(id);
        self.detach(id, Fate::Unknown);
        let Some(flow) = self.flows.remove(id) else { return };
        self.flows_by_name.remove(&flow.name);
        if let Some(owner) = self.flows_by_owner.get_mut(&flow.owner) {
            owner.flows.remove(&flow.ends);
            if owner.flows.is_empty() {
                self.flows_by_owner.remove(&flow.owner);
            }
        }
    }

    pub(super) fn tend_flow(&mut self, id: FlowId) {
        self.replay(id);
        self.tend_inquiry(id);
        let is_crowded = self.flows.len() > self.config.limits.flows / 2;
        let Some(flow) = self.flows.get_mut(id) else { return };
        let unused_for = self.now - flow.progressed_at;
        if !flow.queue.is_empty() {
            if flow.origin.is_none() && unused_for >= FLOW_LIFETIME {
                self.lose(id, u64::MAX, Counter::LostLinger);
                return self.remove_flow(id);
            }
            self.seek_route(id);
        } else if flow.inquiry.is_none() {
            let lifetime = match flow.route {
                _ if flow.origin.is_none() && flow.owner != HOST_COOKIE => Some(Duration::ZERO),
                _ if flow.origin.is_none() || is_crowded => Some(FLOW_REVIEW),
                Some(_) => self.config.idle_timeout,
                None => Some(FLOW_LIFETIME),
            };
            if lifetime.is_some_and(|lifetime| unused_for >= lifetime) {
                return self.remove_flow(id);
            }
            if unused_for >= FLOW_REVIEW / 4 {
                flow.queue.shrink();
            }
        }
        self.schedule(Target::Flow(id), self.next_beat(FLOW_REVIEW));
    }
}
