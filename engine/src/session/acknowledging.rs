//! Acknowledgements: a count of the data packets dealt with, which alone frees a datagram.

use std::collections::VecDeque;
use std::time::Duration;

use super::engine::{Engine, Violation};
use super::host::Host;
use super::queue::OVERHEAD_BYTES;
use super::state::{InFlight, SessionId, Urgency};
use super::timers::Target;
use crate::link::LinkKind;
use crate::stats::Counter;

/// How long an acknowledgement waits for returning data to carry it.
const DELAY: Duration = Duration::from_millis(2);

impl<H: Host> Engine<H> {
    pub(super) fn owe_acknowledgement(&mut self, id: SessionId, is_urgent: bool) {
        let Some(session) = self.sessions.get_mut(id) else { return };
        let Some(connection) = &mut session.connection else { return };
        if is_urgent {
            connection.acknowledgement = Urgency::Now;
            session.mark_dirty(id, &mut self.dirty);
        } else if connection.acknowledgement == Urgency::None {
            connection.acknowledgement = Urgency::Delayed;
            connection.owed_since = self.now;
            if !std::mem::replace(&mut session.is_owing, true) {
                self.owing.push(id);
                self.schedule(Target::Acknowledgements, self.now + DELAY);
            }
        }
    }

    /// Sends the acknowledgements that have waited long enough.
    pub(super) fn release_acknowledgements(&mut self) {
        self.owing.retain(|id| {
            let Some(session) = self.sessions.get_mut(*id) else { return false };
            session.is_owing = false;
            let connection = session.connection.as_mut();
            let Some(connection) = connection.filter(|own| own.acknowledgement == Urgency::Delayed)
            else {
                return false;
            };
            session.is_owing = self.now - connection.owed_since < DELAY / 2;
            if !session.is_owing {
                connection.acknowledgement = Urgency::Now;
                session.mark_dirty(*id, &mut self.dirty);
            }
            session.is_owing
        });
        if !self.owing.is_empty() {
            self.schedule(Target::Acknowledgements, self.now + DELAY);
        }
    }

    pub(super) fn handle_acknowledgement(
        &mut self,
        id: SessionId,
        packets: u64,
    ) -> Result<(), Violation> {
        let connection = self.connection(id)?;
        if packets > connection.packets_sent {
            return Err(Violation);
        }
        if connection.in_flight.front().is_some_and(|first| first.packet <= packets) {
            connection.has_borne_fruit = true;
            let (link, mut in_flight) =
                (connection.path.link, std::mem::take(&mut connection.in_flight));
            self.settle(id, link, &mut in_flight, packets);
            self.connection(id)?.in_flight = in_flight;
        }
        Ok(())
    }

    /// Frees the datagrams that ended in the first `packets` data packets of a connection.
    pub(super) fn settle(
        &mut self,
        id: SessionId,
        link: LinkKind,
        in_flight: &mut VecDeque<InFlight>,
        packets: u64,
    ) {
        let (mut datagrams, queued_bytes) = (0, self.queued_bytes);
        let count = in_flight.partition_point(|sent| sent.packet <= packets);
        let mut settled = in_flight.drain(..count).peekable();
        while let Some(sent) = settled.next() {
            if settled.peek().is_some_and(|next| next.flow == sent.flow) {
                continue;
            }
            let flow = self.flows.get_mut(sent.flow);
            let Some(flow) = flow.filter(|flow| flow.session() == Some(id)) else { continue };
            flow.setbacks = 0;
            let is_emptied = sent.sequence == flow.queue.last();
            let is_finished = flow.origin.is_none() && is_emptied;
            flow.is_throttled &= !is_emptied;
            let is_throttled = flow.is_throttled;
            datagrams += self.release(sent.flow, sent.sequence);
            if is_throttled {
                self.make_ready(sent.flow);
            }
            if is_finished {
                self.schedule(Target::Flow(sent.flow), self.now);
            }
        }
        self.count_delivered(link, datagrams, queued_bytes - self.queued_bytes);
        if let Some(session) = self.sessions.get_mut(id) {
            session.totals.sent += datagrams;
        }
    }

    pub(super) fn count_delivered(&mut self, link: LinkKind, datagrams: u64, charged_bytes: usize) {
        let counter = match link {
            LinkKind::Verbs => Counter::TxVerbs,
            LinkKind::Tcp => Counter::TxTcp,
        };
        self.host.count(counter, datagrams);
        self.host.count(Counter::TxBytes, charged_bytes as u64 - datagrams * OVERHEAD_BYTES as u64);
    }
}
