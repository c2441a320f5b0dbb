//! What an endpoint is told about itself and its host.

use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;

use crate::link::LinkKind;
use crate::wire::Listener;

#[derive(Clone, Debug)]
pub struct Config {
    /// The source of every id, nonce and ticket.
    pub seed: [u8; 32],
    /// Empty if there is no key file.
    pub key: Vec<u8>,
    /// Best first.
    pub links: Vec<LinkKind>,
    /// Whether the user chose the order of the rails.
    pub rails_are_ranked: bool,
    /// `None` means the attached subnets.
    pub peers: Option<Vec<IpNet>>,
    pub discovery_port: u16,
    /// The endpoint's own UDP port.
    pub private_port: u16,
    pub fallback: bool,
    pub discovery_timeout: Duration,
    pub stall_timeout: Option<Duration>,
    pub heartbeat: Duration,
    pub idle_timeout: Option<Duration>,
    pub segment_bytes: usize,
    pub limits: Limits,
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub sessions: usize,
    /// Connections that peers have begun and not finished.
    pub handshakes: usize,
    /// Queries and proofs answered each second, and in one burst.
    pub discovery_rate: u32,
    /// Flows that this endpoint sends, and flows that it receives on each session.
    pub flows: usize,
    /// Unacknowledged bytes of one UDP flow, unless its socket's send limit is higher.
    pub window_bytes: usize,
    /// Unacknowledged bytes of all flows.
    pub send_bytes: usize,
    /// Bytes of datagrams that have arrived in part.
    pub reassembly_bytes: usize,
    /// Bytes unread in all of the process's sockets, above which peers are held back.
    pub unread_bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            sessions: 4096,
            handshakes: 1024,
            discovery_rate: 20_000,
            flows: 1 << 16,
            window_bytes: 512 << 10,
            send_bytes: 256 << 20,
            reassembly_bytes: 64 << 20,
            unread_bytes: 256 << 20,
        }
    }
}

/// The host's network, as it is now.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LocalNetwork {
    /// Every local address with its prefix, whether or not it is a rail.
    pub addresses: Vec<IpNet>,
    /// The addresses that this endpoint may use, best first.
    pub rails: Vec<IpAddr>,
    pub listeners: Vec<Listener>,
}

impl LocalNetwork {
    pub(crate) fn is_attached(&self, address: IpAddr) -> bool {
        self.addresses.iter().any(|subnet| subnet.contains(&address))
    }

    pub(crate) fn is_local(&self, address: IpAddr) -> bool {
        address.is_loopback() || self.addresses.iter().any(|own| own.addr() == address)
    }

    pub(crate) fn are_neighbours(&self, local: IpAddr, remote: IpAddr) -> bool {
        self.addresses.iter().any(|own| own.addr() == local && own.contains(&remote))
    }

    /// The listeners to tell the endpoint at `peer` of, the likeliest to be useful first.
    pub(crate) fn listeners_for(&self, peer: IpAddr) -> Vec<Listener> {
        let mut listeners = self.listeners.clone();
        listeners.retain(|listener| !listener.address.ip().is_loopback() || self.is_local(peer));
        listeners.sort_by_key(|listener| {
            let own = listener.address.ip();
            (!self.are_neighbours(own, peer), own.is_ipv4() != peer.is_ipv4())
        });
        listeners.truncate(crate::wire::MAX_LISTENERS);
        listeners
    }
}

impl Config {
    pub(crate) fn admits(&self, network: &LocalNetwork, address: IpAddr) -> bool {
        match &self.peers {
            Some(peers) => peers.iter().any(|subnet| subnet.contains(&address)),
            None => address.is_loopback() || network.is_attached(address),
        }
    }
}
