//! The fast lane: sends and receives that need no decision and no sleep.
//!
//! An ordinary call counts a reference to its socket, takes the sender's mutex and checks everything.
//! A lane belongs to one descriptor number. It learns from an ordinary call what the next will need,
//! and keeps that for the rest of the tick, behind a lock that takes one locked instruction. A call
//! that finds the lock taken, or anything changed, has no effect and goes the ordinary way. So a holder
//! never waits for long, and neither does `close`, which takes both locks.

use std::io::IoSlice;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use keelgram_ops::stats::{Counter, Tally, tap};
use keelgram_proto::Kind;
use keelgram_shm::{Slot, Writer};
use keelgram_sys::clock::Tick;
use keelgram_sys::lock::SpinLock;
use keelgram_sys::raw::{Outgoing, Received};
use keelgram_sys::section::keeping_errno;

use crate::send::cache::{CachedPath, SendCache};
use crate::wait::{self, pattern};
use crate::{Runtime, Socket};

/// Beside a longer copy, the work that a [`Writer`] saves hardly counts.
const MAX_WRITE_BYTES: usize = 1023;

/// Its sends and receives leave `errno` alone.
#[derive(Default)]
pub struct Lane {
    sending: Side<Sending>,
    receiving: Side<Receiving>,
}

/// One thread may send while another receives, so each direction has its own cache lines.
#[repr(C, align(64))]
struct Side<T> {
    /// False once what was learnt has lapsed. It spares calls that the lane cannot serve the attempt.
    is_open: AtomicBool,
    state: SpinLock<Option<(Arc<Socket>, Option<T>)>>,
}

struct Sending {
    /// A copy of the sender's, and its version.
    cache: SendCache,
    version: u64,
    writer: Option<Writer>,
    /// The tick in which `writer` may be used.
    writes_at: Tick,
    tally: Tally,
}

struct Receiving {
    checked_at: Tick,
    revision: u64,
    tally: Tally,
}

impl<T> Default for Side<T> {
    fn default() -> Self {
        Self { is_open: AtomicBool::new(false), state: SpinLock::default() }
    }
}

impl<T> Side<T> {
    fn attach(&self, socket: Option<&Arc<Socket>>) {
        self.is_open.store(false, Relaxed);
        let new = socket.map(|socket| (Arc::clone(socket), None));
        drop(self.state.with(|state| std::mem::replace(state, new)));
    }

    fn open(&self, socket: &Arc<Socket>, learnt: T) {
        self.state.try_with(|state| {
            // The number may have been closed, and given to another socket.
            let (_, known) = state.as_mut().filter(|(own, _)| Arc::ptr_eq(own, socket))?;
            *known = Some(learnt);
            self.is_open.store(true, Relaxed);
            Some(())
        });
    }

    #[inline(always)]
    fn enter<R>(&self, work: impl FnOnce(&Arc<Socket>, &mut T) -> Option<R>) -> Option<R> {
        self.state.try_with(
            #[inline(always)]
            |state| match state {
                Some((socket, Some(known))) => work(socket, known),
                _ => None,
            },
        )
    }

    #[inline(always)]
    fn close<R>(&self) -> Option<R> {
        self.is_open.store(false, Relaxed);
        None
    }
}

impl Lane {
    /// Waits for the calls that are in the lane, and forgets what it has learnt. A forked child must
    /// call this too. The caller holds a lock that `fork` takes.
    pub fn attach(&self, socket: Option<&Arc<Socket>>) {
        self.sending.attach(socket);
        self.receiving.attach(socket);
    }

    #[inline(always)]
    pub fn may_send(&self) -> bool {
        self.sending.is_open.load(Relaxed)
    }

    #[inline(always)]
    pub fn may_receive(&self) -> bool {
        self.receiving.is_open.load(Relaxed)
    }

    /// Call after an ordinary send. The lane opens once two in a row have gone the same way.
    #[inline(always)]
    pub fn learn_from_send(&self, socket: &Arc<Socket>) {
        if socket.sender().has_repeated_itself() && !self.may_send() {
            self.open_for_sending(socket);
        }
    }

    #[inline(never)]
    fn open_for_sending(&self, socket: &Arc<Socket>) {
        let Some(tally) = Tally::for_this_thread() else { return };
        socket.sender().with_cache(|cache, version| {
            let writer = match &cache.way {
                CachedPath::Inbox { record, inbox, epoch } => {
                    Some(Writer::new(Arc::clone(inbox), *record, *epoch))
                }
                _ => None,
            };
            let (cache, writes_at) = (cache.clone(), Tick::default());
            self.sending.open(socket, Sending { cache, version, writer, writes_at, tally });
        });
    }

    /// Call after an ordinary receive.
    #[inline(always)]
    pub fn learn_from_receive(&self, socket: &Arc<Socket>, now: Tick) {
        if !self.may_receive()
            && let Some(revision) = socket.receiver().plain_terms(now)
            && let Some(tally) = Tally::for_this_thread().filter(|tally| !tally.is_tapped())
        {
            // A fork in the middle of this leaves the child only numbers to forget.
            self.receiving.open(socket, Receiving { checked_at: now, revision, tally });
        }
    }

    /// Returns whether the datagram was sent.
    #[inline(always)]
    pub fn send(&self, payload: &[u8], name: Option<&[u8]>, flags: i32, now: Tick) -> bool {
        let sent = self.sending.enter(
            #[inline(always)]
            |socket, known| {
                let is_sent = known.write(socket, payload, name, flags, now)
                    || known.push(socket, payload, name, flags, now);
                if is_sent { Some(()) } else { self.sending.close() }
            },
        );
        sent.is_some()
    }

    /// A receive with no room for control messages, and no flag but perhaps `MSG_DONTWAIT`.
    #[inline(always)]
    pub fn receive(
        &self,
        buffer: &mut [u8],
        name: Option<&mut [u8]>,
        flags: i32,
        now: Tick,
    ) -> Option<Received> {
        let mut relieved = None;
        let received = self.receiving.enter(
            #[inline(always)]
            |socket, Receiving { checked_at, revision, tally }| {
                let (receiver, inbox) = (socket.receiver(), &**socket.inbox());
                if *checked_at != now {
                    return self.receiving.close();
                }
                let queue = inbox.queue();
                let slot = queue.slot(queue.position()).or_else(|| await_answer(socket, flags))?;
                if *revision != inbox.state().revision() || tally.is_tapped() {
                    return self.receiving.close();
                }
                let Some(name_bytes) = receiver.take_plain(slot, buffer, name) else {
                    return self.receiving.close();
                };
                tally.add([(Counter::RxShm, 1), (Counter::RxBytes, slot.bytes as u64)]);
                if socket.kind() == Kind::Rds {
                    tally.add([(Counter::RdsRecvDelivered, 1)]);
                }
                if inbox.make_room() {
                    relieved = Some(socket.runtime());
                }
                Some(Received { bytes: slot.bytes, name_bytes, control_bytes: 0, flags: 0 })
            },
        );
        // This may wait for the driver, and so comes after the lane's lock.
        if let Some(runtime) = relieved {
            announce_room(runtime);
        }
        received
    }
}

impl Sending {
    /// The shortest way, which checks only what may have changed since `push` checked everything.
    #[inline(always)]
    fn write(
        &self,
        socket: &Arc<Socket>,
        payload: &[u8],
        name: Option<&[u8]>,
        flags: i32,
        now: Tick,
    ) -> bool {
        let Some(writer) = &self.writer else { return false };
        let (own, cacheable) = (&**socket.inbox(), &self.cache.cacheable);
        let is_sent = self.writes_at == now
            && payload.len() <= cacheable.max_bytes
            && cacheable.key.matches(name, flags, own.state().revision())
            && own.stalled_since().is_none()
            && socket.sender().has_cache(self.version)
            && self.cache.bindings == socket.runtime().bindings()
            && !tap::was_on()
            && writer.write(payload);
        if is_sent {
            self.tally.add([(Counter::TxShm, 1), (Counter::TxBytes, payload.len() as u64)]);
            if socket.kind() == Kind::Rds {
                self.tally.add([(Counter::RdsSendQueued, 1), (Counter::RdsRecvQueued, 1)]);
            }
            if pattern::note_local_send() {
                expect_more(writer, payload.len());
            }
        }
        is_sent
    }

    #[inline(never)]
    fn push(
        &mut self,
        socket: &Arc<Socket>,
        payload: &[u8],
        name: Option<&[u8]>,
        flags: i32,
        now: Tick,
    ) -> bool {
        let message = Outgoing { name, parts: &[IoSlice::new(payload)], control: &[], flags };
        let send =
            || socket.sender().send_by_copy_of_cache(&self.cache, self.version, &message, now);
        let is_sent = socket.was_verified_at(now) && keeping_errno(send).is_some();
        if is_sent
            && payload.len() <= MAX_WRITE_BYTES
            && self.writer.as_mut().is_some_and(Writer::renew)
        {
            self.writes_at = now;
        }
        is_sent
    }
}

#[inline(never)]
fn expect_more(writer: &Writer, bytes: usize) {
    writer.inbox().expect_more(true, bytes);
}

/// An answer that comes soon is taken here, which is quicker than the way back from an ordinary wait.
#[inline(never)]
fn await_answer(socket: &Socket, flags: i32) -> Option<Slot> {
    let (inbox, queue) = (&**socket.inbox(), socket.inbox().queue());
    let may_wait = flags & libc::MSG_DONTWAIT == 0 && !socket.is_nonblocking();
    let has_come = || {
        inbox.prefetch_next_record();
        queue.slot(queue.position()).is_some()
    };
    (may_wait && wait::spin_for_answer(has_come)).then(|| queue.slot(queue.position()))?
}

#[cold]
#[inline(never)]
fn announce_room(runtime: &'static Runtime) {
    if runtime.has_sessions() {
        keeping_errno(|| runtime.net().announce_room());
    }
}
