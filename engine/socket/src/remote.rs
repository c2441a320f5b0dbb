//! How sessions reach this process's sockets.

use std::cell::Cell;
use std::net::IpAddr;
use std::sync::Arc;

use keelgram_net::link::LinkKind;
use keelgram_ops::stats::{self, Counter, tap};
use keelgram_proto::{Delivery, Envelope, FlowAddrs, FlowSeq, Kind};
use keelgram_shm::{Flags, FlowWriter, Level, Record, RecordFlags, Rejected, Share, Writer};
use keelgram_sys::clock::Tick;
use keelgram_sys::fd::borrow;
use keelgram_sys::{diag, route, sockaddr};
use rustix::net::sockopt;

use crate::door::DoorName;
use crate::door::client::DoorAddress;
use crate::{Runtime, Socket, backpressure, capture};

/// Who would receive a datagram.
pub enum Holder {
    Here(Arc<Socket>),
    /// Another process, or a socket of this one that is not routed.
    Elsewhere,
    Nobody,
}

/// The kernel's answer to a question, kept for the rest of the tick. Each new flow is looked up for
/// its proof and again for its first datagram, and most share their destination.
struct LastAnswer<Q, A>(Cell<Option<(Q, Tick, A)>>);

impl<Q: Copy + PartialEq, A: Copy> LastAnswer<Q, A> {
    fn get(&self, question: Q, ask: impl FnOnce() -> Option<A>) -> Option<A> {
        let now = Tick::now();
        let known = self.0.get().filter(|&(asked, at, _)| (asked, at) == (question, now));
        let answer = known.map(|(.., answer)| answer).or_else(ask)?;
        self.0.set(Some((question, now, answer)));
        Some(answer)
    }
}

thread_local! {
    static INTERFACE: LastAnswer<(IpAddr, u32), u32> = const { LastAnswer(Cell::new(None)) };
    /// With the process's count of bindings.
    static DOOR: LastAnswer<(FlowAddrs, u32), DoorAddress> = const { LastAnswer(Cell::new(None)) };
}

/// The interface that has the destination address.
fn find_interface(Envelope { destination, .. }: &Envelope) -> Option<u32> {
    let (address, scope) = (destination.ip(), sockaddr::scope(*destination));
    INTERFACE.with(|last| last.get((address, scope), || route::local_interface(address, scope)))
}

fn find_door(envelope: &Envelope) -> Option<DoorAddress> {
    door_on(find_interface(envelope)?, envelope)
}

/// The kernel's own demultiplexing.
fn door_on(interface: u32, envelope: &Envelope) -> Option<DoorAddress> {
    let Envelope { source, destination, .. } = *envelope;
    Some(match envelope.kind {
        Kind::Rds => DoorAddress { name: DoorName::Rds(destination), owner: None },
        Kind::Udp => {
            let found = diag::udp_receiver(source, destination, interface).ok()??;
            DoorAddress { name: DoorName::Udp(found.cookie), owner: Some(found.user) }
        }
    })
}

fn held_here(runtime: &Runtime, door: DoorAddress) -> Option<Arc<Socket>> {
    runtime.registry().by_door(door.name).filter(|socket| socket.door().is_open())
}

pub fn holder(runtime: &Runtime, envelope: &Envelope) -> Holder {
    let Some(door) = find_door(envelope) else { return Holder::Nobody };
    match held_here(runtime, door) {
        Some(socket) => Holder::Here(socket),
        None if envelope.kind == Kind::Udp || door.name.connect().is_ok() => Holder::Elsewhere,
        None => Holder::Nobody,
    }
}

/// Hands a query to the holders of the socket that would receive `envelope`, whoever they are.
/// Returns false if that socket is not routed.
pub fn relay(envelope: &Envelope, query: &[u8]) -> bool {
    find_door(envelope).is_some_and(|door| door.relay(query))
}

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
    pub fn open(runtime: &Runtime, envelope: &Envelope) -> Option<Self> {
        let route = Self::open_on(runtime, find_interface(envelope)?, Tick::now(), envelope)?;
        let inbox = &route.socket.inbox();
        if !inbox.has(Flags::READER_SEEN) && !inbox.has(Flags::ASKS) {
            route.socket.service().look_later();
        }
        Some(route)
    }

    fn open_on(
        runtime: &Runtime,
        interface: u32,
        found_interface_at: Tick,
        envelope: &Envelope,
    ) -> Option<Self> {
        let (now, bindings) = (Tick::now(), runtime.bindings());
        let question = (FlowAddrs::of(envelope), bindings);
        let door = DOOR.with(|last| last.get(question, || door_on(interface, envelope)))?;
        let socket = held_here(runtime, door)?;
        let record = Record::new(envelope, interface);
        let checked = (now, bindings, socket.inbox().epoch());
        let share = Share::default();
        Some(Self {
            writer: None,
            socket,
            envelope: *envelope,
            record,
            checked,
            found_interface_at,
            is_exclusive: None,
            share,
        })
    }

    /// Whether the way still leads to the same socket.
    #[cold]
    fn reopen(&mut self) -> bool {
        let runtime = self.socket.runtime();
        let (now, (_, bindings, epoch)) = (Tick::now(), self.checked);
        let is_recent = now.since(self.found_interface_at) < route::TABLE_LIFE;
        if is_recent
            && (bindings, epoch) == (runtime.bindings(), self.socket.inbox().epoch())
            && *self.is_exclusive.get_or_insert_with(|| is_exclusive(&self.socket))
        {
            self.checked.0 = now;
            return true;
        }
        let is_exclusive = self.is_exclusive.filter(|_| is_recent);
        let route = if is_recent {
            Self::open_on(runtime, self.record.interface, self.found_interface_at, &self.envelope)
        } else {
            Self::open(runtime, &self.envelope)
        };
        let same = route.filter(|route| Arc::ptr_eq(&route.socket, &self.socket));
        same.map(|route| *self = Self { share: self.share, is_exclusive, ..route }).is_some()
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
            && (self.checked.0, self.checked.1) == (Tick::now(), self.socket.runtime().bindings())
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
        if self.checked != (now, self.socket.runtime().bindings(), self.socket.inbox().epoch())
            && !self.reopen()
        {
            return Delivery::Moved;
        }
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
