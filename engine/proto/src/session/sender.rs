//! The sending half of a session: its flows, their turns, and the peer's stalled ports.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Instant;

use tracing::debug;

use super::acks::Acks;
use super::connection::Connection;
use super::outbox::Outbox;
use super::stream::{Output, Stream, Turn};
use crate::context::{Context, Event, FlowId, Violation};
use crate::datagram::Kind;
use crate::flow::{Fate, Flow, Flows, Unsent};
use crate::host::Host;
use crate::link::{Busy, Link, LinkKind};
use crate::metric::Metric;
use crate::wire::control::{Bounce, Port};
use crate::wire::data::HEADER_BYTES;

const MIN_SEGMENT_BYTES: usize = 256;

pub(super) struct Sender {
    /// By name.
    flows: BTreeMap<u64, FlowId>,
    /// Those with something to send, in the order of their turns.
    ready: VecDeque<FlowId>,
    /// The peer's stalled ports, and when their readers last made progress.
    stalled_ports: BTreeMap<Port, Instant>,

    /// `None` while there is no connection.
    stream: Option<Stream>,
    /// The last connection's, which the peer's `Resume` acknowledges.
    previous: Option<Stream>,
    peer_segment_bytes: usize,
    is_blocked: bool,
    /// Whether any datagram has been acknowledged on this connection.
    has_succeeded: bool,

    acknowledged_datagrams: u64,
    used_at: Instant,
}

impl Sender {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            flows: BTreeMap::new(),
            ready: VecDeque::new(),
            stalled_ports: BTreeMap::new(),
            stream: None,
            previous: None,
            peer_segment_bytes: MIN_SEGMENT_BYTES,
            is_blocked: false,
            has_succeeded: false,
            acknowledged_datagrams: 0,
            used_at: now,
        }
    }

    pub(super) fn has_flows(&self) -> bool {
        !self.flows.is_empty()
    }

    pub(super) fn has_flow_named(&self, name: u64) -> bool {
        self.flows.contains_key(&name)
    }

    pub(super) fn flow_ids(&self) -> impl Iterator<Item = FlowId> {
        self.flows.values().copied()
    }

    #[inline]
    pub(super) fn has_in_flight(&self) -> bool {
        self.stream.as_ref().is_some_and(Stream::has_in_flight)
    }

    /// Whether datagrams have been sent on this connection, and none acknowledged.
    pub(super) fn has_sent_in_vain(&self) -> bool {
        self.has_in_flight() && !self.has_succeeded
    }

    #[inline(always)]
    pub(super) fn stalled_since(&self, port: Port) -> Option<Instant> {
        self.stalled_ports.get(&port).copied()
    }

    pub(super) fn stalled_ports(&self) -> usize {
        self.stalled_ports.len()
    }

    pub(super) fn acknowledged_datagrams(&self) -> u64 {
        self.acknowledged_datagrams
    }

    pub(super) fn used_at(&self) -> Instant {
        self.used_at
    }

    pub(super) fn attach<S>(&mut self, flow: &Flow<S>, now: Instant) {
        self.flows.insert(flow.name(), flow.id());
        self.used_at = now;
    }

    pub(super) fn detach<S, H>(
        &mut self,
        flow: &mut Flow<S>,
        fate: Fate,
        outbox: &mut Outbox,
        cx: &mut Context<H>,
    ) {
        self.flows.remove(&flow.name());
        if flow.set_scheduled(false) {
            self.ready.retain(|ready| *ready != flow.id());
        }
        self.previous.iter_mut().for_each(|previous| previous.forget_in_flight(flow));
        if let Some(stream) = &mut self.stream {
            stream.forget_in_flight(flow);
            stream.abandon_partial(flow);
            if flow.is_open() {
                stream.retire(flow.name());
                outbox.wake(cx);
            }
        }
        flow.rewind(fate);
    }

    #[inline(always)]
    pub(super) fn schedule<S, H>(
        &mut self,
        flow: &mut Flow<S>,
        outbox: &mut Outbox,
        cx: &mut Context<H>,
    ) {
        if flow.has_unsent() {
            if !flow.set_scheduled(true) {
                self.ready.push_back(flow.id());
            }
            self.used_at = cx.now;
            outbox.wake(cx);
        }
    }

    /// The connection is about to go, so what is unacknowledged must be sent again.
    pub(super) fn rewind<S>(&self, flows: &mut Flows<S>) {
        self.flow_ids().for_each(|id| flows[id].rewind(Fate::Unknown));
    }

    pub(super) fn on_disconnected(&mut self) {
        self.previous = self.stream.take();
    }

    /// Returns the number of the connection before, or 0.
    pub(super) fn on_connected(&mut self, connection: u64, link: LinkKind) -> u64 {
        self.stream = Some(Stream::new(connection, link));
        (self.is_blocked, self.has_succeeded) = (false, false);
        self.previous.as_ref().map_or(0, Stream::connection)
    }

    /// The peer has named all the ports that are stalled now.
    pub(super) fn resume(&mut self, stalled: BTreeSet<Port>, segment_bytes: usize, now: Instant) {
        self.peer_segment_bytes = segment_bytes.max(MIN_SEGMENT_BYTES);
        self.stalled_ports.retain(|port, _| stalled.contains(port));
        for port in stalled {
            self.stalled_ports.entry(port).or_insert(now);
        }
    }

    /// The peer dealt with `packets` on the connection that it had before.
    pub(super) fn settle_previous<H: Host>(
        &mut self,
        connection: u64,
        packets: u64,
        flows: &mut Flows<H::Socket>,
        outbox: &mut Outbox,
        cx: &mut Context<H>,
    ) {
        let Some(mut previous) = self.previous.take().filter(|it| it.connection() == connection)
        else {
            return;
        };
        while let Some(sent) = previous.pop_acknowledged(packets) {
            self.acknowledge(sent.flow, sent.sequence, previous.link(), flows, outbox, cx);
        }
    }

    /// Frees the datagrams that ended in the connection's first `packets` data packets.
    #[inline(always)]
    pub(super) fn on_ack<H: Host>(
        &mut self,
        packets: u64,
        flows: &mut Flows<H::Socket>,
        outbox: &mut Outbox,
        cx: &mut Context<H>,
    ) -> Result<(), Violation> {
        let stream = self.stream.as_ref().filter(|it| packets <= it.packets_sent());
        let link = stream.ok_or(Violation)?.link();
        while let Some(sent) = self.stream.as_mut().and_then(|it| it.pop_acknowledged(packets)) {
            self.has_succeeded = true;
            self.acknowledge(sent.flow, sent.sequence, link, flows, outbox, cx);
        }
        Ok(())
    }

    #[inline(always)]
    fn acknowledge<H: Host>(
        &mut self,
        id: FlowId,
        sequence: u64,
        link: LinkKind,
        flows: &mut Flows<H::Socket>,
        outbox: &mut Outbox,
        cx: &mut Context<H>,
    ) {
        let flow = &mut flows[id];
        self.acknowledged_datagrams += flow.acknowledge(sequence, link, cx);
        if flow.is_throttled() {
            self.schedule(flow, outbox, cx);
        }
    }

    pub(super) fn on_stall<H: Host>(
        &mut self,
        port: Port,
        flows: &mut Flows<H::Socket>,
        outbox: &mut Outbox,
        cx: &mut Context<H>,
    ) {
        if self.stalled_ports.insert(port, cx.now).is_none() {
            return debug!(port = port.number, "the peer's port is stalled");
        }
        // A repeat says that the reader has made progress.
        cx.host.count(Metric::StallsRepeated, 1);
        self.unpause(port, flows, outbox, cx);
    }

    pub(super) fn on_unstall<H: Host>(
        &mut self,
        port: Port,
        flows: &mut Flows<H::Socket>,
        outbox: &mut Outbox,
        cx: &mut Context<H>,
    ) {
        debug!(port = port.number, "the peer's port has room");
        cx.host.count(Metric::UnstallsReceived, 1);
        self.stalled_ports.remove(&port);
        self.unpause(port, flows, outbox, cx);
    }

    fn unpause<H: Host>(
        &mut self,
        port: Port,
        flows: &mut Flows<H::Socket>,
        outbox: &mut Outbox,
        cx: &mut Context<H>,
    ) {
        let paused: Vec<_> =
            self.flow_ids().filter(|id| flows[*id].addrs().port() == port).collect();
        for id in paused {
            flows[id].unpause(cx.now);
            self.schedule(&mut flows[id], outbox, cx);
        }
    }

    /// Nothing of the flow that is still unacknowledged was delivered.
    pub(super) fn on_bounce<H: Host>(
        &mut self,
        name: u64,
        cause: Bounce,
        flows: &mut Flows<H::Socket>,
        outbox: &mut Outbox,
        cx: &mut Context<H>,
    ) {
        let (Some(&id), Some(stream)) = (self.flows.get(&name), &mut self.stream) else { return };
        let flow = &mut flows[id];
        debug!(to = %flow.addrs().destination, ?cause, "bounced");
        stream.forget_in_flight(flow);
        stream.abandon_partial(flow);
        flow.rewind(Fate::NotDelivered);
        match cause {
            Bounce::Full => {
                flow.throttle(self.stalled_ports.contains_key(&flow.addrs().port()));
                self.schedule(flow, outbox, cx);
            }
            Bounce::Unproved if flow.grant().is_pending => cx.raise(Event::Unproved(id)),
            Bounce::Unproved => self.schedule(flow, outbox, cx),
            Bounce::Moved => cx.raise(Event::Moved(id)),
            Bounce::FlowLimit => cx.raise(Event::OverFlowLimit(id)),
        }
    }

    pub(super) fn hold_long_datagrams(&mut self, is_held: bool) {
        self.stream.iter_mut().for_each(|stream| stream.hold_long_datagrams(is_held));
    }

    pub(super) fn unblock(&mut self) {
        self.is_blocked = false;
    }

    #[inline(always)]
    pub(super) fn output<'a, H>(
        &self,
        link: &'a mut dyn Link,
        connection: &Connection,
        acks: &'a mut Acks,
        cx: &Context<H>,
    ) -> Output<'a> {
        let segment_bytes = (cx.config.segment_bytes.min(self.peer_segment_bytes))
            .min(link.max_packet_bytes() - HEADER_BYTES);
        Output { link, channel: connection.channels().data, segment_bytes, acks }
    }

    /// Sends a flow's newest datagram if it would be the only one to have a turn, and says whether it
    /// did.
    #[inline(always)]
    pub(super) fn send_alone<H: Host>(
        &mut self,
        flow: &mut Flow<H::Socket>,
        unsent: &Unsent,
        payload: &[u8],
        output: &mut Output<'_>,
        cx: &mut Context<H>,
    ) -> bool {
        let Some(stream) = self.stream.as_mut().filter(|_| !self.is_blocked) else { return false };
        let is_sent = self.ready.is_empty()
            && flow.is_ready_for(unsent.sequence)
            && payload.len() <= output.segment_bytes
            && stream.send_whole(flow, unsent, payload, window(flow, cx), output).is_ok();
        if is_sent {
            self.used_at = cx.now;
            cx.host.count(Metric::Segments, 1);
        }
        is_sent
    }

    /// Gives the flows turns of one segment each, so that none waits behind another's long
    /// datagram. Says whether anything was sent.
    #[inline]
    pub(super) fn transmit<H: Host>(
        &mut self,
        output: &mut Output<'_>,
        flows: &mut Flows<H::Socket>,
        cx: &mut Context<H>,
    ) -> bool {
        let Some(stream) = self.stream.as_mut().filter(|_| !self.is_blocked) else { return false };
        let packets_before = stream.packets_sent();
        self.is_blocked = stream.send_retirements(output).is_err();
        let mut passes = 0;
        while !self.is_blocked
            && passes < self.ready.len()
            && let Some(id) = self.ready.pop_front()
        {
            let flow = &mut flows[id];
            match stream.take_turn(flow, window(flow, cx), output) {
                Ok(Turn::Sent { is_resent }) => {
                    passes = 0;
                    if is_resent {
                        cx.host.count(Metric::Resent, 1);
                    }
                }
                Ok(Turn::Passed) => passes += usize::from(flow.has_unsent()),
                Err(Busy) => self.is_blocked = true,
            }
            match flow.has_unsent() {
                false => _ = flow.set_scheduled(false),
                true if self.is_blocked => self.ready.push_front(id),
                true => self.ready.push_back(id),
            }
        }
        let packets = stream.packets_sent() - packets_before;
        if packets > 0 {
            cx.host.count(Metric::Segments, packets);
        }
        packets > 0
    }
}

/// The unacknowledged bytes at which the flow's socket stops.
#[inline(always)]
fn window<H: Host>(flow: &Flow<H::Socket>, cx: &Context<H>) -> usize {
    let rds_socket = flow.origin().filter(|_| flow.addrs().kind == Kind::Rds);
    rds_socket.map_or(cx.config.limits.window_bytes, H::send_limit)
}
