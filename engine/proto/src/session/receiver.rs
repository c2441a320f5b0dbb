//! The receiving half of a session: the peer's flows, and what it has been told of them.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::acks::Acks;
use super::identity::Identity;
use super::inbound::{Arrival, InboundFlow};
use super::local_stalls::LocalStalls;
use super::outbox::Outbox;
use crate::context::{Context, Obstacle, SessionId};
use crate::host::{Host, InletOf};
use crate::link::LinkKind;
use crate::metric::Metric;
use crate::reason::Refusal;
use crate::wire::FlowAddrs;
use crate::wire::control::{Bounce, Control};
use crate::wire::data::Segment;

/// How long after a new connection a flow is remembered if the peer does not open it again.
const UNOPENED_LIFETIME: Duration = Duration::from_secs(10);
/// While memory is short, a datagram that stops arriving for this long gives up its share.
const STUCK_AFTER: Duration = Duration::from_secs(1);

pub(super) struct Receiver<H: Host> {
    session: SessionId,
    peer: IpAddr,
    /// By name.
    flows: BTreeMap<u64, InboundFlow<H>>,
    acks: Acks,
    stalls: LocalStalls<H>,
    /// What was found for the packet that is being offered again.
    located: Option<Box<Option<InletOf<H>>>>,
    /// The whole length of the datagrams that have arrived in part.
    interleaved_bytes: usize,
    swept_at: Instant,
    delivered_datagrams: u64,
    used_at: Instant,
}

impl<H: Host> Receiver<H> {
    pub(super) fn new(identity: Identity, now: Instant) -> Self {
        Self {
            session: identity.id,
            peer: identity.peer.address,
            flows: BTreeMap::new(),
            acks: Acks::default(),
            stalls: LocalStalls::new(),
            located: None,
            interleaved_bytes: 0,
            swept_at: now,
            delivered_datagrams: 0,
            used_at: now,
        }
    }

    #[inline]
    pub(super) fn acks_mut(&mut self) -> &mut Acks {
        &mut self.acks
    }

    pub(super) fn has_flows(&self) -> bool {
        !self.flows.is_empty()
    }

    pub(super) fn has_stalls(&self) -> bool {
        !self.stalls.is_empty()
    }

    pub(super) fn addrs(&self, name: u64) -> Option<FlowAddrs> {
        self.flows.get(&name).map(InboundFlow::addrs)
    }

    /// The last number of a flow that has reached its socket, or 0.
    pub(super) fn delivered(&self, name: u64) -> u64 {
        self.flows.get(&name).map_or(0, InboundFlow::delivered)
    }

    pub(super) fn delivered_datagrams(&self) -> u64 {
        self.delivered_datagrams
    }

    pub(super) fn used_at(&self) -> Instant {
        self.used_at
    }

    /// Tells the peer what holds it back. Returns the packets dealt with on the connection before.
    pub(super) fn on_connected(&mut self, outbox: &mut Outbox, cx: &mut Context<H>) -> u64 {
        self.swept_at = cx.now;
        self.stalls.repeat(outbox, cx);
        if cx.receive_memory.is_reassembly_short() {
            outbox.push(Control::StallPorts, cx);
        }
        self.acks.restart()
    }

    /// Each flow must be opened again on the next connection.
    pub(super) fn on_disconnected(&mut self, cx: &mut Context<H>) {
        self.flows.values_mut().for_each(|flow| flow.close(&mut self.interleaved_bytes, cx));
    }

    pub(super) fn set_located(&mut self, located: Option<Option<InletOf<H>>>) {
        self.located = located.map(Box::new);
    }

    #[inline(never)]
    pub(super) fn on_open(
        &mut self,
        name: u64,
        addrs: FlowAddrs,
        inbox: u64,
        outbox: &mut Outbox,
        cx: &mut Context<H>,
    ) -> Result<(), Obstacle> {
        let inlet = match addrs.is_ping() {
            true => None,
            false => *self.located.take().ok_or(Obstacle::Unlocated(addrs))?,
        };
        let packet = self.acks.packets_received();
        if let Some(flow) = self.flows.get_mut(&name) {
            if flow.reopen(addrs, inbox)? {
                return Ok(());
            }
            self.forget(name, cx);
        } else if self.flows.len() >= cx.config.limits.flows {
            cx.report_limit(self.peer, Refusal::FlowLimit);
            self.bounce(name, packet, Bounce::FlowLimit, outbox, cx);
            return Ok(());
        }
        match InboundFlow::new(addrs, inbox, inlet, cx) {
            Some(flow) => {
                cx.inbound_flows.insert((flow.cookie(), name, self.session));
                self.flows.insert(name, flow);
            }
            None => self.bounce(name, packet, Bounce::Moved, outbox, cx),
        }
        Ok(())
    }

    /// `ticket` names the peer's. A flow that the session knows was proved when it first came.
    #[inline(never)]
    pub(super) fn on_early_open(
        &mut self,
        (ticket, name): (u64, u64),
        addrs: FlowAddrs,
        inbox: u64,
        outbox: &mut Outbox,
        cx: &mut Context<H>,
    ) -> Result<(), Obstacle> {
        if !self.flows.contains_key(&name)
            && !cx.known_peers.is_proved(addrs, (ticket, name), cx.now)
        {
            self.bounce(name, self.acks.packets_received(), Bounce::Unproved, outbox, cx);
            return Ok(());
        }
        self.on_open(name, addrs, inbox, outbox, cx)?;
        cx.early_flows += 1;
        // No answer has just said that the socket is read.
        self.flows.get_mut(&name).into_iter().for_each(|flow| flow.check_reader_at(cx.now));
        Ok(())
    }

    #[inline(always)]
    pub(super) fn on_segment(
        &mut self,
        segment: &Segment,
        payload: &[u8],
        link: LinkKind,
        outbox: &mut Outbox,
        cx: &mut Context<H>,
    ) -> Result<(), Obstacle> {
        self.used_at = cx.now;
        let Some(flow) = self.flows.get_mut(&segment.flow).filter(|flow| flow.is_open()) else {
            self.acks.schedule(segment.wants_ack, outbox, cx);
            return Ok(());
        };
        let has_moved = flow.is_stale_for(segment.sequence)
            && !flow.renew(*self.located.take().ok_or(Obstacle::Unlocated(flow.addrs()))?);
        self.acks.schedule(segment.wants_ack, outbox, cx);
        let arrival = match has_moved {
            true => Arrival::Bounced(Bounce::Moved),
            false => flow.on_segment(segment, payload, link, &mut self.interleaved_bytes, cx)?,
        };
        match arrival {
            Arrival::Absorbed => {}
            Arrival::Delivered { stalled } => {
                self.delivered_datagrams += 1;
                if let Some(socket) = flow.socket().filter(|_| stalled) {
                    self.stalls.add(flow.addrs().port(), socket, outbox, cx);
                }
            }
            Arrival::Bounced(cause) => {
                self.bounce(segment.flow, self.acks.packets_received(), cause, outbox, cx);
            }
        }
        Ok(())
    }

    /// Sends a flow back to its sender, from this data packet on.
    #[cold]
    fn bounce(
        &mut self,
        name: u64,
        packet: u64,
        cause: Bounce,
        outbox: &mut Outbox,
        cx: &mut Context<H>,
    ) {
        let flow = self.flows.get_mut(&name);
        let is_news = flow.as_ref().is_none_or(|flow| flow.is_open());
        match flow {
            Some(flow) if cause == Bounce::Full => {
                if let Some(socket) = flow.socket().filter(|_| is_news) {
                    self.stalls.add(flow.addrs().port(), socket, outbox, cx);
                }
                flow.close(&mut self.interleaved_bytes, cx);
            }
            _ => self.forget(name, cx),
        }
        if is_news {
            self.acks.note_bounce(packet);
            cx.host.count(Metric::Bounces, 1);
            outbox.push(Control::Bounce { flow: name, packet, cause }, cx);
        }
    }

    /// Bounces a flow from whatever packet comes next.
    pub(super) fn bounce_next(
        &mut self,
        name: u64,
        cause: Bounce,
        outbox: &mut Outbox,
        cx: &mut Context<H>,
    ) {
        self.bounce(name, self.acks.packets_received() + 1, cause, outbox, cx);
    }

    /// Takes reassembly memory back from datagrams that have stopped arriving.
    pub(super) fn bounce_stuck(&mut self, outbox: &mut Outbox, cx: &mut Context<H>) {
        let now = cx.now;
        let is_stuck = |at: Instant| now - at >= STUCK_AFTER;
        for name in self.names(|flow| flow.partial_grew_at().is_some_and(is_stuck)) {
            self.bounce_next(name, Bounce::Full, outbox, cx);
        }
    }

    pub(super) fn poll_stalls(
        &mut self,
        closed: Option<u64>,
        outbox: &mut Outbox,
        cx: &mut Context<H>,
    ) {
        self.stalls.poll(closed, outbox, cx);
    }

    pub(super) fn forget(&mut self, name: u64, cx: &mut Context<H>) {
        if let Some(mut flow) = self.flows.remove(&name) {
            flow.close(&mut self.interleaved_bytes, cx);
            cx.inbound_flows.remove(&(flow.cookie(), name, self.session));
        }
    }

    pub(super) fn forget_all(&mut self, cx: &mut Context<H>) {
        self.names(|_| true).into_iter().for_each(|name| self.forget(name, cx));
    }

    /// A `Retire` can be lost with its connection, or never sent for a flow that was bounced.
    pub(super) fn forget_unopened(&mut self, cx: &mut Context<H>) {
        if cx.now - self.swept_at >= UNOPENED_LIFETIME {
            self.swept_at = cx.now;
            self.names(|flow| !flow.is_open()).into_iter().for_each(|name| self.forget(name, cx));
        }
    }

    fn names(&self, is_wanted: impl Fn(&InboundFlow<H>) -> bool) -> Vec<u64> {
        self.flows.iter().filter(|(_, flow)| is_wanted(flow)).map(|(name, _)| *name).collect()
    }
}
