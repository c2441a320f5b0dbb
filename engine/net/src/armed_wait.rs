//! A thread's sleep on a shard's links.

use std::os::fd::RawFd;

use keelgram_sys::process;

use crate::driver::Driver;
use crate::{Net, Sockets};

/// A thread's promise to call [`Self::take_packets`] when [`Self::fd`] turns readable.
pub struct ArmedWait<S: Sockets> {
    net: &'static Net<S>,
    /// `None` for a follower.
    fd: Option<RawFd>,
    generation: u32,
    link_events: u64,
}

impl<S: Sockets> ArmedWait<S> {
    pub(crate) fn begin(net: &'static Net<S>) -> Option<Self> {
        let arm = |driver: &mut Driver<S>| (driver.arm(), driver.endpoint.link_events());
        let (fd, link_events) = net.with_driver(arm)?;
        Some(Self { net, fd, generation: process::generation(), link_events })
    }

    /// Negative, which `poll` ignores, if other threads watch the links.
    pub fn fd(&self) -> RawFd {
        self.fd.unwrap_or(-1)
    }

    /// Says whether anything but heartbeats has come since the links were armed.
    pub fn take_packets(&self) -> bool {
        if self.fd.is_none() {
            return true;
        }
        let link_events = self.net.with_driver(|driver| {
            driver.poll_and_flush();
            driver.endpoint.link_events()
        });
        link_events != Some(self.link_events)
    }
}

impl<S: Sockets> Drop for ArmedWait<S> {
    fn drop(&mut self) {
        // A signal handler may have forked meanwhile.
        if self.generation == process::generation() {
            self.net.with_driver(|driver| driver.disarm(self.fd.is_some()));
        }
    }
}
