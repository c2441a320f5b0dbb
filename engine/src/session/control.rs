//! What arrives on a session's control channel.

use std::time::Duration;

use super::engine::{Engine, Violation};
use super::flow::Fate;
use super::host::Host;
use super::lifecycle::SLOWEST_PACE;
use super::state::{Connection, SessionId};
use super::wire::Field;
use super::wire::control::{Bounce, Control, Port};
use crate::stats::Counter;

const SMALLEST_SEGMENT_BYTES: usize = 256;

impl<H: Host> Engine<H> {
    pub(super) fn connection(&mut self, id: SessionId) -> Result<&mut Connection, Violation> {
        self.sessions.get_mut(id).and_then(|session| session.connection.as_mut()).ok_or(Violation)
    }

    pub(super) fn handle_control(&mut self, id: SessionId, bytes: &[u8]) -> Result<(), Violation> {
        // A peer that provokes replies and reads none must not fill memory.
        let most_queued = self.config.limits.flows * 4;
        let connection = self.connection(id)?;
        if connection.outbox.len() > most_queued {
            return Err(Violation);
        }
        match Control::decode(bytes).ok_or(Violation)? {
            Control::Hello { .. } | Control::Welcome { .. } | Control::Refuse { .. } => {
                return Err(Violation);
            }
            Control::Resume { connection, packets, segment_bytes } => {
                self.handle_resume(id, connection, packets, segment_bytes as usize)?;
            }
            Control::Listeners { listeners } => self.learn_listeners(id, listeners),
            Control::Stall { port } => self.handle_stall(id, port),
            Control::Unstall { port } => self.handle_unstall(id, port),
            Control::StallPorts => connection.is_all_stalled = true,
            Control::UnstallPorts => {
                connection.is_all_stalled = false;
                self.unblock(id);
            }
            Control::Bounce { flow, packet, cause } => {
                self.handle_bounce(id, flow, packet, cause)?
            }
            Control::Noted => {
                connection.bounces.pop_front().ok_or(Violation)?;
                self.owe_acknowledgement(id, true);
            }
            Control::Pace { milliseconds } => {
                connection.peer_pace = Duration::from_millis(milliseconds.into()).min(SLOWEST_PACE);
            }
            Control::Detour { nonce, body } => self.handle_detour(id, nonce, body),
            Control::Close { packets } => {
                self.handle_acknowledgement(id, packets)?;
                self.end_session(id, Fate::NotDelivered);
            }
        }
        Ok(())
    }

    fn handle_resume(
        &mut self,
        id: SessionId,
        earlier: u64,
        packets: u64,
        segment_bytes: usize,
    ) -> Result<(), Violation> {
        let connection = self.connection(id)?;
        let stalls = connection.replay.take().ok_or(Violation)?;
        connection.peer_segment_bytes = segment_bytes.max(SMALLEST_SEGMENT_BYTES);
        let session = self.sessions.get_mut(id).ok_or(Violation)?;
        session.remote_stalls.retain(|port, _| stalls.contains(port));
        for port in stalls {
            session.remote_stalls.entry(port).or_insert(self.now);
        }
        let mut in_flight = std::mem::take(&mut session.previous.in_flight);
        if let Some(link) = session.previous.link.filter(|_| session.previous.number == earlier) {
            self.settle(id, link, &mut in_flight, packets);
        }
        self.flows_of(id).into_iter().for_each(|flow| self.carry(flow));
        Ok(())
    }

    fn handle_stall(&mut self, id: SessionId, port: Port) {
        let Some(session) = self.sessions.get_mut(id) else { return };
        self.host.count(Counter::StallsRecvd, 1);
        if let Some(replay) = session.connection.as_mut().and_then(|own| own.replay.as_mut()) {
            replay.insert(port);
        } else if session.remote_stalls.insert(port, self.now).is_some() {
            // A repeat says that the reader has made progress.
            self.host.count(Counter::StallsIgnored, 1);
            self.resume_flows(id, port);
        }
    }

    fn handle_unstall(&mut self, id: SessionId, port: Port) {
        let Some(session) = self.sessions.get_mut(id) else { return };
        self.host.count(Counter::UnstallsRecvd, 1);
        session.remote_stalls.remove(&port);
        self.resume_flows(id, port);
    }

    fn resume_flows(&mut self, id: SessionId, port: Port) {
        for flow_id in self.flows_of(id) {
            if let Some(flow) = self.flows.get_mut(flow_id).filter(|flow| flow.ends.port() == port)
            {
                flow.cursor.is_paused = false;
                flow.progressed_at = self.now;
                self.make_ready(flow_id);
            }
        }
    }

    fn handle_bounce(
        &mut self,
        id: SessionId,
        name: u64,
        packet: u64,
        cause: Bounce,
    ) -> Result<(), Violation> {
        self.handle_acknowledgement(id, packet.checked_sub(1).ok_or(Violation)?)?;
        self.say(id, Control::Noted);
        let Some(&flow_id) = self.flows_by_name.get(&name) else { return Ok(()) };
        if self.flows.get(flow_id).is_none_or(|flow| flow.session() != Some(id)) {
            return Ok(());
        }
        self.connection(id)?.in_flight.retain(|sent| sent.flow != flow_id);
        self.abandon_partial(flow_id);
        let (Some(flow), Some(session)) = (self.flows.get_mut(flow_id), self.sessions.get(id))
        else {
            return Ok(());
        };
        flow.rewind(Fate::NotDelivered);
        match cause {
            Bounce::Full => {
                flow.cursor.is_paused = session.remote_stalls.contains_key(&flow.ends.port());
                flow.is_throttled = true;
                self.make_ready(flow_id);
            }
            Bounce::Moved => self.reroute(flow_id, Fate::NotDelivered),
            Bounce::FlowLimit => self.fall_back(flow_id, Counter::FallbackResources),
        }
        Ok(())
    }
}
