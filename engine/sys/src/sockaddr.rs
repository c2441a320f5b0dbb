//! Socket addresses as the bytes that programs pass.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6};

use zerocopy::IntoBytes;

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

/// Equal for equal addresses and never all zeros, for those of the usual lengths.
#[inline(always)]
pub fn words(raw: &[u8]) -> Option<[u64; 4]> {
    let word = |at: usize| raw.get(at..)?.first_chunk().copied().map(u64::from_ne_bytes);
    match (family(raw)?, raw.len()) {
        (libc::AF_INET, V4_BYTES..=128) => Some([word(0)?, 0, 0, 0]),
        (libc::AF_INET6, V6_BYTES..=128) => {
            let scope = u32::from_ne_bytes(*raw[SHORT_V6_BYTES..].first_chunk()?);
            Some([word(0)?, word(8)?, word(16)?, scope.into()])
        }
        _ => None,
    }
}

/// An address that has `interface` as its scope if it needs one.
#[inline]
pub fn scoped(ip: IpAddr, port: u16, interface: u32) -> SocketAddr {
    match ip {
        // The second pair is multicast within one interface or one link.
        IpAddr::V6(ip)
            if ip.is_unicast_link_local()
                || matches!(ip.segments()[0] & 0xff0f, 0xff01 | 0xff02) =>
        {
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
pub fn encode(address: SocketAddr, room: &mut [u8]) -> usize {
    match address {
        SocketAddr::V4(it) => encode_v4(it.ip().octets(), it.port(), room),
        SocketAddr::V6(it) => encode_v6(&it.ip().octets(), it.port(), it.scope_id(), room),
    }
}

#[inline(always)]
pub fn encode_v4(ip: [u8; 4], port: u16, room: &mut [u8]) -> usize {
    let ip = u64::from(u32::from_le_bytes(ip)) << 32;
    put_what_fits([start(libc::AF_INET, port) | ip, 0].as_bytes(), room)
}

#[inline(always)]
pub fn encode_v6(ip: &[u8; 16], port: u16, scope: u32, room: &mut [u8]) -> usize {
    let [high, low]: [u64; 2] = zerocopy::transmute!(*ip);
    let words = [start(libc::AF_INET6, port), high, low, scope.into()];
    put_what_fits(&words.as_bytes()[..V6_BYTES], room)
}

#[inline(always)]
fn start(family: i32, port: u16) -> u64 {
    family as u64 | u64::from(port.to_be()) << 16
}

#[inline(always)]
fn put_what_fits(raw: &[u8], room: &mut [u8]) -> usize {
    if room.len() >= raw.len() {
        room[..raw.len()].copy_from_slice(raw);
    } else if !room.is_empty() {
        room.copy_from_slice(&raw[..room.len()]);
    }
    raw.len()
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

/// [`octets`], for atomic words in shared memory.
#[inline]
pub fn ip_words(ip: IpAddr) -> [u64; 2] {
    zerocopy::transmute!(octets(ip))
}

#[inline]
pub fn ip_from_words(words: [u64; 2]) -> IpAddr {
    from_octets(zerocopy::transmute!(words))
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
