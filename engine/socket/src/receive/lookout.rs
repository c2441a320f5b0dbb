//! When a reader asks the kernel about the kernel socket and the door, and what it last heard.
//!
//! Races between threads cost only an extra or a later look.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use keelgram_sys::clock::Tick;
use keelgram_sys::{process, raw};

use crate::wait::waiter::Sources;
use crate::{Socket, wait};

/// While the inbox is busy, the kernel socket and the door get one system call in this many
/// datagrams, and at least one a tick.
const DATAGRAMS_PER_LOOK: u32 = 512;

#[derive(Default)]
pub(crate) struct LookoutState {
    until_look: AtomicU32,
    looked_at: AtomicU64,
    is_kernel_ready: AtomicBool,
    /// The thread that last looked, or 0.
    reader: AtomicU64,
}

#[derive(Clone, Copy)]
pub(crate) struct Lookout<'a> {
    socket: &'a Arc<Socket>,
    state: &'a LookoutState,
}

impl<'a> Lookout<'a> {
    #[inline(always)]
    pub(crate) fn new(socket: &'a Arc<Socket>, state: &'a LookoutState) -> Self {
        Self { socket, state }
    }

    /// Counts a receive that does not look. False if no more may.
    #[inline(always)]
    pub(super) fn put_off(self) -> bool {
        let left = self.state.until_look.load(Relaxed).checked_sub(1);
        left.map(|left| self.state.until_look.store(left, Relaxed)).is_some()
    }

    #[inline(always)]
    pub(super) fn has_looked_at(self, now: Tick) -> bool {
        self.state.looked_at.load(Relaxed) == now.0
    }

    #[inline(always)]
    pub(super) fn look_if_due(self, fd: RawFd, now: Tick) {
        if !(self.put_off() && self.has_looked_at(now))
            && (self.socket.waiter().has_datagram() || wait::is_spinning())
        {
            self.look(fd);
        }
    }

    /// Has the next receive ask the kernel.
    pub(crate) fn look_soon(self) {
        self.state.until_look.store(0, Relaxed);
    }

    /// Asks the kernel, without waiting, about everything that is not the inbox.
    #[inline(never)]
    pub(super) fn look(self, fd: RawFd) {
        let Sources { kernel, door, .. } = self.sources(fd);
        let mut entries = [kernel, door];
        let _ = raw::poll_now(&mut entries);
        self.note_kernel_events(entries[0].revents);
        if entries[1].revents != 0 {
            self.socket.door_server().answer();
        }
        self.note_look();
        self.socket.door_server().await_other_answerer();
        self.socket.waiter().review();
    }

    pub(super) fn sources(self, fd: RawFd) -> Sources {
        let fd = if self.socket.descriptors().contains(fd) { fd } else { -1 };
        self.socket.waiter().sources(fd, libc::POLLIN | libc::POLLRDHUP)
    }

    pub(super) fn note_look(self) {
        self.state.until_look.store(DATAGRAMS_PER_LOOK, Relaxed);
        self.state.looked_at.store(Tick::now().0, Relaxed);
        self.state.reader.store(process::thread(), Relaxed);
        if !self.socket.inbox().is_intact() {
            self.socket.receiver().abandon_inbox();
        }
    }

    /// Tells the socket what a wait has learnt about the kernel's side of it.
    pub(crate) fn note_kernel_events(self, events: i16) {
        if events & (libc::POLLIN | libc::POLLRDNORM | libc::POLLERR) != 0 {
            self.set_kernel_ready(true);
        }
        if events & libc::POLLERR != 0 {
            self.socket.inbox().state().set_may_have_error(true);
        }
    }

    #[inline(always)]
    pub(super) fn is_kernel_ready(self) -> bool {
        self.state.is_kernel_ready.load(Relaxed)
    }

    pub(super) fn set_kernel_ready(self, is_ready: bool) {
        self.state.is_kernel_ready.store(is_ready, Relaxed);
    }

    /// The thread of this process that has read the socket lately, if any has.
    pub(crate) fn last_reader(self) -> Option<u64> {
        Some(self.state.reader.load(Relaxed)).filter(|&thread| thread != 0)
    }
}
