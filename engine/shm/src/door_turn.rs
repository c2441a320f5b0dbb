//! One thread at a time answers a socket's door, in whichever process, so that what it has taken
//! reaches the inbox in order.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use keelgram_sys::clock::Tick;
use keelgram_sys::{process, sleep};

use crate::Store;

/// A turn is the tick at which it began, with the holder's process id in place of the lowest bits.
const ID_MASK: u64 = (1 << 22) - 1;
/// How long a turn is respected when there is no telling whether its process lives.
const UNVERIFIED_LIFE: Duration = Duration::from_secs(2);
/// How long after a turn began a read waits for its datagrams, as it would for a lock.
const READERS_PATIENCE: Duration = Duration::from_millis(30);

/// One more than the process generation in which a thread here has the turn, or 0.
#[derive(Default)]
pub struct Answering(AtomicU32);

pub struct Turn<'a> {
    here: &'a Answering,
    shared: Option<&'a AtomicU64>,
}

impl Answering {
    pub fn take_turn<'a>(&'a self, inbox: &'a Store) -> Option<Turn<'a>> {
        let generation = process::generation() + 1;
        if self.0.swap(generation, Acquire) == generation {
            return None;
        }
        let mut turn = Turn { here: self, shared: None };
        let (shared, now) = (&inbox.header().readers.answering_since, Tick::now());
        let (seen, own) = (shared.load(Relaxed), own_id(inbox));
        // This process's own id can only be left from before an `exec`.
        let is_free =
            seen == 0 || own != 0 && seen & ID_MASK == own || is_abandoned(seen, own, now);
        if !is_free {
            return None;
        }
        shared.compare_exchange(seen, now.0 & !ID_MASK | own, Acquire, Relaxed).ok()?;
        turn.shared = Some(shared);
        Some(turn)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.shared.inspect(|shared| shared.store(0, Release));
        self.here.0.store(0, Release);
    }
}

/// Lets a turn that has just begun end. Returns whether there was one.
#[inline]
pub fn await_end(inbox: &Store) -> bool {
    let shared = &inbox.header().readers.answering_since;
    let is_fresh = |turn| {
        turn != 0
            && age(turn, Tick::now()) < READERS_PATIENCE
            && !is_abandoned(turn, own_id(inbox), Tick::now())
    };
    let mut has_waited = false;
    while is_fresh(shared.load(Acquire)) {
        sleep::briefly(Duration::from_micros(10));
        has_waited = true;
    }
    has_waited
}

/// 0 if this process's id means nothing to the socket's other holders.
fn own_id(inbox: &Store) -> u64 {
    if inbox.shares_pid_namespace() { u64::from(process::id()) & ID_MASK } else { 0 }
}

fn is_abandoned(turn: u64, own: u64, now: Tick) -> bool {
    match turn & ID_MASK {
        holder if holder != 0 && own != 0 => process::has_ended(holder as u32),
        _ => age(turn, now) >= UNVERIFIED_LIFE,
    }
}

fn age(turn: u64, now: Tick) -> Duration {
    Duration::from_nanos(turn.abs_diff(now.0))
}
