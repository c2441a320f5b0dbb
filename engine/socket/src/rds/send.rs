//! `sendmsg` on an RDS socket.

use std::ffi::c_int;
use std::io::IoSlice;
use std::net::SocketAddr;
use std::sync::Arc;

use keelgram_ops::stats;
use keelgram_ops::stats::Counter;
use keelgram_proto::{Envelope, Fallback, Kind, Loss, MAX_MESSAGE_BYTES, SendError};
use keelgram_shm::{Inbox, Record};
use keelgram_sys::clock::Tick;
use keelgram_sys::cmsg::control_messages;
use keelgram_sys::raw::Outgoing;
use keelgram_sys::section::{Interruption, interruption};
use keelgram_sys::{Errno, Result, sockaddr, throttled};

use crate::rds::{SOL_RDS, decode, is_usable};
use crate::send::Datagram;
use crate::send::cache::Cacheable;
use crate::send::routes::{Path, Target};
use crate::wait::Wait;
use crate::{RESTART, Socket};

/// The control messages that ask for one-sided RDMA: transfer, map, the four atomics, and the
/// asynchronous send of Oracle's kernels.
const RDMA_MESSAGES: [c_int; 7] = [1, 3, 6, 7, 8, 9, 10];

/// Applies RDS's rules to a send.
#[derive(Clone, Copy)]
pub(crate) struct RdsSender<'a> {
    socket: &'a Arc<Socket>,
    inbox: &'a Inbox,
}

impl<'a> RdsSender<'a> {
    #[inline(always)]
    pub(crate) fn new(socket: &'a Arc<Socket>) -> Self {
        Self { socket, inbox: socket.inbox() }
    }

    #[inline(always)]
    pub(crate) fn send(self, message: &Outgoing<'_>, now: Tick) -> Result<usize> {
        let bytes = match self.socket.repeater().send_as_cached(message, now) {
            Some(bytes) => bytes,
            None => self.check_and_send(*message, now)?,
        };
        stats::add(Counter::RdsSendQueued, 1);
        Ok(bytes)
    }

    #[inline(never)]
    fn check_and_send(self, message: Outgoing<'_>, now: Tick) -> Result<usize> {
        let key = self.socket.repeater().key(&message);
        let cacheable = key.map(|key| Cacheable { key, max_bytes: self.max_bytes() });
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
            cacheable,
        };
        if !self.inbox.state().has_sent() {
            self.inbox.state().set_has_sent(true);
        }
        let is_answered = target.destination.port() == 0 && self.answer_ping(&target, now);
        if !is_answered && let Err(refusal) = self.socket.sender().try_send(&target, &datagram, now)
        {
            self.persist(&target, &datagram, message.flags, refusal)?;
        }
        Ok(bytes)
    }

    fn max_bytes(self) -> usize {
        MAX_MESSAGE_BYTES.min(self.socket.sender().limit())
    }

    /// Linux's checks, in its order.
    fn check(self, message: &Outgoing<'_>) -> Result<Target> {
        if message.flags & !(libc::MSG_DONTWAIT | libc::MSG_ZEROCOPY) != 0 {
            return Err(Errno::OPNOTSUPP);
        }
        let names = self.socket.names();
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
        if message.bytes() > self.max_bytes() {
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
    fn answer_ping(self, target: &Target, now: Tick) -> bool {
        let route = self.socket.sender().route(target, now);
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
    fn persist(
        self,
        target: &Target,
        datagram: &Datagram<'_>,
        flags: c_int,
        mut refusal: SendError,
    ) -> Result<()> {
        let is_nonblocking = flags & libc::MSG_DONTWAIT != 0 || self.socket.is_nonblocking();
        let timeout = self.inbox.state().send_timeout();
        // Only a full send queue heeds the timeout.
        let (mut congestion, mut queueing) =
            (Wait::on(self.socket, None), Wait::on(self.socket, timeout));
        loop {
            let (wait, may_restart) = match refusal {
                SendError::Stalled if is_nonblocking => {
                    self.socket.blocked().add(target);
                    stats::add(Counter::Enobufs, 1);
                    return Err(Errno::NOBUFS);
                }
                SendError::QueueFull if is_nonblocking => {
                    stats::add(Counter::Ewouldblocks, 1);
                    stats::waits::add_refusal(Kind::Rds, target.destination);
                    self.socket.blocked().note_refusal();
                    return Err(Errno::AGAIN);
                }
                SendError::QueueFull if queueing.is_over() => return Err(Errno::TIMEDOUT),
                SendError::Stalled | SendError::HeldBack => (&mut congestion, true),
                SendError::QueueFull => (&mut queueing, timeout.is_none()),
                SendError::Kernel(Fallback::Resources) => return Err(Errno::NOMEM),
                SendError::Kernel(Fallback::NoLink) => {
                    note_unlinked(target.destination);
                    return Err(Errno::HOSTUNREACH);
                }
                SendError::Kernel(Fallback::Untrusted) => return Err(Errno::ACCESS),
                SendError::Kernel(_) | SendError::Unrouted | SendError::Segmented => {
                    note_unheld(target.destination);
                    return Ok(());
                }
            };
            match interruption() {
                Some(Interruption::Restart) if may_restart => return Err(RESTART),
                Some(_) => return Err(Errno::INTR),
                None => self.socket.gate().await_room(target, wait),
            }
            match self.socket.sender().try_send(target, datagram, Tick::now()) {
                Ok(()) => return Ok(()),
                Err(again) => refusal = again,
            }
        }
    }
}

/// As on Linux, the message vanishes and the sender is not told.
fn note_unheld(destination: SocketAddr) {
    stats::add(Loss::NoSocket.into(), 1);
    throttled!(warn, "dropped an RDS message: no socket holds {destination}");
}

fn note_unlinked(destination: SocketAddr) {
    stats::add(Loss::NoLink.into(), 1);
    throttled!(warn, "refused an RDS message: no link in KEELGRAM_LINKS reaches {destination}");
}
