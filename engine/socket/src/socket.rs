//! One process's view of a socket, and the way to each of its parts.

use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;

use keelgram_net::{Net, ShardSet};
use keelgram_proto::Kind;
use keelgram_shm::door_turn::Answering;
use keelgram_shm::{Inbox, Names};
use keelgram_sys::Result;
use keelgram_sys::clock::Tick;
use keelgram_sys::fd::PrivateFd;
use keelgram_sys::lock::Freeze;
use keelgram_sys::raw::{Incoming, Outgoing, Received};

use crate::Runtime;
use crate::affinity::Affinity;
use crate::descriptors::{Descriptors, DescriptorsState};
use crate::door::ring::{InboundRings, InboundRingsState};
use crate::door::server::DoorServer;
use crate::door::trust::Trust;
use crate::door::{Door, DoorState};
use crate::handover::{Handover, Loans};
use crate::inbound::Inbound;
use crate::lifecycle::aside::Leftovers;
use crate::options::Options;
use crate::pool::InboxHandle;
use crate::rds::Rds;
use crate::rds::congestion::Congestion;
use crate::rds::send::RdsSender;
use crate::receive::call::ReceiveCall;
use crate::receive::lookout::{Lookout, LookoutState};
use crate::receive::{Receiver, ReceiverState};
use crate::send::blocked::{Blocked, BlockedState};
use crate::send::gate::Gate;
use crate::send::repeater::Repeater;
use crate::send::{Sender, SenderState};
use crate::service::{Service, ServiceState};
use crate::udp::kernel::KernelSocket;
use crate::udp::send::{Sent, UdpSender};
use crate::udp::{Udp, UdpState};
use crate::wait::waiter::Waiter;

pub struct Socket {
    runtime: &'static Runtime,
    handle: InboxHandle,
    cookie: u64,
    protocol: Protocol,
    affinity: Affinity,
    descriptors: DescriptorsState,
    sender: SenderState,
    blocked: BlockedState,
    receiver: ReceiverState,
    lookout: LookoutState,
    door: DoorState,
    answering: Answering,
    rings: InboundRingsState,
    service: ServiceState,
    loans: Loans,
}

enum Protocol {
    Udp(UdpState),
    Rds(Congestion),
}

impl Socket {
    pub(crate) const FORK_LOCKS: usize = 3;

    /// Registers the socket, whose inbox must have its identity.
    pub(crate) fn new(
        runtime: &'static Runtime,
        fd: RawFd,
        handle: InboxHandle,
        door: Option<PrivateFd>,
    ) -> Arc<Self> {
        let cookie = handle.inbox().identity().0;
        let protocol = match handle.inbox().kind() {
            Kind::Udp => Protocol::Udp(UdpState::new(cookie)),
            Kind::Rds => Protocol::Rds(Congestion::default()),
        };
        let socket = Arc::new(Self {
            runtime,
            handle,
            cookie,
            protocol,
            affinity: Affinity::default(),
            descriptors: DescriptorsState::new(fd),
            sender: SenderState::new(),
            blocked: BlockedState::new(),
            receiver: ReceiverState::default(),
            lookout: LookoutState::default(),
            door: DoorState::new(door),
            answering: Answering::default(),
            rings: InboundRingsState::new(),
            service: ServiceState::default(),
            loans: Loans::default(),
        });
        runtime.registry().insert(&socket);
        socket
    }

    #[inline(always)]
    pub fn kind(&self) -> Kind {
        match self.protocol {
            Protocol::Udp(_) => Kind::Udp,
            Protocol::Rds(_) => Kind::Rds,
        }
    }

    /// Whether it is the multicast engine's own, and not the program's.
    #[inline(always)]
    pub(crate) fn is_carrier(&self) -> bool {
        matches!(&self.protocol, Protocol::Udp(state) if state.is_carrier())
    }

    /// The socket's identity on this host, the same in every holder.
    #[inline(always)]
    pub fn cookie(&self) -> u64 {
        self.cookie
    }

    pub fn names(&self) -> Names {
        self.inbox().names()
    }

    #[inline(always)]
    pub fn is_nonblocking(&self) -> bool {
        self.inbox().state().is_nonblocking()
    }

    /// `sendmsg`, with its errors, or [`RESTART`](crate::RESTART).
    #[inline(always)]
    pub fn send(self: &Arc<Self>, fd: RawFd, message: &Outgoing<'_>, now: Tick) -> Result<Sent> {
        match self.kind() {
            Kind::Udp if self.is_damaged() => Ok(Sent::LeftToKernel),
            Kind::Udp => UdpSender::new(self).send(fd, message, now),
            Kind::Rds => RdsSender::new(self).send(message, now).map(Sent::Routed),
        }
    }

    /// `recvmsg`, with its errors, or [`RESTART`](crate::RESTART).
    #[inline(always)]
    pub fn receive(
        self: &Arc<Self>,
        fd: RawFd,
        room: &mut Incoming<'_, '_>,
        now: Tick,
    ) -> Result<Received> {
        ReceiveCall { socket: self, fd }.receive(room, now)
    }

    /// Whether this is a UDP socket whose shared state is lost, so that only the kernel can serve it.
    #[inline(always)]
    pub fn is_damaged(self: &Arc<Self>) -> bool {
        self.kind() == Kind::Udp && self.receiver().is_damaged()
    }

    #[inline(always)]
    pub fn was_verified_at(self: &Arc<Self>, now: Tick) -> bool {
        self.service().was_verified_at(now)
    }

    /// Whether `fd` still names this socket. Call once a tick while it is in use.
    pub fn verify(self: &Arc<Self>, fd: RawFd, now: Tick) -> bool {
        self.service().verify(fd, now)
    }

    /// Call before `connect`: what was sent before the socket had that peer is still the socket's.
    pub fn before_connect(self: &Arc<Self>, fd: RawFd) {
        if self.door().has_callers(fd) {
            self.door_server().answer();
        }
        self.rings().close();
    }

    /// The kernel socket is about to be shut for writing, and queued datagrams may still need it.
    pub fn finish_discovery(&self) {
        self.net().finish_discovery(self.cookie);
    }

    #[inline(always)]
    pub fn udp<'a>(self: &'a Arc<Self>) -> Option<Udp<'a>> {
        match &self.protocol {
            Protocol::Udp(state) => Some(Udp::new(self, state)),
            Protocol::Rds(_) => None,
        }
    }

    #[inline(always)]
    pub fn rds<'a>(self: &'a Arc<Self>) -> Option<Rds<'a>> {
        match &self.protocol {
            Protocol::Rds(state) => Some(Rds::new(self, state)),
            Protocol::Udp(_) => None,
        }
    }

    #[inline(always)]
    pub fn waiter<'a>(self: &'a Arc<Self>) -> Waiter<'a> {
        Waiter::new(self)
    }

    #[inline(always)]
    pub fn descriptors<'a>(self: &'a Arc<Self>) -> Descriptors<'a> {
        Descriptors::new(self, &self.descriptors)
    }

    #[inline(always)]
    pub fn options<'a>(self: &'a Arc<Self>) -> Options<'a> {
        Options::new(self)
    }

    #[inline(always)]
    pub fn service<'a>(self: &'a Arc<Self>) -> Service<'a> {
        Service::new(self, &self.service)
    }

    #[inline(always)]
    pub fn handover<'a>(self: &'a Arc<Self>) -> Handover<'a> {
        Handover::new(self, &self.loans)
    }

    #[inline(always)]
    pub fn leftovers<'a>(self: &'a Arc<Self>) -> Leftovers<'a> {
        Leftovers::new(self)
    }

    #[inline(always)]
    pub(crate) fn sender<'a>(self: &'a Arc<Self>) -> Sender<'a> {
        Sender::new(self, &self.sender)
    }

    #[inline(always)]
    pub(crate) fn gate<'a>(self: &'a Arc<Self>) -> Gate<'a> {
        Gate::new(self, &self.sender)
    }

    #[inline(always)]
    pub(crate) fn repeater<'a>(self: &'a Arc<Self>) -> Repeater<'a> {
        Repeater::new(self, &self.sender)
    }

    #[inline(always)]
    pub(crate) fn blocked<'a>(self: &'a Arc<Self>) -> Blocked<'a> {
        Blocked::new(self, &self.blocked)
    }

    #[inline(always)]
    pub(crate) fn receiver<'a>(self: &'a Arc<Self>) -> Receiver<'a> {
        Receiver::new(self, &self.receiver)
    }

    #[inline(always)]
    pub(crate) fn lookout<'a>(self: &'a Arc<Self>) -> Lookout<'a> {
        Lookout::new(self, &self.lookout)
    }

    #[inline(always)]
    pub(crate) fn door<'a>(self: &'a Arc<Self>) -> Door<'a> {
        Door::new(self, &self.door)
    }

    #[inline(always)]
    pub(crate) fn door_server<'a>(self: &'a Arc<Self>) -> DoorServer<'a> {
        DoorServer::new(self, &self.answering)
    }

    #[inline(always)]
    pub(crate) fn rings<'a>(self: &'a Arc<Self>) -> InboundRings<'a> {
        InboundRings::new(self, &self.rings)
    }

    #[inline(always)]
    pub(crate) fn trust<'a>(self: &'a Arc<Self>) -> Trust<'a> {
        Trust::new(self)
    }

    #[inline(always)]
    pub(crate) fn kernel<'a>(self: &'a Arc<Self>) -> KernelSocket<'a> {
        KernelSocket::new(self)
    }

    #[inline(always)]
    pub(crate) fn affinity(&self) -> &Affinity {
        &self.affinity
    }

    /// What a wait for this socket polls.
    #[inline(always)]
    pub fn shard(&self) -> ShardSet {
        ShardSet::of(self.affinity.shard())
    }

    /// For a call that may take the lock of the socket's shard.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn net(&self) -> &'static Net<Inbound> {
        self.runtime.shards().get(self.affinity.shard())
    }

    #[inline(always)]
    pub(crate) fn runtime(&self) -> &'static Runtime {
        self.runtime
    }

    #[inline(always)]
    pub(crate) fn inbox(&self) -> &Arc<Inbox> {
        self.handle.inbox()
    }

    /// For passing to another process.
    pub(crate) fn share_inbox_file(&self) -> BorrowedFd<'_> {
        self.handle.share_file()
    }

    /// In the order of their ranks.
    pub(crate) fn fork_locks(&self) -> [&dyn Freeze; Self::FORK_LOCKS] {
        [self.sender.fork_lock(), self.blocked.fork_lock(), self.descriptors.fork_lock()]
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.runtime.pool().offer(&self.handle);
    }
}
