//! Taking a UDP flow off links that do not work, without losing or repeating a datagram.
//!
//! What was sent and not acknowledged may or may not have arrived. The receiver knows, and can be
//! asked over the plain UDP that still works.

use std::time::Duration;

use super::absences::{Absence, SILENCE_REMEMBERED};
use super::engine::Engine;
use super::flow::Fate;
use super::host::Host;
use super::state::{FlowId, SessionId};
use super::wire::discovery::{Asker, Body, Holder};
use crate::envelope::Kind;
use crate::stats::Counter;

/// How long flows keep to the kernel before they try the links again.
pub const REST_WHEN_BLOCKED: Duration = Duration::from_millis(500);
/// Longer where connections open and then carry nothing, since each try holds datagrams up.
pub const REST_WHEN_FRUITLESS: Duration = Duration::from_secs(30);

impl<H: Host> Engine<H> {
    /// No link of this session works. Its waiting UDP flows go on through the kernel.
    pub(super) fn step_aside(&mut self, id: SessionId, rest: Duration) {
        let Some(peer) = self.sessions.get(id).map(|session| session.peer) else { return };
        for flow_id in self.flows_of(id) {
            let Some(flow) = self.flows.get(flow_id).filter(|flow| !flow.queue.is_empty()) else {
                continue;
            };
            let (engine, port, inbox, ticket) = (peer.engine, peer.port, flow.inbox, peer.ticket);
            self.recall(
                flow_id,
                Holder { engine, port, inbox, ticket, listeners: Vec::new() },
                rest,
            );
        }
    }

    /// Begins to move a flow to the kernel, and says whether it could go that way.
    pub(super) fn recall(&mut self, id: FlowId, holder: Holder, rest: Duration) -> bool {
        let Some(flow) = self.flows.get(id) else { return false };
        if flow.ends.kind == Kind::Rds || flow.origin.is_none() || !self.config.fallback {
            return false;
        }
        let has_left = flow.carrier.is_some();
        self.end_inquiry(id);
        self.detach(id, Fate::Unknown);
        self.begin_inquiry(id, Some((holder, rest)));
        if !has_left {
            // There is nothing to learn. The one message spares the peer's replies the same wait.
            self.leave_links(id, rest);
        }
        true
    }

    pub(super) fn handle_recalled(
        &mut self,
        id: FlowId,
        engine: u64,
        delivered: u64,
        rest: Duration,
    ) {
        let Some(flow) = self.flows.get_mut(id) else { return };
        // An engine cannot speak for what another may yet deliver, nor for what it has forgotten.
        let is_remembered = delivered + 1 >= flow.queue.first();
        if let Some(carrier) = flow.carrier.filter(|it| it.engine == engine && is_remembered) {
            let arrived = flow.queue.last_up_to(delivered).min(std::mem::take(&mut flow.doubtful));
            let queued_bytes = self.queued_bytes;
            let datagrams = self.release(id, arrived);
            self.count_delivered(carrier.link, datagrams, queued_bytes - self.queued_bytes);
        }
        self.leave_links(id, rest);
    }

    /// Sends the flow through the kernel, as new flows to its host will be.
    pub(super) fn leave_links(&mut self, id: FlowId, rest: Duration) {
        let Some(flow) = self.flows.get(id) else { return };
        let (host, doubtful) = (flow.ends.destination.ip(), flow.doubtful);
        self.lose(id, doubtful, Counter::LostNoLink);
        self.note_unlinked(host, rest);
        self.fall_back(id, Counter::FallbackNoLink);
        if let Some(flow) = self.flows.get_mut(id) {
            flow.ask_at = flow.ask_at.max(self.now + rest);
        }
    }

    pub(super) fn note_unlinked(&mut self, host: std::net::IpAddr, rest: Duration) {
        let (until, ask_at) = (self.now + SILENCE_REMEMBERED, self.now + rest);
        self.absences.insert(
            host,
            None,
            Absence { reason: Counter::FallbackNoLink, until, ask_at },
        );
    }

    /// The receiver's side. `connection` is the last that the flow was opened on.
    pub(super) fn handle_recall(
        &mut self,
        asker: Asker,
        flow: u64,
        pass: u64,
        connection: u64,
    ) -> Option<Body> {
        let ticket = self.secrets.ticket(asker.engine, asker.endpoint());
        if pass != self.secrets.pass(ticket.name, flow, asker.ends) {
            return None;
        }
        let peer = asker.ends.source.ip();
        let (inlet, _) = self.host.open(asker.ends)?;
        let sessions = self.sessions_to(peer).filter(|(_, it)| it.key.issued == ticket.name);
        let mut delivered = 0;
        for id in sessions.map(|(id, _)| id).collect::<Vec<_>>() {
            if self.connection(id).is_ok_and(|current| current.id.number == connection) {
                self.handle_connection_loss(id);
            }
            let inbound = self.sessions.get(id).and_then(|session| session.inbound.get(&flow));
            delivered = delivered.max(inbound.map_or(0, |inbound| inbound.delivered));
        }
        self.note_unlinked(peer, REST_WHEN_BLOCKED);
        Some(Body::Recalled { delivered: delivered.max(self.host.hand_to_kernel(&inlet, flow)) })
    }
}
