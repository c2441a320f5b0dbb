//! The holder's side of a door.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use keelgram_ops::stats;
use keelgram_ops::stats::Counter;
use keelgram_proto::{Kind, Loss, MAX_UDP_BYTES};
use keelgram_shm::door_turn::Answering;
use keelgram_shm::{Flags, Inbox, Record, RecordFlags, Rejected, door_turn};
use keelgram_sys::fd::borrow;
use keelgram_sys::section::uncancellable;
use keelgram_sys::{Errno, Result, background, fd, raw, sleep, throttled};
use rustix::net::{Shutdown, SocketFlags};
use smallvec::SmallVec;

use crate::door::message::{DoorMessage, Purpose, send_grant, send_ring};
use crate::{Socket, backpressure, udp};

/// Connections answered together, whose datagrams are put in the order they were sent.
const BATCH: usize = 16;
const BATCH_BYTES: usize = 256 << 10;
/// Past this, one connection's datagrams go to the inbox as they are read, which bounds the heap.
const MAX_BATCH_BYTES: usize = 2 << 20;
/// A caller connects and then writes, and may lose its processor in between.
const FIRST_MESSAGE_WAIT: Duration = Duration::from_millis(2);
const QUERY_BYTES: usize = 512;

struct Caller {
    connection: OwnedFd,
    wants_grant: bool,
    is_new_holder: bool,
    ring: Option<RingRequest>,
}

/// A flow that has been vetted.
struct RingRequest {
    record: Record,
    user: u32,
    warrant: Option<OwnedFd>,
}

#[derive(Default)]
struct Batch {
    callers: SmallVec<[Caller; 2]>,
    datagrams: Vec<DoorMessage>,
    queries: Vec<Vec<u8>>,
    bytes: usize,
    may_wait: bool,
}

/// Answers one socket's door.
#[derive(Clone, Copy)]
pub(crate) struct DoorServer<'a> {
    socket: &'a Arc<Socket>,
    inbox: &'a Inbox,
    state: &'a Answering,
}

impl<'a> DoorServer<'a> {
    #[inline(always)]
    pub(crate) fn new(socket: &'a Arc<Socket>, state: &'a Answering) -> Self {
        Self { socket, inbox: socket.inbox(), state }
    }

    /// Moves what waits at the door into the inbox. Returns false if callers had to be left waiting.
    pub(crate) fn answer(self) -> bool {
        uncancellable(|| self.await_other_answerer());
        self.answer_batch(Batch { may_wait: true, ..Batch::default() })
    }

    /// The same without ever sleeping. A caller that has yet to write must call again.
    pub(crate) fn answer_at_once(self) -> bool {
        self.answer_batch(Batch::default())
    }

    fn answer_batch(self, mut batch: Batch) -> bool {
        uncancellable(|| {
            if !backpressure::is_shedding(self.inbox)
                && !self.inbox.has_room_for_door(self.socket.handover().is_pending())
            {
                self.socket.door().update_beacon();
                return false;
            }
            let Some(turn) = self.state.take_turn(self.inbox) else { return false };
            let is_finished = self.gather(&mut batch);
            self.inbox.note_from_door(batch.bytes);
            self.admit_datagrams(&mut batch);
            self.answer_callers(&mut batch);
            drop(turn);
            for query in batch.queries {
                self.socket.net().relayed(self.socket, &query);
            }
            is_finished
        })
    }

    /// A datagram that another holder has taken from the door is not yet in the inbox. Returns
    /// whether there was such a holder.
    #[inline]
    pub(crate) fn await_other_answerer(self) -> bool {
        door_turn::await_end(self.inbox)
    }

    fn gather(self, batch: &mut Batch) -> bool {
        while batch.callers.len() < BATCH && batch.bytes < BATCH_BYTES {
            let accept = |door: BorrowedFd<'_>| {
                // Most callers come alone, and `accept` makes a socket even when it finds nobody.
                // On the library's thread, that would take the number that the program expects next.
                let must_look = !batch.callers.is_empty() || background::is_caller();
                if must_look && raw::events_now(door.as_raw_fd(), libc::POLLIN) == 0 {
                    return Err(Errno::AGAIN);
                }
                fd::despite_limit(|| rustix::net::accept_with(door, SocketFlags::CLOEXEC))
            };
            let accepted = match self.socket.door().own() {
                Some(door) => Some(accept(door)),
                None => self.socket.descriptors().with_any(|fd| accept(borrow(fd))),
            };
            match accepted {
                Some(Ok(connection)) => self.read_caller(connection, batch),
                Some(Err(Errno::MFILE | Errno::NFILE)) => return false,
                _ => return true,
            }
        }
        false
    }

    fn read_caller(self, connection: OwnedFd, batch: &mut Batch) {
        let Ok(user) = raw::peer_user(connection.as_raw_fd()) else { return };
        let is_trusted = self.socket.trust().trusts(user);
        let mut caller =
            Caller { connection, wants_grant: false, is_new_holder: false, ring: None };
        let mut buffer = self.socket.runtime().door_buffer();
        buffer.resize(DoorMessage::BUFFER_BYTES, 0);
        let mut vetted = None;
        let (mut messages, mut is_shut) = (0, false);
        loop {
            let message = match DoorMessage::receive(caller.connection.as_fd(), &mut buffer) {
                Ok(Some(message)) => message,
                Err(Errno::AGAIN) if messages == 0 && batch.may_wait => {
                    batch.may_wait = false;
                    let mut entry = [raw::poll_entry(caller.connection.as_raw_fd(), libc::POLLIN)];
                    let _ = sleep::poll(&mut entry, Some(FIRST_MESSAGE_WAIT), None);
                    continue;
                }
                Err(Errno::AGAIN) if !is_shut => {
                    is_shut = shut(caller.connection.as_fd());
                    continue;
                }
                Err(Errno::PROTO) => return stats::add(Counter::RxErrors, 1),
                Ok(None) | Err(_) => break,
            };
            messages += 1;
            let purpose = message.purpose;
            match purpose {
                Purpose::Query if message.payload.is_empty() => udp::group::review(self.socket),
                Purpose::Query if message.payload.len() <= QUERY_BYTES => {
                    batch.queries.push(message.payload)
                }
                Purpose::Query => {}
                Purpose::Claim => {
                    let shown = message.proof.map(|socket| raw::cookie(socket.as_raw_fd()));
                    caller.is_new_holder = shown == Some(Ok(self.socket.cookie()));
                }
                Purpose::OneDatagram | Purpose::Datagram | Purpose::Stream => {
                    batch.bytes += message.payload.len() + size_of::<Record>();
                    let stranger = (!is_trusted).then_some(user);
                    if let Some(mut message) = self.screen(message, stranger, &mut vetted) {
                        let (record, warrant) = (message.record, message.proof.take());
                        if purpose == Purpose::Stream && !is_trusted {
                            caller.ring = Some(RingRequest { record, user, warrant });
                        }
                        batch.datagrams.push(message);
                    }
                    if batch.bytes > MAX_BATCH_BYTES {
                        self.admit_datagrams(batch);
                    }
                }
            }
            if !matches!(purpose, Purpose::Datagram | Purpose::Stream) {
                break;
            }
            caller.wants_grant = is_trusted;
            // A busy sender would otherwise keep the connection from ever running dry.
            is_shut = is_shut || shut(caller.connection.as_fd());
        }
        caller.wants_grant |= is_trusted && messages == 0 && is_shut;
        batch.callers.push(caller);
    }

    /// `vetted` remembers the last stranger's record that passed, with its interface.
    fn screen(
        self,
        mut message: DoorMessage,
        stranger: Option<u32>,
        vetted: &mut Option<Record>,
    ) -> Option<DoorMessage> {
        if self.socket.kind() == Kind::Udp && message.payload.len() > MAX_UDP_BYTES {
            stats::add(Counter::RxErrors, 1);
            return None;
        }
        let Some(user) = stranger else { return Some(message) };
        let record = &mut message.record;
        let ends = |record: &Record| (record.source(), record.destination());
        let known = vetted.filter(|vetted| ends(vetted) == ends(record)).map(|it| it.interface);
        let Some(interface) = known.or_else(|| {
            self.socket.trust().vet(record, user, message.proof.as_ref().map(AsFd::as_fd))
        }) else {
            self.refuse(record, user);
            return None;
        };
        record.interface = interface;
        if !udp::is_segmented(self.socket.kind(), record.segment_bytes, message.payload.len()) {
            record.segment_bytes = 0;
        }
        record.flags &= RecordFlags::AFTER_KERNEL;
        *vetted = Some(*record);
        Some(message)
    }

    pub(super) fn refuse(self, record: &Record, user: u32) {
        stats::add(Loss::Untrusted.into(), 1);
        self.inbox.note_drops(1);
        let source = record.source();
        throttled!(warn, "dropped a datagram from user {user}, who does not hold {source}");
    }

    fn admit_datagrams(self, batch: &mut Batch) {
        self.socket.rings().answer();
        batch.datagrams.sort_by_key(|message| message.sent_at);
        for DoorMessage { mut record, payload, .. } in batch.datagrams.drain(..) {
            self.inbox.note_drops(std::mem::take(&mut record.drops));
            self.admit(&record, &payload);
        }
    }

    pub(super) fn admit(self, record: &Record, payload: &[u8]) {
        let loss = backpressure::reason_to_shed(self.inbox)
            .or_else(|| self.push_message(record, payload).is_err().then_some(Loss::NoRoom));
        if let Some(reason) = loss.map(Counter::from) {
            self.inbox.note_drops(1);
            stats::add(reason, 1);
            throttled!(warn, "{}: from {}. {}", reason.name(), record.source(), reason.help());
        }
    }

    fn push_message(self, record: &Record, payload: &[u8]) -> Result<(), Rejected> {
        if record.segment_bytes == 0 || self.inbox.has(Flags::COALESCE) {
            return self.inbox.push_accepted(record, payload);
        }
        let single = Record { segment_bytes: 0, ..*record };
        udp::segments(record, payload).try_for_each(|it| self.inbox.push_accepted(&single, it))
    }

    fn answer_callers(self, batch: &mut Batch) {
        for caller in batch.callers.drain(..) {
            if caller.is_new_holder {
                let _ = self.socket.handover().hand_over(caller.connection.as_fd());
                self.socket.handover().end();
            } else if caller.wants_grant {
                let files = [self.socket.share_inbox_file(), self.inbox.doorbell_fd()];
                let _ = send_grant(caller.connection.as_fd(), &files);
            } else if let Some(RingRequest { record, user, warrant }) = caller.ring {
                self.socket.rings().open(record, user, warrant, |file| {
                    send_ring(caller.connection.as_fd(), &record, file)
                });
            }
        }
    }
}

/// The caller's next write fails, so what is queued now is all there will be.
fn shut(connection: BorrowedFd<'_>) -> bool {
    let _ = rustix::net::shutdown(connection, Shutdown::Read);
    true
}
