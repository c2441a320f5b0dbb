//! What travels with a datagram.

use std::net::SocketAddr;

/// The largest message any socket carries.
pub const MAX_MESSAGE_BYTES: usize = 1 << 20;
/// The largest UDP payload, which is IPv6's.
pub const MAX_UDP_BYTES: usize = 65_527;

/// The protocol that a socket was made for. Each has its own port space.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Kind {
    Udp,
    Rds,
}

/// A datagram's addresses and header fields.
///
/// Both addresses are concrete and of one family: never a wildcard, never IPv4 mapped into IPv6.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Envelope {
    pub kind: Kind,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub tos: u8,
    pub ttl: u8,
}

/// A datagram's place in its flow, by which a socket recognises a duplicate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlowSeq {
    pub flow: u64,
    pub sequence: u64,
}
