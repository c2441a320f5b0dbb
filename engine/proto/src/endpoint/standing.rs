//! What an endpoint has under way for one socket.

use std::collections::BTreeMap;

use crate::context::Context;
use crate::datagram::Kind;
use crate::flow::{Flow, Flows};
use crate::host::Host;
use crate::session::Sessions;
use crate::wire::FlowAddrs;

pub struct Standing<'a, H: Host> {
    pub(super) cx: &'a Context<H>,
    pub(super) flows: &'a Flows<H::Socket>,
    pub(super) sessions: &'a Sessions<H>,
    pub(super) cookie: u64,
}

impl<H: Host> Standing<'_, H> {
    fn flows(&self) -> impl Iterator<Item = &Flow<H::Socket>> {
        self.flows.of_socket(self.cookie).into_iter().map(|id| &self.flows[id])
    }

    /// The payload bytes that it has sent and no peer has acknowledged.
    pub fn unacknowledged_bytes(&self) -> usize {
        self.flows.unacknowledged_bytes(self.cookie, self.cx)
    }

    /// Whether any datagram of the socket's is unacknowledged, even an empty one.
    pub fn has_queued(&self) -> bool {
        self.flows().any(|flow| !flow.queue().is_empty())
    }

    /// Whether it has datagrams whose way is not yet known. Until it is, they need the
    /// kernel socket, to prove their source or to fall back.
    pub fn is_resolving(&self) -> bool {
        self.flows().any(|flow| {
            let is_settled = flow.session().is_some()
                && flow.was_carried()
                && flow.state().lookup().is_none()
                && !flow.grant().is_pending;
            flow.addrs().kind == Kind::Udp && !flow.queue().is_empty() && !is_settled
        })
    }

    /// Whether another endpoint could take over the socket with no loss and hardly a pause, once
    /// what it has sent is acknowledged.
    pub fn could_hand_over(&self) -> bool {
        let is_calm = |flow: &Flow<H::Socket>| {
            // The other would not know that the port is congested.
            let is_congested =
                flow.addrs().kind == Kind::Rds && self.sessions.stalled_since(flow).is_some();
            flow.state().fallback().is_none() && flow.state().lookup().is_none() && !is_congested
        };
        self.flows().all(is_calm)
            && self.sessions.iter().all(|session| session.is_up() && !session.is_detour())
    }

    /// For each session that carries its RDS messages either way, a flow from it to that peer.
    pub fn rds_peers(&self) -> Vec<FlowAddrs> {
        let sent = self.flows();
        let sent = sent.filter_map(|flow| Some((flow.session()?, flow.addrs())));
        let received = self.sessions.flows_into(self.cookie, self.cx);
        let all = received.map(|(id, addrs)| (id, addrs.reversed())).chain(sent);
        let by_session: BTreeMap<_, _> = all.filter(|(_, it)| it.kind == Kind::Rds).collect();
        by_session.into_values().collect()
    }
}
