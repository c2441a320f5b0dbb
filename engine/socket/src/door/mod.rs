//! The door: an abstract Unix listener through which other processes reach a socket's holders.
//!
//! A sender with no inbox writes datagrams into a connection, where they wait even if the holders are
//! stopped and outlive the sender. A holder moves them into the inbox, ends the connection, and
//! grants a trusted sender the inbox itself.

mod answer;
pub(super) mod approach;
mod letter;
mod sign;
pub(super) mod trust;
mod turn;

use std::io::Write;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};

use keelgram_proto::Kind;
use keelgram_shm::Flag;
use keelgram_sys::{Errno, Result, diag, fd, raw};
pub(super) use letter::{Letter, Purpose, receive_grant, send_grant};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
pub(super) use sign::{Sign, Signs};
pub(super) use turn::Answering;

use super::{Opt, Socket};

const RDS_PREFIX: &str = "keelgram/rds/";
const BACKLOG: i32 = 4096;
/// The door's `SO_RCVBUF` is a beacon for senders who lack the inbox: a listener has no use for that
/// option, and anyone can look it up. A value below this says that a hook has read the socket.
const HEARD_BELOW_BYTES: u32 = 8192;
/// Within this range, which Linux doubles, the beacon changes as the reader makes progress.
const PROGRESS_VALUES: std::ops::Range<u64> = 1200..4001;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum DoorName {
    /// The kernel socket's cookie.
    Udp(u64),
    /// The name is also the claim on the address, in every release.
    Rds(SocketAddr),
}

impl std::fmt::Display for DoorName {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Udp(cookie) => write!(out, "keelgram/udp/{cookie:x}"),
            Self::Rds(address) => write!(out, "{RDS_PREFIX}{address}"),
        }
    }
}

impl DoorName {
    pub(super) fn bind(self, fd: BorrowedFd<'_>) -> Result<()> {
        rustix::net::bind(fd, &self.address()?)
    }

    /// Returns the connection and the user who opened the door.
    pub(super) fn connect(self) -> Result<(OwnedFd, u32)> {
        let connection = fd::despite_limit(|| new_socket(SocketFlags::CLOEXEC))?;
        rustix::net::connect(&connection, &self.address()?)?;
        let user = raw::peer_user(connection.as_raw_fd())?;
        Ok((connection, user))
    }

    /// The door's beacon, if a hook has read the socket. Costs a walk over the host's Unix listeners.
    pub(super) fn beacon(self) -> Option<u32> {
        diag::unix_listener_buffer(&self.to_string()).filter(|&bytes| bytes < HEARD_BELOW_BYTES)
    }

    fn address(self) -> Result<SocketAddrUnix> {
        let mut name = std::io::Cursor::new([0; 100]);
        write!(name, "{self}").or(Err(Errno::NAMETOOLONG))?;
        SocketAddrUnix::new_abstract_name(&name.get_ref()[..name.position() as usize])
    }
}

/// The abstract name of a Unix socket.
pub(super) fn name_of(fd: BorrowedFd<'_>) -> Option<String> {
    let address = SocketAddrUnix::try_from(rustix::net::getsockname(fd).ok()?).ok()?;
    String::from_utf8(address.abstract_name()?.to_vec()).ok()
}

pub(super) fn rds_address_of(fd: BorrowedFd<'_>) -> Option<SocketAddr> {
    name_of(fd)?.strip_prefix(RDS_PREFIX)?.parse().ok()
}

pub(super) fn new_socket(flags: SocketFlags) -> Result<OwnedFd> {
    let flags = flags | SocketFlags::NONBLOCK;
    rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)
}

impl Socket {
    pub(super) fn door_name(&self) -> Option<DoorName> {
        match self.kind() {
            Kind::Udp => Some(DoorName::Udp(self.cookie)),
            Kind::Rds => self.inbox.names().local.map(DoorName::Rds),
        }
    }

    pub(super) fn post(&self, sign: Sign) {
        if self.door.is_some() {
            let _ = self.signs.post(sign, DoorName::Udp(self.cookie));
        }
    }

    /// Starts to take routed datagrams.
    pub(super) fn open_door(&self, door: BorrowedFd<'_>) -> Result<()> {
        rustix::net::listen(door, BACKLOG)?;
        self.inbox.set_option(Opt::Open, true);
        Ok(())
    }

    /// Notes that a hook has read the socket, or that it may now be with a program that none sees.
    #[cold]
    pub(super) fn set_heard(&self, is_heard: bool) {
        self.inbox.set_heard(is_heard);
        self.update_beacon();
    }

    fn update_beacon(&self) {
        if let Some(door) = self.own_door_fd() {
            let (first, end) = (PROGRESS_VALUES.start, PROGRESS_VALUES.end);
            let progress = (first + self.inbox.queue().position() % (end - first)) as u32;
            let bytes = if self.inbox.has(Flag::Heard) { progress } else { HEARD_BELOW_BYTES };
            let _ = raw::set_option(door, libc::SOL_SOCKET, libc::SO_RCVBUF, &bytes);
        }
    }

    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.inbox.is(Opt::Open) && !self.inbox.has(Flag::KernelOnly)
    }

    /// The door, if it is not the program's descriptor.
    pub fn own_door_fd(&self) -> Option<RawFd> {
        self.door.as_ref().map(AsRawFd::as_raw_fd)
    }

    pub fn has_callers(&self, fd: RawFd) -> bool {
        self.door_fd(fd).is_some_and(|door| raw::events_now(door, libc::POLLIN) != 0)
    }

    /// What turns readable when someone is at the door. `fd` is the program's descriptor.
    #[inline]
    pub fn door_fd(&self, fd: RawFd) -> Option<RawFd> {
        self.is_open().then(|| self.door.as_ref().map_or(fd, |door| door.as_raw_fd()))
    }
}
