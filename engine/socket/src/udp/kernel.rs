//! A routed socket's own use of kernel UDP.

use std::ffi::c_int;
use std::io::IoSlice;
use std::net::SocketAddr;
use std::os::fd::RawFd;

use keelgram_ops::settings;
use keelgram_proto::Envelope;
use keelgram_shm::Flag;
use keelgram_sys::clock::Tick;
use keelgram_sys::cmsg::ControlWriter;
use keelgram_sys::raw::{self, Incoming, Outgoing, Received};
use keelgram_sys::{Errno, Result, sockaddr};

use super::is_listed;
use super::send::Plan;
use crate::Socket;
use crate::routes::Target;

impl Socket {
    /// Sends from the program's own socket, without waiting: a proof of holding the port, or a queued
    /// datagram that no link can carry after all.
    pub fn send_through_kernel(&self, envelope: &Envelope, payload: &[u8]) -> std::io::Result<()> {
        let plan = Plan::of(envelope);
        self.note_fallback(envelope.destination);
        if self.inbox.has(Flag::Asks) {
            // The replies to this may come by kernel too, and must not overtake earlier ones.
            self.inbox.fence_kernel();
        }
        self.leave_send_to_kernel();
        Ok(self
            .with_descriptor(|fd| self.kernel_send(fd, &plan, payload))
            .unwrap_or(Err(Errno::BADF))?)
    }

    /// Like `with_descriptor`, but sure that the program has not replaced it where no hook saw.
    pub(super) fn with_kernel_socket<R>(&self, work: impl FnOnce(RawFd) -> R) -> Option<R> {
        self.with_descriptor(|fd| (raw::cookie(fd) == Ok(self.cookie)).then(|| work(fd)))?
    }

    /// False only if the kernel's queue is certainly empty.
    #[cold]
    pub(crate) fn may_have_kernel_datagram(&self) -> bool {
        self.with_descriptor(|fd| raw::events_now(fd, libc::POLLIN)) != Some(0)
    }

    pub(super) fn kernel_send(&self, fd: RawFd, plan: &Plan, payload: &[u8]) -> Result<()> {
        send_as(fd, plan, &[IoSlice::new(payload)])
    }

    /// This socket has used the kernel towards `peer`, and not because it was asked that way.
    pub(crate) fn note_fallback(&self, peer: SocketAddr) {
        if is_listed(peer) && self.names().local.is_some_and(is_listed) {
            self.askers.note_fallback(peer, Tick::now());
        }
    }

    /// Notes which way a datagram from `peer` has come, which is the way to answer it.
    #[inline(never)]
    pub(crate) fn note_way_from(&self, peer: SocketAddr, is_routed: bool) {
        let has_changed = if is_routed {
            self.askers.note_routed(peer)
        } else {
            settings::get().fallback
                && self.names().local.is_some_and(is_listed)
                && self.askers.note_kernel(peer, Tick::now())
        };
        if has_changed {
            let mut sending = self.sending.lock();
            sending.routes.expire(peer);
            sending.shortcut = None;
        }
    }
}

/// Sends with every detail in a control message, so that any socket with the right port will do.
pub(super) fn send_as(fd: RawFd, plan: &Plan, parts: &[IoSlice<'_>]) -> Result<()> {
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
