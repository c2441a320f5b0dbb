//! A lane's receives.

use std::sync::Arc;
use std::time::{Duration, Instant};

use keelgram_ops::stats::{Counter, Tally};
use keelgram_proto::Kind;
use keelgram_shm::{RecordFlags, Slot};
use keelgram_sys::clock::Tick;
use keelgram_sys::raw::Received;
use keelgram_sys::section::keeping_errno;

use super::side::{Side, Traffic};
use crate::wait::{self, link_use};
use crate::{Runtime, Socket};

/// How long a spinning receive polls the links before it begins an ordinary wait.
const POLLING_FOR_ANSWER: Duration = Duration::from_micros(3);

#[derive(Default)]
pub struct ReceiveLane(Side<Receiving>);

struct Receiving {
    checked_at: Tick,
    revision: u64,
    tally: Tally,
}

impl Receiving {
    #[inline(always)]
    fn still_holds(&self, socket: &Socket) -> bool {
        self.revision == socket.inbox().state().revision() && !self.tally.is_tapped()
    }
}

/// What a receive from another host did under the lane's lock, and has left to do after it.
enum Attempt {
    /// The lengths of the payload and the name, and the socket if it needs more.
    Taken((usize, usize), Option<(Arc<Socket>, FollowUp)>),
    /// There is nothing yet, and the call may wait for the links of this shard.
    Empty(&'static Runtime, usize),
}

struct FollowUp {
    has_made_room: bool,
    is_review_due: bool,
}

impl ReceiveLane {
    pub(super) fn attach(&self, socket: Option<&Arc<Socket>>) {
        self.0.attach(socket);
    }

    #[inline(always)]
    pub fn is_open_for(&self, traffic: Traffic) -> bool {
        self.0.is_open_for(traffic)
    }

    /// Call after an ordinary receive.
    #[inline(always)]
    pub fn learn(&self, socket: &Arc<Socket>, now: Tick) {
        if !self.0.is_open()
            && let Some(revision) = socket.receiver().plain_terms(now)
            && let Some(tally) = Tally::for_this_thread().filter(|tally| !tally.is_tapped())
        {
            let is_remote = link_use::polls_links_for(socket);
            let traffic = if is_remote { Traffic::Remote } else { Traffic::Local };
            // A fork in the middle of this leaves the child only numbers to forget.
            self.0.open(socket, traffic, Receiving { checked_at: now, revision, tally });
        }
    }

    /// A receive with no room for control messages, and no flag but perhaps `MSG_DONTWAIT`.
    #[inline(always)]
    pub fn receive(
        &self,
        traffic: Traffic,
        buffer: &mut [u8],
        name: Option<&mut [u8]>,
        flags: i32,
        now: Tick,
    ) -> Option<Received> {
        if let Traffic::Remote = traffic {
            return self.receive_from_link(buffer, name, flags, now).map(plain);
        }
        let mut relieved = None;
        let received = self.0.enter(
            #[inline(always)]
            |socket, known| {
                let (receiver, inbox) = (socket.receiver(), &**socket.inbox());
                if known.checked_at != now {
                    return self.0.close();
                }
                let queue = inbox.queue();
                let slot = queue.slot(queue.position()).or_else(|| await_answer(socket, flags))?;
                if !known.still_holds(socket) {
                    return self.0.close();
                }
                let is_local = |it| (RecordFlags::LOCATED | RecordFlags::GROUP).contains(it);
                let Some(name_bytes) = receiver.take_plain(slot, is_local, buffer, name) else {
                    return self.0.close();
                };
                known.tally.add([(Counter::RxShm, 1), (Counter::RxBytes, slot.bytes as u64)]);
                if socket.kind() == Kind::Rds {
                    known.tally.add([(Counter::RdsRecvDelivered, 1)]);
                }
                if inbox.make_room() {
                    relieved = Some((socket.runtime(), socket.affinity().shard()));
                }
                Some(plain((slot.bytes, name_bytes)))
            },
        );
        if let Some((runtime, shard)) = relieved {
            announce_room(runtime, shard);
        }
        received
    }

    /// Returns the lengths of the payload and the name.
    #[inline(never)]
    fn receive_from_link(
        &self,
        buffer: &mut [u8],
        mut name: Option<&mut [u8]>,
        flags: i32,
        now: Tick,
    ) -> Option<(usize, usize)> {
        let mut polled_at = None;
        loop {
            match self.attempt(buffer, name.as_deref_mut(), flags, now)? {
                Attempt::Taken(lengths, follow_up) => {
                    link_use::note_remote_datagram();
                    follow_up.into_iter().for_each(|(socket, it)| it.carry_out(socket));
                    return Some(lengths);
                }
                Attempt::Empty(runtime, shard) => {
                    let time = Instant::now();
                    let is_over =
                        |first| time - first >= POLLING_FOR_ANSWER || !wait::is_spinning();
                    if polled_at.is_some_and(is_over) {
                        return None;
                    }
                    polled_at.get_or_insert(time);
                    keeping_errno(|| runtime.shards().get(shard).spin(time));
                }
            }
        }
    }

    #[inline(always)]
    fn attempt(
        &self,
        buffer: &mut [u8],
        name: Option<&mut [u8]>,
        flags: i32,
        now: Tick,
    ) -> Option<Attempt> {
        self.0.enter(
            #[inline(always)]
            |socket, known| {
                let (inbox, queue) = (&**socket.inbox(), socket.inbox().queue());
                if known.checked_at != now || !known.still_holds(socket) {
                    return self.0.close();
                }
                let Some(slot) = queue.slot(queue.position()) else {
                    let empty = Attempt::Empty(socket.runtime(), socket.affinity().shard());
                    return may_wait(socket, flags).then_some(empty);
                };
                let is_remote = |it| it - RecordFlags::LOCATED == RecordFlags::REMOTE;
                let Some(name_bytes) = socket.receiver().take_plain(slot, is_remote, buffer, name)
                else {
                    return self.0.close();
                };
                if socket.kind() == Kind::Rds {
                    known.tally.add([(Counter::RdsRecvDelivered, 1)]);
                }
                let (has_made_room, is_review_due) = (inbox.make_room(), socket.affinity().count());
                let follow_up = (has_made_room || is_review_due)
                    .then(|| (Arc::clone(socket), FollowUp { has_made_room, is_review_due }));
                Some(Attempt::Taken((slot.bytes, name_bytes), follow_up))
            },
        )
    }
}

impl FollowUp {
    #[cold]
    fn carry_out(self, socket: Arc<Socket>) {
        keeping_errno(move || {
            if self.has_made_room {
                socket.net().announce_room();
            }
            if self.is_review_due {
                socket.affinity().review(&socket, false);
            }
        });
    }
}

#[inline(always)]
fn plain((bytes, name_bytes): (usize, usize)) -> Received {
    Received { bytes, name_bytes, control_bytes: 0, flags: 0 }
}

#[inline(always)]
fn may_wait(socket: &Socket, flags: i32) -> bool {
    flags & libc::MSG_DONTWAIT == 0 && !socket.is_nonblocking()
}

/// An answer that comes soon is taken here, which is quicker than the way back from an ordinary wait.
#[inline(never)]
fn await_answer(socket: &Socket, flags: i32) -> Option<Slot> {
    let (inbox, queue) = (&**socket.inbox(), socket.inbox().queue());
    let has_come = || {
        inbox.prefetch_next_record();
        queue.slot(queue.position()).is_some()
    };
    (may_wait(socket, flags) && wait::spin_for_answer(has_come))
        .then(|| queue.slot(queue.position()))?
}

#[cold]
#[inline(never)]
fn announce_room(runtime: &'static Runtime, shard: usize) {
    if runtime.has_sessions() {
        keeping_errno(|| runtime.shards().get(shard).announce_room());
    }
}
