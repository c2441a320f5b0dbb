//! The fast lane: sends and receives that need no decision and no sleep.
//!
//! An ordinary call counts a reference to its socket, takes the sender's mutex and checks everything.
//! A lane belongs to one descriptor number. It learns from an ordinary call what the next will need,
//! and keeps that for the rest of the tick, behind a lock that takes one locked instruction. A call
//! that finds the lock taken, or anything changed, has no effect and goes the ordinary way. So a holder
//! never waits for long, and neither does `close`, which takes both locks. Work on the links, which
//! has a lock of its own, is done after the lane's has been let go.

mod receive;
mod send;
mod side;

use std::os::fd::RawFd;
use std::sync::Arc;

pub use self::receive::ReceiveLane;
pub use self::send::SendLane;
pub use self::side::Traffic;
use crate::Socket;

/// Its sends and receives leave `errno` alone.
pub struct Lane {
    pub fd: RawFd,
    pub send: SendLane,
    pub receive: ReceiveLane,
}

impl Lane {
    pub fn new(fd: RawFd) -> Self {
        Self { fd, send: SendLane::default(), receive: ReceiveLane::default() }
    }

    /// Waits for the calls that are in the lane, and forgets what it has learnt. A forked child must
    /// call this too. The caller holds a lock that `fork` takes.
    pub fn attach(&self, socket: Option<&Arc<Socket>>) {
        self.send.attach(socket);
        self.receive.attach(socket);
    }
}
