//! Another user's datagrams are taken only from a source that Linux would let that user have.

use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::DoorName;
use crate::envelope::Kind;
use crate::inbox::Record;
use crate::socket::{Opt, Socket, registry};
use crate::sys::fd::{Fork, PrivateFd};
use crate::sys::lock::Lock;
use crate::sys::{Errno, diag, memory, process, route, sockaddr};

const ROOT: u32 = 0;
const FIRST_UNPRIVILEGED_PORT: u16 = 1024;
const WARRANT_BYTES: usize = 1 << 20;

/// A sealed file, owned by root, that says which of root's sockets a user now holds: a title line
/// that names the user, then one door a line.
pub(in crate::socket) static WARRANT: Lock<Option<Arc<PrivateFd>>> = Lock::new(None);

fn title(user: u32) -> String {
    format!("keelgram warrant 1 for {user}")
}

/// Call as root, just before becoming `user`.
pub(in crate::socket) fn issue_warrant(user: u32) {
    let doors: Vec<_> = registry::all().iter().filter_map(|socket| socket.door_name()).collect();
    if doors.is_empty() {
        return;
    }
    let text = doors.iter().fold(title(user), |text, door| format!("{text}\n{door}"));
    let file = memory::create_sealed(c"keelgram-warrant", &[IoSlice::new(text.as_bytes())]);
    let file = file.and_then(|file| PrivateFd::duplicate(file.as_fd(), Fork::Keep));
    *WARRANT.lock() = file.ok().map(Arc::new);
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
pub(in crate::socket) fn may_keep_door(user: u32, owner: u32) -> bool {
    user == owner || user == ROOT
}

/// The sender cannot show that the source is its own.
pub(super) struct Unprovable;

impl Socket {
    /// Whether `user` may write into the inbox, and so also read it.
    pub(super) fn trusts(&self, user: u32) -> bool {
        may_keep_door(user, self.inbox.option(Opt::Owner) as u32) || user == process::user()
    }

    /// What this socket must show at a door of `receiver`'s.
    pub(super) fn proof_for(&self, receiver: u32) -> Result<Option<Arc<PrivateFd>>, Unprovable> {
        let user = process::user();
        if may_keep_door(user, self.inbox.option(Opt::Owner) as u32) {
            return Ok(None);
        }
        let covers = |file: &Arc<PrivateFd>| {
            self.door_name().is_some_and(|door| is_warranted(Some(file.as_fd()), user, door))
        };
        let warrant = WARRANT.lock().clone().filter(covers);
        // An RDS door belongs to whoever bound it, and RDS has no other way to go.
        let needs_none = user == receiver || self.kind() == Kind::Rds;
        if warrant.is_some() || needs_none { Ok(warrant) } else { Err(Unprovable) }
    }

    /// Checks a record from a user who is not trusted, and returns the interface it arrived on.
    pub(super) fn vet(
        &self,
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
            && (source.is_ipv4() && !self.inbox.is(Opt::V6Only)
                || source.is_ipv6() && local.is_ipv6())
            && (self.kind() == Kind::Rds || names.peer.is_none_or(|peer| peer == source));
        let interface_of = |end: std::net::SocketAddr| {
            route::local_interface(end.ip(), sockaddr::scope(end))
                .filter(|_| sockaddr::is_unicast(end.ip()))
        };
        let (source_interface, interface) = (interface_of(source)?, interface_of(destination)?);
        let (holder, is_free_for_anyone) = match self.kind() {
            Kind::Udp => {
                let found = diag::udp_receiver(destination, source, source_interface).ok()?;
                let holder = found.map(|found| (found.user, DoorName::Udp(found.cookie)));
                (holder, source.port() >= FIRST_UNPRIVILEGED_PORT)
            }
            Kind::Rds => match DoorName::Rds(source).connect() {
                Ok((_, owner)) => (Some((owner, DoorName::Rds(source))), false),
                Err(error) => (None, error == Errno::CONNREFUSED && source.port() > 1),
            },
        };
        let is_theirs = holder.map_or(is_free_for_anyone, |(owner, door)| {
            owner == user || is_warranted(proof, user, door)
        });
        (is_for_us && is_theirs).then_some(interface)
    }
}
