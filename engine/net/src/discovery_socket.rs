//! A UDP socket for both IP families that knows the local address of each datagram.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use keelgram_ops::settings;
use keelgram_sys::cmsg::{ControlWriter, control_messages};
use keelgram_sys::fd::{Fork, PrivateFd};
use keelgram_sys::raw::{self, Incoming, Outgoing, Received};
use keelgram_sys::{Errno, sockaddr};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use zerocopy::IntoBytes;

use crate::link::ports;

/// Room for the burst of queries when a cluster starts.
const RECEIVE_BUFFER_BYTES: usize = 2 << 20;
const CONTROL_BYTES: usize = 256;

pub struct DiscoverySocket {
    fd: PrivateFd,
    /// False on a kernel without IPv6.
    is_dual_stack: bool,
}

impl DiscoverySocket {
    /// The well-known port. Its newest binder gets the queries, and the one before resumes after.
    pub fn shared() -> io::Result<Self> {
        Self::new(bind(settings::get().discovery_port, true)?)
    }

    /// Where senders to groups announce themselves. Every binder gets each announcement.
    pub fn for_groups() -> io::Result<Self> {
        let socket = Self::new(bind(settings::get().group_port(), true)?)?;
        // It hears the groups that the program's sockets join. An IPv6 socket starts with this off.
        socket.enable(libc::SOL_IP, libc::IP_MULTICAST_ALL)?;
        Ok(socket)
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

    pub fn cookie(&self) -> io::Result<u64> {
        Ok(raw::cookie(self.fd.as_raw_fd())?)
    }

    /// A failure is left to look like loss, which discovery must survive anyway.
    pub fn send(&self, from: IpAddr, to: SocketAddr, bytes: &[u8]) {
        self.send_on(0, from, to, bytes);
    }

    /// The same by one interface, unless that is 0.
    pub fn send_on(&self, interface: u32, from: IpAddr, to: SocketAddr, bytes: &[u8]) {
        let (mut control, mut written) = ([0; CONTROL_BYTES], Received::default());
        let [from, to] = [SocketAddr::new(from, 0), to]
            .map(|end| if self.is_dual_stack { sockaddr::mapped(end) } else { end });
        ControlWriter { room: &mut control, received: &mut written }
            .put_source(from.ip(), interface);
        let mut name = [0; sockaddr::V6_BYTES];
        let name_bytes = sockaddr::encode(to, &mut name);
        let message = Outgoing {
            name: Some(&name[..name_bytes]),
            parts: &[IoSlice::new(bytes)],
            control: &control[..written.control_bytes],
            flags: libc::MSG_DONTWAIT,
        };
        // The first call may only report the ICMP error that an earlier datagram met.
        let _ = (0..2).any(|_| raw::send(self.fd.as_raw_fd(), &message).is_ok());
    }

    /// Returns the sender, the local address and the length of the next datagram.
    pub fn receive(&self, room: &mut [u8]) -> Option<(SocketAddr, IpAddr, usize)> {
        self.receive_on(room).map(|(_, from, to, length)| (from, to, length))
    }

    /// The same, after the interface by which it came.
    pub fn receive_on(&self, room: &mut [u8]) -> Option<(u32, SocketAddr, IpAddr, usize)> {
        let mut control = [0; CONTROL_BYTES];
        let (from, received) = self.read(room, &mut control, 0)?;
        let (_, _, info) = control_messages(&control[..received.control_bytes]).next()??;
        let (to, interface) = match self.is_dual_stack {
            true => (sockaddr::from_octets(*info.first_chunk()?), info.last_chunk()?),
            false => (IpAddr::from(*info.last_chunk::<4>()?), info.first_chunk()?),
        };
        Some((u32::from_ne_bytes(*interface), from, to, received.bytes))
    }

    /// Returns where the next datagram that met an error was going, and whether it was refused.
    pub fn receive_error(&self) -> Option<(SocketAddr, bool)> {
        let mut control = [0; CONTROL_BYTES];
        let (destination, received) = self.read(&mut [], &mut control, libc::MSG_ERRQUEUE)?;
        let mut messages = control_messages(&control[..received.control_bytes]).flatten();
        let is_refused = messages.any(|(level, kind, error)| {
            matches!(
                (level, kind),
                (libc::SOL_IP, libc::IP_RECVERR) | (libc::SOL_IPV6, libc::IPV6_RECVERR)
            ) && error.starts_with(libc::ECONNREFUSED.as_bytes())
        });
        Some((destination, is_refused))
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
