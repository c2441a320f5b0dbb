//! What the driver needs from the layer above it.

use std::io;

use keelgram_proto::{
    Backlog, Delivery, Envelope, FlowAddrs, FlowSeq, Inquiry, LinkKind, Located, SendPolicy,
};

/// The process's sockets. [`keelgram_proto::Host`] explains the methods that it shares with this.
pub trait Sockets: Send + Sync + 'static {
    type Socket: Clone + Send;
    type InboundRoute: Send;

    fn cookie(socket: &Self::Socket) -> u64;
    fn secret(socket: &Self::Socket, random: impl FnMut() -> u64) -> [u64; 2];
    fn send_limit(socket: &Self::Socket) -> usize;
    fn send_policy(socket: &Self::Socket, addrs: FlowAddrs) -> SendPolicy;
    fn backlog(socket: &Self::Socket) -> Backlog;
    fn is_reader_unseen(socket: &Self::Socket) -> bool;
    fn has_kernel_backlog(socket: &Self::Socket) -> bool;
    fn send_from(socket: &Self::Socket, envelope: &Envelope, bytes: &[u8]) -> io::Result<()>;

    /// False once the socket has gone to another shard.
    fn serves(&self, socket: &Self::Socket) -> bool;
    fn unread_bytes(&self) -> usize;
    fn has_rds(&self) -> bool;
    /// A session has got a connection.
    fn on_connected(&self);
    /// Asks the kernel, with no lock held. A process that `is_leaving` hands on the queries for its
    /// own sockets too.
    fn locate(
        &self,
        inquiry: &Inquiry,
        is_leaving: bool,
    ) -> Located<Self::InboundRoute, Self::Socket>;

    fn is_current(route: &mut Self::InboundRoute) -> bool;
    fn renew(route: &mut Self::InboundRoute, found: Self::InboundRoute) -> bool;
    fn deliver(
        route: &mut Self::InboundRoute,
        tos_and_ttl: [u8; 2],
        place: FlowSeq,
        link: LinkKind,
        payload: &[u8],
    ) -> Delivery;
    fn hand_to_kernel(route: &Self::InboundRoute, flow: u64) -> u64;
}
