//! What an engine needs from the world around it.

use std::net::{IpAddr, SocketAddr};

use super::paths::Path;
use super::wire::Ends;
use super::wire::control::Port;
use super::wire::greeting::Cause;
use crate::envelope::{Envelope, Kind};
use crate::link::{Link, LinkKind};
use crate::socket::remote::{Delivery, Mark};
use crate::stats::Counter;

/// The host's sockets, the engine's private UDP port, and the operator.
pub trait Host {
    type Socket: Clone;
    /// A way into one socket for one flow.
    type Inlet;

    /// The socket's identity on its host, until that boots again.
    fn cookie(socket: &Self::Socket) -> u64;
    /// What only the socket's holders know. The first to ask supplies it, from `random`.
    fn secret(socket: &Self::Socket, random: impl FnMut() -> u64) -> [u64; 2];
    fn send_limit(socket: &Self::Socket) -> usize;
    fn terms(socket: &Self::Socket, ends: Ends) -> Terms;
    fn backlog(socket: &Self::Socket) -> Backlog;
    /// Whether the program reads the socket only where the library cannot see.
    fn is_unheard(socket: &Self::Socket) -> bool;

    /// What all of the process's sockets hold unread. It may visit each.
    fn unread_bytes(&self) -> usize;

    /// Whether the program can spare what one more session takes, beside those that are `open`.
    fn can_spare_session(&self, _open: usize) -> bool {
        true
    }

    /// Sends kernel UDP from a program's socket.
    fn send_from(
        &mut self,
        socket: &Self::Socket,
        envelope: &Envelope,
        bytes: &[u8],
    ) -> std::io::Result<()>;
    /// Sends kernel UDP from the private port.
    fn send_private(&mut self, from: IpAddr, to: SocketAddr, bytes: &[u8]);

    /// Finds the socket that would receive a flow. If it is another process's, that gets `query`.
    fn locate(&mut self, ends: Ends, query: &[u8]) -> Located<Self::Socket>;
    fn open(&mut self, ends: Ends) -> Option<(Self::Inlet, Self::Socket)>;
    fn deliver(
        &mut self,
        inlet: &mut Self::Inlet,
        tos_and_ttl: [u8; 2],
        mark: Mark,
        link: LinkKind,
        payload: &[u8],
    ) -> Delivery;
    /// The flow goes on through the kernel, so the socket must yield first what it has queued.
    /// Returns the last number that it remembers of the flow, or 0.
    fn hand_to_kernel(&mut self, inlet: &Self::Inlet, flow: u64) -> u64;

    fn count(&mut self, counter: Counter, amount: u64);
    fn notify(&mut self, notice: Notice);
}

/// What a socket's sends to one destination do when it has no room.
#[derive(Clone, Copy, Debug, Default)]
pub struct Terms {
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

pub enum Located<S> {
    Here(S),
    Relayed,
    /// A program without the library holds it.
    Unrouted,
    Nowhere,
}

pub trait Links {
    fn get(&mut self, kind: LinkKind) -> Option<&mut dyn Link>;
}

/// Something that an operator may want to read about.
#[derive(Clone, Copy, Debug)]
pub enum Notice {
    Lost {
        ends: Ends,
        datagrams: u64,
        reason: Counter,
    },
    FellBack {
        ends: Ends,
        reason: Counter,
    },
    /// RDS messages wait for a host that answers, and that no link reaches.
    Unlinked {
        ends: Ends,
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
        limit: Counter,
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

impl Ends {
    pub fn of(envelope: &Envelope) -> Self {
        Self { kind: envelope.kind, source: envelope.source, destination: envelope.destination }
    }

    pub fn envelope(self, tos: u8, ttl: u8) -> Envelope {
        Envelope { kind: self.kind, source: self.source, destination: self.destination, tos, ttl }
    }

    /// An envelope with Linux's default header fields.
    pub fn plain_envelope(self) -> Envelope {
        self.envelope(0, 64)
    }

    /// RDS messages to port 0 are answered by the host itself.
    pub(super) fn is_ping(self) -> bool {
        self.kind == Kind::Rds && self.destination.port() == 0
    }

    pub(super) fn port(self) -> Port {
        Port { kind: self.kind, number: self.destination.port() }
    }
}
