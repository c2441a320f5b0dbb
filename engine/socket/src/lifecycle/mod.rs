//! Sockets through `setuid` and exit.

pub mod aside;

use std::sync::Arc;

use keelgram_ops::stats;
use keelgram_ops::stats::Counter;
use keelgram_proto::Loss;
use keelgram_shm::Flags;
use keelgram_sys::section::uncancellable;
use keelgram_sys::{process, sleep};

use crate::door::trust;
use crate::udp::headroom;
use crate::{Runtime, Socket};

/// Call before the effective user becomes `user`.
pub fn before_becoming(runtime: &Runtime, user: u32) {
    if process::user() == 0 && user != 0 {
        trust::issue_warrant(runtime, user);
    }
}

/// The new user is not entitled to the inboxes that the old one was granted.
pub fn after_changing_user(runtime: &'static Runtime) {
    runtime.multicast().close_feeds();
    runtime.door_clients().clear();
    runtime.mapped_inboxes().clear();
    drop(runtime.pool().end_epoch());
    for socket in runtime.registry().all() {
        socket.sender().forget_routes();
    }
}

/// Runs `leave`, after which the process ends, and counts what comes too late to be read. A socket
/// that another process may hold loses nothing by this one's end.
pub fn count_late_arrivals(runtime: &Runtime, leave: impl FnOnce()) {
    let sockets = runtime.registry().all();
    let ends: Vec<_> = sockets.iter().map(|socket| socket.inbox().queue().end()).collect();
    leave();
    let unread = sockets.iter().zip(ends).filter(|(socket, _)| !socket.inbox().has(Flags::SHARED));
    let lost = unread.map(|(socket, end)| {
        let queue = socket.inbox().queue();
        queue.end().saturating_sub(end.max(queue.position()))
    });
    let (lost, reason) = (lost.sum(), Counter::from(Loss::Exiting));
    if lost > 0 {
        stats::add(reason, lost);
        tracing::warn!("{}: {lost}. {}", reason.name(), reason.help());
    }
}

/// Call before the process exits or executes another program.
pub fn finish(runtime: &'static Runtime) {
    uncancellable(|| {
        let sockets = runtime.registry().all();
        // Datagrams that wait for a new holder would go with this process.
        let is_needed = |socket: &Arc<Socket>| {
            let has_callers =
                socket.descriptors().with_any(|fd| socket.door().has_callers(fd)) == Some(true);
            socket.handover().is_pending()
                && (has_callers || socket.waiter().has_input() || socket.door().own().is_none())
        };
        while sockets.iter().any(is_needed) {
            let _ = sleep::poll(&mut [], Some(std::time::Duration::from_millis(1)), None);
        }
        runtime.multicast().finish();
        runtime.shards().drain();
        headroom::end(runtime);
        sockets.iter().for_each(|socket| socket.inbox().announce_exit());
    });
}

/// What the background thread had taken from a door when its process ended would be lost to the
/// socket's other holders. This waits for it to finish, and keeps it from starting again.
pub fn set_leaving(runtime: &'static Runtime, on: bool) {
    *runtime.is_leaving() = on;
    if !on {
        runtime.shards().in_use().for_each(|net| net.resume());
    }
}
