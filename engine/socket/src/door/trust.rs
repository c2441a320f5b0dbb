//! Another user's datagrams are taken only from a source that Linux would let that user have.

use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use keelgram_proto::Kind;
use keelgram_shm::{Inbox, Record};
use keelgram_sys::fd::{Fork, PrivateFd};
use keelgram_sys::{Errno, Result, diag, memory, process, procfs, route, sockaddr, users};

use crate::door::DoorName;
use crate::{Runtime, Socket};

const ROOT: u32 = 0;
const WARRANT_BYTES: usize = 1 << 20;

/// A sealed file, owned by root, that says which of root's sockets a user now holds: a title line
/// that names the user, then one door a line.
pub(crate) type Warrant = Arc<PrivateFd>;

fn title(user: u32) -> String {
    format!("keelgram warrant 1 for {user}")
}

/// Call as root, just before becoming `user`.
pub(crate) fn issue_warrant(runtime: &Runtime, user: u32) {
    let doors: Vec<_> =
        runtime.registry().all().iter().filter_map(|socket| socket.door().name()).collect();
    if doors.is_empty() {
        return;
    }
    let text = doors.iter().fold(title(user), |text, door| format!("{text}\n{door}"));
    let file = memory::create_sealed(c"keelgram-warrant", &[IoSlice::new(text.as_bytes())]);
    let file = file.and_then(|file| PrivateFd::duplicate(file.as_fd(), Fork::Keep));
    *runtime.warrant() = file.ok().map(Arc::new);
}

fn is_warranted(warrant: Option<BorrowedFd<'_>>, user: u32, door: DoorName) -> bool {
    let Some((ROOT, text)) = warrant.and_then(|file| memory::read_sealed(file, WARRANT_BYTES))
    else {
        return false;
    };
    let mut lines = text.split(|&byte| byte == b'\n');
    let door = door.to_string();
    lines.next() == Some(title(user).as_bytes()) && lines.any(|line| line == door.as_bytes())
}

/// Whether a door that `user` opened may stand for a socket that `owner` created.
pub(crate) fn may_keep_door(user: u32, owner: u32) -> bool {
    users::are_same(user, owner) || user == ROOT && users::is_one_user(ROOT)
}

fn first_unprivileged_port() -> u16 {
    const LINUX_DEFAULT: u16 = 1024;
    let port = procfs::number("/proc/sys/net/ipv4/ip_unprivileged_port_start");
    port.unwrap_or(LINUX_DEFAULT).max(1)
}

/// The sender cannot show that the source is its own.
pub(crate) struct Unprovable;

/// What one socket asks of other users, and must show to them.
#[derive(Clone, Copy)]
pub(crate) struct Trust<'a> {
    socket: &'a Arc<Socket>,
    inbox: &'a Inbox,
}

impl<'a> Trust<'a> {
    #[inline(always)]
    pub(crate) fn new(socket: &'a Arc<Socket>) -> Self {
        Self { socket, inbox: socket.inbox() }
    }

    /// Whether `user` may write into the inbox, and so also read it.
    pub(crate) fn trusts(self, user: u32) -> bool {
        may_keep_door(user, self.inbox.state().owner()) || users::are_same(user, process::user())
    }

    /// What this socket must show at a door of `receiver`'s.
    pub(crate) fn proof_for(self, receiver: u32) -> Result<Option<Arc<PrivateFd>>, Unprovable> {
        let user = process::user();
        if user == self.inbox.state().owner() || user == ROOT {
            return Ok(None);
        }
        let covers = |file: &Arc<PrivateFd>| {
            self.socket
                .door()
                .name()
                .is_some_and(|door| is_warranted(Some(file.as_fd()), user, door))
        };
        let warrant = self.socket.runtime().warrant().clone().filter(covers);
        // An RDS door belongs to whoever bound it, and RDS has no other way to go.
        let needs_none = user == receiver || self.socket.kind() == Kind::Rds;
        if warrant.is_some() || needs_none { Ok(warrant) } else { Err(Unprovable) }
    }

    /// Checks a record from a user who is not trusted, and returns the interface it arrived on.
    pub(crate) fn vet(
        self,
        record: &Record,
        user: u32,
        proof: Option<BorrowedFd<'_>>,
    ) -> Option<u32> {
        let (source, destination) = (record.source(), record.destination());
        let names = self.inbox.names();
        let local = names.local?;
        let is_for_us = destination.port() == local.port()
            && (destination.ip() == local.ip() || local.ip().is_unspecified())
            && source.is_ipv4() == destination.is_ipv4()
            && (source.is_ipv4() && !self.inbox.state().is_v6_only()
                || source.is_ipv6() && local.is_ipv6())
            && (self.socket.kind() == Kind::Rds || names.peer.is_none_or(|peer| peer == source));
        let interface_of = |end: std::net::SocketAddr| {
            route::local_interface(end.ip(), sockaddr::scope(end))
                .filter(|_| sockaddr::is_unicast(end.ip()))
        };
        let (source_interface, interface) = (interface_of(source)?, interface_of(destination)?);
        let is_holder = |owner, door| owner == user || is_warranted(proof, user, door);
        let is_theirs = match self.socket.kind() {
            Kind::Udp => {
                // Only a socket that is connected elsewhere, or closed, needs the slower question.
                let holders = match diag::udp_receiver(destination, source, source_interface) {
                    Ok(Some(found)) => vec![found],
                    _ => diag::udp_holders(source).ok()?,
                };
                holders.iter().any(|found| is_holder(found.user, DoorName::Udp(found.cookie)))
                    || holders.is_empty() && source.port() >= first_unprivileged_port()
            }
            Kind::Rds => match DoorName::Rds(source).connect() {
                Ok((_, owner)) => is_holder(owner, DoorName::Rds(source)),
                Err(error) => error == Errno::CONNREFUSED && source.port() > 1,
            },
        };
        (is_for_us && is_theirs).then_some(interface)
    }
}
