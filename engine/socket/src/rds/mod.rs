//! `AF_RDS` sockets: creating and naming.
//!
//! The program's descriptor is a Unix socket that is also the door. Its abstract name claims the
//! address, which gives a port table for the whole network namespace that the kernel frees with the
//! last holder. The descriptor never blocks; the flag that the program sees is kept in the inbox.

pub(crate) mod congestion;
mod info;
pub(crate) mod options;
mod records;
pub(crate) mod send;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, IntoRawFd, RawFd};
use std::sync::Arc;

pub use info::Table;
use keelgram_ops::settings;
use keelgram_proto::Kind;
use keelgram_shm::{Inbox, Names};
use keelgram_sys::fd::borrow;
use keelgram_sys::{Errno, Result, raw, route, sockaddr};
pub use options::{RdsOptions, SOL_RDS};
use rustix::net::SocketFlags;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::door::DoorName;
use crate::options::Changes;
use crate::rds::congestion::Congestion;
use crate::{Runtime, Socket, door};

pub(crate) const TCP: u32 = 2;
pub(crate) const LOOPBACK: u32 = 3;
/// Kept in `SO_RCVLOWAT`, which a listener ignores, so that a new holder knows the socket.
const MARK: i32 = 0x4b47_5244;
const RESERVED_PORT: u16 = 1;

/// Whether `fd` is an RDS socket of this library's.
pub fn is_rds(fd: RawFd) -> bool {
    raw::get_option(fd, libc::SOL_SOCKET, libc::SO_RCVLOWAT) == Ok(MARK)
}

/// The address is this host's, on an interface that is up. It need not be a rail: a cluster's virtual
/// address is reached over the rails of its host.
fn can_carry(address: IpAddr, scope: u32) -> bool {
    route::local_interface(address, scope).and_then(route::interface).is_some_and(|it| it.is_up)
}

/// Whether `SIOCGIFCONF` lists an address: it is loopback, or on a rail that is up.
pub fn is_listed(label: &[u8], address: IpAddr) -> bool {
    // An alias is labelled `eth0:1`.
    let name = label.split(|byte| matches!(byte, 0 | b':')).next().unwrap_or_default();
    let is_rail = settings::get().rail_rank(&String::from_utf8_lossy(name), address).is_some();
    (is_rail || address.is_loopback()) && can_carry(address, 0)
}

/// What only an `AF_RDS` socket can do.
#[derive(Clone, Copy)]
pub struct Rds<'a> {
    socket: &'a Arc<Socket>,
    inbox: &'a Inbox,
    state: &'a Congestion,
}

impl<'a> Rds<'a> {
    #[inline(always)]
    pub(crate) fn new(socket: &'a Arc<Socket>, state: &'a Congestion) -> Self {
        Self { socket, inbox: socket.inbox(), state }
    }

    /// Returns the socket and the program's descriptor.
    pub fn create(
        runtime: &'static Runtime,
        is_nonblocking: bool,
        closes_on_exec: bool,
    ) -> Result<(Arc<Socket>, RawFd)> {
        let fd = door::new_socket(if closes_on_exec {
            SocketFlags::CLOEXEC
        } else {
            SocketFlags::empty()
        })?;
        raw::set_option(fd.as_raw_fd(), libc::SOL_SOCKET, libc::SO_RCVLOWAT, &MARK)?;
        let socket = Self::attach(runtime, fd.as_raw_fd())?;
        socket.options().set_nonblocking(is_nonblocking);
        Ok((socket, fd.into_raw_fd()))
    }

    /// Gives an inbox to a descriptor that is new, or whose earlier holders have all gone.
    pub(crate) fn attach(runtime: &'static Runtime, fd: RawFd) -> Result<Arc<Socket>> {
        let (cookie, stat) = (raw::cookie(fd)?, rustix::fs::fstat(borrow(fd))?);
        let handle = runtime.pool().take(Kind::Rds)?;
        let inbox = handle.inbox();
        inbox.set_identity(cookie, stat.st_ino);
        inbox.state().set_owner(stat.st_uid);
        let socket = Socket::new(runtime, fd, handle, None);
        let options = [
            libc::SO_RCVBUF,
            libc::SO_SNDBUF,
            libc::SO_RCVTIMEO,
            libc::SO_SNDTIMEO,
            libc::SO_TIMESTAMP,
        ];
        let changes = options.map(|name| Changes::by_option(libc::SOL_SOCKET, name));
        socket.options().refresh(fd, changes.into_iter().collect());
        if let Some((rds, address)) = socket.rds().zip(door::rds_address_of(borrow(fd))) {
            rds.take_name(fd, address)?;
        }
        Ok(socket)
    }

    pub fn bind(self, fd: RawFd, name: &[u8]) -> Result<()> {
        let mut address = decode(name).filter(|address| is_usable(*address)).ok_or(Errno::INVAL)?;
        if address.port() == RESERVED_PORT || self.socket.names().local.is_some() {
            return Err(Errno::INVAL);
        }
        if !can_carry(address.ip(), sockaddr::scope(address)) {
            let was_chosen = self.inbox.state().transport().is_some();
            return Err(if was_chosen { Errno::NOPROTOOPT } else { Errno::ADDRNOTAVAIL });
        }
        let claim = |address| DoorName::Rds(address).bind(borrow(fd));
        if address.port() != 0 {
            claim(address)?;
            return self.take_name(fd, address);
        }
        let mut random = [0; 2];
        getrandom(&mut random, GetRandomFlags::empty())?;
        let ports = (0..=u16::MAX).map(|step| u16::from_ne_bytes(random).wrapping_add(step));
        for port in ports.filter(|&port| port > RESERVED_PORT) {
            address.set_port(port);
            match claim(address) {
                Err(Errno::ADDRINUSE) => {}
                claimed => return claimed.and_then(|()| self.take_name(fd, address)),
            }
        }
        Err(Errno::ADDRINUSE)
    }

    fn take_name(self, fd: RawFd, address: SocketAddr) -> Result<()> {
        if self.inbox.state().transport().is_none() {
            let transport = if address.ip().is_loopback() { LOOPBACK } else { TCP };
            self.inbox.state().set_transport(Some(transport));
        }
        self.socket.options().update_quota();
        self.inbox.set_names(Names { local: Some(address), ..self.socket.names() });
        self.socket.door().open(borrow(fd))?;
        self.socket.runtime().registry().insert(self.socket);
        self.socket.runtime().note_binding();
        self.socket.service().serve();
        // Sleepers must start to watch the door.
        self.socket.waiter().wake();
        Ok(())
    }

    pub fn connect(self, name: &[u8]) -> Result<()> {
        let peer = match sockaddr::family(name) {
            None | Some(libc::AF_INET | libc::AF_INET6) => decode(name).ok_or(Errno::INVAL)?,
            Some(_) => return Err(Errno::AFNOSUPPORT),
        };
        if peer.ip() == Ipv4Addr::UNSPECIFIED {
            return Err(Errno::DESTADDRREQ);
        }
        if !is_usable(peer) {
            return Err(Errno::INVAL);
        }
        self.inbox.set_names(Names { peer: Some(peer), ..self.socket.names() });
        Ok(())
    }

    pub fn peer(self) -> Option<SocketAddr> {
        self.inbox.names().peer
    }

    /// The flag that the program sees. The descriptor itself never blocks.
    pub fn is_nonblocking(self) -> bool {
        self.socket.is_nonblocking()
    }

    /// `getsockname`: writes what fits and returns the whole length.
    pub fn name(self, room: &mut [u8]) -> usize {
        let names = self.socket.names();
        let wildcard = names.peer.map(|peer| match peer {
            SocketAddr::V4(_) => SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0),
            SocketAddr::V6(_) => SocketAddr::new(IpAddr::V6(Ipv6Addr::UNSPECIFIED), 0),
        });
        match names.local.or(wildcard) {
            Some(name) => sockaddr::encode(name, room),
            None => {
                room.iter_mut().take(sockaddr::V4_BYTES).for_each(|byte| *byte = 0);
                sockaddr::V4_BYTES
            }
        }
    }

    pub fn options(self) -> RdsOptions<'a> {
        RdsOptions::new(self.socket)
    }

    #[inline(always)]
    pub(crate) fn congestion(self) -> &'a Congestion {
        self.state
    }
}

/// RDS insists on a whole `sockaddr_in6`.
fn decode(name: &[u8]) -> Option<SocketAddr> {
    let address =
        sockaddr::decode(name).filter(|it| it.is_ipv4() || name.len() >= sockaddr::V6_BYTES)?;
    (name.len() <= size_of::<libc::sockaddr_storage>()).then(|| sockaddr::unmapped(address))
}

fn is_usable(address: SocketAddr) -> bool {
    let lacks_scope = matches!(address, SocketAddr::V6(it) if it.ip().is_unicast_link_local() && it.scope_id() == 0);
    sockaddr::is_unicast(address.ip()) && !lacks_scope
}
