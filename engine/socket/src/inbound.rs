//! This process's sockets, as one shard's sessions see them.

use std::io;
use std::sync::Arc;

use keelgram_net::Sockets;
use keelgram_proto::{
    Backlog, Delivery, Envelope, FlowAddrs, FlowSeq, Inlet, Inquiry, Kind, LinkKind, Located,
    SendPolicy,
};
use keelgram_shm::Flags;
use keelgram_sys::clock::Tick;

use crate::place::Place;
use crate::remote::InboundRoute;
use crate::runtime::order::Rank;
use crate::udp::headroom;
use crate::{Runtime, Socket, backpressure};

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

    fn locate(&self, inquiry: &Inquiry, is_leaving: bool) -> Located<InboundRoute, Arc<Socket>> {
        let Some(place) = Place::find(self.runtime, &inquiry.addrs.plain_envelope()) else {
            return Located::Nowhere;
        };
        let route = InboundRoute::open(self.runtime, &place);
        match (route.filter(|route| !is_leaving && self.serves(route.socket())), inquiry.query()) {
            (Some(route), _) => Located::Here(Inlet { socket: Arc::clone(route.socket()), route }),
            (None, Some(_)) if !place.is_held() => Located::Nowhere,
            (None, Some(query)) if !place.door.relay(&query) => Located::Unrouted,
            (None, _) => Located::Relayed,
        }
    }

    #[inline(always)]
    fn is_current(route: &mut InboundRoute) -> bool {
        let _net = Rank::Net.enter();
        route.is_current()
    }

    fn renew(route: &mut InboundRoute, found: InboundRoute) -> bool {
        route.renew(found)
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
