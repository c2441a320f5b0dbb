//! Which shard serves a socket between hosts.
//!
//! A socket that one busy thread has to itself follows that thread's claim, and a busy one that
//! threads share makes its own. All others stay where they are, so a program pays for more shards
//! only if its threads would contend.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::time::Duration;

use keelgram_net::Claimant;
use keelgram_ops::stats::{self, Counter};
use keelgram_sys::clock::Tick;
use keelgram_sys::lock::Lock;

use crate::Socket;

/// Datagrams between two looks at the thread and its socket. A prime, so that threads that take turns
/// are all seen.
const STRIDE: u8 = 17;
/// A thread has a socket to itself after this many strides in a row.
const LEAST_STREAK: u32 = 16;
/// A socket stays on a shard for that many too. Each move makes it sixteen times more, so a socket
/// that a runtime passes between threads soon settles.
const MAX_MOVES: u8 = 5;
/// A thread or a socket is busy if it has this many strides within this time.
const BUSY_STRIDES: u32 = 32;
const BUSY_WITHIN: Duration = Duration::from_millis(250);
/// How long a blocking send pauses, ever more rarely, for the acknowledgements that a move needs.
const PATIENCE: Duration = Duration::from_millis(5);

#[derive(Default)]
pub(crate) struct Affinity {
    shard: AtomicU8,
    /// Datagrams to and from other hosts in this stride. Threads may miss a few.
    datagrams: AtomicU8,
    /// Only ever tried, so that no thread waits for it and a fork can do no harm.
    history: Lock<History>,
}

#[derive(Default)]
struct History {
    moves: u8,
    /// Since it came to this shard.
    strides: u32,
    /// The thread at the last look, and the strides since another was seen.
    thread: u64,
    streak: u32,
    /// While threads share the socket.
    load: Load,
}

#[derive(Clone, Copy, Default)]
struct Load {
    strides: u32,
    since: Tick,
    /// A bit for each thread that has made one of the strides.
    users: u64,
    /// The shard that has been claimed, while the load lasts.
    claim: Option<usize>,
}

static LAST_THREAD: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static THREAD: u64 = LAST_THREAD.fetch_add(1, Relaxed) + 1;
    static LOAD: Cell<Load> =
        const { Cell::new(Load { strides: 0, since: Tick(0), users: 0, claim: None }) };
}

impl Load {
    /// Counts a stride of `thread`'s. `claim` is given the users if they are busy.
    fn stride(mut self, thread: u64, claim: impl FnOnce(u64) -> usize) -> Self {
        if self.strides == 0 {
            (self.since, self.users) = (Tick::now(), 0);
        }
        self.users |= 1 << (thread % 64);
        self.strides = (self.strides + 1) % BUSY_STRIDES;
        if self.strides == 0 {
            self.claim = (Tick::now().since(self.since) < BUSY_WITHIN).then(|| claim(self.users));
        }
        self
    }
}

impl Affinity {
    #[inline(always)]
    pub fn shard(&self) -> usize {
        self.shard.load(Relaxed).into()
    }

    /// A child has none of its parent's shards.
    pub fn begin_in_child(&self) {
        self.shard.store(0, Relaxed);
        self.history.try_lock().into_iter().for_each(|mut it| *it = History::default());
        LOAD.take();
    }

    /// Notes a datagram to or from another host, and says whether to call [`Self::review`].
    #[inline(always)]
    pub fn count(&self) -> bool {
        let datagrams = self.datagrams.load(Relaxed) + 1;
        let is_due = datagrams >= STRIDE;
        self.datagrams.store(if is_due { 0 } else { datagrams }, Relaxed);
        is_due
    }

    /// Moves the socket if another shard has been claimed for it. Call with no lock held.
    #[cold]
    pub fn review(&self, socket: &Arc<Socket>, may_sleep: bool) {
        // Other hosts find a later shard through the door.
        let Some(mut history) = self.history.try_lock().filter(|_| socket.door().is_open()) else {
            return;
        };
        let current = self.shard();
        let claim = history.stride(socket, current);
        let may_move = history.strides >= LEAST_STREAK << (4 * history.moves);
        if let Some(wanted) = claim.filter(|&shard| may_move && shard != current) {
            // A stream is never without a datagram under way, unless it pauses.
            let is_turn = may_sleep && history.strides.is_power_of_two();
            let patience = if is_turn { PATIENCE } else { Duration::ZERO };
            socket.runtime().shards().transfer(socket, [current, wanted], patience, || {
                self.shard.store(wanted as u8, Relaxed);
                history.strides = 0;
                history.moves = MAX_MOVES.min(history.moves + 1);
                stats::add(Counter::ShardMoves, 1);
            });
        }
    }
}

impl History {
    /// Counts a stride of this thread's, and returns the shard that is claimed for the socket.
    fn stride(&mut self, socket: &Socket, current: usize) -> Option<usize> {
        let thread = THREAD.with(|thread| *thread);
        let is_same = std::mem::replace(&mut self.thread, thread) == thread;
        self.streak = if is_same { self.streak.saturating_add(1) } else { 1 };
        self.strides = self.strides.wrapping_add(1);
        let owner = (self.streak >= LEAST_STREAK).then_some(thread);
        let claim = |users| {
            let claimant = Claimant { thread: owner, cookie: socket.cookie(), users };
            socket.runtime().shards().claim(claimant, current)
        };
        if owner.is_some() {
            self.load.claim = None;
            LOAD.set(LOAD.get().stride(thread, claim));
            LOAD.get().claim
        } else {
            self.load = self.load.stride(thread, claim);
            self.load.claim
        }
    }
}
