//! Socket addresses as the bytes that programs pass.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6};

pub const V4_BYTES: usize = 16;
pub const V6_BYTES: usize = 28;
/// RFC 2133's `sockaddr_in6`, which has no scope and which Linux still takes.
const SHORT_V6_BYTES: usize = 24;

#[inline]
pub fn family(raw: &[u8]) -> Option<i32> {
    raw.first_chunk().map(|&bytes| u16::from_ne_bytes(bytes).into())
}

/// The port, which both IP families keep in the same place.
#[inline]
pub fn port(raw: &[u8]) -> Option<u16> {
    raw.first_chunk().map(|&[_, _, high, low]| u16::from_be_bytes([high, low]))
}

/// `None` for another family, or too few bytes.
#[inline]
pub fn decode(raw: &[u8]) -> Option<SocketAddr> {
    match family(raw)? {
        libc::AF_INET if raw.len() >= V4_BYTES => {
            Some(SocketAddr::from((*raw[4..].first_chunk::<4>()?, port(raw)?)))
        }
        libc::AF_INET6 if raw.len() >= SHORT_V6_BYTES => {
            let ip = Ipv6Addr::from(*raw[8..].first_chunk::<16>()?);
            let scope = raw[SHORT_V6_BYTES..].first_chunk().map_or(0, |&id| u32::from_ne_bytes(id));
            Some(scoped(ip.into(), port(raw)?, scope))
        }
        _ => None,
    }
}

/// An address that has `interface` as its scope if it needs one.
#[inline]
pub fn scoped(ip: IpAddr, port: u16, interface: u32) -> SocketAddr {
    match ip {
        IpAddr::V6(ip) if ip.is_unicast_link_local() => {
            SocketAddrV6::new(ip, port, 0, interface).into()
        }
        _ => SocketAddr::new(ip, port),
    }
}

pub fn scope(address: SocketAddr) -> u32 {
    match address {
        SocketAddr::V4(_) => 0,
        SocketAddr::V6(address) => address.scope_id(),
    }
}

/// Writes as much of the address as fits, and returns its whole length.
#[inline]
pub fn encode(address: SocketAddr, room: &mut [u8]) -> usize {
    let mut raw = [0; V6_BYTES];
    raw[2..4].copy_from_slice(&address.port().to_be_bytes());
    let (family, length) = match address {
        SocketAddr::V4(address) => {
            raw[4..8].copy_from_slice(&address.ip().octets());
            (libc::AF_INET, V4_BYTES)
        }
        SocketAddr::V6(address) => {
            raw[8..24].copy_from_slice(&address.ip().octets());
            raw[24..].copy_from_slice(&address.scope_id().to_ne_bytes());
            (libc::AF_INET6, V6_BYTES)
        }
    };
    raw[..2].copy_from_slice(&(family as u16).to_ne_bytes());
    let fits = length.min(room.len());
    room[..fits].copy_from_slice(&raw[..fits]);
    length
}

/// Turns `::ffff:a.b.c.d` into `a.b.c.d`.
#[inline]
pub fn unmapped(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        ip @ IpAddr::V4(_) => SocketAddr::new(ip, address.port()),
        IpAddr::V6(_) => address,
    }
}

/// The address as an IPv6 socket sees it.
#[inline]
pub fn mapped(address: SocketAddr) -> SocketAddr {
    match address {
        SocketAddr::V4(_) => SocketAddr::from((octets(address.ip()), address.port())),
        SocketAddr::V6(_) => address,
    }
}

/// Sixteen bytes for either family, with IPv4 mapped.
#[inline]
pub fn octets(ip: IpAddr) -> [u8; 16] {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    }
}

#[inline]
pub fn from_octets(octets: [u8; 16]) -> IpAddr {
    Ipv6Addr::from(octets).to_canonical()
}

/// The address family, and the address in its own length at the start of sixteen bytes.
pub fn native(ip: IpAddr) -> (u8, [u8; 16], usize) {
    match ip {
        IpAddr::V4(ip) => (libc::AF_INET as u8, (u128::from(ip.to_bits()) << 96).to_be_bytes(), 4),
        IpAddr::V6(ip) => (libc::AF_INET6 as u8, ip.octets(), 16),
    }
}

pub fn is_unicast(ip: IpAddr) -> bool {
    !ip.is_unspecified() && !ip.is_multicast() && ip != std::net::Ipv4Addr::BROADCAST
}
