//! Sockets through `fork`, `setuid` and exit.

pub mod aside;

use std::sync::{Arc, MutexGuard};

use keelgram_ops::stats::{self, Counter};
use keelgram_shm::Flag;
use keelgram_sys::lock::Freeze;
use keelgram_sys::section::uncancellable;
use keelgram_sys::{fd, process, sleep};

pub use super::service::set_leaving;
use crate::Socket;
use crate::door::{approach, trust};
use crate::grants::{self, GRANTS};
use crate::registry::{self, REGISTRY, Registry};
use crate::runtime::net;
use crate::spare::{self, Housing};

/// Every lock that a child inherits, held by the forking thread until this is dropped.
pub struct Frozen {
    sockets: Vec<Arc<Socket>>,
    _registry: MutexGuard<'static, Registry>,
    _spare: MutexGuard<'static, Option<Housing>>,
}

impl Frozen {
    pub fn before_fork() -> Self {
        let registry = REGISTRY.lock();
        let frozen =
            Self { sockets: registry.sockets(), _registry: registry, _spare: spare::end_era() };
        frozen.sockets.iter().for_each(|socket| socket.inbox.set(Flag::Shared, true));
        // SAFETY: statics stay in place, and `sockets` keeps the rest until `drop` thaws them.
        frozen.for_each_lock(|lock| unsafe { lock.freeze() });
        frozen
    }

    /// In the order in which these locks nest everywhere.
    fn for_each_lock(&self, act: impl Fn(&dyn Freeze)) {
        self.sockets.iter().for_each(|socket| act(&socket.sending));
        self.sockets.iter().for_each(|socket| act(&socket.holding));
        act(&GRANTS);
        act(&trust::WARRANT);
        act(fd::fork_lock());
    }

    /// The child keeps its sockets and same-host routes, and none of the sessions.
    pub fn resume_in_child(self) {
        process::begin_child();
        drop(self);
        fd::close_unwanted_in_child();
        for socket in registry::all() {
            socket.begin_in_child();
            if socket.holding.lock().is_empty() {
                socket.retire();
            }
        }
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        // SAFETY: `before_fork` froze these on this thread, which a guard keeps `self` from leaving.
        self.for_each_lock(|lock| unsafe { lock.thaw() });
    }
}

/// Call before the effective user becomes `user`.
pub fn before_becoming(user: u32) {
    if process::user() == 0 && user != 0 {
        trust::issue_warrant(user);
    }
}

/// The new user is not entitled to the inboxes that the old one was granted.
pub fn after_changing_user() {
    approach::forget_all();
    grants::forget_all();
    drop(spare::end_era());
    for socket in registry::all() {
        let mut sending = socket.sending.lock();
        (sending.routes, sending.shortcut) = Default::default();
    }
}

/// Runs `leave`, after which the process ends, and counts what comes too late to be read. A socket
/// that another process may hold loses nothing by this one's end.
pub fn count_late_arrivals(leave: impl FnOnce()) {
    let sockets = registry::all();
    let ends: Vec<_> = sockets.iter().map(|socket| socket.inbox.queue().end()).collect();
    leave();
    let unread = sockets.iter().zip(ends).filter(|(socket, _)| !socket.inbox.has(Flag::Shared));
    let lost = unread.map(|(socket, end)| {
        let queue = socket.inbox.queue();
        queue.end().saturating_sub(end.max(queue.position()))
    });
    let (lost, reason) = (lost.sum(), Counter::LostExiting);
    if lost > 0 {
        stats::add(reason, lost);
        tracing::warn!("{}: {lost}. {}", reason.name(), reason.help());
    }
}

/// Call before the process exits or executes another program.
pub fn finish() {
    uncancellable(|| {
        let sockets = registry::all();
        // Datagrams that wait for a new holder would go with this process.
        let is_needed = |socket: &Arc<Socket>| {
            let has_callers = socket.with_descriptor(|fd| socket.has_callers(fd)) == Some(true);
            socket.duties.is_lent() && (has_callers || socket.has_input() || socket.door.is_none())
        };
        while sockets.iter().any(is_needed) {
            let _ = sleep::poll(&mut [], Some(std::time::Duration::from_millis(1)), None);
        }
        net().drain();
        super::udp::headroom::end();
        sockets.iter().for_each(|socket| socket.inbox.announce_exit());
    });
}
