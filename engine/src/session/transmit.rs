//! Actions out: everything that the engine asks of its links.

use std::io::IoSlice;
use std::net::SocketAddr;

use super::engine::{Engine, User};
use super::failover::Failure;
use super::flow::{Carrier, Flow, THROTTLED_DATAGRAMS};
use super::host::{Host, Links};
use super::queue::OVERHEAD_BYTES;
use super::state::{
    Connection, ConnectionId, FlowId, INTERLEAVED_BYTES, InFlight, SessionId, Urgency,
};
use super::timers::Target;
use super::wire::Field;
use super::wire::control::Control;
use super::wire::data::{Data, HEADER_BYTES, Segment};
use super::wire::greeting::{Greeting, Request};
use crate::envelope::Kind;
use crate::link::{Busy, ChannelId, Link, LinkKind};
use crate::stats::Counter;

/// Work decided on while a link was busy reporting events.
pub enum Command {
    Connect(ConnectionId, SocketAddr, Request),
    Reply(LinkKind, ChannelId, Greeting),
    /// A packet on a channel that has no session to queue it. Lost if the channel is full.
    Say(LinkKind, ChannelId, Control),
    Beat(LinkKind, ChannelId),
    StopHeeding(LinkKind, ChannelId),
    Close(LinkKind, ChannelId),
}

/// What became of one flow's turn.
enum Turn {
    Sent,
    /// The flow may not start a datagram yet.
    Passed,
}

impl<H: Host> Engine<H> {
    /// Whether [`Self::transmit`] has anything to do.
    pub fn has_output(&self) -> bool {
        !self.commands.is_empty() || !self.dirty.is_empty()
    }

    /// Hands the links all that they will take. The caller flushes them.
    pub fn transmit(&mut self, links: &mut impl Links) {
        loop {
            if let Some(command) = self.commands.pop_front() {
                self.execute(command, links);
            } else if let Some(id) = self.dirty.pop_front() {
                self.transmit_session(id, links);
            } else {
                return;
            }
        }
    }

    pub(super) fn unblock(&mut self, id: SessionId) {
        let Some(session) = self.sessions.get_mut(id) else { return };
        session.connection.iter_mut().for_each(|connection| connection.is_blocked = false);
        session.mark_dirty(id, &mut self.dirty);
    }

    #[inline(never)]
    fn execute(&mut self, command: Command, links: &mut impl Links) -> Option<()> {
        match command {
            Command::Connect(id, to, request) => {
                let handshake = self.handshakes.get_mut(&id)?;
                let (path, role) = (handshake.path, request.role);
                let greeting = Greeting::Request { request }.to_bytes();
                match links.get(path.link)?.connect(path.local, to, &greeting) {
                    Ok(channel) => {
                        handshake.channels[role as usize] = Some(channel);
                        self.channels.insert((path.link, channel), (User::Handshake(id), role));
                    }
                    Err(error) if error.kind() == std::io::ErrorKind::ConnectionRefused => {
                        self.fail_handshake(id, Failure::NoListener);
                    }
                    Err(_) => self.fail_handshake(id, Failure::Path),
                }
            }
            Command::Reply(link, channel, greeting @ Greeting::Accept { .. }) => {
                links.get(link)?.accept(channel, &greeting.to_bytes());
            }
            Command::Reply(link, channel, greeting) => {
                links.get(link)?.reject(channel, &greeting.to_bytes());
            }
            Command::Say(link, channel, control) => {
                links.get(link)?.send(channel, &[IoSlice::new(&control.encode())]).ok()?;
            }
            Command::Beat(link, channel) => links.get(link)?.heartbeat(channel),
            Command::StopHeeding(link, channel) => {
                links.get(link)?.heed_acknowledgements(channel, false);
            }
            Command::Close(link, channel) => links.get(link)?.close(channel),
        }
        Some(())
    }

    fn transmit_session(&mut self, id: SessionId, links: &mut impl Links) -> Option<()> {
        let session = self.sessions.get_mut(id)?;
        session.is_dirty = false;
        let connection = session.connection.as_mut()?;
        let link = links.get(connection.path.link)?;
        while let Some(control) = connection.outbox.front()
            && link.send(connection.control, &[IoSlice::new(&control.encode())]).is_ok()
        {
            connection.outbox.pop_front();
            connection.has_spoken = true;
        }

        let was_quiet = connection.in_flight.is_empty();
        let packets_before = connection.packets_sent;
        if connection.replay.is_none() && !connection.is_blocked {
            let segment_bytes = (self.config.segment_bytes.min(connection.peer_segment_bytes))
                .min(link.max_packet_bytes() - HEADER_BYTES);
            let mut sender = Sender { link, connection, segment_bytes, resent: 0 };
            let mut outcome = sender.retire_flows();
            // Round robin, a segment at a time, so that no flow waits behind another's datagram.
            let mut passes = 0;
            while outcome.is_ok()
                && passes < session.ready.len()
                && let Some(flow_id) = session.ready.pop_front()
            {
                let Some(flow) = self.flows.get_mut(flow_id) else { continue };
                let limit = flow.origin.as_ref().filter(|_| flow.ends.kind == Kind::Rds);
                let window = limit.map_or(self.config.limits.window_bytes, H::send_limit);
                match sender.take_turn(flow_id, flow, window) {
                    Ok(Turn::Sent) => passes = 0,
                    Ok(Turn::Passed) => passes += usize::from(flow.has_unsent()),
                    Err(Busy) => outcome = Err(Busy),
                }
                flow.is_ready = flow.has_unsent();
                match outcome {
                    _ if !flow.is_ready => {}
                    Ok(()) => session.ready.push_back(flow_id),
                    Err(Busy) => session.ready.push_front(flow_id),
                }
            }
            if sender.resent > 0 {
                self.host.count(Counter::Resent, sender.resent);
            }
            connection.is_blocked = outcome.is_err();
        }
        if connection.packets_sent > packets_before {
            connection.has_spoken = true;
            self.host.count(Counter::TxSegments, connection.packets_sent - packets_before);
        }

        let acknowledgeable = connection.acknowledgeable();
        if connection.acknowledged == acknowledgeable {
            connection.acknowledgement = Urgency::None;
        } else if connection.acknowledgement == Urgency::Now {
            link.acknowledge(connection.control, acknowledgeable);
            self.host.count(Counter::TxAcks, 1);
            connection.acknowledged = acknowledgeable;
            connection.acknowledgement = Urgency::None;
            connection.has_spoken = true;
        }
        if was_quiet && !connection.in_flight.is_empty() {
            // While it heeds, the session is tended at each heartbeat.
            if !std::mem::replace(&mut connection.is_heeding, true) {
                link.heed_acknowledgements(connection.control, true);
                // An acknowledgement may arrive without waking anyone.
                self.schedule(Target::Session(id), self.now + self.config.heartbeat);
            }
        }
        Some(())
    }
}

/// Writes to one connection's data channel.
struct Sender<'a> {
    link: &'a mut dyn Link,
    connection: &'a mut Connection,
    segment_bytes: usize,
    resent: u64,
}

impl Sender<'_> {
    fn send(&mut self, parts: &[IoSlice<'_>]) -> Result<(), Busy> {
        self.link.send(self.connection.data, parts)?;
        self.connection.packets_sent += 1;
        Ok(())
    }

    #[inline(never)]
    fn announce(&mut self, news: &Data) -> Result<(), Busy> {
        self.send(&[IoSlice::new(&news.encode())])
    }

    fn retire_flows(&mut self) -> Result<(), Busy> {
        while let Some(&flow) = self.connection.retired.front() {
            self.announce(&Data::Retire { flow })?;
            self.connection.retired.pop_front();
        }
        Ok(())
    }

    /// Sends the flow's next segment. Its sender stops at `window` unacknowledged bytes.
    fn take_turn<S>(
        &mut self,
        id: FlowId,
        flow: &mut Flow<S>,
        window: usize,
    ) -> Result<Turn, Busy> {
        let sequence = flow.next_sequence();
        let Some(entry) = flow.queue.get(sequence).filter(|_| flow.has_unsent()) else {
            return Ok(Turn::Passed);
        };
        let (length, offset) = (entry.length as usize, flow.cursor.offset);
        let partial_bytes = if length > self.segment_bytes { length } else { 0 };
        let is_crowded = self.connection.partial_bytes_sent + partial_bytes > INTERLEAVED_BYTES;
        if offset == 0 && partial_bytes != 0 && (self.connection.is_all_stalled || is_crowded) {
            return Ok(Turn::Passed);
        }
        if !flow.cursor.is_open {
            let Flow { name, ends, inbox, pass, granted_by: engine, .. } = *flow;
            self.announce(&Data::Open { flow: name, ends, inbox, pass })?;
            let (connection, link) = (self.connection.id.number, self.connection.path.link);
            flow.carrier = Some(Carrier { engine, connection, link });
            flow.cursor.is_open = true;
        }

        let piece = (length - offset).min(self.segment_bytes);
        let is_last = offset + piece == length;
        let unasked_bytes = self.connection.unasked_bytes + piece + OVERHEAD_BYTES;
        let is_pressed = unasked_bytes >= window / 4 && flow.queue.charged_bytes() >= window / 4
            || flow.is_throttled && sequence.is_multiple_of(THROTTLED_DATAGRAMS / 4);
        let segment = Segment {
            wants_acknowledgement: is_last && is_pressed,
            tos: entry.tos,
            ttl: entry.ttl,
            length: entry.length,
            flow: flow.name,
            sequence: sequence + entry.skipped,
            acknowledged: self.connection.acknowledgeable(),
        };
        let (header, [front, back]) = (segment.header(), flow.queue.read(entry, offset, piece));
        let parts = [&*header, front, back].map(IoSlice::new);
        self.send(&parts[..if back.is_empty() { 2 } else { 3 }])?;

        let connection = &mut *self.connection;
        connection.acknowledged = segment.acknowledged;
        connection.unasked_bytes = if segment.wants_acknowledgement { 0 } else { unasked_bytes };
        if offset == 0 {
            connection.partial_bytes_sent += partial_bytes;
        }
        flow.cursor.offset = if is_last { 0 } else { offset + piece };
        if is_last {
            connection.partial_bytes_sent -= partial_bytes;
            connection.in_flight.push_back(InFlight {
                packet: connection.packets_sent,
                flow: id,
                sequence,
            });
            flow.cursor.sent = sequence;
            self.resent += u64::from(sequence <= flow.doubtful);
        }
        Ok(Turn::Sent)
    }
}
