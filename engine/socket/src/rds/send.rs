//! `sendmsg` on an RDS socket, and telling a refused sender when the congestion has passed.

use std::ffi::c_int;
use std::io::IoSlice;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use keelgram_ops::stats::{self, Counter};
use keelgram_proto::{Envelope, Kind, MAX_MESSAGE_BYTES};
use keelgram_shm::Record;
use keelgram_sys::clock::Tick;
use keelgram_sys::cmsg::{ControlWriter, control_messages};
use keelgram_sys::raw::{Incoming, Outgoing, Received};
use keelgram_sys::section::{Interruption, interruption};
use keelgram_sys::{Errno, Result, Throttle, sockaddr};

use super::{SOL_RDS, decode, is_usable};
use crate::routes::{Path, Target};
use crate::send::{Datagram, Declined};
use crate::shortcut::Precedent;
use crate::wait::Wait;
use crate::{Opt, RESTART, Socket};

const CMSG_CONG_UPDATE: c_int = 5;
/// The control messages that ask for one-sided RDMA: transfer, map, the four atomics, and the
/// asynchronous send of Oracle's kernels.
const RDMA_MESSAGES: [c_int; 7] = [1, 3, 6, 7, 8, 9, 10];

/// Ends of congestion that the program has yet to hear of.
#[derive(Default)]
pub struct Notices {
    /// With `RDS_CONG_MONITOR`: bit `port % 64` for each port that recovered.
    ports: AtomicU64,
    /// Without it: the next poll reports input, once.
    news: AtomicBool,
}

impl Notices {
    #[inline(always)]
    pub fn is_pending(&self) -> bool {
        self.ports.load(Relaxed) != 0
    }

    #[inline]
    pub fn has_news(&self) -> bool {
        self.news.load(Relaxed) || self.is_pending()
    }

    pub fn give_news(&self) {
        self.news.store(true, Relaxed);
    }

    #[inline]
    pub fn take_news(&self) -> bool {
        self.news.load(Relaxed) && self.news.swap(false, Relaxed)
    }
}

impl Socket {
    #[inline(always)]
    pub fn send_rds(self: &Arc<Self>, message: &Outgoing<'_>, now: Tick) -> Result<usize> {
        let bytes = match self.send_by_shortcut(message, now) {
            Some(bytes) => bytes,
            None => self.check_and_send(*message, now)?,
        };
        stats::add(Counter::RdsSendQueued, 1);
        Ok(bytes)
    }

    #[inline(never)]
    fn check_and_send(self: &Arc<Self>, message: Outgoing<'_>, now: Tick) -> Result<usize> {
        let likeness = self.likeness(&message);
        let precedent =
            likeness.map(|likeness| Precedent { likeness, most_bytes: self.most_bytes() });
        let target = self.check(&message)?;
        let (parts, bytes) = (message.parts, message.bytes());
        let datagram = Datagram {
            parts,
            bytes,
            tos: 0,
            ttl: 0,
            segment_bytes: 0,
            is_under_way: false,
            is_hurried: message.flags & libc::MSG_DONTWAIT != 0,
            precedent,
        };
        if !self.inbox.is(Opt::HasSent) {
            self.inbox.set_option(Opt::HasSent, true);
        }
        let is_answered = target.destination.port() == 0 && self.answer_ping(&target, now);
        if !is_answered && let Err(declined) = self.try_send(&target, &datagram, now) {
            self.persist_rds(&target, &datagram, message.flags, declined)?;
        }
        Ok(bytes)
    }

    fn most_bytes(&self) -> usize {
        MAX_MESSAGE_BYTES.min(self.send_limit())
    }

    /// Linux's checks, in its order.
    fn check(&self, message: &Outgoing<'_>) -> Result<Target> {
        if message.flags & !(libc::MSG_DONTWAIT | libc::MSG_ZEROCOPY) != 0 {
            return Err(Errno::OPNOTSUPP);
        }
        let names = self.names();
        let destination = match message.name {
            None | Some([]) => names.peer,
            Some(name) => Some(decode(name).filter(|it| is_usable(*it)).ok_or(Errno::INVAL)?),
        };
        let (local, destination) = names.local.zip(destination).ok_or(Errno::NOTCONN)?;
        if local.is_ipv4() != destination.is_ipv4() {
            return Err(Errno::OPNOTSUPP);
        }
        let (device, own_device) = (sockaddr::scope(destination), sockaddr::scope(local));
        if device != 0 && own_device != 0 && device != own_device {
            return Err(Errno::INVAL);
        }
        if message.bytes() > self.most_bytes() {
            return Err(Errno::MSGSIZE);
        }
        for control in control_messages(message.control) {
            match control {
                Some((SOL_RDS, kind, _)) if RDMA_MESSAGES.contains(&kind) => {
                    return Err(Errno::OPNOTSUPP);
                }
                Some((SOL_RDS, _, _)) | None => return Err(Errno::INVAL),
                Some(_) => {}
            }
        }
        Ok(Target {
            destination,
            source: Some(local.ip()),
            source_port: local.port(),
            device,
            dscp: 0,
        })
    }

    /// This host answers for its own addresses.
    fn answer_ping(&self, target: &Target, now: Tick) -> bool {
        let route = self.route(target, now);
        if matches!(route.path, Path::Net | Path::Unrouted) {
            return false;
        }
        let (source, destination) = (target.destination, route.source);
        let pong = Envelope { kind: Kind::Rds, source, destination, tos: 0, ttl: 0 };
        if self.inbox.push(&Record::new(&pong, route.interface), &[IoSlice::new(&[])], 0).is_ok() {
            stats::add(Counter::RdsPings, 1);
        }
        true
    }

    #[inline(never)]
    fn persist_rds(
        self: &Arc<Self>,
        target: &Target,
        datagram: &Datagram<'_>,
        flags: c_int,
        mut declined: Declined,
    ) -> Result<()> {
        let is_nonblocking = flags & libc::MSG_DONTWAIT != 0 || self.is_nonblocking();
        let timeout = self.inbox.timeout(Opt::SendTimeout);
        // Only a full send queue heeds the timeout.
        let (mut congestion, mut queueing) = (Wait::new(None), Wait::new(timeout));
        loop {
            let (wait, may_restart) = match declined {
                Declined::Stalled if is_nonblocking => {
                    self.add_obstacle(target);
                    stats::add(Counter::Enobufs, 1);
                    return Err(Errno::NOBUFS);
                }
                Declined::QueueFull if is_nonblocking => {
                    stats::add(Counter::Ewouldblocks, 1);
                    stats::waits::add_refusal(Kind::Rds, target.destination);
                    self.note_refusal();
                    return Err(Errno::AGAIN);
                }
                Declined::QueueFull if queueing.is_over() => return Err(Errno::TIMEDOUT),
                Declined::Stalled | Declined::HeldBack => (&mut congestion, true),
                Declined::QueueFull => (&mut queueing, timeout.is_none()),
                Declined::Fallback(Counter::FallbackResources) => return Err(Errno::NOMEM),
                Declined::Fallback(Counter::FallbackNoLink) => {
                    note_unlinked(target.destination);
                    return Err(Errno::HOSTUNREACH);
                }
                Declined::Fallback(Counter::FallbackUntrusted) => return Err(Errno::ACCESS),
                Declined::Fallback(_) | Declined::Unrouted | Declined::Joined => {
                    note_unheld(target.destination);
                    return Ok(());
                }
            };
            match interruption() {
                Some(Interruption::Restart) if may_restart => return Err(RESTART),
                Some(_) => return Err(Errno::INTR),
                None => self.await_room(target, wait),
            }
            match self.try_send(target, datagram, Tick::now()) {
                Ok(()) => return Ok(()),
                Err(again) => declined = again,
            }
        }
    }

    pub(crate) fn note_relief(&self, port: u16) {
        if self.kind() == Kind::Rds {
            if self.inbox.is(Opt::CongestionMonitor) {
                self.notices.ports.fetch_or(1 << (port % 64), Relaxed);
            } else {
                self.notices.give_news();
            }
        }
    }

    #[inline]
    pub(crate) fn take_notice(&self, room: &mut Incoming<'_, '_>) -> Option<Received> {
        self.notices.is_pending().then(|| {
            let mut received = Received::default();
            let ports = self.notices.ports.swap(0, Relaxed);
            ControlWriter { room: room.control, received: &mut received }.put(
                SOL_RDS,
                CMSG_CONG_UPDATE,
                &ports,
            );
            received
        })
    }

    pub(crate) fn note_local_connection(&self, peer: IpAddr) {
        let [high, low] = sockaddr::ip_words(peer);
        if [self.inbox.option(Opt::LastPeerHigh), self.inbox.option(Opt::LastPeerLow)]
            != [high, low]
        {
            self.inbox.set_option(Opt::LastPeerHigh, high);
            self.inbox.set_option(Opt::LastPeerLow, low);
        }
    }
}

/// As on Linux, the message vanishes and the sender is not told.
fn note_unheld(destination: SocketAddr) {
    static LOSSES: Throttle = Throttle::new();
    stats::add(Counter::LostNoSocket, 1);
    if LOSSES.allow() {
        tracing::warn!("dropped an RDS message: no socket holds {destination}");
    }
}

fn note_unlinked(destination: SocketAddr) {
    static REFUSALS: Throttle = Throttle::new();
    stats::add(Counter::LostNoLink, 1);
    if REFUSALS.allow() {
        tracing::warn!("refused an RDS message: no link in KEELGRAM_LINKS reaches {destination}");
    }
}
