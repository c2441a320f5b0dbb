//! `SO_REUSEPORT` groups that a BPF program steers. Only the kernel can run it, so every member
//! receives by kernel UDP, although the program is attached through just one.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use keelgram_shm::Record;
use keelgram_sys::section::uncancellable;
use keelgram_sys::{diag, raw, sleep};

use crate::Socket;
use crate::door::DoorName;
use crate::door::message::{DoorMessage, Purpose};
use crate::door::sign::Sign;

/// Each call at another member's door takes a descriptor.
const CALLS_AT_ONCE: usize = 8;
/// How long members in other processes get to hear the news before the program goes on.
const NEWS_WAIT: Duration = Duration::from_millis(200);

/// A program has been attached through `socket`, or `socket` has brought one to a port.
pub(super) fn steer(socket: &Arc<Socket>) {
    leave(socket);
    let (mut calls, deadline) = (Vec::new(), Instant::now() + NEWS_WAIT);
    for cookie in other_members(socket) {
        match socket.runtime().registry().by_cookie(cookie) {
            Some(member) => leave(&member),
            None => calls.extend(call(DoorName::Udp(cookie))),
        }
        if calls.len() == CALLS_AT_ONCE {
            await_answers(std::mem::take(&mut calls), deadline);
        }
    }
    await_answers(calls, deadline);
}

/// Call when `socket` has joined a group, or another member says that the group has changed.
pub(crate) fn review(socket: &Arc<Socket>) {
    if !socket.inbox().state().reuses_port() || socket.inbox().state().is_steered() {
        return;
    }
    let is_steered = |cookie| match socket.runtime().registry().by_cookie(cookie) {
        Some(member) => member.inbox().state().is_steered(),
        None => Sign::Steered.is_at(DoorName::Udp(cookie)),
    };
    if other_members(socket).into_iter().any(is_steered) {
        leave(socket);
    }
}

fn leave(socket: &Arc<Socket>) {
    socket.inbox().state().set_steered(true);
    socket.door().post(Sign::Steered);
    socket.kernel().take_over_receiving();
}

fn other_members(socket: &Arc<Socket>) -> Vec<u64> {
    let local = socket.names().local.filter(|name| name.port() != 0);
    let members = local.and_then(|name| diag::udp_holders(name).ok()).unwrap_or_default();
    members.iter().map(|it| it.cookie).filter(|&cookie| cookie != socket.cookie()).collect()
}

/// An empty query asks a holder to `review` its group.
fn call(door: DoorName) -> Option<OwnedFd> {
    let (connection, _) = door.connect().ok()?;
    DoorMessage::send(connection.as_fd(), Purpose::Query, &Record::default(), &[], None).ok()?;
    Some(connection)
}

fn await_answers(calls: Vec<OwnedFd>, deadline: Instant) {
    for connection in calls {
        let mut entry = [raw::poll_entry(connection.as_raw_fd(), libc::POLLIN)];
        let left = deadline.saturating_duration_since(Instant::now());
        let _ = uncancellable(|| sleep::poll(&mut entry, Some(left), None));
    }
}
