//! Sockets that are read through io_uring, where no hook can offer the inbox. They receive by kernel
//! UDP, and what had been routed to them is handed to the kernel too.

use std::sync::Arc;
use std::time::Duration;

use keelgram_proto::Kind;
use keelgram_shm::Flags;
use keelgram_sys::clock::Tick;
use keelgram_sys::section::uncancellable;
use keelgram_sys::{fork_lock, throttled};

use crate::door::sign::Sign;
use crate::{Runtime, Socket};

/// How soon the background thread looks at a socket that is new, or whose datagrams lie unread.
pub const FIRST_LOOK: Duration = Duration::from_millis(10);

/// The process has a ring that may read any of its sockets.
pub fn note_opaque_ring(runtime: &'static Runtime) {
    if runtime.rings().note_opaque() {
        fork_lock::when_free(|| runtime.registry().all().iter().for_each(leave));
    }
}

/// Call when a socket is new to this process.
pub(crate) fn leave_if_expected(socket: &Arc<Socket>) {
    search(socket.runtime());
    if socket.runtime().rings().has_opaque() {
        leave(socket);
    }
}

fn search(runtime: &'static Runtime) {
    let rings = runtime.rings();
    if !rings.has_opaque() && rings.rest().is_zero() && rings.search() {
        note_opaque_ring(runtime);
    }
}

pub(crate) fn leave(socket: &Arc<Socket>) {
    if socket.kind() == Kind::Rds || socket.inbox().state().has_unseen_reader() {
        return;
    }
    socket.inbox().state().set_has_unseen_reader(true);
    throttled!(info, "a socket receives by kernel UDP: the program may read it through io_uring");
    // First, so that little of what senders now give the kernel overtakes it.
    empty(socket);
    socket.door().post(Sign::Unseen);
    socket.kernel().take_over_receiving();
    empty(socket);
    socket.service().look_later();
}

fn empty(socket: &Arc<Socket>) {
    /// Enough to answer a full backlog, and a bound where senders keep coming.
    const MAX_ROUNDS: usize = 512;
    uncancellable(|| {
        for _ in 0..MAX_ROUNDS {
            let is_finished =
                !socket.inbox().state().is_listening() || socket.door_server().answer();
            hand_to_kernel(socket);
            if is_finished {
                break;
            }
        }
    });
}

/// One thread at a time, or the datagram that one has taken would be overtaken.
fn hand_to_kernel(socket: &Socket) {
    let _turn = socket.runtime().redelivery_turn();
    super::redelivery::hand_to_kernel(socket.runtime(), socket.inbox());
}

/// Watches one socket, from the background thread, for a ring that was made past libc and after the
/// socket was.
pub(crate) struct Lookout {
    /// A search before this may have come too early.
    due_at: Tick,
    /// The reader's position and since when it has stood there, while datagrams wait.
    standstill: Option<(u64, Tick)>,
}

impl Lookout {
    pub fn new() -> Self {
        Self { due_at: Tick::now().after(FIRST_LOOK / 2), standstill: None }
    }

    /// Returns how soon to look again, if at all.
    pub fn look(&mut self, socket: &Arc<Socket>) -> Option<Duration> {
        let (inbox, rings) = (socket.inbox(), socket.runtime().rings());
        if socket.inbox().state().has_unseen_reader() && inbox.has_data() {
            // A sender had checked its route just before the socket left.
            hand_to_kernel(socket);
        }
        if socket.kind() == Kind::Rds || !socket.door().is_open() {
            return None;
        }
        let (position, now) = (inbox.queue().position(), Tick::now());
        let standstill = self.standstill.take().unwrap_or((position, now));
        self.standstill = (inbox.has_data() && standstill.0 == position).then_some(standstill);
        let stuck_for = self.standstill.map(|(_, since)| now.since(since));
        let is_unsearched = || {
            !inbox.has(Flags::READER_SEEN)
                && !inbox.has(Flags::ASKS)
                && rings.searched_at() < self.due_at
        };
        if is_unsearched() || stuck_for >= Some(FIRST_LOOK / 2) {
            search(socket.runtime());
        }
        let again = stuck_for.map(|time| time / 4).or(is_unsearched().then(|| rings.rest()));
        again.filter(|_| !rings.has_opaque()).map(|time| time.max(FIRST_LOOK))
    }
}
