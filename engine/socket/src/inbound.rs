//! This process's sockets, as sessions with other hosts see them.

use std::io;
use std::sync::Arc;

use keelgram_net::Sockets;
use keelgram_proto::{
    Backlog, Delivery, Envelope, FlowAddrs, FlowSeq, LinkKind, Located, SendPolicy,
};

use crate::remote::{self, Holder, InboundRoute};
use crate::udp::headroom;
use crate::{Socket, registry};

pub(crate) struct Inbound;

impl Sockets for Inbound {
    type Socket = Arc<Socket>;
    type InboundRoute = InboundRoute;

    #[inline]
    fn cookie(socket: &Arc<Socket>) -> u64 {
        socket.cookie()
    }

    fn secret(socket: &Arc<Socket>, random: impl FnMut() -> u64) -> [u64; 2] {
        socket.secret(random)
    }

    #[inline]
    fn send_limit(socket: &Arc<Socket>) -> usize {
        socket.send_limit()
    }

    fn send_policy(socket: &Arc<Socket>, addrs: FlowAddrs) -> SendPolicy {
        socket.flow_terms(addrs)
    }

    fn backlog(socket: &Arc<Socket>) -> Backlog {
        socket.backlog()
    }

    fn is_reader_unseen(socket: &Arc<Socket>) -> bool {
        socket.is_unheard()
    }

    fn send_from(socket: &Arc<Socket>, envelope: &Envelope, bytes: &[u8]) -> io::Result<()> {
        socket.send_through_kernel(envelope, bytes)
    }

    fn unread_bytes(&self) -> usize {
        remote::unread_bytes()
    }

    fn has_rds(&self) -> bool {
        registry::has_rds()
    }

    fn on_connected(&self) {
        headroom::note_session();
    }

    fn locate(&self, addrs: FlowAddrs, query: &[u8], is_leaving: bool) -> Located<Arc<Socket>> {
        let envelope = addrs.plain_envelope();
        match remote::holder(&envelope) {
            Holder::Here(socket) if !is_leaving => Located::Here(socket),
            Holder::Nobody => Located::Nowhere,
            _ if remote::relay(&envelope, query) => Located::Relayed,
            _ => Located::Unrouted,
        }
    }

    fn open(&self, addrs: FlowAddrs) -> Option<(InboundRoute, Arc<Socket>)> {
        let route = InboundRoute::open(&addrs.plain_envelope())?;
        let socket = Arc::clone(route.socket());
        Some((route, socket))
    }

    #[inline]
    fn deliver(
        route: &mut InboundRoute,
        tos_and_ttl: [u8; 2],
        place: FlowSeq,
        link: LinkKind,
        payload: &[u8],
    ) -> Delivery {
        route.deliver(tos_and_ttl, place, link, payload)
    }

    fn hand_to_kernel(route: &InboundRoute, flow: u64) -> u64 {
        route.hand_to_kernel(flow)
    }
}
