//! Whom a session joins.

use std::net::IpAddr;

use crate::context::SessionId;
use crate::wire::Ticket;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Identity {
    pub id: SessionId,
    pub key: SessionKey,
    /// This end's address, as its sockets have it.
    pub address: IpAddr,
    pub peer: Peer,
}

/// The names of the two tickets, which nobody but the two endpoints knows together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SessionKey {
    pub issued: u64,
    pub received: u64,
    /// The called end of a session that an endpoint has with itself at one address.
    pub is_loopback_callee: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Peer {
    pub endpoint: u64,
    pub address: IpAddr,
    /// The peer's private UDP port.
    pub port: u16,
    pub ticket: Ticket,
}
