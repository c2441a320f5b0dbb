//! UDP sockets. The program's descriptor stays a real kernel socket, which decides every question of
//! naming and carries whatever is not routed.

pub(super) mod absorber;
mod ancillary;
mod askers;
mod cork;
mod errors;
pub(super) mod group;
pub mod headroom;
mod kernel;
mod queries;
mod redelivery;
mod send;
pub(super) mod unseen;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub(super) use ancillary::{add_routed_drops, write_reports};
pub(super) use askers::Askers;
pub(super) use cork::Corked;
use keelgram_ops::settings;
use keelgram_proto::Kind;
use keelgram_shm::Flag;
use keelgram_sys::fd::{self, Fork, Need, PrivateFd, borrow};
use keelgram_sys::{Errno, Result, diag, netlink, raw, route, sockaddr, users};
pub(super) use kernel::receive_with_source;
pub(super) use redelivery::segments;
use rustix::fs::OFlags;
use rustix::net::{Shutdown, SocketFlags};
pub use send::Sent;
pub(super) use send::is_segmented;
pub use unseen::note_opaque_ring;

use super::door::{self, DoorName, Sign};
pub use super::options::Changes;
pub use super::routes::note_binding;
use super::spare::Housing;
use super::{Names, Opt, Socket, routes};

const DEFAULT_TTL: u8 = 64;

/// When a newly routed socket starts to receive over links.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Receives {
    /// After `start_receiving`.
    Later,
    /// Other processes hold the socket without knowing that it is routed.
    Never,
}

/// Whether `fd` is a UDP socket.
pub fn is_udp(fd: RawFd) -> bool {
    let option = |name| raw::get_option::<i32>(fd, libc::SOL_SOCKET, name);
    option(libc::SO_PROTOCOL) == Ok(libc::IPPROTO_UDP)
        && option(libc::SO_TYPE) == Ok(libc::SOCK_DGRAM)
        && matches!(option(libc::SO_DOMAIN), Ok(libc::AF_INET | libc::AF_INET6))
}

/// The socket's own address, as the kernel shows it.
pub fn local_name(fd: RawFd) -> Option<SocketAddr> {
    rustix::net::getsockname(borrow(fd)).ok()?.try_into().ok()
}

pub fn peer_name(fd: RawFd) -> Option<SocketAddr> {
    rustix::net::getpeername(borrow(fd)).ok()??.try_into().ok()
}

/// Gives the socket the port that its first send would, unless it has one, and returns the port.
pub fn autobind(fd: RawFd) -> Option<u16> {
    let local = local_name(fd)?;
    if local.port() == 0 {
        // This fails if another thread got there first.
        let _ = rustix::net::bind(borrow(fd), &local);
        return local_name(fd).map(|name| name.port());
    }
    Some(local.port())
}

impl Socket {
    /// Starts to route a kernel UDP socket.
    pub fn attach_udp(
        fd: RawFd,
        cookie: u64,
        changes: Changes,
        receives: Receives,
    ) -> Result<Arc<Self>> {
        if !fd::can_spare(Need::Socket) {
            return Err(Errno::MFILE);
        }
        check_namespace(fd)?;
        users::survey_once();
        let stat = rustix::fs::fstat(borrow(fd))?;
        let housing = Housing::new(Kind::Udp)?;
        let inbox = &housing.inbox;
        inbox.set_identity(cookie, stat.st_ino);
        inbox.set_option(Opt::Owner, stat.st_uid);
        inbox.set_option(Opt::Ttl, DEFAULT_TTL);
        inbox.set_option(Opt::Hops, DEFAULT_TTL);
        let status = rustix::fs::fcntl_getfl(borrow(fd))?;
        inbox.set_option(Opt::Nonblocking, status.contains(OFlags::NONBLOCK));
        inbox.set_option(Opt::Async, status.contains(OFlags::ASYNC));
        inbox.set_option(Opt::Served, status.contains(OFlags::ASYNC));
        let local = local_name(fd);
        inbox.set_option(Opt::IsV6, local.is_some_and(|name| name.is_ipv6()));
        let door = match receives {
            Receives::Never => None,
            Receives::Later => Some(make_door(cookie)?),
        };
        let socket = Self::assemble(fd, cookie, housing, door);
        socket.refresh_options(fd, changes);
        socket.take_names(fd, local);
        unseen::leave_if_expected(&socket);
        Ok(socket)
    }

    pub fn start_receiving(&self) {
        if let Some(door) = self.door.as_ref().filter(|_| !self.inbox.has(Flag::KernelOnly)) {
            let _ = self.open_door(door.as_fd());
            if self.inbox.bell().is_armed() {
                // Sleepers must start to watch the door.
                self.wake();
            }
            routes::note_binding();
        }
    }

    /// Call after anything that may have bound, connected or disconnected the kernel socket.
    pub fn refresh_names(&self, fd: RawFd) {
        self.take_names(fd, local_name(fd));
    }

    fn take_names(&self, fd: RawFd, local: Option<SocketAddr>) {
        let local = local.map(sockaddr::unmapped);
        let is_bound = local.is_some_and(|name| name.port() != 0);
        let peer = is_bound.then(|| peer_name(fd)).flatten().map(sockaddr::unmapped);
        if local.is_some_and(|name| name.is_ipv6()) {
            // Binding to an IPv6 address sets it.
            let v6_only = raw::get_option::<u32>(fd, libc::SOL_IPV6, libc::IPV6_V6ONLY);
            self.inbox.set_option(Opt::V6Only, v6_only.unwrap_or(0));
        }
        let never_waits = |name: SocketAddr| settings::get().no_wait_ports.contains(name.port());
        if local.is_some_and(never_waits) {
            self.inbox.set(Flag::NoWait, true);
        }
        self.inbox.set_names(Names { local, peer });
        routes::note_binding();
    }

    /// Call after the program itself has bound the socket.
    pub fn note_bind(self: &Arc<Self>, fd: RawFd) {
        self.refresh_names(fd);
        if self.inbox.is(Opt::Steered) {
            group::steer(self);
        }
        group::review(self);
        if let Some(name) = self.names().local.filter(|&name| is_listed(name)) {
            // Only for the warning that it logs if the kernel lacks the module.
            let _ = diag::udp_receiver(name, name, 0);
            self.serve();
            self.look_later();
        }
    }

    pub(super) fn follow_udp_options(self: &Arc<Self>, fd: RawFd, changes: Changes) {
        if changes.has(Changes::KERNEL_RECEIVES) {
            self.answer_door();
            self.leave_to_kernel();
        }
        if changes.has(Changes::STEERED) {
            group::steer(self);
        }
        if changes.has(Changes::UNSEEN_READER) {
            unseen::leave(self);
        }
        if self.inbox.has(Flag::Coalesce) {
            self.post(Sign::Joins);
        }
        if changes.has(Changes::READ_SHUT) {
            self.inbox.set_option(Opt::ReadShut, true);
        }
        if changes.has(Changes::OWN_MTU) {
            self.inbox.set_option(Opt::HasOwnMtu, true);
        }
        if changes.has(Changes::KERNEL_SENDS) {
            self.inbox.set_option(Opt::KernelSends, true);
        }
        if changes.has(Changes::by_option(libc::SOL_UDP, libc::UDP_CORK))
            && !self.inbox.is(Opt::Cork)
        {
            let _ = self.uncork(fd, 0);
        }
    }

    /// Turns senders away, to kernel UDP.
    pub(super) fn leave_to_kernel(&self) {
        self.inbox.fence_kernel();
        self.inbox.set(Flag::KernelOnly, true);
        self.inbox.unsettle_routes();
        if let Some(door) = &self.door {
            let _ = rustix::net::shutdown(door, Shutdown::Read);
        }
    }

    /// Whether the shared state is lost, so that only the kernel can serve the socket. If it is,
    /// senders are turned away, since nothing will read the inbox again.
    #[inline]
    pub fn is_damaged(&self) -> bool {
        if !self.inbox.is_intact() {
            self.abandon_inbox();
        }
        self.pace.is_damaged.load(Relaxed)
    }

    fn wildcard(&self) -> SocketAddr {
        match self.inbox.is(Opt::IsV6) {
            true => (Ipv6Addr::UNSPECIFIED, 0).into(),
            false => (Ipv4Addr::UNSPECIFIED, 0).into(),
        }
    }
}

pub(super) fn is_listed(name: SocketAddr) -> bool {
    settings::get().udp_ports.contains(name.port())
}

fn make_door(cookie: u64) -> Result<PrivateFd> {
    let door = door::new_socket(SocketFlags::CLOEXEC)?;
    DoorName::Udp(cookie).bind(door.as_fd())?;
    PrivateFd::duplicate(door.as_fd(), Fork::Keep)
}

/// Routes, doors and lookups all belong to one network namespace, which must be the socket's.
fn check_namespace(fd: RawFd) -> Result<()> {
    let namespace = netlink::namespace_of(fd);
    if diag::SOCKETS.namespace()? != namespace && super::registry::all().is_empty() {
        diag::SOCKETS.disconnect();
        route::ROUTES.disconnect();
    }
    if diag::SOCKETS.namespace()? == namespace { Ok(()) } else { Err(Errno::XDEV) }
}
