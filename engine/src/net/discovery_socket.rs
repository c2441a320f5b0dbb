//! A UDP socket for both IP families that knows the local address of each datagram.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::link::ports;
use crate::settings;
use crate::sys::fd::{Fork, PrivateFd};
use crate::sys::raw::{self, Incoming, Outgoing, Received};
use crate::sys::{Errno, sockaddr};

/// Room for the burst of queries when a cluster starts.
const RECEIVE_BUFFER_BYTES: usize = 2 << 20;

pub struct DiscoverySocket {
    fd: PrivateFd,
    /// False on a kernel without IPv6.
    is_dual_stack: bool,
}

/// One control message, as long as the longer kind of packet information needs.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct ControlMessage {
    length: usize,
    level: i32,
    kind: i32,
    data: [u8; 24],
}

const CONTROL_HEADER_BYTES: usize = 16;

impl DiscoverySocket {
    /// The well-known port. Its newest binder gets the queries, and the one before resumes after.
    pub fn shared() -> io::Result<Self> {
        Self::new(bind(settings::get().discovery_port, true)?)
    }

    /// The engine's own port, which also hears of ICMP errors.
    pub fn private() -> io::Result<Self> {
        let socket = Self::new(match settings::get().listen_ports.clone() {
            Some(range) => ports::bind_within(range, |port| bind(port, false))?,
            None => ports::bind_unlisted(|port| bind(port, false))?,
        })?;
        socket.enable(libc::SOL_IP, libc::IP_RECVERR)?;
        if socket.is_dual_stack {
            socket.enable(libc::SOL_IPV6, libc::IPV6_RECVERR)?;
        }
        Ok(socket)
    }

    fn new(fd: PrivateFd) -> io::Result<Self> {
        let socket = Self { is_dual_stack: ports::local_address(&fd)?.is_ipv6(), fd };
        match socket.is_dual_stack {
            true => socket.enable(libc::SOL_IPV6, libc::IPV6_RECVPKTINFO)?,
            false => socket.enable(libc::SOL_IP, libc::IP_PKTINFO)?,
        }
        Ok(socket)
    }

    fn enable(&self, level: i32, name: i32) -> io::Result<()> {
        Ok(raw::set_option(self.fd.as_raw_fd(), level, name, &1i32)?)
    }

    pub fn port(&self) -> io::Result<u16> {
        Ok(ports::local_address(&self.fd)?.port())
    }

    /// A failure is left to look like loss, which discovery must survive anyway.
    pub fn send(&self, from: IpAddr, to: SocketAddr, bytes: &[u8]) {
        let mut control = ControlMessage::default();
        let to = if self.is_dual_stack {
            (control.level, control.kind) = (libc::SOL_IPV6, libc::IPV6_PKTINFO);
            control.length = CONTROL_HEADER_BYTES + size_of::<libc::in6_pktinfo>();
            control.data[..16].copy_from_slice(&sockaddr::octets(from));
            sockaddr::mapped(to)
        } else {
            (control.level, control.kind) = (libc::SOL_IP, libc::IP_PKTINFO);
            control.length = CONTROL_HEADER_BYTES + size_of::<libc::in_pktinfo>();
            control.data[4..8].copy_from_slice(&sockaddr::octets(from)[12..]);
            to
        };
        let mut name = [0; sockaddr::V6_BYTES];
        let name_bytes = sockaddr::encode(to, &mut name);
        let message = Outgoing {
            name: Some(&name[..name_bytes]),
            parts: &[IoSlice::new(bytes)],
            control: &control.as_bytes()[..control.length],
            flags: libc::MSG_DONTWAIT,
        };
        // The first call may only report the ICMP error that an earlier datagram met.
        let _ = (0..2).any(|_| raw::send(self.fd.as_raw_fd(), &message).is_ok());
    }

    /// Returns the sender, the local address and the length of the next datagram.
    pub fn receive(&self, room: &mut [u8]) -> Option<(SocketAddr, IpAddr, usize)> {
        let mut control = ControlMessage::default();
        let (from, received) = self.read(room, control.as_mut_bytes(), 0)?;
        let to = match self.is_dual_stack {
            true => sockaddr::from_octets(*control.data.first_chunk()?),
            false => IpAddr::from(*control.data[8..].first_chunk::<4>()?),
        };
        Some((from, to, received.bytes))
    }

    /// Returns where the next datagram that met an error was going, and whether it was refused.
    pub fn receive_error(&self) -> Option<(SocketAddr, bool)> {
        let mut control = [0u8; 256];
        let (destination, received) = self.read(&mut [], &mut control, libc::MSG_ERRQUEUE)?;
        let mut rest = &control[..received.control_bytes];
        while let Ok((message, _)) = ControlMessage::read_from_prefix(rest) {
            if let (libc::SOL_IP, libc::IP_RECVERR) | (libc::SOL_IPV6, libc::IPV6_RECVERR) =
                (message.level, message.kind)
            {
                return Some((
                    destination,
                    message.data.starts_with(libc::ECONNREFUSED.as_bytes()),
                ));
            }
            rest = rest.get(message.length.max(1).next_multiple_of(8)..)?;
        }
        Some((destination, false))
    }

    fn read(
        &self,
        room: &mut [u8],
        control: &mut [u8],
        flags: i32,
    ) -> Option<(SocketAddr, Received)> {
        let mut name = [0; sockaddr::V6_BYTES];
        let parts = &mut [IoSliceMut::new(room)];
        let mut incoming = Incoming { name: &mut name, parts, control, flags };
        let received = raw::receive(self.fd.as_raw_fd(), &mut incoming).ok()?;
        Some((sockaddr::unmapped(sockaddr::decode(&name)?), received))
    }
}

impl AsFd for DiscoverySocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

fn bind(port: u16, is_shared: bool) -> io::Result<PrivateFd> {
    let open = |family| {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        net::socket_with(family, SocketType::DGRAM, flags, None)
    };
    let (socket, wildcard): (_, IpAddr) = match open(AddressFamily::INET6) {
        Err(Errno::AFNOSUPPORT) => (open(AddressFamily::INET)?, Ipv4Addr::UNSPECIFIED.into()),
        socket => (socket?, Ipv6Addr::UNSPECIFIED.into()),
    };
    let socket = PrivateFd::new(socket, Fork::Close)?;
    if wildcard.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    sockopt::set_socket_reuseaddr(&socket, is_shared)?;
    sockopt::set_socket_recv_buffer_size(&socket, RECEIVE_BUFFER_BYTES)?;
    net::bind(&socket, &SocketAddr::new(wildcard, port))?;
    Ok(socket)
}
