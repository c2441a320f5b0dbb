//! A lane's sends.

use std::io::IoSlice;
use std::sync::Arc;

use keelgram_ops::stats::{self, Counter, Tally, tap};
use keelgram_proto::Kind;
use keelgram_shm::Writer;
use keelgram_sys::clock::Tick;
use keelgram_sys::raw::Outgoing;
use keelgram_sys::section::keeping_errno;

use super::side::{Side, Traffic};
use crate::Socket;
use crate::send::cache::{CachedPath, SendCache};
use crate::wait::pattern;

#[derive(Default)]
pub struct SendLane(Side<Sending>);

struct Sending {
    /// A copy of the sender's, and its version.
    cache: SendCache,
    version: u64,
    writer: Option<Writer>,
    /// The tick in which `writer` may be used.
    writes_at: Tick,
    tally: Tally,
}

impl SendLane {
    pub(super) fn attach(&self, socket: Option<&Arc<Socket>>) {
        self.0.attach(socket);
    }

    #[inline(always)]
    pub fn is_open_for(&self, traffic: Traffic) -> bool {
        self.0.is_open_for(traffic)
    }

    /// Call after an ordinary send. The lane opens once two in a row have gone the same way.
    #[inline(always)]
    pub fn learn(&self, socket: &Arc<Socket>) {
        if socket.repeater().has_repeated_itself() && !self.0.is_open() {
            self.open(socket);
        }
    }

    #[inline(never)]
    fn open(&self, socket: &Arc<Socket>) {
        let Some(tally) = Tally::for_this_thread() else { return };
        socket.repeater().with_cache(|cache, version| {
            let (traffic, writer) = match &cache.way {
                CachedPath::Inbox { record, inbox, epoch } => {
                    (Traffic::Local, Some(Writer::new(Arc::clone(inbox), *record, *epoch)))
                }
                CachedPath::Ring { .. } | CachedPath::Members { .. } => (Traffic::Local, None),
                CachedPath::Net(_) => (Traffic::Remote, None),
            };
            let (cache, writes_at) = (cache.clone(), Tick::default());
            self.0.open(socket, traffic, Sending { cache, version, writer, writes_at, tally });
        });
    }

    /// Returns whether the datagram was sent.
    #[inline(always)]
    pub fn send(
        &self,
        traffic: Traffic,
        payload: &[u8],
        name: Option<&[u8]>,
        flags: i32,
        now: Tick,
    ) -> bool {
        if let Traffic::Remote = traffic {
            return self.send_by_link(payload, name, flags, now);
        }
        let sent = self.0.enter(
            #[inline(always)]
            move |socket, known| {
                let is_sent = known.write(socket, payload, name, flags, now)
                    || known.push(socket, payload, name, flags, now);
                if is_sent { Some(()) } else { self.0.close() }
            },
        );
        sent.is_some()
    }

    #[inline(always)]
    fn send_by_link(&self, payload: &[u8], name: Option<&[u8]>, flags: i32, now: Tick) -> bool {
        let message = Outgoing { name, parts: &[IoSlice::new(payload)], control: &[], flags };
        let way = self.0.enter(
            #[inline(always)]
            |socket, Sending { cache, version, .. }| match cache.way {
                CachedPath::Net(envelope)
                    if socket.was_verified_at(now)
                        && socket.repeater().may_follow_copy(cache, *version, &message, now) =>
                {
                    Some((Arc::clone(socket), envelope))
                }
                _ => self.0.close(),
            },
        );
        let Some((socket, envelope)) = way else { return false };
        let is_sent = keeping_errno(
            #[inline(always)]
            || {
                let sent = socket.repeater().repeat_by_link(&envelope, &message);
                drop(socket);
                sent.is_some()
            },
        );
        if is_sent && envelope.kind == Kind::Rds {
            stats::add(Counter::RdsSendQueued, 1);
        }
        is_sent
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
            && socket.repeater().has_cache(self.version)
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

    #[cold]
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
            || socket.repeater().send_by_copy_of_cache(&self.cache, self.version, &message, now);
        let is_sent = socket.was_verified_at(now) && keeping_errno(send).is_some();
        if is_sent
            && payload.len() <= Writer::MAX_BYTES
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
