//! The holder's side of a door.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use keelgram_ops::stats::{self, Counter};
use keelgram_proto::{Kind, MAX_UDP_BYTES};
use keelgram_shm::{Flag, Record, Rejected};
use keelgram_sys::fd::{self, borrow};
use keelgram_sys::lock::Lock;
use keelgram_sys::process::PerProcess;
use keelgram_sys::section::uncancellable;
use keelgram_sys::{Errno, Throttle, raw, sleep};
use rustix::net::{Shutdown, SocketFlags};
use smallvec::SmallVec;

use super::{Letter, Purpose, send_grant, turn};
use crate::runtime::net;
use crate::{Socket, backpressure, udp};

/// Connections answered together, whose datagrams are put in the order they were sent.
const BATCH: usize = 16;
const BATCH_BYTES: usize = 256 << 10;
/// Past this, one connection's datagrams go to the inbox as they are read, which bounds the heap.
const MOST_BATCH_BYTES: usize = 2 << 20;
/// A caller connects and then writes, and may lose its processor in between.
const FIRST_LETTER_WAIT: Duration = Duration::from_millis(2);
const QUERY_BYTES: usize = 512;

struct Caller {
    connection: OwnedFd,
    wants_grant: bool,
    is_new_holder: bool,
}

#[derive(Default)]
struct Batch {
    callers: SmallVec<[Caller; 2]>,
    datagrams: Vec<Letter>,
    queries: Vec<Vec<u8>>,
    bytes: usize,
    may_wait: bool,
}

static BUFFER: PerProcess<Lock<Vec<u8>>> = PerProcess::new();

impl Socket {
    /// Moves what waits at the door into the inbox. Returns false if callers had to be left waiting.
    pub fn answer_door(self: &Arc<Self>) -> bool {
        uncancellable(|| self.await_other_answerer());
        self.answer_batch(Batch { may_wait: true, ..Batch::default() })
    }

    /// The same without ever sleeping. A caller that has yet to write must call again.
    pub fn answer_door_at_once(self: &Arc<Self>) -> bool {
        self.answer_batch(Batch::default())
    }

    fn answer_batch(self: &Arc<Self>, mut batch: Batch) -> bool {
        uncancellable(|| {
            if !backpressure::is_shedding(&self.inbox)
                && !self.inbox.has_room_for_door(self.duties.is_lent())
            {
                self.update_beacon();
                return false;
            }
            let Some(turn) = self.answering.take_turn(&self.inbox) else { return false };
            let is_finished = self.gather(&mut batch);
            self.inbox.note_from_door(batch.bytes);
            self.admit_datagrams(&mut batch);
            self.answer_callers(&mut batch);
            drop(turn);
            for query in batch.queries {
                net().relayed(self, &query);
            }
            is_finished
        })
    }

    /// A datagram that another holder has taken from the door is not yet in the inbox. Returns
    /// whether there was such a holder.
    #[inline]
    pub fn await_other_answerer(&self) -> bool {
        turn::await_end(&self.inbox)
    }

    fn gather(&self, batch: &mut Batch) -> bool {
        while batch.callers.len() < BATCH && batch.bytes < BATCH_BYTES {
            let accept = |door: BorrowedFd<'_>| {
                // Most callers come alone, and `accept` makes a socket even when it finds nobody.
                if !batch.callers.is_empty() && raw::events_now(door.as_raw_fd(), libc::POLLIN) == 0
                {
                    return Err(Errno::AGAIN);
                }
                fd::despite_limit(|| rustix::net::accept_with(door, SocketFlags::CLOEXEC))
            };
            let accepted = match &self.door {
                Some(door) => Some(accept(door.as_fd())),
                None => self.with_descriptor(|fd| accept(borrow(fd))),
            };
            match accepted {
                Some(Ok(connection)) => self.hear(connection, batch),
                Some(Err(Errno::MFILE | Errno::NFILE)) => return false,
                _ => return true,
            }
        }
        false
    }

    fn hear(&self, connection: OwnedFd, batch: &mut Batch) {
        let Ok(user) = raw::peer_user(connection.as_raw_fd()) else { return };
        let is_trusted = self.trusts(user);
        let mut caller = Caller { connection, wants_grant: false, is_new_holder: false };
        let mut buffer = BUFFER.get_or_init(|| Lock::new(vec![0; Letter::BUFFER_BYTES])).lock();
        let mut vetted = None;
        let (mut letters, mut is_shut) = (0, false);
        loop {
            let letter = match Letter::receive(caller.connection.as_fd(), &mut buffer) {
                Ok(Some(letter)) => letter,
                Err(Errno::AGAIN) if letters == 0 && batch.may_wait => {
                    batch.may_wait = false;
                    let mut entry = [raw::poll_entry(caller.connection.as_raw_fd(), libc::POLLIN)];
                    let _ = sleep::poll(&mut entry, Some(FIRST_LETTER_WAIT), None);
                    continue;
                }
                Err(Errno::AGAIN) if !is_shut => {
                    is_shut = shut(caller.connection.as_fd());
                    continue;
                }
                Err(Errno::PROTO) => return stats::add(Counter::RxErrors, 1),
                Ok(None) | Err(_) => break,
            };
            letters += 1;
            let purpose = letter.purpose;
            match purpose {
                Purpose::Query if letter.payload.is_empty() => udp::group::review(self),
                Purpose::Query if letter.payload.len() <= QUERY_BYTES => {
                    batch.queries.push(letter.payload)
                }
                Purpose::Query => {}
                Purpose::Claim => {
                    let shown = letter.proof.map(|socket| raw::cookie(socket.as_raw_fd()));
                    caller.is_new_holder = shown == Some(Ok(self.cookie));
                }
                Purpose::OneDatagram | Purpose::Datagram => {
                    batch.bytes += letter.payload.len() + size_of::<Record>();
                    let stranger = (!is_trusted).then_some(user);
                    batch.datagrams.extend(self.screen(letter, stranger, &mut vetted));
                    if batch.bytes > MOST_BATCH_BYTES {
                        self.admit_datagrams(batch);
                    }
                }
            }
            if purpose != Purpose::Datagram {
                break;
            }
            caller.wants_grant = is_trusted;
            // A busy sender would otherwise keep the connection from ever running dry.
            is_shut = is_shut || shut(caller.connection.as_fd());
        }
        caller.wants_grant |= is_trusted && letters == 0 && is_shut;
        batch.callers.push(caller);
    }

    /// `vetted` remembers the last stranger's record that passed, with its interface.
    fn screen(
        &self,
        mut letter: Letter,
        stranger: Option<u32>,
        vetted: &mut Option<Record>,
    ) -> Option<Letter> {
        static FORGERIES: Throttle = Throttle::new();
        let proof = letter.proof.take();
        if self.kind() == Kind::Udp && letter.payload.len() > MAX_UDP_BYTES {
            stats::add(Counter::RxErrors, 1);
            return None;
        }
        let Some(user) = stranger else { return Some(letter) };
        let record = &mut letter.record;
        let ends = |record: &Record| (record.source(), record.destination());
        let known = vetted.filter(|vetted| ends(vetted) == ends(record)).map(|it| it.interface);
        let Some(interface) =
            known.or_else(|| self.vet(record, user, proof.as_ref().map(AsFd::as_fd)))
        else {
            stats::add(Counter::LostUntrusted, 1);
            self.inbox.note_drops(1);
            if FORGERIES.allow() {
                let source = record.source();
                tracing::warn!("dropped a datagram from user {user}, who does not hold {source}");
            }
            return None;
        };
        record.interface = interface;
        if !udp::is_segmented(self.kind(), record.segment_bytes, letter.payload.len()) {
            record.segment_bytes = 0;
        }
        record.flags &= Record::AFTER_KERNEL;
        *vetted = Some(*record);
        Some(letter)
    }

    fn admit_datagrams(&self, batch: &mut Batch) {
        static LOSSES: Throttle = Throttle::new();
        batch.datagrams.sort_by_key(|letter| letter.sent_at);
        for Letter { mut record, payload, .. } in batch.datagrams.drain(..) {
            self.inbox.note_drops(std::mem::take(&mut record.drops));
            let loss = backpressure::reason_to_shed(&self.inbox).map(Counter::from).or_else(|| {
                self.push_letter(&record, &payload).is_err().then_some(Counter::LostNoRoom)
            });
            if let Some(reason) = loss {
                self.inbox.note_drops(1);
                stats::add(reason, 1);
                if LOSSES.allow() {
                    tracing::warn!(
                        "{}: from {}. {}",
                        reason.name(),
                        record.source(),
                        reason.help()
                    );
                }
            }
        }
    }

    fn push_letter(&self, record: &Record, payload: &[u8]) -> Result<(), Rejected> {
        if record.segment_bytes == 0 || self.inbox.has(Flag::Coalesce) {
            return self.inbox.push_accepted(record, payload);
        }
        let single = Record { segment_bytes: 0, ..*record };
        udp::segments(record, payload).try_for_each(|it| self.inbox.push_accepted(&single, it))
    }

    fn answer_callers(&self, batch: &mut Batch) {
        for caller in batch.callers.drain(..) {
            if caller.is_new_holder {
                let _ = self.hand_over(caller.connection.as_fd());
                self.note_claim();
            } else if caller.wants_grant {
                let files = [self.inbox_file(), self.inbox.bell_fd()];
                let _ = send_grant(caller.connection.as_fd(), &files);
            }
        }
    }
}

/// The caller's next write fails, so what is queued now is all there will be.
fn shut(connection: BorrowedFd<'_>) -> bool {
    let _ = rustix::net::shutdown(connection, Shutdown::Read);
    true
}
