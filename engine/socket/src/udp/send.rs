//! `sendmsg` on a UDP socket. Whatever is odd goes to the kernel, which knows the right error.

use std::ffi::c_int;
use std::io::IoSlice;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::RawFd;
use std::sync::Arc;

use keelgram_ops::stats::Counter;
use keelgram_ops::{settings, stats};
use keelgram_proto::{Envelope, Fallback, Kind, Loss, MAX_UDP_BYTES, SendError};
use keelgram_shm::Inbox;
use keelgram_sys::clock::Tick;
use keelgram_sys::fd::borrow;
use keelgram_sys::raw::Outgoing;
use keelgram_sys::section::{Interruption, interruption};
use keelgram_sys::{Errno, Result, sockaddr};

use crate::multicast::{self, send::GroupSender};
use crate::send::Datagram;
use crate::send::cache::{Cacheable, SendKey};
use crate::send::routes::Target;
use crate::udp::ancillary::Overrides;
use crate::udp::kernel::send_as;
use crate::wait::Wait;
use crate::{RESTART, Socket};

const MAX_V4_PAYLOAD_BYTES: usize = 65_507;
/// What the least MTU that IP asks hosts to take leaves for a payload.
const ALWAYS_FITS_BYTES: usize = 512;
/// The same for IPv6, below which `IPV6_MTU` cannot go.
const ALWAYS_FITS_V6_BYTES: usize = 1232;
/// Some kernels allow more, and get to say so themselves.
const MAX_SEGMENTS: usize = 64;
const ECN_BITS: u8 = 0b11;
const MSG_PROBE: c_int = 0x10;
const KERNEL_FLAGS: c_int = libc::MSG_OOB | libc::MSG_ZEROCOPY | MSG_PROBE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sent {
    Routed(usize),
    /// The caller makes the same call to the kernel.
    LeftToKernel,
}

#[derive(Clone, Copy)]
pub(crate) struct Plan {
    pub target: Target,
    pub tos: u8,
    pub ttl: u8,
    pub segment_bytes: u16,
    forbids_fragments: bool,
    /// The send's own, which a group obeys in place of the socket's.
    pub own_ttl: Option<u8>,
    /// It asks for what only the kernel can do. Only a send to a group is planned all the same.
    needs_kernel: bool,
    /// No call of the program's that is under way says where it goes.
    pub is_deferred: bool,
}

impl Plan {
    pub fn plain(target: Target, tos: u8, ttl: u8) -> Self {
        Self {
            target,
            tos,
            ttl,
            segment_bytes: 0,
            forbids_fragments: false,
            own_ttl: None,
            needs_kernel: false,
            is_deferred: false,
        }
    }

    pub fn of(&Envelope { source, destination, tos, ttl, .. }: &Envelope) -> Self {
        let (source_port, source) = (source.port(), Some(source.ip()));
        Self::plain(Target { destination, source, source_port, device: 0, dscp: 0 }, tos, ttl)
    }

    /// The same, for a datagram that leaves after its call has returned.
    pub fn deferred(self) -> Self {
        Self { own_ttl: Some(self.ttl), is_deferred: true, ..self }
    }

    /// Whether the kernel might refuse it, or do more than deliver it.
    pub fn is_unusual(&self) -> bool {
        self.needs_kernel || self.forbids_fragments || self.segment_bytes != 0
    }

    #[inline(always)]
    pub fn max_bytes(&self) -> usize {
        if self.target.destination.is_ipv4() { MAX_V4_PAYLOAD_BYTES } else { MAX_UDP_BYTES }
    }
}

/// Applies UDP's rules to a send.
#[derive(Clone, Copy)]
pub(crate) struct UdpSender<'a> {
    socket: &'a Arc<Socket>,
    inbox: &'a Inbox,
}

impl<'a> UdpSender<'a> {
    #[inline(always)]
    pub(crate) fn new(socket: &'a Arc<Socket>) -> Self {
        Self { socket, inbox: socket.inbox() }
    }

    #[inline(always)]
    pub(crate) fn send(self, fd: RawFd, message: &Outgoing<'_>, now: Tick) -> Result<Sent> {
        match self.socket.repeater().send_as_cached(message, now) {
            Some(bytes) => Ok(Sent::Routed(bytes)),
            None => self.plan_and_send(fd, *message, now),
        }
    }

    #[inline(never)]
    fn plan_and_send(self, fd: RawFd, message: Outgoing<'_>, now: Tick) -> Result<Sent> {
        let (message, key) = (&message, self.socket.repeater().key(&message));
        let wants_cork = message.flags & libc::MSG_MORE != 0 || self.inbox.state().is_corking();
        if wants_cork || self.socket.sender().is_corked() {
            return self.send_corked(fd, message, wants_cork);
        }
        let bytes = message.bytes();
        match self.plan(fd, message)?.filter(|plan| bytes <= plan.max_bytes()) {
            Some(plan) => self.carry_out(fd, &plan, message, key, now),
            None => Ok(self.socket.kernel().leave_send()),
        }
    }

    /// `None` if the datagram is not routed.
    #[inline(always)]
    fn plan(self, fd: RawFd, message: &Outgoing<'_>) -> Result<Option<Plan>> {
        let mut names = self.inbox.names();
        if names.local.is_none_or(|local| local.port() == 0) {
            let _ = rustix::net::bind(borrow(fd), &self.wildcard());
            self.socket.udp().inspect(|udp| udp.refresh_names(fd));
            names = self.inbox.names();
        }
        let destination = match message.name {
            None => names.peer,
            Some(name) => self.parse_destination(name),
        };
        let Some((local, mut destination)) = names.local.zip(destination) else { return Ok(None) };
        let ports = &settings::get().udp_ports;
        if !ports.contains(destination.port()) && !ports.contains(local.port()) {
            return Ok(None);
        }
        if destination.ip() == Ipv6Addr::UNSPECIFIED && local.is_ipv4() {
            // On a socket with a mapped address, Linux takes this for IPv4's loopback.
            destination = (Ipv4Addr::LOCALHOST, destination.port()).into();
        }
        let is_v4 = destination.is_ipv4();
        let overrides = match message.control {
            [] => Some(Overrides::default()),
            control => Overrides::parse(control, is_v4),
        };
        let needs_kernel = overrides.is_none()
            || message.flags & KERNEL_FLAGS != 0
            || self.inbox.state().kernel_sends();
        // Members that discard this socket's kernel copies must get everything that it sends.
        let is_for_group = || {
            let target =
                Target { destination, source: None, source_port: local.port(), device: 0, dscp: 0 };
            message.flags & MSG_PROBE == 0 && multicast::send::is_for_group(self.socket, &target)
        };
        let overrides = overrides.unwrap_or_default();
        if needs_kernel && !is_for_group() {
            stats::add(Fallback::Unsupported.into(), 1);
            self.socket.kernel().note_fallback(destination);
            return Ok(None);
        }
        // An IPv6 address that `connect` chose leaves the socket free to send over IPv4.
        let own = Some(local.ip()).filter(|ip| !ip.is_unspecified() && ip.is_ipv4() == is_v4);
        let source = overrides.source.or(own);
        let is_mismatched = if is_v4 { self.inbox.state().is_v6_only() } else { local.is_ipv4() };
        if is_mismatched || local.port() == 0 || destination.port() == 0 {
            return Ok(None);
        }
        let device = match sockaddr::scope(destination) {
            0 => overrides.device.unwrap_or(self.inbox.state().device()),
            scope => scope,
        };
        let destination = if destination.ip().is_unspecified() {
            to_self(destination, source)
        } else {
            destination
        };
        let state = self.inbox.state();
        let (tos, ttl) =
            if is_v4 { (state.tos(), state.ttl()) } else { (state.traffic_class(), state.hops()) };
        if self.inbox.state().may_have_error() {
            self.socket.kernel().take_error(fd)?;
        }
        let tos = overrides.tos.unwrap_or(tos);
        Ok(Some(Plan {
            target: Target {
                destination,
                source,
                source_port: local.port(),
                device,
                dscp: tos & !ECN_BITS,
            },
            tos,
            ttl: overrides.ttl.unwrap_or(ttl),
            segment_bytes: overrides.segment_bytes.unwrap_or(self.inbox.state().segment_bytes()),
            forbids_fragments: overrides.forbids_fragments || self.forbids_fragments(is_v4),
            own_ttl: overrides.ttl,
            needs_kernel,
            is_deferred: false,
        }))
    }

    fn forbids_fragments(self, is_v4: bool) -> bool {
        let mode = if is_v4 {
            self.inbox.state().mtu_discovery()
        } else {
            self.inbox.state().v6_mtu_discovery()
        };
        (libc::IP_PMTUDISC_DO..=libc::IP_PMTUDISC_INTERFACE).contains(&(mode as c_int))
            || !is_v4 && self.inbox.state().forbids_v6_fragments()
    }

    fn fits_one_packet(self, target: &Target, bytes: usize, now: Tick) -> bool {
        if bytes > ALWAYS_FITS_V6_BYTES && self.inbox.state().has_own_mtu() {
            return false;
        }
        bytes <= self.socket.sender().max_unfragmented_bytes(target, now)
    }

    #[inline(always)]
    fn parse_destination(self, name: &[u8]) -> Option<SocketAddr> {
        let address =
            sockaddr::decode(name).filter(|_| name.len() <= size_of::<libc::sockaddr_storage>())?;
        (address.is_ipv4() || self.inbox.state().is_v6()).then(|| sockaddr::unmapped(address))
    }

    #[inline(always)]
    fn carry_out(
        self,
        fd: RawFd,
        plan: &Plan,
        message: &Outgoing<'_>,
        key: Option<SendKey>,
        now: Tick,
    ) -> Result<Sent> {
        if multicast::send::is_for_group(self.socket, &plan.target) {
            return GroupSender::new(self.socket, Some(fd), plan).send(message, key);
        }
        let (parts, bytes, flags) = (message.parts, message.bytes(), message.flags);
        let is_segmented = plan.segment_bytes != 0 && bytes > plan.segment_bytes.into();
        let segment_bytes = if is_segmented { plan.segment_bytes } else { 0 };
        if is_segmented && bytes > usize::from(segment_bytes) * MAX_SEGMENTS {
            return self.fall_back(Fallback::Unsupported);
        }
        let packet_bytes = if is_segmented { segment_bytes.into() } else { bytes };
        if (is_segmented || plan.forbids_fragments)
            && packet_bytes > ALWAYS_FITS_BYTES
            && !self.fits_one_packet(&plan.target, packet_bytes, now)
        {
            self.socket.kernel().note_fallback(plan.target.destination);
            return Ok(self.socket.kernel().leave_send());
        }
        let (tos, ttl) = (plan.tos, plan.ttl);
        let has_own_limit = plan.segment_bytes != 0 || plan.forbids_fragments;
        let max_bytes = if has_own_limit { bytes } else { plan.max_bytes() };
        let cacheable = key.filter(|_| !is_segmented).map(|key| Cacheable { key, max_bytes });
        let is_hurried = flags & libc::MSG_DONTWAIT != 0;
        let datagram = Datagram {
            parts,
            bytes,
            tos,
            ttl,
            segment_bytes,
            is_under_way: false,
            is_hurried,
            cacheable,
        };
        match self.socket.sender().try_send(&plan.target, &datagram, now) {
            Ok(()) => Ok(Sent::Routed(bytes)),
            Err(refusal) => self.persist(fd, &plan.target, &datagram, refusal),
        }
    }

    #[inline(never)]
    fn persist(
        self,
        fd: RawFd,
        target: &Target,
        datagram: &Datagram<'_>,
        mut refusal: SendError,
    ) -> Result<Sent> {
        let timeout = self.inbox.state().send_timeout();
        let mut wait = Wait::on(self.socket, timeout);
        loop {
            match refusal {
                SendError::Unrouted => return Ok(self.socket.kernel().leave_send()),
                SendError::Kernel(reason) => {
                    if reason == Fallback::NoSocket {
                        self.socket.kernel().expect_refusal(target);
                    }
                    self.socket.kernel().note_fallback(target.destination);
                    return self.fall_back(reason);
                }
                SendError::Segmented => return self.send_segments(fd, target, datagram),
                SendError::Stalled | SendError::QueueFull if datagram.is_under_way => {}
                SendError::Stalled | SendError::QueueFull | SendError::HeldBack => {
                    if !self.socket.sender().may_sleep_for(datagram) || wait.is_over() {
                        self.socket.blocked().add(target);
                        stats::add(Counter::Ewouldblocks, 1);
                        return Err(Errno::AGAIN);
                    }
                    match interruption() {
                        Some(Interruption::Restart) if timeout.is_none() => return Err(RESTART),
                        Some(_) => return Err(Errno::INTR),
                        None => {}
                    }
                }
            }
            if refusal != SendError::HeldBack || !self.socket.gate().refuse_to_wait_for_itself() {
                self.socket.gate().await_room(target, &mut wait);
            }
            match self.socket.sender().try_send(target, datagram, Tick::now()) {
                Ok(()) => return Ok(Sent::Routed(datagram.bytes)),
                Err(again) => refusal = again,
            }
        }
    }

    fn fall_back(self, reason: Fallback) -> Result<Sent> {
        if !settings::get().fallback {
            let is_unheld = reason == Fallback::NoSocket;
            return Err(if is_unheld { Errno::CONNREFUSED } else { Errno::HOSTUNREACH });
        }
        stats::add(reason.into(), 1);
        Ok(self.socket.kernel().leave_send())
    }

    /// Once the first segment has gone, the call can only succeed.
    fn send_segments(self, fd: RawFd, target: &Target, whole: &Datagram<'_>) -> Result<Sent> {
        let payload = joined(whole.parts);
        for (index, segment) in payload.chunks(whole.segment_bytes.into()).enumerate() {
            let (parts, is_under_way) = ([IoSlice::new(segment)], index > 0);
            let datagram = Datagram {
                parts: &parts,
                bytes: segment.len(),
                segment_bytes: 0,
                is_under_way,
                ..*whole
            };
            let sent = match self.socket.sender().try_send(target, &datagram, Tick::now()) {
                Ok(()) => continue,
                Err(refusal) => self.persist(fd, target, &datagram, refusal),
            };
            match sent {
                Ok(Sent::Routed(_)) => {}
                _ if !is_under_way => return sent,
                Ok(Sent::LeftToKernel) => {
                    let _ = send_as(fd, &Plan::plain(*target, whole.tos, whole.ttl), &parts);
                }
                Err(_) => stats::add(Loss::NoSocket.into(), 1),
            }
        }
        Ok(Sent::Routed(whole.bytes))
    }

    #[cold]
    fn send_corked(self, fd: RawFd, message: &Outgoing<'_>, holds_on: bool) -> Result<Sent> {
        let corked = self.socket.sender().take_cork();
        let mut corked = match corked {
            Some(corked) => corked,
            None => Corked { plan: self.plan(fd, message)?, payload: Vec::new() },
        };
        let Some(plan) = corked.plan else {
            if holds_on {
                self.socket.sender().put_cork(corked);
            }
            return Ok(self.socket.kernel().leave_send());
        };
        let (held, bytes) = (corked.payload.len(), message.bytes());
        if bytes > plan.max_bytes() - held {
            return Err(Errno::MSGSIZE);
        }
        corked.payload.extend(joined(message.parts));
        if holds_on {
            self.socket.sender().put_cork(corked);
        } else if let Err(error) = self.flush(fd, &plan, &corked.payload, message.flags) {
            if matches!(error, Errno::AGAIN | Errno::INTR | RESTART) {
                corked.payload.truncate(held);
                self.socket.sender().put_cork(corked);
            }
            return Err(error);
        }
        Ok(Sent::Routed(bytes))
    }

    pub(crate) fn uncork(self, fd: RawFd, flags: c_int) -> Result<()> {
        match self.socket.sender().take_cork() {
            Some(Corked { plan: Some(plan), payload }) => self.flush(fd, &plan, &payload, flags),
            _ => Ok(()),
        }
    }

    fn flush(self, fd: RawFd, plan: &Plan, payload: &[u8], flags: c_int) -> Result<()> {
        let message = Outgoing { parts: &[IoSlice::new(payload)], flags, ..Outgoing::default() };
        match self.carry_out(
            fd,
            &Plan { is_deferred: true, ..*plan },
            &message,
            None,
            Tick::now(),
        )? {
            Sent::Routed(_) => Ok(()),
            Sent::LeftToKernel => send_as(fd, plan, &[IoSlice::new(payload)]),
        }
    }

    fn wildcard(self) -> SocketAddr {
        match self.inbox.state().is_v6() {
            true => (Ipv6Addr::UNSPECIFIED, 0).into(),
            false => (Ipv4Addr::UNSPECIFIED, 0).into(),
        }
    }
}

/// Whether a routed send could have made such a record of joined datagrams.
pub(crate) fn is_segmented(kind: Kind, segment_bytes: u16, bytes: usize) -> bool {
    let segment_bytes = usize::from(segment_bytes);
    kind == Kind::Udp && bytes > segment_bytes && bytes <= segment_bytes * MAX_SEGMENTS
}

/// Linux takes the wildcard destination to mean this host.
#[cold]
fn to_self(destination: SocketAddr, source: Option<IpAddr>) -> SocketAddr {
    let ip = match destination {
        SocketAddr::V4(_) => source.unwrap_or(Ipv4Addr::LOCALHOST.into()),
        SocketAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
    };
    SocketAddr::new(ip, destination.port())
}

pub(crate) fn joined(parts: &[IoSlice<'_>]) -> Vec<u8> {
    parts.iter().fold(Vec::new(), |mut all, part| {
        all.extend_from_slice(part);
        all
    })
}

/// A datagram that is being held back by `MSG_MORE` or `UDP_CORK`.
pub(crate) struct Corked {
    /// `None`: it is the kernel that holds one.
    plan: Option<Plan>,
    payload: Vec<u8>,
}
