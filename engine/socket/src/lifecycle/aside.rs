//! Leaving every UDP socket to the kernel, before a sandbox takes away the library's system calls.

use std::os::fd::RawFd;
use std::time::Duration;

use keelgram_shm::Flag;
use keelgram_sys::raw::{self, Incoming, Received};
use keelgram_sys::{Result, background, fd, sleep};

use crate::receive::Front;
use crate::runtime::net;
use crate::{RESTART, Socket, registry};

/// Time for a sender that has just chosen the inbox to finish writing.
const WRITE_UNDER_WAY: Duration = Duration::from_millis(2);
const DOOR_TRIES: usize = 500;

/// What is sent from now on goes by kernel UDP, and what this process has queued is delivered.
pub fn turn_senders_away() {
    let sockets = registry::all();
    // A shut door would turn away the new holder that these datagrams wait for.
    while sockets.iter().any(|socket| socket.duties.is_lent() && socket.has_input()) {
        sleep::briefly(Duration::from_millis(1));
    }
    sockets.iter().for_each(|socket| socket.leave_to_kernel());
    net().drain();
    background::end();
}

/// Moves what waits at the doors into the inboxes, which can be read with no system call.
pub fn collect_stragglers() {
    let sockets = registry::all();
    for socket in &sockets {
        // Another thread may have made it since the others were turned away.
        socket.leave_to_kernel();
        for _ in (0..DOOR_TRIES).take_while(|_| socket.door.is_some() && !socket.answer_door()) {
            sleep::briefly(Duration::from_micros(100));
        }
    }
    if !sockets.is_empty() {
        sleep::briefly(WRITE_UNDER_WAY);
    }
}

/// Closes the library's descriptors. The sockets stay in the registry, and so stay mapped.
pub fn close_down() {
    registry::all().iter().for_each(|socket| socket.inbox.set(Flag::Mirror, false));
    net().end();
    fd::close_all();
}

impl Socket {
    pub fn has_leftovers(&self) -> bool {
        self.has_datagram()
    }

    /// Like `receive`, but only from the inbox.
    #[cold]
    pub fn receive_leftover(&self, fd: RawFd, room: &mut Incoming<'_, '_>) -> Result<Received> {
        if room.flags & libc::MSG_ERRQUEUE != 0 {
            return raw::receive(fd, room);
        }
        let mut received = Received::default();
        match self.take_from_inbox(room, false, &mut received) {
            Front::Taken => Ok(received),
            _ => Err(RESTART),
        }
    }

    pub fn leftover_length(&self) -> Option<usize> {
        self.inbox.queue().front().map(|slot| slot.bytes)
    }
}
