//! What an endpoint needs from the process around it.

use std::io;
use std::net::{IpAddr, SocketAddr};

use crate::datagram::{Envelope, FlowSeq};
use crate::link::LinkKind;
use crate::metric::Metric;
use crate::reason::{Fallback, Loss, Refusal};
use crate::session::Path;
use crate::wire::FlowAddrs;
use crate::wire::greeting::Cause;

/// The process's sockets, the endpoint's private UDP port, and the operator.
///
/// These are calls and not queued actions, so that a payload goes from the link to its socket in
/// one copy. None of them may wait.
pub trait Host {
    type Socket: Clone;
    /// Leads one incoming flow into its socket.
    type InboundRoute;

    /// The socket's identity on its host, until that boots again.
    fn cookie(socket: &Self::Socket) -> u64;
    /// What only the socket's holders know. The first to ask supplies it, from `random`.
    fn secret(socket: &Self::Socket, random: impl FnMut() -> u64) -> [u64; 2];
    fn send_limit(socket: &Self::Socket) -> usize;
    fn send_policy(socket: &Self::Socket, addrs: FlowAddrs) -> SendPolicy;
    fn backlog(socket: &Self::Socket) -> Backlog;
    /// Whether the program reads the socket only where the library cannot see.
    fn is_reader_unseen(socket: &Self::Socket) -> bool;
    /// Whether the socket has never been read, and has datagrams in its kernel queue.
    fn has_kernel_backlog(socket: &Self::Socket) -> bool;

    /// What all of the process's sockets hold unread. It may visit each.
    fn unread_bytes(&self) -> usize;
    /// Whether the program can spare what one more session takes, beside those that are `open`.
    fn can_spare_session(&self, _open: usize) -> bool {
        true
    }

    /// Whether [`LinkKind::Shm`] may reach the endpoint with this id.
    fn shares_memory_with(&self, endpoint: u64) -> bool;

    /// Sends kernel UDP from a program's socket.
    fn send_from(
        &mut self,
        socket: &Self::Socket,
        envelope: &Envelope,
        bytes: &[u8],
    ) -> io::Result<()>;
    /// Sends kernel UDP from the private port.
    fn send_private(&mut self, from: IpAddr, to: SocketAddr, bytes: &[u8]);

    /// False if the kernel must be asked whether the route still leads to its socket.
    fn is_current(route: &mut Self::InboundRoute) -> bool;
    /// Makes `route` as current as the one just `found`, if both lead to the same socket.
    fn renew(route: &mut Self::InboundRoute, found: Self::InboundRoute) -> bool;
    fn deliver(
        &mut self,
        route: &mut Self::InboundRoute,
        tos_and_ttl: [u8; 2],
        place: FlowSeq,
        link: LinkKind,
        payload: &[u8],
    ) -> Delivery;
    /// The flow goes on through the kernel, so the socket must yield first what it has queued.
    /// Returns the last number that it remembers of the flow, or 0.
    fn hand_to_kernel(&mut self, route: &Self::InboundRoute, flow: u64) -> u64;

    fn count(&mut self, metric: Metric, amount: u64);
    fn notify(&mut self, notice: Notice);
}

/// What a socket's sends to one destination do when it has no room.
#[derive(Clone, Copy, Debug, Default)]
pub struct SendPolicy {
    /// They go on for a while, since waiting would hold up the socket's other peers.
    pub may_overdraw: bool,
    pub never_waits: bool,
}

/// How a socket's reader is doing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Backlog {
    pub is_stalled: bool,
    pub unread_bytes: usize,
    /// Only its changes mean anything.
    pub datagrams_read: u64,
}

/// A socket that the endpoint serves, and one flow's way into it.
pub struct Inlet<R, S> {
    pub route: R,
    pub socket: S,
}

pub(crate) type InletOf<H> = Inlet<<H as Host>::InboundRoute, <H as Host>::Socket>;

/// The answer to an [`Inquiry`](crate::Inquiry).
pub enum Located<R, S> {
    Here(Inlet<R, S>),
    /// Another endpoint serves it, and has been handed the query if there is one.
    Relayed,
    /// A program without the library holds it.
    Unrouted,
    Nowhere,
}

impl<R, S> Located<R, S> {
    pub(crate) fn here(self) -> Option<Inlet<R, S>> {
        if let Self::Here(inlet) = self { Some(inlet) } else { None }
    }
}

/// What a socket did with a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    Accepted {
        stalled: bool,
    },
    /// The socket has had it already, perhaps through another holder.
    Duplicate,
    /// The socket had no room, and does not make its senders wait.
    Dropped(Loss),
    /// The socket has no room even for what was in flight when it stalled. Try again later.
    Full,
    /// The addresses no longer lead to this socket in this process. Nothing was written.
    Moved,
}

/// Something that an operator may want to read about.
#[derive(Clone, Copy, Debug)]
pub enum Notice {
    Lost {
        addrs: FlowAddrs,
        datagrams: u64,
        reason: Loss,
    },
    FellBack {
        addrs: FlowAddrs,
        reason: Fallback,
    },
    /// RDS messages wait for a host that answers, and that no link reaches.
    Unlinked {
        addrs: FlowAddrs,
    },
    RefusedPeer {
        peer: IpAddr,
        cause: Cause,
    },
    RefusedByPeer {
        peer: IpAddr,
        cause: Cause,
    },
    /// A limit other than a handshake's was reached.
    Limited {
        peer: IpAddr,
        limit: Refusal,
    },
    /// Senders are held back for lack of receive memory.
    ShortOfMemory,
    BrokeProtocol {
        peer: IpAddr,
    },
    Connected {
        peer: IpAddr,
        path: Path,
    },
    PathFailed {
        peer: IpAddr,
        path: Path,
    },
}
