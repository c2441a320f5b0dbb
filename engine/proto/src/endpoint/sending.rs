//! The life of the flows that an endpoint sends: made for a first datagram, filled, and let go.

use std::io::IoSlice;
use std::net::SocketAddr;

use crate::context::{Context, FlowId};
use crate::datagram::{Envelope, Kind};
use crate::discovery::{Discovery, Router};
use crate::flow::{self, Admission, Flows, PING_COOKIE};
use crate::host::Host;
use crate::link::Links;
use crate::metric::Metric;
use crate::reason::{Fallback, Loss, Refusal, SendError};
use crate::session::Sessions;
use crate::wire::FlowAddrs;
use crate::wire::greeting::Cause;

pub struct Sending<'a, H: Host> {
    pub(super) cx: &'a mut Context<H>,
    pub(super) flows: &'a mut Flows<H::Socket>,
    pub(super) sessions: &'a mut Sessions<H>,
    pub(super) discovery: &'a mut Discovery,
}

impl<H: Host> Sending<'_, H> {
    /// Queues a datagram, and may hand it to a link already. One that may wait no longer is dropped
    /// and counted.
    #[inline(always)]
    pub fn send(
        self,
        origin: &H::Socket,
        envelope: &Envelope,
        payload: &[IoSlice<'_>],
        links: &mut impl Links,
    ) -> Result<(), SendError> {
        let (cx, flows, sessions) = (&mut *self.cx, &mut *self.flows, &mut *self.sessions);
        if let [whole] = payload
            && let Some(flow) = flows.recent(H::cookie(origin), envelope)
            && let Some(session) = flow.session().and_then(|id| sessions.get_mut(id))
            && let stalled_since = session.stalled_since(flow.addrs().port())
            && let Admission::Queue = flow::admit(flow, origin, stalled_since, cx)
            && session.is_up()
        {
            let datagram = flow.push(envelope, payload, cx);
            session.send_newest(flow, datagram, whole, links, cx);
            return Ok(());
        }
        self.route_and_queue(origin, envelope, payload)
    }

    #[inline(never)]
    fn route_and_queue(
        mut self,
        origin: &H::Socket,
        envelope: &Envelope,
        payload: &[IoSlice<'_>],
    ) -> Result<(), SendError> {
        let id = self.flow_from(origin, FlowAddrs::of(envelope))?;
        match self.admission(id, origin) {
            Admission::Queue => self.enqueue(id, envelope, payload),
            Admission::Drop(reason) => self.flows[id].skip(reason, self.cx),
            Admission::Refuse(error) => {
                self.router(id).seek_route();
                return Err(error);
            }
        }
        Ok(())
    }

    /// What [`Self::send`] would fail with now.
    pub fn send_error(&self, origin: &H::Socket, addrs: FlowAddrs) -> Option<SendError> {
        let cookie = H::cookie(origin);
        let Some(id) = self.flows.find(cookie, addrs) else {
            let is_full = self.flows.unacknowledged_bytes(cookie, self.cx) >= H::send_limit(origin)
                || self.has_all_flows();
            return (addrs.kind == Kind::Rds && is_full).then_some(SendError::QueueFull);
        };
        match self.admission(id, origin) {
            Admission::Refuse(error) => Some(error),
            Admission::Queue | Admission::Drop(_) => None,
        }
    }

    /// Forgets a socket's unacknowledged messages to one destination.
    pub fn cancel(&mut self, cookie: u64, destination: SocketAddr) {
        for id in self.flows.of_socket(cookie) {
            if self.flows[id].addrs().destination == destination {
                self.remove_flow(id, Loss::Cancelled);
            }
        }
    }

    /// Begins discovery for a flow, without a datagram, and says whether it is still going on.
    pub fn resolve(&mut self, origin: &H::Socket, addrs: FlowAddrs) -> bool {
        let Ok(id) = self.flow_from(origin, addrs) else { return false };
        self.router(id).seek_route();
        !self.flows[id].was_carried() && self.flows[id].state().fallback().is_none()
    }

    /// Says whether a session is ready for an RDS flow, and sets about opening one if not.
    pub fn reach(&mut self, addrs: FlowAddrs) -> bool {
        let Some(id) = self.own_flow(addrs) else { return false };
        self.router(id).seek_route();
        self.flows[id].session().is_some_and(|id| self.sessions[id].is_up())
    }

    pub(super) fn answer_ping(&mut self, ping: &Envelope) {
        let pong = Envelope { source: ping.destination, destination: ping.source, ..*ping };
        let addrs = FlowAddrs::of(&pong);
        // The answer to a ping from port 0 would be a ping.
        if addrs.is_ping() {
            return;
        }
        let Some(id) = self.own_flow(addrs) else { return };
        if self.flows[id].queue().charged_bytes() < self.cx.config.limits.window_bytes {
            self.cx.host.count(Metric::Pings, 1);
            self.enqueue(id, &pong, &[]);
        } else {
            self.cx.report_loss(addrs, 1, Loss::StallTimeout);
        }
    }

    fn router(&mut self, id: FlowId) -> Router<'_, H> {
        self.discovery.router(&mut self.flows[id], self.sessions, self.cx)
    }

    fn has_all_flows(&self) -> bool {
        self.flows.len() >= self.cx.config.limits.flows
    }

    #[inline(always)]
    fn flow_from(&mut self, origin: &H::Socket, addrs: FlowAddrs) -> Result<FlowId, SendError> {
        let cookie = H::cookie(origin);
        match self.flows.find_for_send(cookie, addrs, origin) {
            Some(id) => Ok(id),
            None => self.create_flow(cookie, addrs, Some(origin.clone())),
        }
    }

    /// An RDS flow of the endpoint's own, from no socket.
    fn own_flow(&mut self, addrs: FlowAddrs) -> Option<FlowId> {
        let known = self.flows.find(PING_COOKIE, addrs);
        known.or_else(|| self.create_flow(PING_COOKIE, addrs, None).ok())
    }

    #[inline(never)]
    fn create_flow(
        &mut self,
        cookie: u64,
        addrs: FlowAddrs,
        origin: Option<H::Socket>,
    ) -> Result<FlowId, SendError> {
        let (is_udp, peer) = (addrs.kind == Kind::Udp, addrs.destination.ip());
        if !is_udp && !self.cx.has_had_link {
            return Err(SendError::Kernel(Fallback::NoLink));
        }
        if !self.cx.admits(peer) {
            if is_udp {
                return Err(SendError::Kernel(Fallback::NotAPeer));
            }
            // The messages wait, as for a host that is down: its subnet may yet be attached.
            self.cx.report_refusal(peer, Cause::NotAPeer);
        }
        if self.has_all_flows() {
            self.cx.report_limit(peer, Refusal::FlowLimit);
            return Err(if is_udp {
                SendError::Kernel(Fallback::Resources)
            } else {
                SendError::QueueFull
            });
        }
        let id = self.flows.insert(cookie, addrs, origin, self.cx).id();
        self.router(id).on_created();
        Ok(id)
    }

    #[inline(always)]
    fn admission(&self, id: FlowId, origin: &H::Socket) -> Admission {
        let flow = &self.flows[id];
        flow::admit(flow, origin, self.sessions.stalled_since(flow), self.cx)
    }

    #[inline(always)]
    fn enqueue(&mut self, id: FlowId, envelope: &Envelope, payload: &[IoSlice<'_>]) {
        let flow = &mut self.flows[id];
        flow.push(envelope, payload, self.cx);
        if let Some(session) = flow.session().map(|id| &mut self.sessions[id]) {
            session.schedule(flow, self.cx);
            if session.is_up() {
                return;
            }
        }
        match flow.state().is_replaying() {
            true => flow::replay(flow, self.cx),
            false => self.router(id).seek_route(),
        }
    }

    pub(super) fn advance_flow(&mut self, id: FlowId) {
        self.router(id).on_timer();
        let is_crowded = self.flows.len() > self.cx.config.limits.flows / 2;
        if self.flows[id].expires(is_crowded, self.cx) {
            return self.remove_flow(id, Loss::Linger);
        }
        if !self.flows[id].queue().is_empty() {
            self.router(id).seek_route();
        }
        self.flows[id].wake_at_next_tick(self.cx);
    }

    /// What it still holds is lost for `reason`.
    pub(super) fn remove_flow(&mut self, id: FlowId, reason: Loss) {
        self.router(id).disconnect();
        self.flows[id].lose(u64::MAX, reason, self.cx);
        self.flows.remove(id, self.cx);
    }
}
