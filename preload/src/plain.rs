//! Waiting in the kernel on a UDP socket that is not routed. Another thread's send may route it
//! meanwhile, and routed datagrams could not wake the waiter, so until it is back the socket takes
//! none.

use std::os::fd::RawFd;

use crate::table::{self, Slot, Use};
use crate::{call, files};

pub struct PlainWait {
    slot: &'static Slot,
    fd: RawFd,
}

impl PlainWait {
    /// `None` if the socket has just become routed.
    #[inline(always)]
    pub fn begin(fd: RawFd) -> Option<Self> {
        let slot = table::slot(fd)?;
        slot.count_plain_waiter(1);
        Some(Self { slot, fd }).filter(|_| slot.usage() == Use::Plain)
    }
}

impl Drop for PlainWait {
    #[inline(always)]
    fn drop(&mut self) {
        self.slot.count_plain_waiter(-1);
        if self.slot.usage() == Use::Routed {
            open(self.fd);
        }
    }
}

#[cold]
#[inline(never)]
fn open(fd: RawFd) {
    call::inside(|| files::after_plain_wait(fd)).unwrap_or_else(|| files::after_plain_wait(fd));
}

/// Runs `in_kernel` if all of `descriptors` are foreign, but for a few plain sockets.
#[inline(always)]
pub fn wait_on<R>(
    descriptors: impl Iterator<Item = RawFd>,
    in_kernel: impl FnOnce() -> R,
) -> Option<R> {
    // No section has begun, so nothing may be allocated.
    let mut waits = [const { None }; 4];
    let mut places = waits.iter_mut();
    for fd in descriptors {
        match table::usage(fd) {
            Use::Foreign => {}
            Use::Plain => *places.next()? = Some(PlainWait::begin(fd)?),
            _ => return None,
        }
    }
    Some(in_kernel())
}
