//! This process's sockets, as one shard's sessions see them.

use std::io;
use std::sync::Arc;

use keelgram_net::Sockets;
use keelgram_proto::{
    Backlog, Delivery, Envelope, FlowAddrs, FlowSeq, Kind, LinkKind, Located, SendPolicy,
};
use keelgram_shm::Flags;
use keelgram_sys::clock::Tick;

use crate::remote::{Holder, InboundRoute};
use crate::runtime::order::Rank;
use crate::udp::headroom;
use crate::{Runtime, Socket, backpressure, remote};

pub(crate) struct Inbound {
    pub runtime: &'static Runtime,
    pub shard: usize,
}

impl Sockets for Inbound {
    type Socket = Arc<Socket>;
    type InboundRoute = InboundRoute;

    #[inline]
    fn cookie(socket: &Arc<Socket>) -> u64 {
        socket.cookie()
    }

    fn secret(socket: &Arc<Socket>, random: impl FnMut() -> u64) -> [u64; 2] {
        socket.inbox().state().secret(random)
    }

    #[inline]
    fn send_limit(socket: &Arc<Socket>) -> usize {
        socket.sender().limit()
    }

    fn send_policy(socket: &Arc<Socket>, addrs: FlowAddrs) -> SendPolicy {
        let terms = socket.gate().terms_between(addrs.source.port(), addrs.destination.port());
        SendPolicy { may_overdraw: terms.may_overdraw(), never_waits: terms.never_waits }
    }

    fn backlog(socket: &Arc<Socket>) -> Backlog {
        let (_net, inbox) = (Rank::Net.enter(), socket.inbox());
        // Nothing holds senders back once this process has closed the socket.
        if socket.descriptors().is_closed() {
            return Backlog::default();
        }
        Backlog {
            is_stalled: inbox.confirm_stall().is_some() && !backpressure::is_shedding(inbox),
            unread_bytes: inbox.queue().depth().bytes,
            datagrams_read: inbox.queue().position(),
        }
    }

    fn is_reader_unseen(socket: &Arc<Socket>) -> bool {
        socket.kind() == Kind::Udp && socket.inbox().is_reader_unseen(Tick::now())
    }

    fn has_kernel_backlog(socket: &Arc<Socket>) -> bool {
        !socket.inbox().has(Flags::READER_SEEN) && socket.kernel().may_have_datagram()
    }

    fn send_from(socket: &Arc<Socket>, envelope: &Envelope, bytes: &[u8]) -> io::Result<()> {
        let _net = Rank::Net.enter();
        socket.kernel().send(envelope, bytes)
    }

    #[inline]
    fn serves(&self, socket: &Arc<Socket>) -> bool {
        socket.affinity().shard() == self.shard
    }

    fn unread_bytes(&self) -> usize {
        let sockets = self.runtime.registry().all().into_iter();
        sockets.map(|socket| socket.inbox().queue().depth().bytes).fold(0, usize::saturating_add)
    }

    fn has_rds(&self) -> bool {
        self.runtime.registry().has_rds()
    }

    fn on_connected(&self) {
        let _net = Rank::Net.enter();
        headroom::note_session(self.runtime);
    }

    fn locate(&self, addrs: FlowAddrs, query: &[u8], is_leaving: bool) -> Located<Arc<Socket>> {
        let _net = Rank::Net.enter();
        let envelope = addrs.plain_envelope();
        match remote::holder(self.runtime, &envelope) {
            Holder::Here(socket) if !is_leaving && self.serves(&socket) => Located::Here(socket),
            Holder::Nobody => Located::Nowhere,
            _ if remote::relay(&envelope, query) => Located::Relayed,
            _ => Located::Unrouted,
        }
    }

    fn open(&self, addrs: FlowAddrs) -> Option<(InboundRoute, Arc<Socket>)> {
        let _net = Rank::Net.enter();
        let route = InboundRoute::open(self.runtime, &addrs.plain_envelope())?;
        let socket = Arc::clone(route.socket());
        self.serves(&socket).then_some((route, socket))
    }

    #[inline]
    fn deliver(
        route: &mut InboundRoute,
        tos_and_ttl: [u8; 2],
        place: FlowSeq,
        link: LinkKind,
        payload: &[u8],
    ) -> Delivery {
        let _net = Rank::Net.enter();
        route.deliver(tos_and_ttl, place, link, payload)
    }

    fn hand_to_kernel(route: &InboundRoute, flow: u64) -> u64 {
        let _net = Rank::Net.enter();
        headroom::note_recall(route.socket().runtime());
        route.hand_to_kernel(flow)
    }
}
