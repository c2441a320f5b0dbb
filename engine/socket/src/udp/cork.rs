//! `MSG_MORE` and `UDP_CORK`, which make one datagram of several sends.

use std::ffi::c_int;
use std::io::IoSlice;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use keelgram_sys::clock::Tick;
use keelgram_sys::raw::Outgoing;
use keelgram_sys::{Errno, Result};

use super::send::{Plan, Sent, joined};
use crate::{RESTART, Socket};

/// A datagram that is being held back.
pub struct Corked {
    /// `None`: it is the kernel that holds one.
    plan: Option<Plan>,
    payload: Vec<u8>,
}

impl Socket {
    #[cold]
    pub(super) fn send_corked(
        self: &Arc<Self>,
        fd: RawFd,
        message: &Outgoing<'_>,
        holds_on: bool,
    ) -> Result<Sent> {
        let corked = self.take_cork();
        let mut corked = match corked {
            Some(corked) => corked,
            None => Corked { plan: self.plan(fd, message)?, payload: Vec::new() },
        };
        let Some(plan) = corked.plan else {
            if holds_on {
                self.put_cork(corked);
            }
            return Ok(self.leave_send_to_kernel());
        };
        let (held, bytes) = (corked.payload.len(), message.bytes());
        if bytes > plan.most_bytes() - held {
            return Err(Errno::MSGSIZE);
        }
        corked.payload.extend(joined(message.parts));
        if holds_on {
            self.put_cork(corked);
        } else if let Err(error) = self.flush(fd, &plan, &corked.payload, message.flags) {
            if matches!(error, Errno::AGAIN | Errno::INTR | RESTART) {
                corked.payload.truncate(held);
                self.put_cork(corked);
            }
            return Err(error);
        }
        Ok(Sent::Routed(bytes))
    }

    pub(super) fn uncork(self: &Arc<Self>, fd: RawFd, flags: c_int) -> Result<()> {
        match self.take_cork() {
            Some(Corked { plan: Some(plan), payload }) => self.flush(fd, &plan, &payload, flags),
            _ => Ok(()),
        }
    }

    fn flush(self: &Arc<Self>, fd: RawFd, plan: &Plan, payload: &[u8], flags: c_int) -> Result<()> {
        let message = Outgoing { parts: &[IoSlice::new(payload)], flags, ..Outgoing::default() };
        match self.carry_out(fd, plan, &message, None, Tick::now())? {
            Sent::Routed(_) => Ok(()),
            Sent::LeftToKernel => self.kernel_send(fd, plan, payload),
        }
    }

    fn take_cork(&self) -> Option<Corked> {
        let mut sending = self.sending.lock();
        self.is_corked.store(false, Relaxed);
        sending.cork.take()
    }

    fn put_cork(&self, corked: Corked) {
        let mut sending = self.sending.lock();
        self.is_corked.store(true, Relaxed);
        sending.cork = Some(corked);
    }
}
