//! Where non-blocking sends were refused, until each destination takes datagrams again. Meanwhile the
//! socket is not writable.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Instant;

use keelgram_ops::stats::waits;
use keelgram_sys::lock::Freeze;

use super::routes::Target;
use crate::Socket;
use crate::runtime::order::{Rank, Ranked};

const MAX_TARGETS: usize = 1024;

pub(crate) struct BlockedState {
    /// Each with the time of its first refusal.
    targets: Ranked<Vec<(Target, Instant)>>,
    /// Whether there are any, readable without the lock.
    has_any: AtomicBool,
    /// Counts sends refused for want of room, each of which promises an edge to `epoll`.
    refusals: AtomicU32,
}

impl BlockedState {
    pub fn new() -> Self {
        let targets = Ranked::new(Rank::Blocked, Vec::new());
        Self { targets, has_any: AtomicBool::new(false), refusals: AtomicU32::new(0) }
    }

    pub fn fork_lock(&self) -> &dyn Freeze {
        self.targets.fork_lock()
    }
}

/// One socket's blocked destinations.
#[derive(Clone, Copy)]
pub(crate) struct Blocked<'a> {
    socket: &'a Arc<Socket>,
    state: &'a BlockedState,
}

impl<'a> Blocked<'a> {
    #[inline(always)]
    pub(crate) fn new(socket: &'a Arc<Socket>, state: &'a BlockedState) -> Self {
        Self { socket, state }
    }

    /// Notes a refusal that the program will wait out with `poll` or its like.
    pub(crate) fn add(self, target: &Target) {
        waits::add_refusal(self.socket.kind(), target.destination);
        let mut targets = self.state.targets.lock();
        if targets.iter().all(|(known, _)| known != target) && targets.len() < MAX_TARGETS {
            targets.push((*target, Instant::now()));
        }
        drop(targets);
        if !self.state.has_any.swap(true, Relaxed) {
            self.note_refusal();
        }
    }

    /// A thread already asleep on this socket must start to watch for room.
    pub(crate) fn note_refusal(self) {
        self.state.refusals.fetch_add(1, Relaxed);
        self.socket.inbox().notify();
    }

    /// Forgets the destinations that take datagrams again, and passes each to `cleared`.
    pub(crate) fn review(self, cleared: impl FnMut(&Target)) {
        let mut gone = self.state.targets.lock().clone();
        gone.retain(|(target, _)| !self.socket.gate().would_refuse(target));
        let mut targets = self.state.targets.lock();
        targets.retain(|entry| !gone.contains(entry));
        self.state.has_any.store(!targets.is_empty(), Relaxed);
        drop(targets);
        gone.iter().map(|(target, _)| target).for_each(cleared);
    }

    /// When the latest destination began to refuse.
    pub(crate) fn since(self) -> Option<Instant> {
        self.state.targets.lock().last().map(|&(_, since)| since)
    }

    /// The socket is closed.
    pub(crate) fn clear(self) {
        self.state.targets.lock().clear();
    }

    #[inline(always)]
    pub(crate) fn has_any(self) -> bool {
        self.state.has_any.load(Relaxed)
    }

    #[inline(always)]
    pub(crate) fn refusals(self) -> u32 {
        self.state.refusals.load(Relaxed)
    }
}
