//! Leaving every UDP socket to the kernel, before a sandbox takes away the library's system calls.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use keelgram_shm::{Flags, Inbox};
use keelgram_sys::raw::{Incoming, Received};
use keelgram_sys::{Result, background, fd, raw, sleep};

use crate::receive::Front;
use crate::{RESTART, Runtime, Socket};

/// Time for a sender that has just chosen the inbox to finish writing.
const WRITE_UNDER_WAY: Duration = Duration::from_millis(2);
const DOOR_TRIES: usize = 500;

/// What is sent from now on goes by kernel UDP, and what this process has queued is delivered.
pub fn turn_senders_away(runtime: &'static Runtime) {
    let sockets = runtime.registry().all();
    // A shut door would turn away the new holder that these datagrams wait for.
    while sockets.iter().any(|socket| socket.handover().is_pending() && socket.waiter().has_input())
    {
        sleep::briefly(Duration::from_millis(1));
    }
    runtime.multicast().finish();
    sockets.iter().for_each(|socket| socket.kernel().take_over_receiving());
    runtime.shards().drain();
    background::end();
    crate::udp::headroom::end(runtime);
}

/// Moves what waits at the doors into the inboxes, which can be read with no system call.
pub fn collect_stragglers(runtime: &Runtime) {
    let sockets = runtime.registry().all();
    for socket in &sockets {
        // Another thread may have made it since the others were turned away.
        socket.kernel().take_over_receiving();
        for _ in (0..DOOR_TRIES)
            .take_while(|_| socket.door().own().is_some() && !socket.door_server().answer())
        {
            sleep::briefly(Duration::from_micros(100));
        }
    }
    if !sockets.is_empty() {
        sleep::briefly(WRITE_UNDER_WAY);
    }
}

/// Closes the library's descriptors. The sockets stay in the registry, and so stay mapped.
pub fn close_down(runtime: &'static Runtime) {
    runtime
        .registry()
        .all()
        .iter()
        .for_each(|socket| socket.inbox().set(Flags::NOTIFY_ALWAYS, false));
    runtime.shards().in_use().for_each(|net| net.end());
    fd::close_all();
}

/// What a socket still had in its inbox when the library stepped aside.
#[derive(Clone, Copy)]
pub struct Leftovers<'a> {
    socket: &'a Arc<Socket>,
    inbox: &'a Inbox,
}

impl<'a> Leftovers<'a> {
    #[inline(always)]
    pub(crate) fn new(socket: &'a Arc<Socket>) -> Self {
        Self { socket, inbox: socket.inbox() }
    }

    pub fn has_any(self) -> bool {
        self.socket.waiter().has_datagram()
    }

    /// Like `receive`, but only from the inbox.
    #[cold]
    pub fn receive(self, fd: RawFd, room: &mut Incoming<'_, '_>) -> Result<Received> {
        if room.flags & libc::MSG_ERRQUEUE != 0 {
            return raw::receive(fd, room);
        }
        let mut received = Received::default();
        match self.socket.receiver().take_from_inbox(room, false, &mut received) {
            Front::Taken => Ok(received),
            _ => Err(RESTART),
        }
    }

    pub fn next_length(self) -> Option<usize> {
        self.inbox.queue().front().map(|slot| slot.bytes)
    }
}
