//! Which shard serves a socket between hosts.
//!
//! A UDP socket that one busy thread has to itself follows that thread's claim. All others stay on
//! the first shard, so a program pays for more only if its threads would contend.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};
use std::time::Duration;

use keelgram_ops::stats::{self, Counter};
use keelgram_proto::Kind;
use keelgram_sys::clock::Tick;
use keelgram_sys::process;

use crate::Socket;

/// A thread has a socket to itself after this many datagrams in a row. Each move makes that sixteen
/// times more, so a socket that a runtime passes between threads soon settles.
const LEAST_STREAK: u32 = 256;
const MAX_MOVES: u8 = 5;
/// Datagrams between two looks at the thread and its socket.
const STRIDE: u32 = 16;
/// A thread is busy if it has this many strides within this time.
const BUSY_STRIDES: u32 = 32;
const BUSY_WITHIN: Duration = Duration::from_millis(250);
/// How long a blocking send pauses, ever more rarely, for the acknowledgements that a move needs.
const PATIENCE: Duration = Duration::from_millis(5);

#[derive(Default)]
pub(crate) struct Affinity {
    shard: AtomicU8,
    moves: AtomicU8,
    /// The last thread to use the socket with another host, and how often in a row it has.
    thread: AtomicU64,
    streak: AtomicU32,
}

#[derive(Clone, Copy)]
struct Load {
    strides: u32,
    since: Tick,
    /// The shard that the thread has claimed, while it is busy.
    claim: Option<usize>,
}

thread_local! {
    static LOAD: Cell<Load> = const { Cell::new(Load { strides: 0, since: Tick(0), claim: None }) };
}

impl Affinity {
    #[inline(always)]
    pub fn shard(&self) -> usize {
        self.shard.load(Relaxed).into()
    }

    /// A child has none of its parent's shards.
    pub fn begin_in_child(&self) {
        self.shard.store(0, Relaxed);
        self.streak.store(0, Relaxed);
        LOAD.set(Load { claim: None, ..LOAD.get() });
    }

    /// Notes a datagram to or from another host, and says whether to call [`Self::review`].
    #[inline(always)]
    pub fn count(&self) -> bool {
        let is_same = self.thread.load(Relaxed) == process::thread();
        let streak = if is_same { self.streak.load(Relaxed).wrapping_add(1) } else { 1 };
        self.thread.store(process::thread(), Relaxed);
        self.streak.store(streak, Relaxed);
        streak.is_multiple_of(STRIDE)
    }

    /// Moves the socket if its thread has claimed another shard. Call with no lock held.
    #[cold]
    pub fn review(&self, socket: &Arc<Socket>, may_sleep: bool) {
        let streak = self.streak.load(Relaxed);
        let (shards, current, moves) =
            (socket.runtime().shards(), self.shard(), self.moves.load(Relaxed));
        // Other hosts find a later shard through the door, and only UDP can do without a session.
        let is_movable = socket.kind() == Kind::Udp && socket.door().is_open();
        if !is_movable || streak < LEAST_STREAK << (4 * moves) {
            return;
        }
        let mut load = Load { strides: LOAD.get().strides + 1, ..LOAD.get() };
        if load.strides == BUSY_STRIDES {
            let is_busy = Tick::now().since(load.since) < BUSY_WITHIN;
            let claim = is_busy.then(|| shards.claim(socket.cookie(), current));
            load = Load { strides: 0, claim, ..load };
        } else if load.strides == 1 {
            load.since = Tick::now();
        }
        LOAD.set(load);
        if let Some(wanted) = load.claim.filter(|&shard| shard != current) {
            // A stream is never without a datagram under way, unless it pauses.
            let is_turn = may_sleep && streak.is_power_of_two();
            let patience = if is_turn { PATIENCE } else { Duration::ZERO };
            shards.transfer(socket, [current, wanted], patience, || {
                self.shard.store(wanted as u8, Relaxed);
                self.moves.store(MAX_MOVES.min(moves + 1), Relaxed);
                stats::add(Counter::ShardMoves, 1);
            });
        }
    }
}
