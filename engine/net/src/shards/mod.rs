//! A process's endpoints, each with its own links, sessions and lock.
//!
//! Every socket starts on the first, which alone holds the discovery port. Threads that keep it busy
//! at the same time each take their sockets to another. To a peer that looks as if another process
//! had taken them over, so the protocol knows nothing of shards.

mod claims;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use keelgram_ops::{log, settings};
use keelgram_sys::fd::{self, Need};
use keelgram_sys::lock::Lock;

pub use self::claims::Claimant;
use self::claims::Claims;
use crate::link::locked_memory;
use crate::rows::Board;
use crate::{Net, Sockets};

pub(crate) const MAX_SHARDS: usize = u8::BITS as usize;
/// Each shard has its own buffers for verbs.
const LOCKED_BYTES_PER_SHARD: u64 = 64 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ShardSet(u8);

impl ShardSet {
    pub const NONE: Self = Self(0);

    #[inline(always)]
    pub fn of(shard: usize) -> Self {
        Self(1 << (shard % MAX_SHARDS))
    }

    #[inline(always)]
    pub fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    #[inline(always)]
    pub(crate) fn contains(self, shard: usize) -> bool {
        self.0 & Self::of(shard).0 != 0
    }
}

pub struct Shards<S: Sockets> {
    nets: [Net<S>; MAX_SHARDS],
    /// Those from here on have never had a socket.
    in_use: AtomicUsize,
    transfers: AtomicUsize,
    claims: Lock<Claims>,
}

impl<S: Sockets> Shards<S> {
    /// `sockets` gives each shard its view of them. Nothing is opened until it is needed.
    pub fn new(sockets: impl Fn(usize) -> S) -> Self {
        let board = Arc::new(Board::default());
        Self {
            nets: std::array::from_fn(|shard| Net::new(sockets(shard), shard, Arc::clone(&board))),
            in_use: AtomicUsize::new(1),
            transfers: AtomicUsize::new(0),
            claims: Lock::default(),
        }
    }

    #[inline(always)]
    pub fn get(&self, shard: usize) -> &Net<S> {
        &self.nets[shard % MAX_SHARDS]
    }

    #[inline(always)]
    pub fn first(&self) -> &Net<S> {
        &self.nets[0]
    }

    #[inline(always)]
    pub fn in_use(&self) -> impl Iterator<Item = &Net<S>> {
        self.nets.iter().take(self.in_use.load(Acquire))
    }

    /// Calls `each` with those of `set`.
    #[inline(always)]
    pub fn for_each<'a>(&'a self, mut set: ShardSet, mut each: impl FnMut(&'a Net<S>)) {
        while !set.is_empty() {
            each(self.get(set.0.trailing_zeros() as usize));
            set.0 &= set.0 - 1;
        }
    }

    /// Those that have sessions, of the ones that serve the sockets in a wait.
    #[inline(always)]
    pub fn active(&self, serving: ShardSet) -> ShardSet {
        match self.in_use.load(Acquire) {
            1 => ShardSet(self.first().is_active().into()),
            _ => self.active_of_several(serving),
        }
    }

    fn active_of_several(&self, serving: ShardSet) -> ShardSet {
        let active = self.in_use().enumerate().filter(|(_, net)| net.is_active());
        let sets =
            active.filter(|(shard, _)| serving.contains(*shard)).map(|it| ShardSet::of(it.0));
        sets.fold(ShardSet::NONE, ShardSet::with)
    }

    #[inline(always)]
    pub fn has_sessions(&self) -> bool {
        !self.active(ShardSet(u8::MAX)).is_empty()
    }

    /// Sends what this thread has held since [`Net::hold_next_send`].
    pub fn end_batch(&self) {
        self.for_each(Net::<S>::end_batch(), Net::flush);
    }

    /// Changes whenever a socket changes shards.
    #[inline]
    pub fn transfers(&self) -> usize {
        self.transfers.load(Acquire)
    }

    /// The claimant is busy with a socket on `current`. Returns the shard for its sockets.
    pub fn claim(&self, claimant: Claimant, current: usize) -> usize {
        let usable = self.usable();
        self.claims.lock().renew(claimant, current, usable, Instant::now())
    }

    fn usable(&self) -> usize {
        let settings = settings::get();
        // Each would take ports of a range that was sized for processes, or could fail a send that
        // the first would have carried.
        if settings.listen_ports.is_some() || !settings.fallback {
            return 1;
        }
        let limit = self.first().has_verbs().then(|| locked_memory().limit).flatten();
        limit.map_or(MAX_SHARDS, |it| ((it / LOCKED_BYTES_PER_SHARD) as usize).clamp(1, MAX_SHARDS))
    }

    /// Moves a socket between shards by calling `reassign`, if nothing of it is under way, or ceases to
    /// be within `patience`.
    pub fn transfer(
        &'static self,
        socket: &S::Socket,
        [from, to]: [usize; 2],
        patience: Duration,
        reassign: impl FnOnce(),
    ) {
        let (old, new) = (self.get(from), self.get(to));
        let Some(peers) = old.prepare_handover(S::cookie(socket), patience) else { return };
        if !new.is_running() && fd::can_spare(Need::IdleLinks) {
            new.unless_running(Net::start);
        }
        if !new.is_running() {
            return;
        }
        self.in_use.fetch_max(to + 1, Relaxed);
        if new.reaches(&peers) {
            old.await_acknowledgements(S::cookie(socket), patience);
            old.hand_over(socket, || {
                reassign();
                self.transfers.fetch_add(1, Release);
            });
        }
    }

    /// Waits for acknowledgements, counts what is lost, and closes every session. Until
    /// [`Net::resume`], nothing more is received.
    pub fn drain(&'static self) {
        let started = Instant::now();
        self.in_use().for_each(|net| net.linger(started));
        self.in_use().for_each(Net::close_sessions);
        log::flush();
    }
}
