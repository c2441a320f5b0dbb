//! `sendmsg` on a UDP socket. Whatever is odd goes to the kernel, which knows the right error.

use std::ffi::c_int;
use std::io::IoSlice;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use keelgram_ops::settings;
use keelgram_ops::stats::{self, Counter};
use keelgram_proto::{Envelope, Kind, MAX_UDP_BYTES};
use keelgram_sys::clock::Tick;
use keelgram_sys::raw::{self, Outgoing};
use keelgram_sys::section::{Interruption, interruption};
use keelgram_sys::{Errno, Result, sockaddr};

use super::ancillary::Overrides;
use crate::routes::Target;
use crate::send::{Datagram, Declined};
use crate::shortcut::{Likeness, Precedent};
use crate::wait::Wait;
use crate::{Opt, RESTART, Socket};

const MAX_V4_PAYLOAD_BYTES: usize = 65_507;
/// What the least MTU that IP asks hosts to take leaves for a payload.
const ALWAYS_FITS_BYTES: usize = 512;
/// The same for IPv6, below which `IPV6_MTU` cannot go.
const ALWAYS_FITS_V6_BYTES: usize = 1232;
/// Some kernels allow more, and get to say so themselves.
const MOST_SEGMENTS: usize = 64;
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
pub(super) struct Plan {
    pub target: Target,
    pub tos: u8,
    pub ttl: u8,
    pub segment_bytes: u16,
    forbids_fragments: bool,
}

impl Plan {
    pub fn plain(target: Target, tos: u8, ttl: u8) -> Self {
        Self { target, tos, ttl, segment_bytes: 0, forbids_fragments: false }
    }

    pub fn of(&Envelope { source, destination, tos, ttl, .. }: &Envelope) -> Self {
        let (source_port, source) = (source.port(), Some(source.ip()));
        Self::plain(Target { destination, source, source_port, device: 0, dscp: 0 }, tos, ttl)
    }

    #[inline(always)]
    pub fn most_bytes(&self) -> usize {
        if self.target.destination.is_ipv4() { MAX_V4_PAYLOAD_BYTES } else { MAX_UDP_BYTES }
    }
}

impl Socket {
    #[inline(always)]
    pub fn send_udp(
        self: &Arc<Self>,
        fd: RawFd,
        message: &Outgoing<'_>,
        now: Tick,
    ) -> Result<Sent> {
        match self.send_by_shortcut(message, now) {
            Some(bytes) => Ok(Sent::Routed(bytes)),
            None => self.plan_and_send(fd, *message, now),
        }
    }

    #[inline(never)]
    fn plan_and_send(
        self: &Arc<Self>,
        fd: RawFd,
        message: Outgoing<'_>,
        now: Tick,
    ) -> Result<Sent> {
        let (message, likeness) = (&message, self.likeness(&message));
        let wants_cork = message.flags & libc::MSG_MORE != 0 || self.inbox.is(Opt::Cork);
        if wants_cork || self.is_corked.load(Relaxed) {
            return self.send_corked(fd, message, wants_cork);
        }
        let bytes = message.bytes();
        match self.plan(fd, message)?.filter(|plan| bytes <= plan.most_bytes()) {
            Some(plan) => self.carry_out(fd, &plan, message, likeness, now),
            None => Ok(self.leave_send_to_kernel()),
        }
    }

    /// `None` if the datagram is not routed.
    #[inline(always)]
    pub(super) fn plan(&self, fd: RawFd, message: &Outgoing<'_>) -> Result<Option<Plan>> {
        let mut names = self.inbox.names();
        if names.local.is_none_or(|local| local.port() == 0) {
            let _ = rustix::net::bind(keelgram_sys::fd::borrow(fd), &self.wildcard());
            self.refresh_names(fd);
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
        let Some(overrides) = overrides
            .filter(|_| message.flags & KERNEL_FLAGS == 0 && !self.inbox.is(Opt::KernelSends))
        else {
            stats::add(Counter::FallbackUnsupported, 1);
            self.note_fallback(destination);
            return Ok(None);
        };
        // An IPv6 address that `connect` chose leaves the socket free to send over IPv4.
        let own = Some(local.ip()).filter(|ip| !ip.is_unspecified() && ip.is_ipv4() == is_v4);
        let source = overrides.source.or(own);
        let is_mismatched = if is_v4 { self.inbox.is(Opt::V6Only) } else { local.is_ipv4() };
        if is_mismatched || local.port() == 0 || destination.port() == 0 {
            return Ok(None);
        }
        let device = match sockaddr::scope(destination) {
            0 => overrides.device.unwrap_or(self.inbox.option(Opt::Device) as u32),
            scope => scope,
        };
        let destination = if destination.ip().is_unspecified() {
            to_self(destination, source)
        } else {
            destination
        };
        let (tos, ttl) = if is_v4 { (Opt::Tos, Opt::Ttl) } else { (Opt::TrafficClass, Opt::Hops) };
        if self.inbox.is(Opt::MayHaveError) {
            self.take_kernel_error(fd)?;
        }
        let tos = overrides.tos.unwrap_or(self.inbox.option(tos) as u8);
        Ok(Some(Plan {
            target: Target {
                destination,
                source,
                source_port: local.port(),
                device,
                dscp: tos & !ECN_BITS,
            },
            tos,
            ttl: overrides.ttl.unwrap_or(self.inbox.option(ttl) as u8),
            segment_bytes: overrides
                .segment_bytes
                .unwrap_or(self.inbox.option(Opt::Segment) as u16),
            forbids_fragments: overrides.forbids_fragments || self.forbids_fragments(is_v4),
        }))
    }

    fn forbids_fragments(&self, is_v4: bool) -> bool {
        let mode = self.inbox.option(if is_v4 { Opt::MtuDiscovery } else { Opt::MtuDiscovery6 });
        (libc::IP_PMTUDISC_DO..=libc::IP_PMTUDISC_INTERFACE).contains(&(mode as c_int))
            || !is_v4 && self.inbox.is(Opt::DontFragment)
    }

    fn fits_one_packet(&self, target: &Target, bytes: usize, now: Tick) -> bool {
        if bytes > ALWAYS_FITS_V6_BYTES && self.inbox.is(Opt::HasOwnMtu) {
            return false;
        }
        let route = self.route(target, now);
        bytes <= self.sending.lock().routes.put(route).most_unfragmented_bytes()
    }

    #[inline(always)]
    fn parse_destination(&self, name: &[u8]) -> Option<SocketAddr> {
        let address =
            sockaddr::decode(name).filter(|_| name.len() <= size_of::<libc::sockaddr_storage>())?;
        (address.is_ipv4() || self.inbox.is(Opt::IsV6)).then(|| sockaddr::unmapped(address))
    }

    /// A refusal of a datagram that went through the kernel fails the next send or receive.
    #[cold]
    pub(crate) fn take_kernel_error(&self, fd: RawFd) -> Result<()> {
        if !self.has_descriptor(fd) {
            return Ok(());
        }
        self.inbox.set_option(Opt::MayHaveError, false);
        match raw::get_option(fd, libc::SOL_SOCKET, libc::SO_ERROR) {
            Ok(code @ 1..4096) => Err(Errno::from_raw_os_error(code)),
            _ => Ok(()),
        }
    }

    pub(super) fn leave_send_to_kernel(&self) -> Sent {
        if self.hears_errors() {
            self.inbox.set_option(Opt::MayHaveError, true);
        }
        self.pace.look_soon();
        Sent::LeftToKernel
    }

    #[inline(always)]
    pub(super) fn carry_out(
        self: &Arc<Self>,
        fd: RawFd,
        plan: &Plan,
        message: &Outgoing<'_>,
        likeness: Option<Likeness>,
        now: Tick,
    ) -> Result<Sent> {
        let (parts, bytes, flags) = (message.parts, message.bytes(), message.flags);
        let is_segmented = plan.segment_bytes != 0 && bytes > plan.segment_bytes.into();
        let segment_bytes = if is_segmented { plan.segment_bytes } else { 0 };
        if is_segmented && bytes > usize::from(segment_bytes) * MOST_SEGMENTS {
            return self.fall_back(Counter::FallbackUnsupported);
        }
        let packet_bytes = if is_segmented { segment_bytes.into() } else { bytes };
        if (is_segmented || plan.forbids_fragments)
            && packet_bytes > ALWAYS_FITS_BYTES
            && !self.fits_one_packet(&plan.target, packet_bytes, now)
        {
            self.note_fallback(plan.target.destination);
            return Ok(self.leave_send_to_kernel());
        }
        let (tos, ttl) = (plan.tos, plan.ttl);
        let has_own_limit = plan.segment_bytes != 0 || plan.forbids_fragments;
        let most_bytes = if has_own_limit { bytes } else { plan.most_bytes() };
        let precedent =
            likeness.filter(|_| !is_segmented).map(|likeness| Precedent { likeness, most_bytes });
        let is_hurried = flags & libc::MSG_DONTWAIT != 0;
        let datagram = Datagram {
            parts,
            bytes,
            tos,
            ttl,
            segment_bytes,
            is_under_way: false,
            is_hurried,
            precedent,
        };
        match self.try_send(&plan.target, &datagram, now) {
            Ok(()) => Ok(Sent::Routed(bytes)),
            Err(declined) => self.persist(fd, &plan.target, &datagram, declined),
        }
    }

    #[inline(never)]
    fn persist(
        self: &Arc<Self>,
        fd: RawFd,
        target: &Target,
        datagram: &Datagram<'_>,
        mut declined: Declined,
    ) -> Result<Sent> {
        let timeout = self.inbox.timeout(Opt::SendTimeout);
        let mut wait = Wait::new(timeout);
        loop {
            match declined {
                Declined::Unrouted => return Ok(self.leave_send_to_kernel()),
                Declined::Fallback(reason) => {
                    if reason == Counter::FallbackNoSocket {
                        self.expect_refusal(target);
                    }
                    self.note_fallback(target.destination);
                    return self.fall_back(reason);
                }
                Declined::Joined => return self.send_segments(fd, target, datagram),
                Declined::Stalled | Declined::QueueFull if datagram.is_under_way => {}
                Declined::Stalled | Declined::QueueFull | Declined::HeldBack => {
                    if !self.may_sleep_for(datagram) || wait.is_over() {
                        self.add_obstacle(target);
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
            if declined != Declined::HeldBack || !self.refuse_to_wait_for_itself() {
                self.await_room(target, &mut wait);
            }
            match self.try_send(target, datagram, Tick::now()) {
                Ok(()) => return Ok(Sent::Routed(datagram.bytes)),
                Err(again) => declined = again,
            }
        }
    }

    fn fall_back(&self, reason: Counter) -> Result<Sent> {
        if !settings::get().fallback {
            let is_unheld = reason == Counter::FallbackNoSocket;
            return Err(if is_unheld { Errno::CONNREFUSED } else { Errno::HOSTUNREACH });
        }
        stats::add(reason, 1);
        Ok(self.leave_send_to_kernel())
    }

    /// Once the first segment has gone, the call can only succeed.
    fn send_segments(
        self: &Arc<Self>,
        fd: RawFd,
        target: &Target,
        whole: &Datagram<'_>,
    ) -> Result<Sent> {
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
            let sent = match self.try_send(target, &datagram, Tick::now()) {
                Ok(()) => continue,
                Err(declined) => self.persist(fd, target, &datagram, declined),
            };
            match sent {
                Ok(Sent::Routed(_)) => {}
                _ if !is_under_way => return sent,
                Ok(Sent::LeftToKernel) => {
                    let _ =
                        self.kernel_send(fd, &Plan::plain(*target, whole.tos, whole.ttl), segment);
                }
                Err(_) => stats::add(Counter::LostNoSocket, 1),
            }
        }
        Ok(Sent::Routed(whole.bytes))
    }
}

/// Whether a routed send could have made such a record of joined datagrams.
pub(crate) fn is_segmented(kind: Kind, segment_bytes: u16, bytes: usize) -> bool {
    let segment_bytes = usize::from(segment_bytes);
    kind == Kind::Udp && bytes > segment_bytes && bytes <= segment_bytes * MOST_SEGMENTS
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

pub(super) fn joined(parts: &[IoSlice<'_>]) -> Vec<u8> {
    parts.iter().fold(Vec::new(), |mut all, part| {
        all.extend_from_slice(part);
        all
    })
}
