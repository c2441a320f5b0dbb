//! A session: all flows between two endpoints at one pair of addresses, in both directions.

mod acks;
mod blockage;
mod call;
mod connection;
mod dialer;
mod identity;
mod inbound;
mod local_stalls;
mod outbox;
mod paths;
mod receiver;
mod reconnect;
mod sender;
mod state;
mod stream;
mod table;
mod traffic;

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use tracing::debug;
use tracing::span::EnteredSpan;

pub(crate) use self::connection::Established;
use self::connection::{BUSY_FOR, Connection};
use self::dialer::{Dialer, Failure, Outcome};
pub(crate) use self::identity::{Identity, Peer, SessionKey};
pub use self::paths::Path;
use self::reconnect::Reconnect;
use self::state::State;
pub(crate) use self::table::Sessions;
use self::traffic::Traffic;
use crate::context::{
    Closure, Context, Event, FlowId, Obstacle, Owner, SessionEvent, Target, Timer, Violation,
};
use crate::flow::{Fate, Flow, Flows, Unsent};
use crate::host::{Host, InletOf, Notice};
use crate::link::{self, ChannelId, LinkKind, Links};
use crate::metric::Metric;
use crate::wire::control::{Control, Features, Port};
use crate::wire::discovery::Message;
use crate::wire::greeting::Role;
use crate::wire::{Field, FlowAddrs, Listener};

/// How long a session without a connection is kept if nothing waits to be sent on it.
const KEPT_WHILE_DOWN: Duration = Duration::from_secs(60);

pub(crate) struct Session<H: Host> {
    identity: Identity,
    state: State,
    peer_features: Features,
    dialer: Dialer,
    traffic: Traffic<H>,
    failovers: u64,
    timer: Timer,
}

/// A session, for an operator.
#[derive(Clone, Copy, Debug)]
pub struct SessionSummary {
    pub address: IpAddr,
    pub peer: IpAddr,
    /// `None` while there is no connection.
    pub path: Option<Path>,
    pub data: Option<ChannelId>,
    pub sent: u64,
    pub received: u64,
    pub failovers: u64,
    pub unacknowledged: u64,
    pub stalled_ports: usize,
}

impl<H: Host> Session<H> {
    fn new(identity: Identity, now: Instant) -> Self {
        Self {
            identity,
            state: State::Down,
            peer_features: Features::default(),
            dialer: Dialer::new(identity, now),
            traffic: Traffic::new(identity, now),
            failovers: 0,
            timer: Timer::new(Target::Session(identity.id)),
        }
    }

    pub(crate) fn identity(&self) -> &Identity {
        &self.identity
    }

    #[inline]
    pub(crate) fn is_up(&self) -> bool {
        matches!(self.state, State::Up(_))
    }

    pub(crate) fn path(&self) -> Option<Path> {
        self.state.connection().map(Connection::path)
    }

    pub(crate) fn has_failed_over(&self) -> bool {
        self.failovers > 0
    }

    pub(crate) fn has_flows(&self) -> bool {
        self.traffic.has_flows()
    }

    /// The flows that this end sends.
    pub(crate) fn flow_ids(&self) -> Vec<FlowId> {
        self.traffic.sender.flow_ids().collect()
    }

    /// When the reader of one of the peer's ports last made progress, if that port is stalled.
    #[inline]
    pub(crate) fn stalled_since(&self, port: Port) -> Option<Instant> {
        self.traffic.sender.stalled_since(port)
    }

    /// Whether the session is proved to be between these two addresses.
    pub(crate) fn joins(&self, own: IpAddr, peer: IpAddr) -> bool {
        self.traffic.is_proved()
            && (self.identity.address, self.identity.peer.address) == (own, peer)
    }

    /// Whether a flow may start on it while its proof is on the way.
    pub(crate) fn takes_early_flows(&self) -> bool {
        self.is_up()
            && self.peer_features.has_early_flows()
            && !(self.has_failed_over() && self.is_detour())
    }

    pub(crate) fn sends_flow_named(&self, name: u64) -> bool {
        self.traffic.sender.has_flow_named(name)
    }

    /// Whether it is connected, and not between its own two addresses.
    pub(crate) fn is_detour(&self) -> bool {
        let own = (self.identity.address, self.identity.peer.address);
        self.path().is_some_and(|path| (path.local, path.remote) != own)
    }

    /// Whether it is worth a short reconnect even without flows, since the next may need a detour.
    pub(crate) fn could_be_detour(&self) -> bool {
        self.traffic.is_proved() && self.dialer.epoch() > 0
    }

    /// Whether the peer's host has said, on some path, that nobody listens.
    pub(crate) fn has_lost_listener(&self) -> bool {
        matches!(&self.state, State::Reconnecting(reconnect) if reconnect.has_lost_listener())
    }

    /// Whether it has been down for so long that its flows should ask if the peer still serves them.
    pub(crate) fn is_in_doubt(&self, now: Instant) -> bool {
        matches!(&self.state, State::Reconnecting(reconnect) if reconnect.is_in_doubt(now))
    }

    pub(crate) fn summary(&self, flows: &Flows<H::Socket>) -> SessionSummary {
        SessionSummary {
            address: self.identity.address,
            peer: self.identity.peer.address,
            path: self.path(),
            data: self.state.connection().map(|connection| connection.channels().data),
            sent: self.traffic.sender.acknowledged_datagrams(),
            received: self.traffic.receiver.delivered_datagrams(),
            failovers: self.failovers,
            unacknowledged: self.traffic.sender.flow_ids().map(|id| flows[id].queue().len()).sum(),
            stalled_ports: self.traffic.sender.stalled_ports(),
        }
    }

    fn span(&self) -> EnteredSpan {
        tracing::debug_span!("session", peer = %self.identity.peer.address).entered()
    }

    fn raise(&self, event: SessionEvent, cx: &mut Context<H>) {
        cx.raise(Event::Session(self.identity.id, event));
    }

    fn wake_now(&mut self, cx: &mut Context<H>) {
        cx.timers.set(&mut self.timer, cx.now);
    }

    // Sending.

    /// `source` is the address to which the kernel has just brought the peer's grant.
    pub(crate) fn attach(&mut self, flow: &mut Flow<H::Socket>, source: IpAddr, now: Instant) {
        self.traffic.attach(flow, source, now);
    }

    pub(crate) fn detach(&mut self, flow: &mut Flow<H::Socket>, fate: Fate, cx: &mut Context<H>) {
        self.traffic.detach(flow, fate, cx);
    }

    /// Puts a flow in line, if it has something to send.
    #[inline]
    pub(crate) fn schedule(&mut self, flow: &mut Flow<H::Socket>, cx: &mut Context<H>) {
        self.traffic.schedule(flow, cx);
    }

    /// The same for a datagram that has just been queued. If nothing else waits, the link takes it now,
    /// from the program's own bytes.
    #[inline(always)]
    pub(crate) fn send_newest(
        &mut self,
        flow: &mut Flow<H::Socket>,
        unsent: Unsent,
        payload: &[u8],
        links: &mut impl Links,
        cx: &mut Context<H>,
    ) {
        if let State::Up(connection) = &mut self.state
            && let Some(link) = links.get(connection.channels().link)
            && self.traffic.send_alone(flow, &unsent, payload, link, connection, cx)
        {
            connection.poll_acks(link, &mut self.timer, cx);
        } else {
            self.schedule(flow, cx);
        }
    }

    /// Without a connection the packet is dropped: the next connection starts with all that matters.
    pub(crate) fn queue_control(&mut self, control: Control, cx: &mut Context<H>) {
        self.traffic.outbox.push(control, cx);
    }

    /// Sends a message of discovery on the control channel.
    pub(crate) fn send_detour(&mut self, Message { nonce, body }: Message, cx: &mut Context<H>) {
        // A stopped peer reads nothing, and repeats must not pile up for it.
        if self.state.connection().is_some() && self.traffic.outbox.len() < cx.config.limits.flows {
            cx.host.count(Metric::DiscoveryMessages, 1);
            self.traffic.outbox.push(Control::Detour { nonce, body }, cx);
        }
    }

    /// The peer's private port, on the rail in use.
    pub(crate) fn detour_address(&self) -> Option<SocketAddr> {
        self.path().map(|path| SocketAddr::new(path.remote, self.identity.peer.port))
    }

    /// Hands the links all that they will take.
    #[inline]
    pub(crate) fn transmit(
        &mut self,
        links: &mut impl Links,
        flows: &mut Flows<H::Socket>,
        cx: &mut Context<H>,
    ) {
        self.traffic.outbox.note_transmission();
        if self.dialer.has_unplaced_calls() {
            self.place_calls(links, cx);
        }
        let is_up = self.is_up();
        let Some(connection) = self.state.connection_mut() else { return };
        let Some(link) = links.get(connection.channels().link) else { return };
        self.traffic.transmit(link, connection, is_up, flows, cx);
        if self.traffic.sender.has_in_flight() {
            connection.poll_acks(link, &mut self.timer, cx);
        }
    }

    // Receiving.

    /// Returns the flow whose socket must be located, if the event has to wait for that.
    #[inline(always)]
    pub(crate) fn on_link_event(
        &mut self,
        role: Role,
        event: &link::Event<'_>,
        flows: &mut Flows<H::Socket>,
        cx: &mut Context<H>,
    ) -> Option<FlowAddrs> {
        match self.take_event(role, event, flows, cx).err()? {
            Obstacle::Violation => {
                cx.raise(Event::Closed(self.identity.id, Closure::Violation));
                None
            }
            Obstacle::Unlocated(addrs) => {
                self.traffic.receiver.acks_mut().uncount_packet();
                Some(addrs)
            }
        }
    }

    #[inline(always)]
    fn take_event(
        &mut self,
        role: Role,
        event: &link::Event<'_>,
        flows: &mut Flows<H::Socket>,
        cx: &mut Context<H>,
    ) -> Result<(), Obstacle> {
        match *event {
            link::Event::Packet { bytes, .. } if role == Role::Data => {
                let link = self.state.connection().ok_or(Violation)?.channels().link;
                self.traffic.on_data(bytes, link, flows, cx)?;
            }
            link::Event::Packet { bytes, .. } => self.on_control(bytes, flows, cx)?,
            link::Event::Acknowledged { value, .. } => self.traffic.on_ack(value, flows, cx)?,
            link::Event::Writable { .. } => self.traffic.unblock(cx),
            link::Event::Ended { .. } => self.on_connection_lost(flows, cx),
            _ => {}
        }
        Ok(())
    }

    /// What was found for the packet that is offered next, or `None` once it has been.
    pub(crate) fn set_located(&mut self, located: Option<Option<InletOf<H>>>) {
        self.traffic.receiver.set_located(located);
    }

    #[inline(never)]
    fn on_control(
        &mut self,
        mut bytes: &[u8],
        flows: &mut Flows<H::Socket>,
        cx: &mut Context<H>,
    ) -> Result<(), Violation> {
        let _span = self.span();
        // A peer that provokes replies and reads none must not fill memory.
        if self.traffic.outbox.len() > cx.config.limits.flows * 4 {
            return Err(Violation);
        }
        let control = Control::take(&mut bytes).ok_or(Violation)?;
        tracing::trace!(?control, "received");
        if let Control::Stall { .. } = control {
            cx.host.count(Metric::StallsReceived, 1);
        }
        match (control, &mut self.state) {
            (Control::Stall { port }, State::Resuming(_, stalls)) => _ = stalls.insert(port),
            (
                Control::Resume { connection: previous, packets, segment_bytes },
                State::Resuming(connection, stalls),
            ) => {
                let Traffic { sender, outbox, .. } = &mut self.traffic;
                sender.resume(std::mem::take(stalls), segment_bytes as usize, cx.now);
                sender.settle_previous(previous, packets, flows, outbox, cx);
                self.state = State::Up(*connection);
                self.peer_features = Features::after_resume(bytes);
                debug!("up");
                self.raise(SessionEvent::Up, cx);
            }
            (Control::Listeners { listeners }, _) => self.set_listeners(listeners, cx),
            (Control::Pace { milliseconds }, state) => {
                let pace = Duration::from_millis(milliseconds.into());
                state.connection_mut().ok_or(Violation)?.set_peer_pace(pace);
            }
            (Control::Detour { nonce, body }, _) => {
                cx.raise(Event::Detour(self.identity.id, Message { nonce, body }));
            }
            (Control::Close { packets }, _) => {
                self.traffic.on_ack(packets, flows, cx)?;
                cx.raise(Event::Closed(self.identity.id, Closure::ByPeer));
            }
            (control, _) => self.traffic.on_control(control, flows, cx)?,
        }
        Ok(())
    }

    /// The peer takes a flow back, having last opened it on `connection`. Returns the last number
    /// that this session has delivered of it, which is then final.
    pub(crate) fn on_recall(
        &mut self,
        flow: u64,
        connection: u64,
        flows: &mut Flows<H::Socket>,
        cx: &mut Context<H>,
    ) -> u64 {
        if self.state.connection().is_some_and(|current| current.number() == connection) {
            self.on_connection_lost(flows, cx);
        }
        self.traffic.receiver.delivered(flow)
    }

    // Connections.

    /// Begins to look for a connection, unless it has one or is at it.
    pub(crate) fn connect(&mut self, cx: &mut Context<H>) {
        self.reconnect(None, cx);
    }

    fn reconnect(&mut self, failed: Option<Path>, cx: &mut Context<H>) {
        if matches!(self.state, State::Down) && !self.identity.key.is_loopback_callee {
            self.state = State::Reconnecting(Reconnect::new(&mut self.dialer, failed, cx.now));
            self.wake_now(cx);
        }
    }

    pub(crate) fn set_listeners(&mut self, listeners: Vec<Listener>, cx: &mut Context<H>) {
        let shares_memory = cx.config.links.contains(&LinkKind::Shm)
            && cx.host.shares_memory_with(self.identity.peer.endpoint);
        self.dialer.paths_mut().set_shares_memory(shares_memory);
        self.dialer.paths_mut().set_listeners(listeners);
        self.update_paths(cx);
    }

    /// New paths are tried at once if the session is reconnecting.
    fn update_paths(&mut self, cx: &mut Context<H>) {
        let before: Vec<Path> = self.dialer.paths().offered().collect();
        let (own, peer) = (self.identity.address, self.identity.peer.address);
        self.dialer.paths_mut().rebuild(&cx.config, &cx.network, own, peer);
        if let State::Reconnecting(reconnect) = &mut self.state {
            reconnect.on_paths_changed(&before, self.dialer.paths(), cx.now);
        }
        self.wake_now(cx);
    }

    /// The peer has answered over plain UDP a question that began at `asked_at`.
    pub(crate) fn on_sign_of_life(&mut self, asked_at: Instant, cx: &mut Context<H>) {
        let _span = self.span();
        if let State::Reconnecting(reconnect) = &mut self.state {
            reconnect.on_sign_of_life(asked_at, &mut self.dialer, &mut self.traffic.outbox, cx);
        }
    }

    #[inline(never)]
    fn place_calls(&mut self, links: &mut impl Links, cx: &mut Context<H>) {
        let _span = self.span();
        while let Some((path, failure)) = self.dialer.place_calls(links, cx) {
            self.on_call_failed(path, failure, cx);
        }
    }

    pub(crate) fn on_call_event(
        &mut self,
        number: u64,
        role: Role,
        event: link::Event<'_>,
        flows: &mut Flows<H::Socket>,
        cx: &mut Context<H>,
    ) {
        let _span = self.span();
        let is_trial = self.state.connection().is_some();
        match self.dialer.on_event(number, role, event, is_trial, cx) {
            Outcome::Pending => {}
            Outcome::Failed(path, failure) => self.on_call_failed(path, failure, cx),
            Outcome::Established(established) => self.adopt(established, flows, cx),
        }
    }

    pub(crate) fn on_call_timer(&mut self, number: u64, due: Instant, cx: &mut Context<H>) {
        if self.dialer.timer_fires(number, due) {
            let _span = self.span();
            self.advance_call(number, cx);
        }
    }

    fn advance_call(&mut self, number: u64, cx: &mut Context<H>) {
        let is_trial = self.state.connection().is_some();
        if let Outcome::Failed(path, failure) = self.dialer.advance(number, is_trial, cx) {
            self.on_call_failed(path, failure, cx);
        }
    }

    fn on_call_failed(&mut self, path: Path, failure: Failure, cx: &mut Context<H>) {
        debug!(%path, ?failure, "call failed");
        if let Failure::Refused(cause) = failure {
            cx.report_refusal_by(path.remote, cause);
        }
        match &mut self.state {
            State::Reconnecting(reconnect) => {
                reconnect.on_call_failed(path, failure, &self.dialer, cx);
                self.wake_now(cx);
            }
            _ => self.dialer.paths_mut().note_failed_trial(path, cx.now),
        }
    }

    /// Whether a call of this end's makes the peer's call for this epoch needless.
    pub(crate) fn prevails_over(&mut self, epoch: u32) -> bool {
        let has_won = self.dialer.epoch() == epoch
            && self.state.connection().is_some_and(|connection| !connection.is_incoming());
        has_won || self.dialer.prevails()
    }

    /// Makes a proved connection the session's own.
    pub(crate) fn adopt(
        &mut self,
        established: Established,
        flows: &mut Flows<H::Socket>,
        cx: &mut Context<H>,
    ) {
        self.traffic.sender.rewind(flows);
        self.disconnect(cx);
        let Established { path, channels, ref hello, .. } = established;
        let metric = match self.dialer.epoch() {
            0 => Metric::SessionsOpened,
            _ if hello.is_return => Metric::Failbacks,
            _ => Metric::Failovers,
        };
        self.failovers += u64::from(metric == Metric::Failovers);
        cx.host.count(metric, 1);
        cx.host.notify(Notice::Connected { peer: self.identity.peer.address, path });
        self.dialer.on_connected(&established, cx);
        cx.channels.assign_pair(channels, Owner::Session(self.identity.id));
        self.state = State::Resuming(Connection::new(&established, cx.now), BTreeSet::new());
        debug!(peer = %self.identity.peer.address, %path, epoch = self.dialer.epoch(), "resuming");

        self.traffic.on_connected(&established, cx);
        cx.raise(Event::Connected(self.identity.id));
        self.wake_now(cx);
    }

    /// Takes the connection away from the rest of the session. The flows must have been rewound.
    fn take_connection(&mut self, cx: &mut Context<H>) -> Option<Connection> {
        let connection = *self.state.connection()?;
        self.state = State::Down;
        self.traffic.on_disconnected(cx);
        Some(connection)
    }

    fn disconnect(&mut self, cx: &mut Context<H>) -> Option<Connection> {
        self.take_connection(cx).inspect(|connection| cx.channels.close_pair(connection.channels()))
    }

    #[inline(never)]
    fn on_connection_lost(&mut self, flows: &mut Flows<H::Socket>, cx: &mut Context<H>) {
        let _span = self.span();
        let was_in_vain = self.traffic.sender.has_sent_in_vain();
        self.traffic.sender.rewind(flows);
        let Some(connection) = self.disconnect(cx) else { return };
        let (path, served) = (connection.path(), connection.age(cx.now));
        debug!(%path, ?served, "connection lost");
        // The peer closes the old connection as it takes a call on a better path.
        if !self.dialer.has_said_hello() {
            self.dialer.paths_mut().note_failure(path, served, cx.now);
            cx.host.count(Metric::FailedConnections, 1);
            cx.host.notify(Notice::PathFailed { peer: self.identity.peer.address, path });
        }
        for number in self.dialer.keep_open_calls(cx) {
            self.advance_call(number, cx);
        }
        if let Some(verdict) = self.dialer.judge(served, was_in_vain) {
            self.raise(SessionEvent::Unusable(verdict), cx);
        }
        if self.has_flows() || self.could_be_detour() {
            self.reconnect(Some(path), cx);
        }
    }

    // Lifetime.

    /// `sessions` is how many the endpoint has, among which idle heartbeats are shared.
    fn on_timer(
        &mut self,
        due: Instant,
        sessions: usize,
        flows: &Flows<H::Socket>,
        cx: &mut Context<H>,
    ) {
        if !self.timer.fires(due) {
            return;
        }
        let _span = self.span();
        if let State::Reconnecting(reconnect) = &mut self.state {
            let at = reconnect.advance(&mut self.dialer, &mut self.traffic.outbox, cx);
            cx.timers.set(&mut self.timer, at);
        }
        let used_at = self.traffic.used_at();
        let idle_at = self.idle_lifetime(cx).map(|lifetime| used_at + lifetime);
        let is_connected = self.state.connection().is_some();
        if idle_at.is_some_and(|at| cx.now >= at) && self.traffic.is_settled(is_connected, flows) {
            return cx.raise(Event::Closed(self.identity.id, Closure::Local));
        }
        let mut next = cx.next_tick(BUSY_FOR);
        if let Some(connection) = self.state.connection_mut() {
            self.traffic.receiver.forget_unopened(cx);
            self.dialer.try_better_paths(connection.path(), &mut self.traffic.outbox, cx);
            let is_busy = cx.now - used_at < BUSY_FOR || self.traffic.sender.has_in_flight();
            next =
                connection.beat(is_busy, sessions, self.identity.key, &mut self.traffic.outbox, cx);
            if !self.traffic.sender.has_in_flight() {
                connection.stop_polling_acks(cx);
            }
        }
        let expires_at = idle_at.filter(|at| cx.now < *at);
        cx.timers.set(&mut self.timer, expires_at.map_or(next, |at| at.min(next)));
    }

    /// How long after its last datagram the session ends.
    fn idle_lifetime(&self, cx: &Context<H>) -> Option<Duration> {
        let idle_timeout = cx.config.idle_timeout;
        match self.state {
            State::Resuming(..) | State::Up(_) => idle_timeout,
            _ if self.has_flows() => idle_timeout.max(Some(KEPT_WHILE_DOWN)),
            State::Reconnecting(_) if self.could_be_detour() => None,
            _ => (self.dialer.calls() == 0).then_some(Duration::ZERO),
        }
    }

    /// Whether nothing is lost if it makes way for another.
    fn is_expendable(&self) -> bool {
        self.state.connection().is_none() && !self.traffic.sender.has_flows()
    }

    /// Lets go of all that the session holds. The flows that it sends must have been detached.
    fn close(&mut self, closure: Closure, cx: &mut Context<H>) {
        let _span = self.span();
        debug!(?closure, "closed");
        if closure == Closure::Violation {
            cx.host.count(Metric::Malformed, 1);
            cx.host.notify(Notice::BrokeProtocol { peer: self.identity.peer.address });
        }
        // With a bounce unsent, the count would acknowledge what was not delivered.
        let is_graceful = closure == Closure::Local && self.traffic.outbox.len() == 0;
        let last = Control::Close { packets: self.traffic.receiver.acks_mut().packets_received() };
        match self.take_connection(cx) {
            Some(connection) if is_graceful => {
                let (pair, is_incoming) = (connection.channels(), connection.is_incoming());
                cx.channels.close_gracefully(pair, is_incoming, last, &mut cx.timers, cx.now);
            }
            Some(connection) => cx.channels.close_pair(connection.channels()),
            None => {}
        }
        self.dialer.abandon_calls(cx);
        self.traffic.receiver.forget_all(cx);
        cx.agenda.remove_stalling(self.identity.id);
        cx.host.count(Metric::SessionsClosed, u64::from(self.dialer.epoch() > 0));
    }

    #[cfg(any(test, fuzzing))]
    pub(crate) fn calls(&self) -> usize {
        self.dialer.calls()
    }

    /// As if the peer's private port had been another.
    #[cfg(test)]
    pub(crate) fn set_peer_port(&mut self, port: u16) {
        self.identity.peer.port = port;
    }
}
