//! Port numbers for the engine's own sockets.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::AsFd;

use keelgram_ops::settings;
use keelgram_sys::fd::{Fork, PrivateFd};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

/// Enough for a port list that covers nine tenths of the ephemeral range.
const TRIES_FOR_AN_UNLISTED_PORT: usize = 64;

/// A non-blocking TCP socket for `address`'s family.
pub fn stream_socket(address: IpAddr) -> io::Result<PrivateFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    PrivateFd::new(net::socket_with(family, SocketType::STREAM, flags, None)?, Fork::Close)
}

pub fn local_address(socket: impl AsFd) -> io::Result<SocketAddr> {
    Ok(net::getsockname(socket)?.try_into()?)
}

/// Calls `bind` with port 0 until the kernel picks a number that is not a routed UDP port:
/// programs such as iperf3 and name servers later want the same number for TCP.
pub fn bind_unlisted(bind: impl Fn(u16) -> io::Result<PrivateFd>) -> io::Result<PrivateFd> {
    let routed = &settings::get().udp_ports;
    let is_futile = routed.contains(1) && routed.contains(u16::MAX);
    for _ in 1..TRIES_FOR_AN_UNLISTED_PORT {
        let socket = bind(0)?;
        if is_futile || !routed.contains(local_address(&socket)?.port()) {
            return Ok(socket);
        }
    }
    bind(0)
}

/// Calls `bind` with each port of `range` until one is free.
pub fn bind_within(
    range: RangeInclusive<u16>,
    bind: impl Fn(u16) -> io::Result<PrivateFd>,
) -> io::Result<PrivateFd> {
    let is_taken = |error: &io::Error| error.kind() == io::ErrorKind::AddrInUse;
    range.map(bind).find(|result| !result.as_ref().is_err_and(is_taken)).unwrap_or_else(|| {
        Err(io::Error::new(io::ErrorKind::AddrInUse, "all of KEELGRAM_LISTEN_PORTS are taken"))
    })
}
