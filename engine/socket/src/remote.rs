//! How sessions reach this process's sockets.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use keelgram_net::link::LinkKind;
use keelgram_ops::stats::{self, Counter};
use keelgram_proto::{Backlog, Delivery, Envelope, FlowAddrs, FlowSeq, Kind, SendPolicy};
use keelgram_shm::{Flag, Level, Record, Rejected, Share};
use keelgram_sys::clock::Tick;
use keelgram_sys::{diag, route, sockaddr};

use crate::door::DoorName;
use crate::door::approach::Door;
use crate::{Opt, Socket, backpressure, registry, routes, sightings};

/// Who would receive a datagram.
pub enum Holder {
    Here(Arc<Socket>),
    /// Another process, or a socket of this one that is not routed.
    Elsewhere,
    Nobody,
}

/// The interface that has the destination address.
fn find_interface(Envelope { destination, .. }: &Envelope) -> Option<u32> {
    route::local_interface(destination.ip(), sockaddr::scope(*destination))
}

fn find_door(envelope: &Envelope) -> Option<Door> {
    door_on(find_interface(envelope)?, envelope)
}

/// The kernel's own demultiplexing.
fn door_on(interface: u32, envelope: &Envelope) -> Option<Door> {
    let Envelope { source, destination, .. } = *envelope;
    Some(match envelope.kind {
        Kind::Rds => Door { name: DoorName::Rds(destination), owner: None },
        Kind::Udp => {
            let found = diag::udp_receiver(source, destination, interface).ok()??;
            Door { name: DoorName::Udp(found.cookie), owner: Some(found.user) }
        }
    })
}

fn held_here(door: Door) -> Option<Arc<Socket>> {
    registry::by_door(door.name).filter(|socket| socket.is_open())
}

pub fn holder(envelope: &Envelope) -> Holder {
    let Some(door) = find_door(envelope) else { return Holder::Nobody };
    match held_here(door) {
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

/// What all of this process's sockets hold unread.
pub fn unread_bytes() -> usize {
    let depths = registry::all().into_iter().map(|socket| socket.inbox.queue().depth().bytes);
    depths.fold(0, usize::saturating_add)
}

/// The way from one remote source into one socket.
pub struct InboundRoute {
    socket: Arc<Socket>,
    envelope: Envelope,
    record: Record,
    /// When the kernel last confirmed the way, and what would have it asked again sooner.
    checked: (Tick, u32, u32),
    found_interface_at: Tick,
    share: Share,
}

impl InboundRoute {
    pub fn open(envelope: &Envelope) -> Option<Self> {
        let inlet = Self::open_on(find_interface(envelope)?, Tick::now(), envelope)?;
        let inbox = &inlet.socket.inbox;
        if !inbox.has(Flag::Heard) && !inbox.has(Flag::Asks) {
            inlet.socket.look_later();
        }
        Some(inlet)
    }

    fn open_on(interface: u32, found_interface_at: Tick, envelope: &Envelope) -> Option<Self> {
        let (now, bindings) = (Tick::now(), routes::bindings());
        let socket = held_here(door_on(interface, envelope)?)?;
        let record = Record::new(envelope, interface);
        let checked = (now, bindings, socket.inbox.epoch());
        let share = Share::default();
        Some(Self { socket, envelope: *envelope, record, checked, found_interface_at, share })
    }

    /// Whether the way still leads to the same socket.
    #[cold]
    fn reopen(&mut self) -> bool {
        let inlet = if Tick::now().since(self.found_interface_at) < route::TABLE_LIFE {
            Self::open_on(self.record.interface, self.found_interface_at, &self.envelope)
        } else {
            Self::open(&self.envelope)
        };
        let same = inlet.filter(|inlet| Arc::ptr_eq(&inlet.socket, &self.socket));
        same.map(|inlet| *self = Self { share: self.share, ..inlet }).is_some()
    }

    pub fn socket(&self) -> &Arc<Socket> {
        &self.socket
    }

    pub fn deliver(
        &mut self,
        [tos, ttl]: [u8; 2],
        mark: FlowSeq,
        link: LinkKind,
        payload: &[u8],
    ) -> Delivery {
        let now = Tick::now();
        if self.checked != (now, routes::bindings(), self.socket.inbox.epoch()) && !self.reopen() {
            return Delivery::Moved;
        }
        if self.socket.inbox.stalled_since().is_some()
            && let Some(refusal) = self.refusal(payload.len())
        {
            return refusal;
        }
        let inbox = &self.socket.inbox;
        // The peer may have used kernel UDP until it found this engine. A needless flag would let
        // what it sends that way later go first.
        let may_follow = mark.sequence == 1 && self.socket.may_have_kernel_datagram();
        let first = if may_follow { Record::AFTER_KERNEL } else { 0 };
        (self.record.flags, self.record.tos, self.record.ttl) = (Record::REMOTE | first, tos, ttl);
        let captured_at = sightings::time();
        match inbox.push_once(mark, now, &self.record, payload) {
            Err(Rejected::Unwanted) => Delivery::Duplicate,
            Err(Rejected::Full | Rejected::NoMemory) => Delivery::Full,
            Err(Rejected::Corrupt) => {
                self.socket.abandon_inbox();
                Delivery::Moved
            }
            Ok(()) => {
                let by_link =
                    if link == LinkKind::Verbs { Counter::RxVerbs } else { Counter::RxTcp };
                stats::add_all([(by_link, 1), (Counter::RxBytes, payload.len() as u64)]);
                if let Some(time) = captured_at {
                    sightings::came_by_link(Envelope { tos, ttl, ..self.envelope }, payload, time);
                }
                if self.envelope.kind == Kind::Rds {
                    stats::add(Counter::RdsRecvQueued, 1);
                }
                Delivery::Accepted { stalled: inbox.stalled_since().is_some() && self.must_stall() }
            }
        }
    }

    /// Judges a datagram for the stalled socket, and charges it to this source's share.
    #[cold]
    fn refusal(&mut self, bytes: usize) -> Option<Delivery> {
        let inbox = &self.socket.inbox;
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
        let inbox = &self.socket.inbox;
        !backpressure::is_shedding(inbox)
            && (self.envelope.kind == Kind::Rds
                || !self.share.has_room(inbox)
                || inbox.level() >= Level::Overdrawn)
    }

    /// The flow goes on through the kernel. Returns the last number that came by a link.
    pub fn hand_to_kernel(&self, flow: u64) -> u64 {
        self.socket.inbox.fence_kernel();
        self.socket.inbox.last_sequence(flow)
    }
}

impl Socket {
    /// Random words on which all holders of the inbox agree.
    pub fn secret(&self, mut random: impl FnMut() -> u64) -> [u64; 2] {
        [Opt::SecretHigh, Opt::SecretLow].map(|half| {
            let word = &self.inbox.header().socket.options[half as usize];
            let _ = word.fetch_update(Relaxed, Relaxed, |old| (old == 0).then(|| random().max(1)));
            word.load(Relaxed)
        })
    }

    /// Nothing holds senders back once this process has closed the socket.
    pub fn backlog(&self) -> Backlog {
        if self.holding.lock().is_empty() {
            return Backlog::default();
        }
        Backlog {
            is_stalled: self.inbox.confirm_stall().is_some()
                && !backpressure::is_shedding(&self.inbox),
            unread_bytes: self.inbox.queue().depth().bytes,
            datagrams_read: self.inbox.queue().position(),
        }
    }

    pub fn flow_terms(&self, addrs: FlowAddrs) -> SendPolicy {
        let terms = self.terms_between(addrs.source.port(), addrs.destination.port());
        SendPolicy { may_overdraw: terms.may_overdraw(), never_waits: terms.never_waits }
    }

    /// Whether senders should give up on the inbox, because no hook sees the socket being read.
    pub fn is_unheard(&self) -> bool {
        self.kind() == Kind::Udp && self.inbox.is_unheard(Tick::now())
    }
}
