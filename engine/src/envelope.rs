//! What travels with a datagram.

use std::net::SocketAddr;

/// The largest message any socket carries.
pub const MAX_MESSAGE_BYTES: usize = 1 << 20;
/// The largest UDP payload, which is IPv6's.
pub const MAX_UDP_BYTES: usize = 65_527;

/// The entrance a socket was made through. Each has its own port space.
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
