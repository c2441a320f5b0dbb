//! Which threads do the links' work while they wait.
//!
//! It costs a lock on each turn of a spin and, over TCP, a system call. So a thread whose traffic is
//! all local leaves the links to the background thread, until it next meets another host.

use std::cell::Cell;
use std::time::{Duration, Instant};

use keelgram_net::{Net, ShardSet};
use keelgram_sys::background;

use crate::{Runtime, Socket};

/// Local datagrams that a thread reads in a row before it leaves the links.
const LOCAL_AFTER: u16 = 256;
/// How long one poll of the links does for other sockets too.
const ROUND: Duration = Duration::from_micros(50);

thread_local! {
    static LOCAL_READS: Cell<u16> = const { Cell::new(0) };
    /// The cookie of the empty socket for which the thread last polled the links, and when.
    static LAST_POLL: Cell<Option<(u64, Instant)>> = const { Cell::new(None) };
}

/// The shards whose links this thread polls while it waits for sockets on `serving`.
#[inline]
pub(crate) fn polled(runtime: &Runtime, serving: ShardSet) -> ShardSet {
    let active = runtime.active_shards(serving);
    let leaves_links = || LOCAL_READS.get() >= LOCAL_AFTER && background::is_running();
    if active.is_empty() || leaves_links() { ShardSet::NONE } else { active }
}

#[inline]
pub(crate) fn polls_links_for(socket: &Socket) -> bool {
    !polled(socket.runtime(), socket.shard()).is_empty()
}

/// For a non-blocking read that has found nothing. A thread that tries its sockets in turn polls the
/// links once a round.
pub(crate) fn poll_for_empty(socket: &Socket) {
    if polls_links_for(socket) {
        let (cookie, now) = (socket.cookie(), Instant::now());
        if LAST_POLL.get().is_none_or(|(last, at)| last == cookie || now - at >= ROUND) {
            LAST_POLL.set(Some((cookie, now)));
            socket.net().progress();
        }
    }
}

#[inline]
pub(crate) fn note_remote_datagram() {
    LOCAL_READS.set(0);
}

/// Call only while the process has sessions.
#[inline]
pub(crate) fn note_local_read(runtime: &'static Runtime) {
    let reads = LOCAL_READS.get();
    if reads < LOCAL_AFTER {
        LOCAL_READS.set(reads + 1);
        if reads + 1 == LOCAL_AFTER {
            runtime.shards().in_use().for_each(Net::end_polling);
        }
    }
}
