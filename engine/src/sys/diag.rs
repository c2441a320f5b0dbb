//! Which socket the kernel would deliver to, asked through `sock_diag`.

use std::net::SocketAddr;

use rustix::net::netlink::SOCK_DIAG;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::netlink::{Netlink, attributes};
use super::{Errno, Result, sockaddr};

const SOCK_DIAG_BY_FAMILY: u16 = 20;

pub(crate) static SOCKETS: Netlink = Netlink::new(Some(SOCK_DIAG));

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct SocketId {
    ports: [[u8; 2]; 2],
    addresses: [[u8; 16]; 2],
    interface: u32,
    cookie: [u32; 2],
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct InetRequest {
    family_and_protocol: [u8; 4],
    states: u32,
    id: SocketId,
}

#[derive(FromBytes)]
#[repr(C)]
struct InetAnswer {
    state: [u8; 4],
    id: SocketId,
    queues: [u32; 3],
    user: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Found {
    pub cookie: u64,
    /// Who created the socket.
    pub user: u32,
}

impl InetAnswer {
    fn found(&self) -> Found {
        Found { cookie: zerocopy::transmute!(self.id.cookie), user: self.user }
    }
}

/// The UDP socket that would get a datagram arriving on `interface`. A wildcard socket matches any
/// destination, so check first that the address is local.
pub fn udp_receiver(
    source: SocketAddr,
    destination: SocketAddr,
    interface: u32,
) -> Result<Option<Found>> {
    let ends = [source, destination];
    let request = InetRequest {
        family_and_protocol: [sockaddr::native(source.ip()).0, libc::IPPROTO_UDP as u8, 0, 0],
        states: u32::MAX,
        id: SocketId {
            ports: ends.map(|end| end.port().to_be_bytes()),
            addresses: ends.map(|end| sockaddr::native(end.ip()).1),
            interface,
            cookie: [u32::MAX; 2],
        },
    };
    let found = SOCKETS.ask(SOCK_DIAG_BY_FAMILY, request.as_bytes(), |answer| {
        Some(InetAnswer::read_from_prefix(answer).ok()?.0.found())
    });
    match found {
        Err(Errno::NOENT) => Ok(None),
        found => found.map(Some),
    }
}

/// The UDP sockets bound to exactly this address and port, whatever they are connected to. This
/// walks the kernel's whole table.
pub fn udp_holders(address: SocketAddr) -> Result<Vec<Found>> {
    let mut holders = Vec::new();
    // An IPv6 socket may hold an IPv4 address.
    for form in address.is_ipv4().then_some(address).into_iter().chain([sockaddr::mapped(address)])
    {
        let (family, wanted, _) = sockaddr::native(form.ip());
        let request = InetRequest {
            family_and_protocol: [family, libc::IPPROTO_UDP as u8, 0, 0],
            states: u32::MAX,
            id: SocketId {
                ports: [address.port().to_be_bytes(), [0; 2]],
                ..SocketId::new_zeroed()
            },
        };
        SOCKETS.list(SOCK_DIAG_BY_FAMILY, request.as_bytes(), |entry| {
            let answer = InetAnswer::read_from_prefix(entry).ok().map(|(answer, _)| answer);
            holders.extend(answer.filter(|it| it.id.addresses[0] == wanted).map(|it| it.found()));
        })?;
    }
    Ok(holders)
}

/// Whether a Unix socket is still open anywhere. Also false where the kernel cannot say.
pub fn unix_socket_exists(inode: u64, cookie: u64) -> bool {
    let family = libc::AF_UNIX as u32;
    let request = [family, u32::MAX, inode as u32, 0, cookie as u32, (cookie >> 32) as u32];
    SOCKETS.ask(SOCK_DIAG_BY_FAMILY, request.as_bytes(), |_| Some(())).is_ok()
}

/// The receive buffer's size of the listener that has this abstract name.
pub fn unix_listener_buffer(name: &str) -> Option<u32> {
    const LISTENING: u32 = 1 << 10;
    const SHOW_NAME_AND_MEMORY: u32 = 0x21;
    const NAME: u16 = 0;
    const MEMORY: u16 = 5;
    const MESSAGE_BYTES: usize = 16;
    let request = [libc::AF_UNIX as u32, LISTENING, 0, SHOW_NAME_AND_MEMORY, 0, 0];
    let mut found = None;
    let visit = |entry: &[u8]| {
        let mut all = attributes(entry.get(MESSAGE_BYTES..).unwrap_or_default());
        if all
            .any(|(kind, value)| kind == NAME && value.strip_prefix(b"\0") == Some(name.as_bytes()))
        {
            let memory = all.find(|&(kind, _)| kind == MEMORY).map(|(_, value)| value);
            found =
                memory.and_then(|it| <[u32; 2]>::read_from_prefix(it).ok()).map(|(it, _)| it[1]);
        }
    };
    SOCKETS.list(SOCK_DIAG_BY_FAMILY, request.as_bytes(), visit).ok()?;
    found
}
