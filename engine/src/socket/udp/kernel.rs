//! Kernel UDP for a datagram that no call of the program can carry.

use std::ffi::c_int;
use std::io::IoSlice;
use std::net::SocketAddr;
use std::os::fd::RawFd;

use super::send::Plan;
use crate::envelope::Envelope;
use crate::socket::Socket;
use crate::socket::routes::Target;
use crate::sys::cmsg::ControlWriter;
use crate::sys::raw::{self, Outgoing, Received};
use crate::sys::{Errno, Result, sockaddr};

impl Socket {
    /// Sends from the program's own socket, without waiting: a proof of holding the port, or a queued
    /// datagram that no link can carry after all.
    pub fn send_through_kernel(&self, envelope: &Envelope, payload: &[u8]) -> std::io::Result<()> {
        let (destination, source) = (envelope.destination, envelope.source);
        let target = Target {
            destination,
            source: Some(source.ip()),
            source_port: source.port(),
            device: 0,
        };
        let plan = Plan::plain(target, envelope.tos, envelope.ttl);
        self.leave_send_to_kernel();
        Ok(self
            .with_descriptor(|fd| self.kernel_send(fd, &plan, payload))
            .unwrap_or(Err(Errno::BADF))?)
    }

    pub(super) fn kernel_send(&self, fd: RawFd, plan: &Plan, payload: &[u8]) -> Result<()> {
        let Target { destination, source, device, .. } = plan.target;
        let (mut control, mut written) = ([0; 160], Received::default());
        let mut out = ControlWriter { room: &mut control, received: &mut written };
        out.put(libc::SOL_UDP, libc::UDP_SEGMENT, &plan.segment_bytes);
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
            parts: &[IoSlice::new(payload)],
            control: &control[..written.control_bytes],
            flags: libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL,
        };
        raw::send(fd, &message).map(drop)
    }
}
