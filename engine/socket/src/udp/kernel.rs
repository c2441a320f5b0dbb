//! A routed socket's own use of kernel UDP.
//!
//! Errors stay with the kernel socket. The inbox remembers when one is likely, so that routed calls
//! ask only then.

use std::ffi::c_int;
use std::io::IoSlice;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::Arc;

use keelgram_ops::settings;
use keelgram_proto::Envelope;
use keelgram_shm::{Flags, Inbox};
use keelgram_sys::clock::Tick;
use keelgram_sys::cmsg::ControlWriter;
use keelgram_sys::raw::{Incoming, Outgoing, Received};
use keelgram_sys::{Errno, Result, diag, raw, slow, sockaddr};
use rustix::net::Shutdown;

use crate::Socket;
use crate::multicast::Member;
use crate::send::routes::Target;
use crate::udp::is_listed;
use crate::udp::send::{Plan, Sent};

/// The program's own kernel socket.
#[derive(Clone, Copy)]
pub(crate) struct KernelSocket<'a> {
    socket: &'a Arc<Socket>,
    inbox: &'a Inbox,
}

impl<'a> KernelSocket<'a> {
    #[inline(always)]
    pub(crate) fn new(socket: &'a Arc<Socket>) -> Self {
        Self { socket, inbox: socket.inbox() }
    }

    /// Sends from the program's own socket, without waiting: a proof of holding the port, or a queued
    /// datagram that no link can carry after all.
    pub(crate) fn send(self, envelope: &Envelope, payload: &[u8]) -> std::io::Result<()> {
        let plan = Plan::of(envelope);
        self.note_fallback(envelope.destination);
        if self.inbox.has(Flags::ASKS) {
            // The replies to this may come by kernel too, and must not overtake earlier ones.
            self.inbox.fence_kernel();
        }
        self.leave_send();
        Ok(self
            .socket
            .descriptors()
            .with_any(|fd| send_as(fd, &plan, &[IoSlice::new(payload)]))
            .unwrap_or(Err(Errno::BADF))?)
    }

    /// Like `with_descriptor`, but sure that the program has not replaced it where no hook saw.
    pub(crate) fn with_fd<R>(self, work: impl FnOnce(RawFd) -> R) -> Option<R> {
        self.socket
            .descriptors()
            .with_any(|fd| (raw::cookie(fd) == Ok(self.socket.cookie())).then(|| work(fd)))?
    }

    /// False only if the kernel's queue is certainly empty.
    #[cold]
    pub(crate) fn may_have_datagram(self) -> bool {
        self.socket.descriptors().with_any(|fd| raw::events_now(fd, libc::POLLIN)) != Some(0)
    }

    /// This socket has used the kernel towards `peer`, and not because it was asked that way.
    pub(crate) fn note_fallback(self, peer: SocketAddr) {
        if let Some(udp) = self.socket.udp()
            && is_listed(peer)
            && self.socket.names().local.is_some_and(is_listed)
        {
            udp.askers().note_fallback(peer, Tick::now());
        }
    }

    /// Notes which way a datagram from `peer` has come, which is the way to answer it.
    #[inline(never)]
    pub(crate) fn note_way_from(self, peer: SocketAddr, is_routed: bool) {
        let Some(udp) = self.socket.udp() else { return };
        let has_changed = if is_routed {
            udp.askers().note_routed(peer)
        } else {
            settings::get().fallback
                && self.socket.names().local.is_some_and(is_listed)
                && udp.askers().note_kernel(peer, Tick::now())
        };
        if has_changed {
            self.socket.sender().expire_routes(peer);
        }
    }

    pub(crate) fn hears_errors(self) -> bool {
        let wants_errors =
            self.inbox.state().wants_errors() || self.inbox.state().wants_v6_errors();
        wants_errors || self.inbox.names().peer.is_some()
    }

    /// The kernel is about to refuse a datagram to `target`. It tells the socket that would get a
    /// reply, which may be another one if this one shares its port.
    #[cold]
    pub(crate) fn expect_refusal(self, target: &Target) {
        let route = self.socket.sender().route(target, Tick::now());
        if let Ok(Some(found)) =
            diag::udp_receiver(target.destination, route.source, route.interface)
            && let Some(told) = self.socket.runtime().registry().by_cookie(found.cookie)
            && told.kernel().hears_errors()
        {
            told.inbox().state().set_may_have_error(true);
            told.inbox().state().set_errors(told.waiter().errors().wrapping_add(1));
            if told.waiter().has_input() {
                told.waiter().wake();
            }
        }
    }

    /// Turns senders away, to kernel UDP.
    pub(crate) fn take_over_receiving(self) {
        self.inbox.fence_kernel();
        self.inbox.set(Flags::KERNEL_ONLY, true);
        self.socket.rings().close();
        self.inbox.invalidate_routes();
        let socket = Arc::clone(self.socket);
        slow::when_allowed(move || Member::new(&socket).unsubscribe_all());
        if let Some(door) = self.socket.door().own() {
            let _ = rustix::net::shutdown(door, Shutdown::Read);
        }
    }

    /// A refusal of a datagram that went through the kernel fails the next send or receive.
    #[cold]
    pub(crate) fn take_error(self, fd: RawFd) -> Result<()> {
        if !self.socket.descriptors().contains(fd) {
            return Ok(());
        }
        self.inbox.state().set_may_have_error(false);
        match raw::get_option(fd, libc::SOL_SOCKET, libc::SO_ERROR) {
            Ok(code @ 1..4096) => Err(Errno::from_raw_os_error(code)),
            _ => Ok(()),
        }
    }

    pub(crate) fn leave_send(self) -> Sent {
        if self.hears_errors() {
            self.inbox.state().set_may_have_error(true);
        }
        self.socket.lookout().look_soon();
        Sent::LeftToKernel
    }
}

/// Sends with every detail in a control message, so that any socket with the right port will do.
pub(crate) fn send_as(fd: RawFd, plan: &Plan, parts: &[IoSlice<'_>]) -> Result<()> {
    let Target { destination, source, device, .. } = plan.target;
    let (mut control, mut written) = ([0; 160], Received::default());
    let mut out = ControlWriter { room: &mut control, received: &mut written };
    // A raw socket, which has no ports, does not know this message.
    if destination.port() != 0 {
        out.put(libc::SOL_UDP, libc::UDP_SEGMENT, &plan.segment_bytes);
    }
    let (level, tos, ttl) = match destination {
        SocketAddr::V4(_) => (libc::SOL_IP, libc::IP_TOS, libc::IP_TTL),
        SocketAddr::V6(_) => (libc::SOL_IPV6, libc::IPV6_TCLASS, libc::IPV6_HOPLIMIT),
    };
    out.put(level, tos, &c_int::from(plan.tos));
    if plan.ttl != 0 {
        out.put(level, ttl, &c_int::from(plan.ttl));
    }
    if let Some(source) = source {
        out.put_source(source, device);
    }
    let mut name = [0; sockaddr::V6_BYTES];
    let name_bytes = sockaddr::encode(destination, &mut name);
    let message = Outgoing {
        name: Some(&name[..name_bytes]),
        parts,
        control: &control[..written.control_bytes],
        flags: libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL,
    };
    raw::send(fd, &message).map(drop)
}

/// Gives the source too, however little room the program has for it.
pub(crate) fn receive_with_source(
    fd: RawFd,
    room: &mut Incoming<'_, '_>,
) -> Result<(Received, Option<SocketAddr>)> {
    let mut name = [0; sockaddr::V6_BYTES];
    let Incoming { parts, control, flags, .. } = room;
    let received =
        raw::receive(fd, &mut Incoming { name: &mut name, parts, control, flags: *flags })?;
    let name = &name[..received.name_bytes.min(name.len())];
    room.name.iter_mut().zip(name).for_each(|(place, &byte)| *place = byte);
    Ok((received, sockaddr::decode(name).map(sockaddr::unmapped)))
}
