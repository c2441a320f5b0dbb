//! How sessions reach this process's sockets.

use std::sync::Arc;

use keelgram_net::link::LinkKind;
use keelgram_ops::stats::{self, Counter, tap};
use keelgram_proto::{Delivery, Envelope, FlowSeq, Kind};
use keelgram_shm::{Flags, FlowWriter, Level, Record, RecordFlags, Rejected, Share, Writer};
use keelgram_sys::clock::Tick;
use keelgram_sys::fd::borrow;
use keelgram_sys::route;
use rustix::net::sockopt;

use crate::place::Place;
use crate::{Runtime, Socket, backpressure, capture};

/// Then no other process can draw its traffic away, and the kernel need not be asked each tick.
fn is_exclusive(socket: &Arc<Socket>) -> bool {
    let asks = |fd| [sockopt::socket_reuseaddr(borrow(fd)), sockopt::socket_reuseport(borrow(fd))];
    socket.kind() == Kind::Rds || socket.descriptors().with_any(asks) == Some([Ok(false); 2])
}

/// The way from one remote source into one socket.
pub struct InboundRoute {
    /// Good for as long as `checked` and `record` stay as they are. It goes before the socket does,
    /// so that the inbox can be used again.
    writer: Option<FlowWriter>,
    socket: Arc<Socket>,
    envelope: Envelope,
    record: Record,
    /// When the kernel last confirmed the way, and what would have it asked again sooner.
    checked: (Tick, u32, u32),
    found_interface_at: Tick,
    /// Whether no other socket can bind the same address, once that has been asked.
    is_exclusive: Option<bool>,
    share: Share,
}

impl InboundRoute {
    /// `None` unless this process routes the socket at `place`.
    pub fn open(runtime: &Runtime, place: &Place) -> Option<Self> {
        let socket =
            runtime.registry().by_door(place.door.name).filter(|it| it.door().is_open())?;
        let inbox = socket.inbox();
        if !inbox.has(Flags::READER_SEEN) && !inbox.has(Flags::ASKS) {
            socket.service().look_later();
        }
        Some(Self {
            writer: None,
            envelope: place.envelope,
            record: Record::new(&place.envelope, place.interface),
            checked: (place.found_door_at, place.bindings, inbox.epoch()),
            found_interface_at: place.found_interface_at,
            is_exclusive: None,
            share: Share::default(),
            socket,
        })
    }

    #[inline(always)]
    pub fn is_current(&mut self) -> bool {
        let now = (Tick::now(), self.socket.runtime().bindings(), self.socket.inbox().epoch());
        self.checked == now || self.prolong(now)
    }

    /// Says whether the way is known to be the same, though the kernel was not asked.
    #[cold]
    fn prolong(&mut self, (now, bindings, epoch): (Tick, u32, u32)) -> bool {
        if now.since(self.found_interface_at) >= route::TABLE_LIFE {
            self.is_exclusive = None;
            return false;
        }
        let is_same = (self.checked.1, self.checked.2) == (bindings, epoch)
            && *self.is_exclusive.get_or_insert_with(|| is_exclusive(&self.socket));
        if is_same {
            (self.writer, self.checked.0) = (None, now);
        }
        is_same
    }

    pub fn renew(&mut self, found: Self) -> bool {
        let is_same = Arc::ptr_eq(&found.socket, &self.socket);
        if is_same {
            *self = Self { share: self.share, is_exclusive: self.is_exclusive, ..found };
        }
        is_same
    }

    pub fn socket(&self) -> &Arc<Socket> {
        &self.socket
    }

    #[inline(always)]
    pub fn deliver(
        &mut self,
        tos_and_ttl: [u8; 2],
        place: FlowSeq,
        link: LinkKind,
        payload: &[u8],
    ) -> Delivery {
        if let Some(writer) = &self.writer
            && tos_and_ttl == [self.record.tos, self.record.ttl]
            && !tap::is_on()
            && writer.write_once(place, payload)
        {
            self.count(link, payload.len());
            return Delivery::Accepted { stalled: false };
        }
        self.check_and_deliver(tos_and_ttl, place, link, payload)
    }

    #[inline(never)]
    fn check_and_deliver(
        &mut self,
        [tos, ttl]: [u8; 2],
        place: FlowSeq,
        link: LinkKind,
        payload: &[u8],
    ) -> Delivery {
        self.writer = None;
        let now = Tick::now();
        if self.socket.is_carrier() {
            self.socket.runtime().multicast().deliver(&self.envelope, link, payload);
            return Delivery::Accepted { stalled: false };
        }
        if self.socket.inbox().stalled_since().is_some()
            && let Some(refusal) = self.refusal(payload.len())
        {
            return refusal;
        }
        let inbox = self.socket.inbox();
        // The peer may have used kernel UDP until it found this engine. A needless flag would let
        // what it sends that way later go first.
        let may_follow = place.sequence == 1 && self.socket.kernel().may_have_datagram();
        let first = if may_follow { RecordFlags::AFTER_KERNEL } else { RecordFlags::empty() };
        (self.record.flags, self.record.tos, self.record.ttl) =
            (RecordFlags::REMOTE | first, tos, ttl);
        let captured_at = capture::time();
        match inbox.push_once(place, now, &self.record, payload) {
            Err(Rejected::Unwanted) => Delivery::Duplicate,
            Err(Rejected::Full | Rejected::NoMemory) => Delivery::Full,
            Err(Rejected::Corrupt) => {
                self.socket.receiver().abandon_inbox();
                Delivery::Moved
            }
            Ok(()) => {
                self.count(link, payload.len());
                if let Some(time) = captured_at {
                    capture::came_by_link(Envelope { tos, ttl, ..self.envelope }, payload, time);
                }
                if !may_follow && payload.len() <= Writer::MAX_BYTES {
                    self.writer = FlowWriter::new(inbox, self.record, self.checked.2, place.flow);
                }
                Delivery::Accepted { stalled: inbox.stalled_since().is_some() && self.must_stall() }
            }
        }
    }

    #[inline(always)]
    fn count(&self, link: LinkKind, bytes: usize) {
        let by_link = match link {
            LinkKind::Verbs => Counter::RxVerbs,
            LinkKind::Tcp => Counter::RxTcp,
            LinkKind::Shm => Counter::RxShm,
        };
        stats::add_all([(by_link, 1), (Counter::RxBytes, bytes as u64)]);
        if self.envelope.kind == Kind::Rds {
            stats::add(Counter::RdsRecvQueued, 1);
        }
    }

    /// Judges a datagram for the stalled socket, and charges it to this source's share.
    #[cold]
    fn refusal(&mut self, bytes: usize) -> Option<Delivery> {
        let inbox = self.socket.inbox();
        if backpressure::is_shedding(inbox) {
            return backpressure::reason_to_shed(inbox).map(Delivery::Dropped);
        }
        if self.envelope.kind == Kind::Rds {
            return None;
        }
        if inbox.level() == Level::Spent || !self.share.has_room(inbox) && inbox.is_too_long() {
            return Some(Delivery::Full);
        }
        self.share.charge(inbox, bytes);
        None
    }

    /// Whether this source, and not only another, has had its fill of the stalled socket.
    #[cold]
    fn must_stall(&self) -> bool {
        let inbox = self.socket.inbox();
        !backpressure::is_shedding(inbox)
            && (self.envelope.kind == Kind::Rds
                || !self.share.has_room(inbox)
                || inbox.level() >= Level::Overdrawn)
    }

    /// The flow goes on through the kernel. Returns the last number that came by a link.
    pub fn hand_to_kernel(&self, flow: u64) -> u64 {
        self.socket.inbox().fence_kernel();
        self.socket.inbox().last_sequence(flow)
    }
}
