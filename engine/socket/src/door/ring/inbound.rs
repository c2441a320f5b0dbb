//! The holder's end of rings.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use keelgram_net::ring::{MAX_RECORD_BYTES, Reader, Rings};
use keelgram_ops::stats::{self, Counter};
use keelgram_proto::{Kind, MAX_UDP_BYTES};
use keelgram_shm::{Flags, Inbox, Record, RecordFlags};
use keelgram_sys::clock::Tick;
use keelgram_sys::fd::{self, Fork, Need, PrivateFd};
use keelgram_sys::section::uncancellable;
use keelgram_sys::{Result, throttled};

use super::{MAX_RINGS, decode};
use crate::runtime::order::{Rank, Ranked};
use crate::{Socket, udp};

/// A sender that is killed says nothing, so a ring that is unused for this long is closed.
const IDLE_LIFE: Duration = Duration::from_secs(5);

pub(crate) struct InboundRingsState {
    has_any: AtomicBool,
    held: Ranked<Held>,
}

#[derive(Default)]
struct Held {
    rings: Vec<InboundRing>,
    scratch: Vec<u8>,
}

struct InboundRing {
    reader: Reader,
    /// The source and destination of all its datagrams. The sender has no say in them.
    record: Record,
    user: u32,
    warrant: Option<PrivateFd>,
    /// When it last had a datagram, and so when the sender last held the source.
    vetted_at: Tick,
}

impl InboundRingsState {
    pub fn new() -> Self {
        Self {
            has_any: AtomicBool::new(false),
            held: Ranked::new(Rank::InboundRings, Held::default()),
        }
    }
}

/// The rings into one socket.
#[derive(Clone, Copy)]
pub(crate) struct InboundRings<'a> {
    socket: &'a Arc<Socket>,
    inbox: &'a Inbox,
    state: &'a InboundRingsState,
}

impl<'a> InboundRings<'a> {
    #[inline(always)]
    pub(crate) fn new(socket: &'a Arc<Socket>, state: &'a InboundRingsState) -> Self {
        Self { socket, inbox: socket.inbox(), state }
    }

    /// Opens a ring for the flow of `record`, which `user` has proved, if `send` can hand over its file.
    pub(crate) fn open(
        self,
        record: Record,
        user: u32,
        warrant: Option<OwnedFd>,
        send: impl FnOnce(BorrowedFd<'_>) -> Result<()>,
    ) -> Option<()> {
        // A forked child must not take the lock, which its parent's thread may have held.
        let mut held = self.are_allowed().then(|| self.state.held.lock())?;
        // Set first, so that whoever makes rings unwelcome after the check also closes this one.
        self.state.has_any.swap(true, SeqCst);
        let has_room = warrant.is_none() || fd::can_spare(Need::Grant { beside_links: true });
        (held.rings.len() < MAX_RINGS && has_room && self.are_allowed()).then_some(())?;
        let warrant = warrant.map(|file| PrivateFd::new(file, Fork::Close)).transpose().ok()?;
        let (rings, file) = fd::despite_limit(Rings::<1>::create).ok()?;
        let reader = rings.reader(0);
        reader.arm();
        send(file.as_fd()).ok()?;
        let record = Record { flags: RecordFlags::empty(), drops: 0, ..record };
        held.scratch.resize(MAX_RECORD_BYTES, 0);
        held.rings.push(InboundRing { reader, record, user, warrant, vetted_at: Tick::now() });
        Some(())
    }

    /// Only this process has the rings, so it must be the only one that could read the socket. A full
    /// socket holds its senders back at the door.
    fn are_allowed(self) -> bool {
        self.socket.kind() == Kind::Udp
            && self.socket.door().is_open()
            && self.inbox.has(Flags::READER_SEEN)
            && !self.inbox.has(Flags::SHARED)
            && !self.socket.handover().is_pending()
            && self.inbox.stalled_since().is_none()
    }

    /// Moves datagrams into the inbox ahead of their knock. Says whether there may have been any.
    #[inline(always)]
    pub(crate) fn poll(self) -> bool {
        self.state.has_any.load(Relaxed) && self.poll_each()
    }

    #[inline(never)]
    fn poll_each(self) -> bool {
        let Some(mut held) = self.state.held.try_lock() else { return false };
        let has_news = held.rings.iter().any(|ring| ring.reader.has_news());
        if has_news {
            self.drain(&mut held, |_| false);
        }
        has_news
    }

    /// Call after accepting from the door, and before admitting what came there.
    pub(crate) fn answer(self) {
        if self.state.has_any.load(Relaxed) {
            let (mut held, now) = (self.state.held.lock(), Tick::now());
            let are_allowed = self.are_allowed();
            held.rings.iter().for_each(|ring| ring.reader.arm());
            self.drain(&mut held, |ring| {
                !are_allowed || ring.reader.is_abandoned() || now.since(ring.vetted_at) >= IDLE_LIFE
            });
        }
    }

    /// Sends every sender back to the door.
    pub(crate) fn close(self) {
        if self.state.has_any.fetch_or(false, SeqCst) {
            self.drain(&mut self.state.held.lock(), |_| true);
        }
    }

    fn drain(self, held: &mut Held, must_close: impl Fn(&InboundRing) -> bool) {
        let Held { rings, scratch } = held;
        rings.retain_mut(|ring| {
            let is_closing = must_close(ring);
            let is_kept = !is_closing && self.drain_ring(ring, scratch);
            if !is_kept {
                ring.reader.close();
                self.drain_ring(ring, scratch);
            }
            is_kept
        });
        if rings.is_empty() {
            self.state.has_any.store(false, Relaxed);
            *scratch = Vec::new();
        }
    }

    /// Says whether the sender has kept to the rules.
    fn drain_ring(self, ring: &mut InboundRing, scratch: &mut [u8]) -> bool {
        if !ring.reader.has_news() {
            return true;
        }
        let InboundRing { reader, record, user, warrant, vetted_at } = ring;
        let (now, warrant) = (Tick::now(), warrant.as_ref().map(AsFd::as_fd));
        let is_vetted = *vetted_at == now
            || uncancellable(|| self.socket.trust().vet(record, *user, warrant)).is_some();
        if is_vetted {
            *vetted_at = now;
        }
        let (door, mut is_sound) = (self.socket.door_server(), true);
        let drained = reader.drain(scratch, |tag, bytes| match decode(record, tag, bytes) {
            Some(_) if !is_vetted => door.refuse(record, *user),
            Some((mut record, payload)) if is_sound && payload.len() <= MAX_UDP_BYTES => {
                if !udp::is_segmented(Kind::Udp, record.segment_bytes, payload.len()) {
                    record.segment_bytes = 0;
                }
                self.inbox.note_from_door(payload.len() + size_of::<Record>());
                door.admit(&record, payload);
            }
            _ => is_sound = false,
        });
        if drained.is_err() || !is_sound {
            stats::add(Counter::RxErrors, 1);
            throttled!(warn, "closed a ring that user {user} had damaged");
            reader.discard();
            return false;
        }
        is_vetted
    }
}
