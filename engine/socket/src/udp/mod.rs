//! UDP sockets. The program's descriptor stays a real kernel socket, which decides every question of
//! naming and carries whatever is not routed.

pub(crate) mod absorber;
pub(crate) mod ancillary;
pub(crate) mod askers;
pub(crate) mod group;
pub(crate) mod headroom;
pub(crate) mod kernel;
mod redelivery;
pub(crate) mod send;
pub(crate) mod unseen;

use std::ffi::c_int;
use std::net::SocketAddr;
use std::os::fd::{AsFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

pub(crate) use ancillary::{add_routed_drops, write_reports};
use keelgram_ops::settings;
use keelgram_proto::Kind;
use keelgram_shm::{Flags, Inbox, Names};
use keelgram_sys::fd::{Fork, Need, PrivateFd, borrow};
use keelgram_sys::{Errno, Result, diag, fd, netlink, raw, route, sockaddr, users};
pub(crate) use kernel::receive_with_source;
pub(crate) use redelivery::segments;
use rustix::fs::OFlags;
use rustix::net::SocketFlags;
pub(crate) use send::is_segmented;
pub use unseen::note_opaque_ring;

use crate::door::DoorName;
use crate::door::sign::Sign;
use crate::multicast::Member;
pub use crate::options::Changes;
use crate::udp::askers::Askers;
use crate::udp::send::UdpSender;
use crate::{Runtime, Socket, door};

const DEFAULT_TTL: u8 = 64;
/// About what Linux charges a receive buffer for a datagram, beyond its payload.
const OVERHEAD_BYTES: usize = 768;

/// What this process knows of a UDP socket, beyond what the inbox holds.
pub(crate) struct UdpState {
    askers: Askers,
    is_carrier: AtomicBool,
}

impl UdpState {
    pub fn new(cookie: u64) -> Self {
        Self { askers: Askers::of(cookie), is_carrier: AtomicBool::new(false) }
    }

    #[inline(always)]
    pub fn is_carrier(&self) -> bool {
        self.is_carrier.load(Relaxed)
    }
}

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

/// What only a UDP socket can do.
#[derive(Clone, Copy)]
pub struct Udp<'a> {
    socket: &'a Arc<Socket>,
    inbox: &'a Inbox,
    state: &'a UdpState,
}

impl<'a> Udp<'a> {
    #[inline(always)]
    pub(crate) fn new(socket: &'a Arc<Socket>, state: &'a UdpState) -> Self {
        Self { socket, inbox: socket.inbox(), state }
    }

    /// Starts to route a kernel UDP socket.
    pub fn attach(
        runtime: &'static Runtime,
        fd: RawFd,
        cookie: u64,
        changes: Changes,
        receives: Receives,
    ) -> Result<Arc<Socket>> {
        if !fd::can_spare(Need::Socket) {
            return Err(Errno::MFILE);
        }
        check_namespace(runtime, fd)?;
        users::survey_once();
        let stat = rustix::fs::fstat(borrow(fd))?;
        let handle = runtime.pool().take(Kind::Udp)?;
        let inbox = handle.inbox();
        inbox.set_identity(cookie, stat.st_ino);
        inbox.state().set_owner(stat.st_uid);
        inbox.state().set_ttl(DEFAULT_TTL);
        inbox.state().set_hops(DEFAULT_TTL);
        let status = rustix::fs::fcntl_getfl(borrow(fd))?;
        inbox.state().set_nonblocking(status.contains(OFlags::NONBLOCK));
        inbox.state().set_async(status.contains(OFlags::ASYNC));
        inbox.state().set_served(status.contains(OFlags::ASYNC));
        let local = local_name(fd);
        inbox.state().set_v6(local.is_some_and(|name| name.is_ipv6()));
        let door = match receives {
            Receives::Never => None,
            Receives::Later => Some(make_door(cookie)?),
        };
        let socket = Socket::new(runtime, fd, handle, door);
        socket.options().refresh(fd, changes);
        if let Some(udp) = socket.udp() {
            udp.take_names(fd, local);
        }
        unseen::leave_if_expected(&socket);
        Ok(socket)
    }

    pub fn start_receiving(self) {
        if let Some(door) = self.socket.door().own().filter(|_| !self.inbox.has(Flags::KERNEL_ONLY))
        {
            let _ = self.socket.door().open(door);
            if self.inbox.doorbell().is_armed() {
                // Sleepers must start to watch the door.
                self.socket.waiter().wake();
            }
            self.socket.runtime().note_binding();
        }
    }

    /// Call after anything that may have bound, connected or disconnected the kernel socket.
    pub fn refresh_names(self, fd: RawFd) {
        self.take_names(fd, local_name(fd));
        Member::new(self.socket).review();
    }

    /// What sessions bring goes to the multicast engine from now on.
    pub(crate) fn become_carrier(self) {
        self.state.is_carrier.store(true, Relaxed);
    }

    /// `IP_MULTICAST_IF` has been given this index, or none.
    pub fn set_multicast_device(self, index: u32) {
        self.inbox.state().set_multicast_device(index);
    }

    fn take_names(self, fd: RawFd, local: Option<SocketAddr>) {
        let local = local.map(sockaddr::unmapped);
        let is_bound = local.is_some_and(|name| name.port() != 0);
        let peer = is_bound.then(|| peer_name(fd)).flatten().map(sockaddr::unmapped);
        if local.is_some_and(|name| name.is_ipv6()) {
            // Binding to an IPv6 address sets it.
            let v6_only = raw::get_option::<u32>(fd, libc::SOL_IPV6, libc::IPV6_V6ONLY);
            self.inbox.state().set_v6_only(v6_only.is_ok_and(|it| it != 0));
        }
        let never_waits = |name: SocketAddr| settings::get().no_wait_ports.contains(name.port());
        if local.is_some_and(never_waits) {
            self.inbox.set(Flags::NO_WAIT, true);
        }
        self.inbox.set_names(Names { local, peer });
        self.socket.runtime().note_binding();
    }

    /// Call after the program itself has bound the socket.
    pub fn note_bind(self, fd: RawFd) {
        self.refresh_names(fd);
        if self.inbox.state().is_steered() {
            group::steer(self.socket);
        }
        group::review(self.socket);
        if let Some(name) = self.socket.names().local.filter(|&name| is_listed(name)) {
            // Only for the warning that it logs if the kernel lacks the module.
            let _ = diag::udp_receiver(name, name, 0);
            self.socket.service().serve();
            self.socket.service().look_later();
            if self.inbox.state().has_joined() {
                self.socket.runtime().multicast().find_senders(self.socket);
            }
        }
    }

    pub(crate) fn follow_options(self, fd: RawFd, changes: Changes) {
        if changes.contains(Changes::KERNEL_RECEIVES) {
            self.socket.door_server().answer();
            self.socket.kernel().take_over_receiving();
        }
        let device = Changes::by_option(libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX);
        if changes.intersects(Changes::GROUP_OPTIONS | device) {
            self.inbox.state().revise();
            Member::new(self.socket).review();
        }
        if changes.contains(Changes::JOINED) {
            self.inbox.state().set_has_joined(true);
            self.socket.runtime().multicast().find_senders(self.socket);
        }
        if changes.contains(Changes::STEERED) {
            group::steer(self.socket);
        }
        if changes.contains(Changes::UNSEEN_READER) {
            unseen::leave(self.socket);
        }
        if self.inbox.has(Flags::COALESCE) {
            self.socket.door().post(Sign::Joins);
        }
        if changes.contains(Changes::READ_SHUT) {
            self.inbox.state().set_read_shut(true);
        }
        if changes.contains(Changes::OWN_MTU) {
            self.inbox.state().set_has_own_mtu(true);
        }
        if changes.contains(Changes::KERNEL_SENDS) {
            self.inbox.state().set_kernel_sends(true);
        }
        if changes.contains(Changes::by_option(libc::SOL_UDP, libc::UDP_CORK))
            && !self.inbox.state().is_corking()
        {
            let _ = UdpSender::new(self.socket).uncork(fd, 0);
        }
    }

    /// The program must not see a queue that the library has deepened.
    fn amend_receive_buffer(self, value: &mut [u8]) {
        let own = headroom::own_size(self.socket).map(i32::to_ne_bytes);
        value.iter_mut().zip(own.into_iter().flatten()).for_each(|(byte, own)| *byte = own);
    }

    /// `FIONREAD`.
    pub fn next_length(self, fd: RawFd) -> usize {
        self.socket.receiver().next_length(fd)
    }

    /// `SIOCGSTAMP`, in nanoseconds since 1970. `None` leaves the answer to the kernel.
    pub fn last_arrival(self) -> Option<u64> {
        self.socket.receiver().last_arrival()
    }

    pub fn has_unseen_reader(self) -> bool {
        self.inbox.state().has_unseen_reader()
    }

    #[inline(always)]
    pub(crate) fn askers(self) -> &'a Askers {
        &self.state.askers
    }

    /// Corrects the kernel's answer to `getsockopt` at `SOL_SOCKET`.
    pub fn amend_option(self, name: c_int, value: &mut [u8]) {
        if name == libc::SO_RCVBUF {
            return self.amend_receive_buffer(value);
        }
        if name == libc::SO_MEMINFO {
            self.amend_receive_buffer(value.get_mut(size_of::<u32>()..).unwrap_or_default());
        }
        let Some(first) = value.first_chunk_mut() else { return };
        let (kernels, queue) = (i32::from_ne_bytes(*first), self.inbox.queue());
        let amended = match name {
            // Linux notes it for connected sockets only. Here the reader's processor does the work.
            libc::SO_INCOMING_CPU
                if kernels < 0 && self.socket.names().peer.is_some() && queue.end() != 0 =>
            {
                rustix::thread::sched_getcpu() as i32
            }
            libc::SO_MEMINFO => {
                let depth = queue.depth();
                let bytes =
                    depth.bytes.saturating_add(depth.datagrams.saturating_mul(OVERHEAD_BYTES));
                kernels.saturating_add(bytes.try_into().unwrap_or(i32::MAX))
            }
            _ => kernels,
        };
        *first = amended.to_ne_bytes();
    }
}

pub(crate) fn is_listed(name: SocketAddr) -> bool {
    settings::get().udp_ports.contains(name.port())
}

fn make_door(cookie: u64) -> Result<PrivateFd> {
    let door = door::new_socket(SocketFlags::CLOEXEC)?;
    DoorName::Udp(cookie).bind(door.as_fd())?;
    PrivateFd::duplicate(door.as_fd(), Fork::Keep)
}

/// Routes, doors and lookups all belong to one network namespace, which must be the socket's.
fn check_namespace(runtime: &Runtime, fd: RawFd) -> Result<()> {
    let namespace = netlink::namespace_of(fd);
    if diag::SOCKETS.namespace()? != namespace && runtime.registry().all().is_empty() {
        diag::SOCKETS.disconnect();
        route::ROUTES.disconnect();
    }
    if diag::SOCKETS.namespace()? == namespace { Ok(()) } else { Err(Errno::XDEV) }
}
