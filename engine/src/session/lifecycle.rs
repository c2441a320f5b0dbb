//! Sessions from creation to close, and their heartbeats in between.

use std::collections::VecDeque;
use std::collections::btree_map::Entry;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::engine::Engine;
use super::flow::Fate;
use super::host::{Host, Notice};
use super::state::{FlowId, Peer, Session, SessionId, SessionKey};
use super::timers::Target;
use super::transmit::Command;
use super::wire::control::Control;
use crate::stats::Counter;

/// A session is busy for this long after a datagram.
const BUSY_FOR: Duration = Duration::from_secs(1);
/// With more than a few sessions, the idle ones share one heartbeat in this time, so that their cost
/// does not grow with their number.
const IDLE_HEARTBEAT_SPACING: Duration = Duration::from_millis(64);
const FEW_SESSIONS: u32 = 4;
pub const SLOWEST_PACE: Duration = Duration::from_secs(64);
/// Slow heartbeats go in this many batches.
const BATCHES: u32 = 16;
/// How long a session without a connection is kept if nothing waits to be sent on it.
const KEPT_WHILE_DOWN: Duration = Duration::from_secs(60);

/// The last datagram that each flow had queued at some moment.
pub struct Pending(Vec<(FlowId, u64)>);

impl<H: Host> Engine<H> {
    pub fn pending(&self) -> Pending {
        Pending(self.flows.iter().map(|(id, flow)| (id, flow.queue.last())).collect())
    }

    /// When any of these datagrams last came closer to its reader. `None` once all have gone.
    pub fn last_progress(&self, pending: &Pending) -> Option<Instant> {
        let waiting = pending.0.iter().filter_map(|&(id, last)| {
            self.flows.get(id).filter(|flow| flow.queue.get(last).is_some())
        });
        waiting.map(|flow| flow.progressed_at).max()
    }

    pub fn has_sessions(&self) -> bool {
        !self.sessions.is_empty()
    }

    /// Whether every datagram has been acknowledged, or has gone some other way.
    pub fn is_drained(&self) -> bool {
        self.queued_bytes == 0
    }

    /// Whether every peer has heard that its session is closed.
    pub fn has_parted(&self) -> bool {
        self.channels.is_empty()
    }

    /// Gives up what is unacknowledged, and closes every session in good order.
    pub fn close_all(&mut self) {
        for id in self.flows.keys().collect::<Vec<_>>() {
            self.lose(id, u64::MAX, Counter::LostLinger);
            self.remove_flow(id);
        }
        for id in self.handshakes.keys().copied().collect::<Vec<_>>() {
            self.abandon_handshake(id);
        }
        self.session_ids().into_iter().for_each(|id| self.close_session(id));
    }

    pub(super) fn find_or_create_session(
        &mut self,
        key: SessionKey,
        address: IpAddr,
        peer: Peer,
    ) -> Option<SessionId> {
        if let Some(id) = self.sessions_by_key.get(&key) {
            return Some(*id);
        }
        let open = self.sessions.len();
        if open >= self.config.limits.sessions || !self.host.can_spare_session(open) {
            let mut sessions = self.sessions.iter();
            let (spare, _) = sessions
                .find(|(_, session)| session.connection.is_none() && session.flows.is_empty())?;
            self.end_session(spare, Fate::Unknown);
        }
        let id = self.sessions.insert(Box::new(Session::new(key, address, peer, self.now)));
        self.sessions_by_key.insert(key, id);
        self.sessions_by_peer.entry(peer.address).or_default().insert(id);
        Some(id)
    }

    pub(super) fn tend_session(&mut self, id: SessionId) {
        self.advance_repair(id);
        let Some(session) = self.sessions.get(id) else { return };
        let lifetime = match session.connection {
            Some(_) => self.config.idle_timeout,
            None if !session.has_flows() => {
                let is_repairing = session.could_be_detour() && session.repair.is_some();
                Some(Duration::ZERO).filter(|_| session.attempts.is_empty() && !is_repairing)
            }
            None => Some(self.config.idle_timeout.unwrap_or(KEPT_WHILE_DOWN).max(KEPT_WHILE_DOWN)),
        };
        let idle_at = lifetime.map(|lifetime| session.used_at + lifetime);
        let expires_at = idle_at.filter(|at| self.now < *at);
        let mut flows = session.flows.iter().filter_map(|id| self.flows.get(*id));
        if idle_at.is_some_and(|at| self.now >= at)
            && (session.connection.is_none()
                || session.remote_stalls.is_empty() && session.local_stalls.is_empty())
            && flows.all(|flow| flow.queue.is_empty())
        {
            return self.close_session(id);
        }
        self.forget_unopened(id);
        self.try_better_paths(id);
        let next = self.beat(id).unwrap_or_else(|| self.next_beat(BUSY_FOR));
        self.schedule(Target::Session(id), expires_at.map_or(next, |at| at.min(next)));
    }

    /// Sends a heartbeat if one is due, and returns when the next is.
    fn beat(&mut self, id: SessionId) -> Option<Instant> {
        let crowd = self.sessions.len().next_power_of_two() as u32;
        let pace = (IDLE_HEARTBEAT_SPACING * crowd).min(SLOWEST_PACE);
        let pace = if crowd > FEW_SESSIONS { pace } else { Duration::ZERO };
        let session = self.sessions.get(id)?;
        let connection = session.connection.as_ref()?;
        let is_busy = self.now - session.used_at < BUSY_FOR || !connection.in_flight.is_empty();
        let idle_pace = if is_busy { Duration::ZERO } else { pace.max(connection.peer_pace) };
        let period = self.config.heartbeat.max(idle_pace);
        let batch = if idle_pace.is_zero() { 0 } else { session.key.issued as u32 % BATCHES };
        let next = self.next_beat(period) - period / BATCHES * batch;
        let next = if next > self.now { next } else { next + period };
        let connection = self.sessions.get_mut(id)?.connection.as_mut()?;
        if self.now >= connection.beats_at {
            // Whatever is sent tests the path as well as a heartbeat would.
            if !std::mem::take(&mut connection.has_spoken) {
                self.commands.push_back(Command::Beat(connection.path.link, connection.control));
                self.host.count(Counter::HeartbeatsSent, 1);
            }
        }
        connection.beats_at = next;
        if connection.in_flight.is_empty() && std::mem::take(&mut connection.is_heeding) {
            self.commands.push_back(Command::StopHeeding(connection.path.link, connection.control));
        }
        if std::mem::replace(&mut connection.own_pace, pace) != pace {
            self.say(id, Control::Pace { milliseconds: pace.as_millis() as u32 });
        }
        Some(next)
    }

    /// Ends a session, telling the peer exactly what arrived.
    fn close_session(&mut self, id: SessionId) {
        self.close_inbound(id);
        let Some(session) = self.sessions.get_mut(id) else { return };
        // With a bounce unsent, the count would acknowledge what was not delivered.
        if let Some(connection) = session.connection.take_if(|own| own.outbox.is_empty()) {
            let close = Control::Close { packets: connection.packets_received };
            for flow in &session.flows {
                self.flows.get_mut(*flow).into_iter().for_each(|flow| flow.rewind(Fate::Unknown));
            }
            self.part(connection.id, connection.path, [connection.control, connection.data], close);
        }
        self.end_session(id, Fate::Unknown);
    }

    /// Ends the session of a peer that broke the protocol.
    pub(super) fn expel(&mut self, id: SessionId) {
        if let Some(session) = self.sessions.get(id) {
            self.host.count(Counter::RxErrors, 1);
            self.host.notify(Notice::BrokeProtocol { peer: session.peer.address });
            self.end_session(id, Fate::Unknown);
        }
    }

    /// Forgets a session. Its flows look for their sockets again.
    pub(super) fn end_session(&mut self, id: SessionId, fate: Fate) {
        let flows = self.flows_of(id);
        if let Some(session) = self.sessions.get_mut(id) {
            session.in_flight().for_each(VecDeque::clear);
        }
        flows.iter().for_each(|flow| self.detach(*flow, fate));
        self.drop_connection(id);
        self.abandon_attempts(id);
        self.forget_inbound(id, |_| true);
        self.stalling.remove(&id);
        let Some(session) = self.sessions.remove(id) else { return };
        self.sessions_by_key.remove(&session.key);
        self.detours.remove(&id);
        if let Entry::Occupied(mut to_peer) = self.sessions_by_peer.entry(session.peer.address) {
            to_peer.get_mut().remove(&id);
            if to_peer.get().is_empty() {
                to_peer.remove();
            }
        }
        self.host.count(Counter::SessionsClosed, u64::from(session.generation > 0));
        flows.into_iter().for_each(|flow| self.reroute(flow, fate));
    }
}
