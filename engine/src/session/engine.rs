//! The engine's tables, and the doors by which events and time come in.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use slotmap::SlotMap;

use super::absences::Absences;
use super::answering::Allowance;
use super::config::{Config, Locality};
use super::flow::Flow;
use super::handshake::Handshake;
use super::host::Host;
use super::receiving::Reassembly;
use super::secrets::Secrets;
use super::stalling::Pressure;
use super::state::{ConnectionId, FlowId, Session, SessionId, SessionKey};
use super::timers::{Alarm, Target, Timers};
use super::transmit::Command;
use super::wire::Ends;
use super::wire::control::Control;
use super::wire::greeting::Role;
use crate::link::{ChannelId, Event, LinkKind};

/// All of one process's flows and sessions.
///
/// No table is hashed: peers choose some of the keys, and a seed must replay exactly.
pub struct Engine<H: Host> {
    pub host: H,
    pub(super) config: Config,
    pub(super) locality: Locality,
    pub(super) secrets: Secrets,
    /// Random, so that a restarted process is a different engine.
    pub(super) incarnation: u64,
    pub(super) now: Instant,
    epoch: Instant,
    link_events: u64,
    pub(super) timers: Timers,

    pub(super) flows: SlotMap<FlowId, Box<Flow<H::Socket>>>,
    /// Most likely the next to be sent on.
    pub(super) last_flow: FlowId,
    pub(super) flows_by_owner: BTreeMap<u64, Owner>,
    pub(super) flows_by_name: BTreeMap<u64, FlowId>,
    pub(super) flows_by_nonce: BTreeMap<u64, FlowId>,
    /// Charged bytes in all queues.
    pub(super) queued_bytes: usize,
    pub(super) exhausted_at: Instant,
    pub(super) absences: Absences,
    /// Whether any link has ever had a rail. Until then no message can hope to leave.
    pub(super) has_had_link: bool,
    pub(super) allowance: Allowance,

    pub(super) sessions: SlotMap<SessionId, Box<Session<H>>>,
    pub(super) sessions_by_key: BTreeMap<SessionKey, SessionId>,
    pub(super) sessions_by_peer: BTreeMap<IpAddr, BTreeSet<SessionId>>,
    /// Sessions that have been connected by other addresses than their own.
    pub(super) detours: BTreeSet<SessionId>,
    pub(super) handshakes: BTreeMap<ConnectionId, Handshake>,
    pub(super) half_open: usize,
    pub(super) channels: BTreeMap<(LinkKind, ChannelId), (User, Role)>,
    /// Socket cookie, flow name and session.
    pub(super) inbound_by_socket: BTreeSet<(u64, u64, SessionId)>,
    pub(super) reassembly: Reassembly,
    pub(super) pressure: Pressure,

    pub(super) commands: VecDeque<Command>,
    /// Sessions that may have something to transmit.
    pub(super) dirty: VecDeque<SessionId>,
    pub(super) owing: Vec<SessionId>,
    pub(super) owing_alarm: Alarm,
    pub(super) stalling: BTreeSet<SessionId>,
    pub(super) stalling_alarm: Alarm,
    pub(super) stalled_at: Instant,
}

/// One sending socket.
#[derive(Default)]
pub struct Owner {
    pub flows: BTreeMap<Ends, FlowId>,
    pub payload_bytes: usize,
}

#[derive(Clone, Copy, Debug)]
pub enum User {
    Handshake(ConnectionId),
    Session(SessionId),
}

/// The peer sent what the protocol does not allow.
#[derive(Clone, Copy, Debug)]
pub struct Violation;

impl<H: Host> Engine<H> {
    pub fn new(config: Config, host: H, now: Instant) -> Self {
        let mut secrets = Secrets::new(&config.seed, &config.key);
        Self {
            host,
            config,
            locality: Locality::default(),
            incarnation: secrets.random(),
            secrets,
            now,
            epoch: now,
            link_events: 0,
            timers: Timers::default(),
            flows: SlotMap::default(),
            last_flow: FlowId::default(),
            flows_by_owner: BTreeMap::new(),
            flows_by_name: BTreeMap::new(),
            flows_by_nonce: BTreeMap::new(),
            queued_bytes: 0,
            exhausted_at: now,
            absences: Absences::default(),
            has_had_link: false,
            allowance: Allowance::new(now),
            sessions: SlotMap::default(),
            sessions_by_key: BTreeMap::new(),
            sessions_by_peer: BTreeMap::new(),
            detours: BTreeSet::new(),
            handshakes: BTreeMap::new(),
            half_open: 0,
            channels: BTreeMap::new(),
            inbound_by_socket: BTreeSet::new(),
            reassembly: Reassembly::default(),
            pressure: Pressure::default(),
            commands: VecDeque::new(),
            dirty: VecDeque::new(),
            owing: Vec::new(),
            owing_alarm: Alarm::default(),
            stalling: BTreeSet::new(),
            stalling_alarm: Alarm::default(),
            stalled_at: now,
        }
    }

    pub fn set_time(&mut self, now: Instant) {
        self.now = self.now.max(now);
    }

    pub fn now(&self) -> Instant {
        self.now
    }

    /// When [`Self::handle_timers`] next has work.
    pub fn deadline(&self) -> Option<Instant> {
        self.timers.next()
    }

    #[inline]
    pub fn handle_timers(&mut self) {
        if self.timers.next().is_some_and(|at| at <= self.now) {
            self.ring_alarms();
        }
    }

    #[inline(never)]
    fn ring_alarms(&mut self) {
        while let Some((at, target)) = self.timers.pop_due(self.now) {
            if !self.alarm(target).is_some_and(|alarm| alarm.rings(at)) {
                continue;
            }
            match target {
                Target::Flow(id) => self.tend_flow(id),
                Target::Session(id) => self.tend_session(id),
                Target::Handshake(id) => self.tend_handshake(id),
                Target::Acknowledgements => self.release_acknowledgements(),
                Target::Stalls => self.tend_stalls(),
            }
        }
    }

    fn alarm(&mut self, target: Target) -> Option<&mut Alarm> {
        Some(match target {
            Target::Flow(id) => &mut self.flows.get_mut(id)?.alarm,
            Target::Session(id) => &mut self.sessions.get_mut(id)?.alarm,
            Target::Handshake(id) => &mut self.handshakes.get_mut(&id)?.alarm,
            Target::Acknowledgements => &mut self.owing_alarm,
            Target::Stalls => &mut self.stalling_alarm,
        })
    }

    pub(super) fn schedule(&mut self, target: Target, at: Instant) {
        if self.alarm(target).is_some_and(|alarm| alarm.advance(at)) {
            self.timers.push(at, target);
        }
    }

    /// The next multiple of `period`. Routine timers that share it share one wake-up.
    pub(super) fn next_beat(&self, period: Duration) -> Instant {
        let phase = (self.now - self.epoch).as_nanos() % period.as_nanos().max(1);
        self.now + period - Duration::from_nanos(phase as u64)
    }

    /// How many events the links have reported. A peer's heartbeat is none.
    pub fn link_events(&self) -> u64 {
        self.link_events
    }

    pub fn handle_link_event(&mut self, link: LinkKind, event: Event<'_>) {
        self.link_events += 1;
        let channel = match event {
            Event::Requested { channel, local, peer, greeting } => {
                return self.handle_request(link, channel, local, peer, greeting);
            }
            Event::ListenersChanged => return,
            Event::Established { channel, .. }
            | Event::Rejected { channel, .. }
            | Event::Packet { channel, .. }
            | Event::Acknowledged { channel, .. }
            | Event::Writable { channel }
            | Event::Ended { channel, .. } => channel,
        };
        match self.channels.get(&(link, channel)) {
            Some(&(User::Handshake(id), role)) => self.handle_handshake_event(id, role, event),
            Some(&(User::Session(id), role)) => {
                self.handle_session_event(id, role, event)
                    .unwrap_or_else(|Violation| self.expel(id));
            }
            None => {}
        }
    }

    fn handle_session_event(
        &mut self,
        id: SessionId,
        role: Role,
        event: Event<'_>,
    ) -> Result<(), Violation> {
        match event {
            Event::Packet { bytes, .. } if role == Role::Data => self.handle_data(id, bytes)?,
            Event::Packet { bytes, .. } => self.handle_control(id, bytes)?,
            Event::Acknowledged { value, .. } => self.handle_acknowledgement(id, value)?,
            Event::Writable { .. } => self.unblock(id),
            Event::Ended { .. } => self.handle_connection_loss(id),
            _ => {}
        }
        Ok(())
    }

    pub fn set_locality(&mut self, locality: Locality) {
        if locality == self.locality {
            return;
        }
        self.has_had_link |= !locality.listeners.is_empty();
        let old = std::mem::replace(&mut self.locality, locality);
        for id in self.session_ids() {
            let Some(peer) = self.sessions.get(id).map(|session| session.peer.address) else {
                continue;
            };
            let listeners = self.locality.listeners_for(peer);
            if listeners != old.listeners_for(peer) {
                self.say(id, Control::Listeners { listeners });
            }
            self.review_paths(id);
        }
    }

    pub(super) fn session_ids(&self) -> Vec<SessionId> {
        self.sessions.keys().collect()
    }

    pub(super) fn sessions_to(
        &self,
        peer: IpAddr,
    ) -> impl Iterator<Item = (SessionId, &Session<H>)> {
        let ids = self.sessions_by_peer.get(&peer).into_iter().flatten();
        ids.filter_map(|&id| Some((id, &**self.sessions.get(id)?)))
    }

    pub(super) fn flows_of(&self, id: SessionId) -> Vec<FlowId> {
        self.sessions.get(id).into_iter().flat_map(|session| &session.flows).copied().collect()
    }

    pub(super) fn say(&mut self, id: SessionId, control: Control) {
        if let Some(session) = self.sessions.get_mut(id) {
            session.say(control);
            session.mark_dirty(id, &mut self.dirty);
        }
    }

    pub(super) fn close_channel(&mut self, link: LinkKind, channel: ChannelId) {
        self.channels.remove(&(link, channel));
        self.commands.push_back(Command::Close(link, channel));
    }
}
