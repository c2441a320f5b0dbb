//! The door: an abstract Unix listener through which other processes reach a socket's holders.
//!
//! A sender with no inbox writes datagrams into a connection, where they wait even if the holders are
//! stopped and outlive the sender. A holder moves them into the inbox, ends the connection, and
//! grants a trusted sender the inbox itself.

pub(crate) mod client;
pub(crate) mod message;
pub(crate) mod ring;
pub(crate) mod server;
pub(crate) mod sign;
pub(crate) mod trust;

use std::io::Write;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;

use keelgram_proto::Kind;
use keelgram_shm::{Flags, Inbox};
use keelgram_sys::fd::PrivateFd;
use keelgram_sys::{Errno, Result, diag, fd, raw, slow};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::Socket;
use crate::door::sign::{Sign, Signs};

const RDS_PREFIX: &str = "keelgram/rds/";
const BACKLOG: i32 = 4096;
/// A sender that lacks the inbox must still learn whether any hook reads the socket. So the holder
/// keeps a number, the *beacon*, in the door's `SO_RCVBUF`, which a listener does not use and which
/// anyone can read through `sock_diag`. A beacon below this means that a hook has read the socket.
const SEEN_BELOW_BYTES: u32 = 8192;
/// Within this range, which Linux doubles, the beacon changes as the reader makes progress.
const PROGRESS_VALUES: std::ops::Range<u64> = 1200..4001;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum DoorName {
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
    pub(crate) fn bind(self, fd: BorrowedFd<'_>) -> Result<()> {
        rustix::net::bind(fd, &self.address()?)
    }

    /// Returns the connection and the user who opened the door.
    pub(crate) fn connect(self) -> Result<(OwnedFd, u32)> {
        slow::call();
        let connection = new_caller()?;
        rustix::net::connect(&connection, &self.address()?)?;
        let user = raw::peer_user(connection.as_raw_fd())?;
        Ok((connection, user))
    }

    /// Makes the door readable. One that refuses is readable already, or gone.
    pub(crate) fn knock(self, caller: OwnedFd) {
        let _ = self.address().and_then(|address| rustix::net::connect(caller, &address));
    }

    /// The door's beacon, if a hook has read the socket. Costs a walk over the host's Unix listeners.
    pub(crate) fn beacon(self) -> Option<u32> {
        diag::unix_listener_buffer(&self.to_string()).filter(|&bytes| bytes < SEEN_BELOW_BYTES)
    }

    fn address(self) -> Result<SocketAddrUnix> {
        let mut name = std::io::Cursor::new([0; 100]);
        write!(name, "{self}").or(Err(Errno::NAMETOOLONG))?;
        SocketAddrUnix::new_abstract_name(&name.get_ref()[..name.position() as usize])
    }
}

/// The abstract name of a Unix socket.
pub(crate) fn name_of(fd: BorrowedFd<'_>) -> Option<String> {
    let address = SocketAddrUnix::try_from(rustix::net::getsockname(fd).ok()?).ok()?;
    String::from_utf8(address.abstract_name()?.to_vec()).ok()
}

pub(crate) fn rds_address_of(fd: BorrowedFd<'_>) -> Option<SocketAddr> {
    name_of(fd)?.strip_prefix(RDS_PREFIX)?.parse().ok()
}

fn new_caller() -> Result<OwnedFd> {
    fd::despite_limit(|| new_socket(SocketFlags::CLOEXEC))
}

pub(crate) fn new_socket(flags: SocketFlags) -> Result<OwnedFd> {
    let flags = flags | SocketFlags::NONBLOCK;
    rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)
}

pub(crate) struct DoorState {
    /// `None` for `AF_RDS`, where the program's descriptor is the door, and for a UDP socket that
    /// sends over links but receives from the kernel.
    fd: Option<PrivateFd>,
    signs: Signs,
}

impl DoorState {
    pub fn new(fd: Option<PrivateFd>) -> Self {
        Self { fd, signs: Signs::default() }
    }
}

/// A socket's own door.
#[derive(Clone, Copy)]
pub(crate) struct Door<'a> {
    socket: &'a Arc<Socket>,
    inbox: &'a Inbox,
    state: &'a DoorState,
}

impl<'a> Door<'a> {
    #[inline(always)]
    pub(crate) fn new(socket: &'a Arc<Socket>, state: &'a DoorState) -> Self {
        Self { socket, inbox: socket.inbox(), state }
    }

    pub(crate) fn name(self) -> Option<DoorName> {
        match self.socket.kind() {
            Kind::Udp => Some(DoorName::Udp(self.socket.cookie())),
            Kind::Rds => self.inbox.names().local.map(DoorName::Rds),
        }
    }

    pub(crate) fn post(self, sign: Sign) {
        if self.state.fd.is_some() {
            let _ = self.state.signs.post(sign, DoorName::Udp(self.socket.cookie()));
        }
    }

    /// Starts to take routed datagrams.
    pub(crate) fn open(self, door: BorrowedFd<'_>) -> Result<()> {
        rustix::net::listen(door, BACKLOG)?;
        self.inbox.state().set_listening(true);
        Ok(())
    }

    /// Notes that a hook has read the socket, or that it may now be with a program that none sees.
    #[cold]
    pub(crate) fn set_reader_seen(self, is_seen: bool) {
        self.inbox.set_reader_seen(is_seen);
        self.update_beacon();
    }

    pub(crate) fn update_beacon(self) {
        if let Some(door) = self.own_fd() {
            let (first, end) = (PROGRESS_VALUES.start, PROGRESS_VALUES.end);
            let progress = (first + self.inbox.queue().position() % (end - first)) as u32;
            let bytes =
                if self.inbox.has(Flags::READER_SEEN) { progress } else { SEEN_BELOW_BYTES };
            let _ = raw::set_option(door, libc::SOL_SOCKET, libc::SO_RCVBUF, &bytes);
        }
    }

    #[inline]
    pub(crate) fn is_open(self) -> bool {
        self.inbox.state().is_listening() && !self.inbox.has(Flags::KERNEL_ONLY)
    }

    /// The door, if it is not the program's descriptor.
    pub(crate) fn own(self) -> Option<BorrowedFd<'a>> {
        self.state.fd.as_ref().map(AsFd::as_fd)
    }

    pub(crate) fn own_fd(self) -> Option<RawFd> {
        self.state.fd.as_ref().map(AsRawFd::as_raw_fd)
    }

    pub(crate) fn has_callers(self, fd: RawFd) -> bool {
        self.fd(fd).is_some_and(|door| raw::events_now(door, libc::POLLIN) != 0)
    }

    /// What turns readable when someone is at the door. `fd` is the program's descriptor.
    #[inline]
    pub(crate) fn fd(self, fd: RawFd) -> Option<RawFd> {
        self.is_open().then(|| self.state.fd.as_ref().map_or(fd, |door| door.as_raw_fd()))
    }
}
