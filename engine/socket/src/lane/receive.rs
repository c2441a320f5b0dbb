//! A lane's receives.

use std::sync::Arc;
use std::time::{Duration, Instant};

use keelgram_net::Net;
use keelgram_ops::stats::{Counter, Tally};
use keelgram_proto::Kind;
use keelgram_shm::RecordFlags;
use keelgram_sys::clock::Tick;
use keelgram_sys::raw::Received;
use keelgram_sys::section::keeping_errno;

use super::side::{Side, Traffic};
use crate::Socket;
use crate::inbound::Inbound;
use crate::wait::{self, Wait, link_use, pattern};

/// How long a spinning receive polls the links before it begins an ordinary wait.
const POLLING_FOR_ANSWER: Duration = Duration::from_micros(3);

#[derive(Default)]
pub struct ReceiveLane(Side<Receiving>);

struct Receiving {
    checked_at: Tick,
    revision: u64,
    tally: Tally,
}

/// What a receive did under the lane's lock.
enum Attempt {
    Taken(Received),
    /// There is nothing yet, and the call may wait for the links of this shard.
    Empty(&'static Net<Inbound>),
}

/// What a receive has left to do once it has let go of the lane.
struct FollowUp {
    socket: Arc<Socket>,
    has_made_room: bool,
    is_review_due: bool,
    should_fall_behind: bool,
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
        mut name: Option<&mut [u8]>,
        flags: i32,
        now: Tick,
    ) -> Option<Received> {
        let (mut polled_at, mut follow_up) = (None, None);
        loop {
            match self.attempt(traffic, buffer, name.as_deref_mut(), flags, now, &mut follow_up)? {
                Attempt::Taken(received) => {
                    if let Some(follow_up) = follow_up {
                        follow_up.carry_out();
                    }
                    return Some(received);
                }
                Attempt::Empty(net) => {
                    let time = Instant::now();
                    let is_over =
                        |first| time - first >= POLLING_FOR_ANSWER || !wait::is_spinning();
                    if polled_at.is_some_and(is_over) {
                        return None;
                    }
                    polled_at.get_or_insert(time);
                    keeping_errno(|| net.spin(time));
                }
            }
        }
    }

    #[inline(always)]
    fn attempt(
        &self,
        traffic: Traffic,
        buffer: &mut [u8],
        name: Option<&mut [u8]>,
        flags: i32,
        now: Tick,
        follow_up: &mut Option<FollowUp>,
    ) -> Option<Attempt> {
        let is_local = traffic == Traffic::Local;
        self.0.enter(
            #[inline(always)]
            move |socket, known| {
                let (receiver, inbox) = (socket.receiver(), &**socket.inbox());
                let reader = inbox.reader();
                if known.checked_at != now {
                    return self.0.close();
                }
                let slot = match reader.front() {
                    Some(slot) => slot,
                    None if is_local && await_answer(socket, flags) => reader.front()?,
                    None if is_local => return None,
                    None => return may_wait(socket, flags).then(|| Attempt::Empty(socket.net())),
                };
                if known.revision != reader.state().revision() || known.tally.is_tapped() {
                    return self.0.close();
                }
                let is_usual = move |flags: RecordFlags| match traffic {
                    Traffic::Local => (RecordFlags::LOCATED | RecordFlags::GROUP).contains(flags),
                    Traffic::Remote => flags - RecordFlags::LOCATED == RecordFlags::REMOTE,
                };
                let Some(name_bytes) = receiver.take_plain(&reader, slot, is_usual, buffer, name)
                else {
                    return self.0.close();
                };
                match traffic {
                    Traffic::Local => known
                        .tally
                        .add([(Counter::RxShm, 1), (Counter::RxBytes, slot.bytes as u64)]),
                    Traffic::Remote => link_use::note_remote_datagram(),
                }
                if socket.kind() == Kind::Rds {
                    known.tally.add([(Counter::RdsRecvDelivered, 1)]);
                }
                let should_fall_behind = reader.look_past(slot)
                    && is_local
                    && may_wait(socket, flags)
                    && pattern::is_chasing();
                let has_made_room = reader.has_waiting_senders() && inbox.make_room();
                let is_review_due = !is_local && socket.affinity().count();
                if has_made_room || is_review_due || should_fall_behind {
                    let socket = Arc::clone(socket);
                    *follow_up =
                        Some(FollowUp { socket, has_made_room, is_review_due, should_fall_behind });
                }
                let bytes = slot.bytes;
                Some(Attempt::Taken(Received { bytes, name_bytes, control_bytes: 0, flags: 0 }))
            },
        )
    }
}

impl FollowUp {
    #[cold]
    #[inline(never)]
    fn carry_out(self) {
        keeping_errno(move || {
            let socket = self.socket;
            if self.has_made_room && socket.runtime().has_sessions() {
                socket.net().announce_room();
            }
            if self.is_review_due {
                socket.affinity().review(&socket, false);
            }
            if self.should_fall_behind {
                Wait::on(&socket, None).give_head_start(&socket);
            }
        });
    }
}

#[inline(always)]
fn may_wait(socket: &Socket, flags: i32) -> bool {
    flags & libc::MSG_DONTWAIT == 0 && !socket.is_nonblocking()
}

/// An answer that comes soon is taken here, which is quicker than the way back from an ordinary wait.
#[inline(never)]
fn await_answer(socket: &Socket, flags: i32) -> bool {
    let inbox = &**socket.inbox();
    let reader = inbox.reader();
    let has_come = || {
        inbox.prefetch_next_record();
        reader.front().is_some()
    };
    may_wait(socket, flags) && wait::spin_for_answer(has_come)
}
