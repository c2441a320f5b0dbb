//! Sessions and their connections.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::failover::Repair;
use super::host::Host;
use super::paths::{Path, PathMap};
use super::receiving::Inbound;
use super::stalling::LocalStall;
use super::timers::Alarm;
use super::wire::Ticket;
use super::wire::control::{Control, Port};
use crate::link::{ChannelId, LinkKind};

/// The most bytes of datagrams that one connection may have sent in part.
pub const INTERLEAVED_BYTES: usize = 4 << 20;

slotmap::new_key_type! {
    pub struct FlowId;
    pub struct SessionId;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConnectionId {
    pub number: u64,
    /// Whether this end called. An engine that calls itself holds both ends.
    pub is_ours: bool,
}

/// The names of the two tickets, which nobody but the two engines knows together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SessionKey {
    pub issued: u64,
    pub received: u64,
    /// The called end of a session that an engine has with itself at one address.
    pub is_mirror: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Peer {
    pub engine: u64,
    pub address: IpAddr,
    /// The peer's private UDP port.
    pub port: u16,
    pub ticket: Ticket,
}

pub struct Session<H: Host> {
    pub key: SessionKey,
    pub address: IpAddr,
    pub peer: Peer,
    /// Whether the kernel has brought a proof or a grant from the peer to `address`. Until then
    /// that address may be only the peer's claim.
    pub is_proved: bool,
    pub paths: PathMap,

    pub connection: Option<Connection>,
    /// Connections that this end has begun.
    pub attempts: Vec<ConnectionId>,
    /// `Some` while this end is looking for a connection.
    pub repair: Option<Repair>,
    pub repaired_at: Instant,
    pub previous: Previous,
    /// Connections in a row that were given datagrams and soon failed, with none acknowledged.
    pub fruitless_connections: u32,
    /// Connections so far, as both ends count them.
    pub generation: u32,
    /// Whether this end returns the session to its best path. If both did they could disagree.
    pub leads: bool,

    pub flows: BTreeSet<FlowId>,
    pub ready: VecDeque<FlowId>,
    /// The peer's stalled ports, and since when.
    pub remote_stalls: BTreeMap<Port, Instant>,

    /// By flow name.
    pub inbound: BTreeMap<u64, Inbound<H>>,
    /// The full sockets that the peer has been told of.
    pub local_stalls: Vec<LocalStall<H::Socket>>,

    pub totals: Totals,
    /// When a datagram last went either way.
    pub used_at: Instant,
    pub is_dirty: bool,
    pub is_owing: bool,
    pub alarm: Alarm,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub sent: u64,
    pub received: u64,
    pub failovers: u64,
}

/// What the next connection needs from the last, to resume after what the peer already has.
#[derive(Default)]
pub struct Previous {
    pub number: u64,
    pub link: Option<LinkKind>,
    pub acknowledgeable: u64,
    pub in_flight: VecDeque<InFlight>,
}

/// A datagram whose last segment was the data packet with this number.
#[derive(Clone, Copy, Debug)]
pub struct InFlight {
    pub packet: u64,
    pub flow: FlowId,
    pub sequence: u64,
}

pub struct Connection {
    pub id: ConnectionId,
    pub path: Path,
    pub control: ChannelId,
    pub data: ChannelId,
    pub adopted_at: Instant,
    pub swept_at: Instant,
    pub outbox: VecDeque<Control>,
    /// The stalls that the peer is replaying. `None` after its `Resume`, when data may flow.
    pub replay: Option<BTreeSet<Port>>,
    pub peer_segment_bytes: usize,

    pub packets_sent: u64,
    pub in_flight: VecDeque<InFlight>,
    pub partial_bytes_sent: usize,
    /// The names of flows that have ended, for the peer to forget.
    pub retired: VecDeque<u64>,
    /// Charged bytes sent since an acknowledgement was last asked for.
    pub unasked_bytes: usize,
    /// Whether any datagram sent on it has been acknowledged.
    pub has_borne_fruit: bool,
    pub is_blocked: bool,
    pub is_all_stalled: bool,
    /// Whether the link has been told to look out for acknowledgements.
    pub is_heeding: bool,

    pub packets_received: u64,
    /// Packets bounced and not yet noted. Acknowledgements stop short of the first.
    pub bounces: VecDeque<u64>,
    pub partial_bytes_received: usize,
    pub acknowledged: u64,
    pub acknowledgement: Urgency,
    pub owed_since: Instant,

    /// Whether anything has been sent since the last heartbeat was due.
    pub has_spoken: bool,
    pub beats_at: Instant,
    pub own_pace: Duration,
    pub peer_pace: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    None,
    /// Worth waiting for data to carry it.
    Delayed,
    Now,
}

impl Connection {
    pub fn new(
        id: ConnectionId,
        path: Path,
        [control, data]: [ChannelId; 2],
        now: Instant,
    ) -> Self {
        Self {
            id,
            path,
            control,
            data,
            adopted_at: now,
            swept_at: now,
            outbox: VecDeque::new(),
            replay: Some(BTreeSet::new()),
            peer_segment_bytes: 0,
            packets_sent: 0,
            in_flight: VecDeque::new(),
            partial_bytes_sent: 0,
            retired: VecDeque::new(),
            unasked_bytes: 0,
            has_borne_fruit: false,
            is_blocked: false,
            is_all_stalled: false,
            is_heeding: false,
            packets_received: 0,
            bounces: VecDeque::new(),
            partial_bytes_received: 0,
            acknowledged: 0,
            acknowledgement: Urgency::None,
            owed_since: now,
            has_spoken: true,
            beats_at: now,
            own_pace: Duration::ZERO,
            peer_pace: Duration::ZERO,
        }
    }

    pub fn acknowledgeable(&self) -> u64 {
        self.bounces.front().map_or(self.packets_received, |packet| packet - 1)
    }
}

impl<H: Host> Session<H> {
    pub fn new(key: SessionKey, address: IpAddr, peer: Peer, now: Instant) -> Self {
        Self {
            key,
            address,
            peer,
            is_proved: false,
            paths: PathMap::default(),
            connection: None,
            attempts: Vec::new(),
            repair: None,
            repaired_at: now,
            previous: Previous::default(),
            fruitless_connections: 0,
            generation: 0,
            leads: true,
            flows: BTreeSet::new(),
            ready: VecDeque::new(),
            remote_stalls: BTreeMap::new(),
            inbound: BTreeMap::new(),
            local_stalls: Vec::new(),
            totals: Totals::default(),
            used_at: now,
            is_dirty: false,
            is_owing: false,
            alarm: Alarm::default(),
        }
    }

    pub fn is_up(&self) -> bool {
        self.connection.as_ref().is_some_and(|connection| connection.replay.is_none())
    }

    pub fn in_flight(&mut self) -> impl Iterator<Item = &mut VecDeque<InFlight>> {
        let current = self.connection.as_mut().map(|connection| &mut connection.in_flight);
        current.into_iter().chain([&mut self.previous.in_flight])
    }

    pub fn has_flows(&self) -> bool {
        !self.flows.is_empty() || !self.inbound.is_empty()
    }

    pub fn mark_dirty(&mut self, id: SessionId, dirty: &mut VecDeque<SessionId>) {
        if !std::mem::replace(&mut self.is_dirty, true) {
            dirty.push_back(id);
        }
    }

    /// Queues a control packet. Without a connection it is dropped: the next starts with a replay.
    pub fn say(&mut self, control: Control) {
        if let Some(connection) = &mut self.connection {
            connection.outbox.push_back(control);
        }
    }
}
