//! One process's end of the protocol.

mod sending;
mod standing;

use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

pub use self::sending::Sending;
pub use self::standing::Standing;
use crate::acceptor::Acceptor;
use crate::config::{Config, LocalNetwork};
use crate::context::{
    Closure, Context, Event, FlowId, Inquiry, Owner, Purpose, SessionEvent, SessionId, Target,
};
use crate::discovery::{Discovery, Router};
use crate::flow::{Fate, Flows, FlushMark, QueuedMessage};
use crate::host::{Host, InletOf, Located};
use crate::link::{self, LinkKind, Links};
use crate::parking::Parking;
use crate::reason::{Fallback, Loss};
use crate::session::{Path, SessionSummary, Sessions};
use crate::wire::FlowAddrs;
use crate::wire::data::Data;
use crate::wire::greeting::Role;

/// All of one process's flows and sessions.
///
/// A driver calls [`Self::set_time`], then [`Sending::send`] or any `handle_*` method, then
/// [`Self::transmit`]. It answers the inquiries, and comes back by [`Self::deadline`].
pub struct Endpoint<H: Host> {
    cx: Context<H>,
    flows: Flows<H::Socket>,
    sessions: Sessions<H>,
    acceptor: Acceptor,
    discovery: Discovery,
    parking: Parking,
    link_events: u64,
}

impl<H: Host> Endpoint<H> {
    pub fn new(config: Config, host: H, now: Instant) -> Self {
        Self {
            cx: Context::new(config, host, now),
            flows: Flows::new(),
            sessions: Sessions::new(),
            acceptor: Acceptor::default(),
            discovery: Discovery::new(now),
            parking: Parking::default(),
            link_events: 0,
        }
    }

    /// Random, and so different in each process.
    pub fn id(&self) -> u64 {
        self.cx.endpoint_id
    }

    pub fn host(&self) -> &H {
        &self.cx.host
    }

    pub fn host_mut(&mut self) -> &mut H {
        &mut self.cx.host
    }

    /// Time never goes back.
    pub fn set_time(&mut self, now: Instant) {
        self.cx.now = self.cx.now.max(now);
    }

    pub fn now(&self) -> Instant {
        self.cx.now
    }

    pub fn set_network(&mut self, network: LocalNetwork) {
        if network != self.cx.network {
            self.cx.has_had_link |= !network.listeners.is_empty();
            let old = std::mem::replace(&mut self.cx.network, network);
            self.sessions.on_network_changed(&old, &mut self.cx);
        }
    }

    /// Changes [`Limits::send_bytes`](crate::Limits). What is queued stays.
    pub fn limit_send_bytes(&mut self, bytes: usize) {
        self.cx.config.limits.send_bytes = bytes;
    }

    // The program's sockets.

    #[inline(always)]
    pub fn sending(&mut self) -> Sending<'_, H> {
        let Self { cx, flows, sessions, discovery, .. } = self;
        Sending { cx, flows, sessions, discovery }
    }

    pub fn standing(&self, cookie: u64) -> Standing<'_, H> {
        Standing { cx: &self.cx, flows: &self.flows, sessions: &self.sessions, cookie }
    }

    /// This process has closed the socket. What it sent still goes to the socket that granted the
    /// flow, whoever comes to hold that, but to no other and not through the kernel.
    pub fn handle_socket_closed(&mut self, cookie: u64) {
        for id in self.flows.of_socket(cookie) {
            self.flows[id].orphan(self.cx.now);
            self.sending().advance_flow(id);
        }
        self.sessions.on_socket_closed(cookie, &mut self.cx);
    }

    /// A reader may have drained a stalled socket.
    #[inline]
    pub fn handle_reading(&mut self) {
        if self.cx.agenda.has_stalling() {
            self.sessions.poll_stalls(None, &mut self.cx);
        }
    }

    // The network.

    /// Whether a proof was sent just ahead of this event. If the private port is read first, the
    /// flow need not be sent back.
    #[inline]
    pub fn follows_proof(&self, link: LinkKind, event: &link::Event<'_>) -> bool {
        matches!(*event, link::Event::Packet { channel, bytes } if Data::is_early_open(bytes)
            && matches!(self.cx.channels.owner(link, channel), Some((_, Role::Data))))
    }

    #[inline(always)]
    pub fn handle_link_event(&mut self, link: LinkKind, event: link::Event<'_>) {
        self.link_events += 1;
        if let Some((id, addrs)) = self.take_link_event(link, &event) {
            self.cx.inquiries.push(self.parking.begin(id, addrs, (link, &event)));
        }
    }

    /// Returns the session and the flow, if the event is a packet whose socket must be located first.
    #[inline(never)]
    fn take_link_event(
        &mut self,
        link: LinkKind,
        event: &link::Event<'_>,
    ) -> Option<(SessionId, FlowAddrs)> {
        use link::Event::*;
        let Self { cx, flows, sessions, acceptor, parking, .. } = self;
        let channel = match *event {
            Requested { channel, local, peer, greeting } => {
                acceptor.on_request(Path { link, local, remote: peer }, channel, greeting, cx);
                return None;
            }
            ListenersChanged => return None,
            Established { channel, .. }
            | Rejected { channel, .. }
            | Packet { channel, .. }
            | Acknowledged { channel, .. }
            | Writable { channel }
            | Ended { channel, .. } => channel,
        };
        let (owner, role) = cx.channels.owner(link, channel)?;
        let mut unlocated = None;
        match owner {
            Owner::Session(id) if parking.holds(id) => parking.push(id, (link, event)),
            Owner::Session(id) => {
                unlocated = sessions[id].on_link_event(role, event, flows, cx).map(|it| (id, it));
            }
            Owner::Call(id, number) => sessions[id].on_call_event(number, role, *event, flows, cx),
            Owner::Handshake(number) => {
                acceptor.on_event(number, role, *event, (sessions, flows), cx)
            }
            Owner::Closing { .. } if matches!(event, Ended { .. }) => {
                cx.channels.finish_closing(link, channel);
            }
            Owner::Closing { .. } => {}
        }
        self.dispatch_events();
        unlocated
    }

    /// Whether [`Self::take_inquiries`] has any.
    #[inline]
    pub fn has_inquiries(&self) -> bool {
        !self.cx.inquiries.is_empty()
    }

    /// Whether so much input waits for answers that the links should bring no more.
    #[inline(always)]
    pub fn is_backlogged(&self) -> bool {
        self.parking.is_full()
    }

    /// Asks again what sessions are waiting for. The first answer to each counts.
    pub fn repeat_inquiries(&mut self) {
        self.cx.inquiries.extend(self.parking.inquiries());
    }

    /// They are to be taken again.
    #[cold]
    pub fn return_inquiries(&mut self, inquiries: Vec<Inquiry>) {
        self.cx.inquiries.extend(inquiries);
    }

    /// Each must be answered or returned, in any order.
    pub fn take_inquiries(&mut self) -> Vec<Inquiry> {
        std::mem::take(&mut self.cx.inquiries)
    }

    pub fn handle_located(
        &mut self,
        inquiry: Inquiry,
        located: Located<H::InboundRoute, H::Socket>,
    ) {
        let Self { cx, flows, sessions, discovery, .. } = self;
        match inquiry.purpose {
            Purpose::Discovery { nonce, asker, request } => {
                let mut responder = discovery.responder(sessions, cx);
                responder.on_located((nonce, asker, request), located, flows);
                self.dispatch_events();
            }
            Purpose::Packet { session, number } => self.unpark(session, number, located.here()),
        }
    }

    fn unpark(&mut self, id: SessionId, number: u64, inlet: Option<InletOf<H>>) {
        let Some(mut events) = self.parking.take(number) else { return };
        let mut located = Some(inlet);
        while let Some((link, event)) = events.first() {
            self.sessions.get_mut(id).into_iter().for_each(|it| it.set_located(located.take()));
            if let Some((_, addrs)) = self.take_link_event(link, &event) {
                return self.cx.inquiries.push(self.parking.park(id, addrs, events));
            }
            events.pop();
        }
        self.sessions.get_mut(id).into_iter().for_each(|it| it.set_located(None));
        self.parking.recycle(events);
    }

    /// A datagram has come to the discovery port or the private port, at the address `to`.
    pub fn handle_discovery(&mut self, from: SocketAddr, to: IpAddr, bytes: &[u8]) {
        let Self { cx, flows, sessions, discovery, .. } = self;
        discovery.on_datagram((from, to), bytes, flows, sessions, cx);
        self.dispatch_events();
    }

    /// Some process on this host says that `bytes` is a query for `socket`.
    pub fn handle_relayed(&mut self, socket: &H::Socket, bytes: &[u8]) {
        self.discovery.responder(&mut self.sessions, &mut self.cx).on_relayed(socket, bytes);
    }

    /// The host at `destination` answered a datagram from the private port with "port unreachable".
    pub fn handle_unreachable(&mut self, destination: SocketAddr) {
        let Self { cx, flows, sessions, discovery, .. } = self;
        if destination.port() == cx.config.discovery_port {
            discovery.on_unreachable(destination.ip(), flows, sessions, cx);
        }
    }

    /// Whether [`Self::transmit`] has anything to do.
    #[inline]
    pub fn has_output(&self) -> bool {
        self.cx.channels.has_commands() || self.cx.agenda.has_output()
    }

    /// Hands the links all that they will take. The caller flushes them.
    #[inline(never)]
    pub fn transmit(&mut self, links: &mut impl Links) {
        loop {
            if let Some((link, channel, command)) = self.cx.channels.next_command() {
                if let Some(link) = links.get(link) {
                    command.execute(link, channel);
                }
            } else if let Some(id) = self.cx.agenda.next_output() {
                if let Some(session) = self.sessions.get_mut(id) {
                    session.transmit(links, &mut self.flows, &mut self.cx);
                    self.dispatch_events();
                }
            } else {
                return;
            }
        }
    }

    // Time.

    /// When [`Self::handle_timers`] next has work.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.cx.timers.next()
    }

    #[inline(always)]
    pub fn handle_timers(&mut self) {
        while let Some((due, target)) = self.cx.timers.pop_due(self.cx.now) {
            self.on_timer(due, target);
        }
    }

    #[inline(never)]
    fn on_timer(&mut self, due: Instant, target: Target) {
        let Self { cx, flows, sessions, acceptor, .. } = self;
        match target {
            Target::Flow(id) => {
                if flows.get_mut(id).is_some_and(|flow| flow.timer_fires(due)) {
                    self.sending().advance_flow(id);
                }
            }
            Target::Session(id) => sessions.on_timer(id, due, flows, cx),
            Target::Call(id, number) => {
                sessions.get_mut(id).into_iter().for_each(|it| it.on_call_timer(number, due, cx));
            }
            Target::Handshake(number) => acceptor.on_timer(number, cx),
            Target::Closing(link, channel) => cx.channels.finish_closing(link, channel),
            Target::DelayedAcks => sessions.on_ack_timer(due, cx),
            Target::Stalls => sessions.on_stall_timer(due, cx),
        }
        self.dispatch_events();
    }

    // Leaving.

    /// Whether every datagram has been acknowledged, or has gone some other way.
    pub fn is_drained(&self) -> bool {
        self.queued_bytes() == 0
    }

    /// What counts against [`Limits::send_bytes`](crate::Limits).
    #[inline]
    pub fn queued_bytes(&self) -> usize {
        self.cx.send_memory.charged_bytes()
    }

    pub fn flush_mark(&self) -> FlushMark {
        self.flows.flush_mark()
    }

    /// When any datagram up to `mark` last came closer to its reader. `None` once all have gone.
    pub fn last_progress(&self, mark: &FlushMark) -> Option<Instant> {
        self.flows.last_progress(mark)
    }

    /// Gives up what is unacknowledged, and closes every session in good order.
    pub fn close_all(&mut self) {
        self.flows.ids().into_iter().for_each(|id| self.sending().remove_flow(id, Loss::Linger));
        self.acceptor.abandon_all(&mut self.cx);
        self.cx.channels.finish_all_closing();
        self.sessions.ids().into_iter().for_each(|id| self.close_session(id, Closure::Local));
    }

    /// Whether every peer has heard that its session is closed.
    pub fn is_closed(&self) -> bool {
        self.cx.channels.len() == 0
    }

    // Reports.

    pub fn has_sessions(&self) -> bool {
        self.sessions.len() > 0
    }

    pub fn session_count(&self) -> usize {
        self.sessions.len()
    }

    /// How many flows, either way, have begun without waiting for discovery.
    pub fn early_flows(&self) -> u64 {
        self.cx.early_flows
    }

    /// How many events the links have reported. A peer's heartbeat is none.
    pub fn link_events(&self) -> u64 {
        self.link_events
    }

    pub fn summaries(&self) -> impl Iterator<Item = SessionSummary> {
        self.sessions.iter().map(|session| session.summary(&self.flows))
    }

    /// Datagrams that have arrived in part.
    pub fn partial_datagrams(&self) -> usize {
        self.cx.receive_memory.partial_datagrams()
    }

    pub fn queued_rds_messages(&self) -> impl Iterator<Item = QueuedMessage> {
        self.flows.queued_rds_messages()
    }

    // Events.

    fn router(&mut self, id: FlowId) -> Router<'_, H> {
        self.discovery.router(&mut self.flows[id], &mut self.sessions, &mut self.cx)
    }

    #[inline]
    fn dispatch_events(&mut self) {
        while self.cx.has_events() {
            self.dispatch_next_event();
        }
    }

    #[inline(never)]
    fn dispatch_next_event(&mut self) {
        let Self { cx, flows, sessions, discovery, .. } = self;
        let Some(event) = cx.next_event() else { return };
        match event {
            Event::Session(id, event) => self.on_session_event(id, event),
            Event::Connected(id) => sessions.on_connected(id),
            Event::Closed(id, closure) => self.close_session(id, closure),
            Event::Detour(id, message) => discovery.on_detour(id, message, flows, sessions, cx),
            Event::Moved(id) => self.router(id).on_moved(),
            Event::Unproved(id) => self.router(id).on_unproved(),
            Event::OverFlowLimit(id) => self.router(id).fall_back(Fallback::Resources),
            Event::Ping(ping) => self.sending().answer_ping(&ping),
            Event::ReassemblyMemoryChanged => sessions.on_reassembly_memory_changed(cx),
        }
    }

    fn on_session_event(&mut self, id: SessionId, event: SessionEvent) {
        let Some(session) = self.sessions.get_mut(id) else { return };
        session.flow_ids().into_iter().for_each(|flow| self.router(flow).on_session_event(event));
        let session = &self.sessions[id];
        if let SessionEvent::RoundFailed { was_slow, .. } = event
            && !session.has_flows()
            && (was_slow || !session.could_be_detour())
        {
            self.close_session(id, Closure::Local);
        }
    }

    /// Forgets a session. Its flows look for their sockets again.
    fn close_session(&mut self, id: SessionId, closure: Closure) {
        let Some(flows) = self.sessions.get_mut(id).map(|session| session.flow_ids()) else {
            return;
        };
        let fate = if closure == Closure::ByPeer { Fate::NotDelivered } else { Fate::Unknown };
        flows.iter().for_each(|flow| self.router(*flow).detach(fate));
        self.sessions.remove(id, closure, &mut self.cx);
        for flow in flows {
            if closure == Closure::NoListener {
                self.flows[flow].backoff_mut().note_rejection();
            }
            match closure {
                Closure::Refused => self.router(flow).fall_back(Fallback::Refused),
                _ => self.router(flow).reroute(),
            }
        }
    }
}

/// What the simulator looks at, and meddles with.
#[cfg(any(test, fuzzing))]
pub(crate) struct Internals<'a, H: Host> {
    pub cx: &'a mut Context<H>,
    pub flows: &'a mut Flows<H::Socket>,
    pub sessions: &'a mut Sessions<H>,
    pub acceptor: &'a Acceptor,
    pub discovery: &'a mut Discovery,
}

#[cfg(any(test, fuzzing))]
impl<H: Host> Endpoint<H> {
    pub(crate) fn internals(&mut self) -> Internals<'_, H> {
        let Self { cx, flows, sessions, acceptor, discovery, .. } = self;
        Internals { cx, flows, sessions, acceptor, discovery }
    }

    pub(crate) fn config(&self) -> &Config {
        &self.cx.config
    }

    /// Whether it holds nothing at all.
    pub(crate) fn is_bare(&self) -> bool {
        let cx = &self.cx;
        let sizes = [
            self.discovery.askers().len(),
            self.sessions.len(),
            self.acceptor.len(),
            self.parking.len(),
            cx.channels.len(),
            cx.channels.closing_incoming(),
            cx.inbound_flows.len(),
            cx.receive_memory.reassembly_bytes(),
        ];
        sizes == [0; 8]
            && self.flows.is_empty()
            && !cx.agenda.has_stalling()
            && self.deadline().is_none()
    }
}
