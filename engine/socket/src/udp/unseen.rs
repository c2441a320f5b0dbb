//! Sockets that are read through io_uring, where no hook can offer the inbox. They receive by kernel
//! UDP, and what had been routed to them is handed to the kernel too.

use std::sync::Arc;
use std::time::Duration;

use keelgram_proto::Kind;
use keelgram_shm::{Flag, Inbox};
use keelgram_sys::clock::Tick;
use keelgram_sys::lock::Lock;
use keelgram_sys::process::PerProcess;
use keelgram_sys::section::uncancellable;
use keelgram_sys::uring::Rings;
use keelgram_sys::{Throttle, fork_lock};

use super::redelivery;
use crate::door::Sign;
use crate::{Opt, Socket, registry};

/// How soon the background thread looks at a socket that is new, or whose datagrams lie unread.
pub const FIRST_LOOK: Duration = Duration::from_millis(10);

static RINGS: Rings = Rings::none();

/// The process has a ring that may read any of its sockets.
pub fn note_opaque_ring() {
    if RINGS.note_opaque() {
        fork_lock::when_free(|| registry::all().iter().for_each(leave));
    }
}

/// Call when a socket is new to this process.
pub(crate) fn leave_if_expected(socket: &Arc<Socket>) {
    search();
    if RINGS.has_opaque() {
        leave(socket);
    }
}

fn search() {
    if !RINGS.has_opaque() && RINGS.rest().is_zero() && RINGS.search() {
        note_opaque_ring();
    }
}

pub(crate) fn leave(socket: &Arc<Socket>) {
    static NOTICES: Throttle = Throttle::new();
    if socket.kind() == Kind::Rds || socket.has_unseen_reader() {
        return;
    }
    socket.inbox.set_option(Opt::UnseenReader, true);
    if NOTICES.allow() {
        tracing::info!("a socket receives by kernel UDP: the program may read it through io_uring");
    }
    // First, so that little of what senders now give the kernel overtakes it.
    empty(socket);
    socket.post(Sign::Unseen);
    socket.leave_to_kernel();
    empty(socket);
    socket.look_later();
}

fn empty(socket: &Arc<Socket>) {
    /// Enough to answer a full backlog, and a bound where senders keep coming.
    const MOST_ROUNDS: usize = 512;
    uncancellable(|| {
        for _ in 0..MOST_ROUNDS {
            let is_finished = !socket.inbox.is(Opt::Open) || socket.answer_door();
            hand_to_kernel(&socket.inbox);
            if is_finished {
                break;
            }
        }
    });
}

/// One thread at a time, or the datagram that one has taken would be overtaken.
fn hand_to_kernel(inbox: &Inbox) {
    static TURN: PerProcess<Lock<()>> = PerProcess::new();
    let _turn = TURN.get_or_init(Lock::default).lock();
    redelivery::hand_to_kernel(inbox);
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
        let inbox = &socket.inbox;
        if socket.has_unseen_reader() && inbox.has_data() {
            // A sender had checked its route just before the socket left.
            hand_to_kernel(inbox);
        }
        if socket.kind() == Kind::Rds || !socket.is_open() {
            return None;
        }
        let (position, now) = (inbox.queue().position(), Tick::now());
        let standstill = self.standstill.take().unwrap_or((position, now));
        self.standstill = (inbox.has_data() && standstill.0 == position).then_some(standstill);
        let stuck_for = self.standstill.map(|(_, since)| now.since(since));
        let is_unsearched = || {
            !inbox.has(Flag::Heard) && !inbox.has(Flag::Asks) && RINGS.searched_at() < self.due_at
        };
        if is_unsearched() || stuck_for >= Some(FIRST_LOOK / 2) {
            search();
        }
        let again = stuck_for.map(|time| time / 4).or(is_unsearched().then(|| RINGS.rest()));
        again.filter(|_| !RINGS.has_opaque()).map(|time| time.max(FIRST_LOOK))
    }
}

impl Socket {
    pub fn has_unseen_reader(&self) -> bool {
        self.inbox.is(Opt::UnseenReader)
    }
}
