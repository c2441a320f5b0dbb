//! Discovery, as the sender sees it: query, answer, proof, grant; or the fall back to kernel UDP.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::engine::Engine;
use super::flow::{Fate, Flow, Heard, Inquiry, Route};
use super::host::{Host, Notice};
use super::state::{FlowId, Peer, SessionKey};
use super::timers::Target;
use super::wire::Ends;
use super::wire::discovery::{Asker, Body, Denial, Discovery, Holder};
use super::wire::greeting::Cause;
use crate::envelope::Kind;
use crate::stats::Counter;

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(320);
/// The longest that a flow which is using the kernel goes without asking again.
const LONGEST_REST: Duration = Duration::from_secs(1);
/// Discovery timeouts allowed where an engine is known to be, or to have been.
const PATIENCE: u32 = 8;
/// Routes that a UDP flow may lose in a row before it falls back.
const MAX_SETBACKS: u32 = 6;
const SILENCE_REMEMBERED: Duration = Duration::from_secs(30);
/// Linux sends a host one ICMP error a second, so asking more often would meet silence.
const REFUSAL_REMEMBERED: Duration = Duration::from_secs(1);
const MAX_ABSENCES: usize = 4096;

/// A host that no link reaches. New flows to it use the kernel without waiting.
#[derive(Clone, Copy)]
pub struct Absence {
    reason: Counter,
    until: Instant,
    ask_at: Instant,
}

impl<H: Host> Engine<H> {
    /// Starts an inquiry if the flow has no route, or one whose far end may have gone.
    pub(super) fn seek_route(&mut self, id: FlowId) {
        let Some(flow) = self.flows.get_mut(id) else { return };
        if flow.fallback.is_some() {
            flow.progressed_at = self.now;
        }
        if flow.inquiry.is_some() {
            return;
        }
        if let Some(session) = flow.session() {
            self.start_repair(session, None);
            if !self.is_in_doubt(session) {
                return;
            }
        }
        let Some(flow) = self.flows.get(id) else { return };
        if self.now < flow.ask_at {
            let at = flow.ask_at;
            return self.schedule(Target::Flow(id), at);
        }
        if flow.inquiry.is_some() || !self.config.admits(&self.locality, flow.ends.destination.ip())
        {
            return;
        }
        if let Some(absence) = self.absences.get_mut(&flow.ends.destination.ip()) {
            absence.ask_at = self.now + LONGEST_REST;
        }
        // A session that is just now leaving a dead rail will soon offer a detour.
        let is_known = self.has_session_along(flow.ends);
        let Some(flow) = self.flows.get_mut(id) else { return };
        let nonce = self.secrets.random();
        let timeouts = if flow.was_carried || is_known { PATIENCE } else { 1 };
        flow.inquiry = Some(Box::new(Inquiry {
            nonce,
            holder: None,
            gives_up_at: self.now + self.config.discovery_timeout * timeouts,
            sends_at: self.now,
            pause: FIRST_PAUSE,
            sends: 0,
            covers: flow.queue.last(),
            heard: Heard::Never,
            was_refused: false,
        }));
        self.flows_by_nonce.insert(nonce, id);
        self.tend_inquiry(id);
    }

    /// The flow that is asking with this nonce.
    pub(super) fn inquirer(&self, nonce: u64) -> Option<Ends> {
        Some(self.flows.get(*self.flows_by_nonce.get(&nonce)?)?.ends)
    }

    pub(super) fn end_inquiry(&mut self, id: FlowId) -> Option<Box<Inquiry>> {
        let inquiry = self.flows.get_mut(id)?.inquiry.take()?;
        self.flows_by_nonce.remove(&inquiry.nonce);
        Some(inquiry)
    }

    pub(super) fn tend_inquiry(&mut self, id: FlowId) {
        let Some(flow) = self.flows.get_mut(id) else { return };
        let Some(inquiry) = &mut flow.inquiry else { return };
        if self.now >= inquiry.gives_up_at {
            return self.give_up_inquiry(id);
        }
        if self.now >= inquiry.sends_at {
            let is_orphaned = flow.ends.kind == Kind::Udp && flow.origin.is_none();
            if is_orphaned && inquiry.holder.as_ref().is_some_and(|it| it.inbox != flow.inbox) {
                // Without its own socket a flow can prove nothing to one that never granted it.
                return self.give_up_inquiry(id);
            }
            self.ask(id);
        }
        let Some(flow) = self.flows.get_mut(id) else { return };
        let Some(inquiry) = &mut flow.inquiry else { return };
        if self.now >= inquiry.sends_at {
            inquiry.sends += 1;
            inquiry.sends_at = self.now + inquiry.pause;
            // A peer that is restarting should be found soon after it is back.
            let growth = if flow.was_carried { inquiry.pause / 4 } else { inquiry.pause };
            inquiry.pause = (inquiry.pause + growth).min(LONGEST_PAUSE);
        }
        let at = inquiry.sends_at.min(inquiry.gives_up_at);
        self.schedule(Target::Flow(id), at);
    }

    /// Sends the inquiry's next query or proof.
    fn ask(&mut self, id: FlowId) -> Option<()> {
        let flow = self.flows.get(id)?;
        let inquiry = flow.inquiry.as_ref()?;
        let Inquiry { nonce, sends, heard, .. } = **inquiry;
        let Flow { ends, name, voucher, .. } = **flow;
        // The holder that answered may have died since, so repeats alternate with queries.
        let holder = inquiry.holder.as_ref().filter(|_| sends < 2 || sends % 2 == 1);
        let (engine, private_port, is_proof) =
            (self.incarnation, self.config.private_port, holder.is_some());
        let message = |is_detoured| {
            let asker = Asker { ends, engine, port: private_port, is_detoured };
            let body = match is_proof {
                true => Body::Proof { asker, flow: name, voucher },
                false => Body::Query { asker, is_repeat: sends > 0 },
            };
            Discovery { nonce, body }
        };
        let port = holder.map(|holder| holder.port).unwrap_or_else(|| {
            // The engine on the discovery port may be stopped, and any other can relay.
            let mut sessions = self.sessions_to(ends.destination.ip());
            let relay = (sends % 4 == 1).then(|| sessions.find(|(_, session)| session.is_up()));
            relay.flatten().map_or(self.config.discovery_port, |(_, session)| session.peer.port)
        });

        let is_cut_off = heard == Heard::OnlyByDetour;
        let detours = self.detours_along(ends).filter(|(_, session)| {
            (sends > 0 || is_cut_off || session.totals.failovers > 0)
                && holder.is_none_or(|holder| holder.engine == session.peer.engine)
        });
        let detours: Vec<_> = detours.map(|(id, _)| id).collect();
        let detour = detours.get(sends as usize % detours.len().max(1)).copied();
        let witness = flow.origin.clone().filter(|_| is_proof && ends.kind == Kind::Udp);
        if let Some(session) = detour {
            match &witness {
                Some(origin) => {
                    _ = self.send_detour_from(origin, ends.source, session, &message(true))
                }
                None => self.send_detour(session, message(true)),
            }
            // On a dead route the proof would earn the program's socket an ICMP error.
            if is_cut_off && is_proof {
                return Some(());
            }
        }

        let (to, bytes) = (SocketAddr::new(ends.destination.ip(), port), message(false).encode());
        let envelope = Ends { destination: to, ..ends }.plain_envelope();
        match witness {
            Some(origin) => _ = self.host.send_from(&origin, &envelope, &bytes),
            None => self.host.send_private(ends.source.ip(), to, &bytes),
        }
        self.host.count(Counter::DiscoverySent, 1);
        Some(())
    }

    fn give_up_inquiry(&mut self, id: FlowId) {
        let Some(inquiry) = self.end_inquiry(id) else { return };
        let Some(flow) = self.flows.get(id) else { return };
        let is_trustworthy = inquiry.was_refused && self.is_forsaken(flow);
        if flow.route.is_some() && !is_trustworthy {
            // Silence while the session is down is only the same outage.
            return self.ask_later(id);
        }
        if inquiry.heard == Heard::OnlyByDetour && !inquiry.was_refused && flow.origin.is_some() {
            // The kernel would send the datagrams down the route that has just proved dead.
            return self.ask_later(id);
        }
        if inquiry.heard == Heard::Never && flow.ends.kind == Kind::Udp {
            let lasts = if inquiry.was_refused { REFUSAL_REMEMBERED } else { SILENCE_REMEMBERED };
            self.note_absence(flow.ends.destination, Counter::FallbackNoEngine, lasts);
        }
        self.fall_back(id, Counter::FallbackNoEngine);
    }

    /// Whether bad news from discovery can be believed, since the flow has no session to wait for.
    fn is_forsaken(&self, flow: &Flow<H::Socket>) -> bool {
        flow.session().is_none_or(|session| self.has_lost_listener(session))
    }

    /// The host at `destination` answered a datagram from the private port with "port unreachable".
    pub fn handle_unreachable(&mut self, destination: SocketAddr) {
        if destination.port() != self.config.discovery_port {
            return;
        }
        for id in self.flows_by_nonce.values().copied().collect::<Vec<_>>() {
            let Some(flow) = self.flows.get_mut(id) else { continue };
            let is_concerned = flow.ends.destination.ip() == destination.ip();
            let Some(inquiry) = flow.inquiry.as_mut().filter(|_| is_concerned) else { continue };
            if flow.ends.kind == Kind::Rds {
                continue;
            }
            // The socket of a flow that was carried may be between two serving processes.
            let grace =
                if flow.was_carried { self.config.discovery_timeout } else { Duration::ZERO };
            inquiry.gives_up_at = inquiry.gives_up_at.min(self.now + grace);
            inquiry.was_refused = true;
            self.tend_inquiry(id);
        }
    }

    pub(super) fn handle_reply(&mut self, from: SocketAddr, heard: Heard, reply: Discovery) {
        let Some(&id) = self.flows_by_nonce.get(&reply.nonce) else { return };
        let Some(flow) = self.flows.get_mut(id) else { return };
        let Some(inquiry) = &mut flow.inquiry else { return };
        let ends = flow.ends;
        if from.ip() != ends.destination.ip() {
            return;
        }
        inquiry.heard = inquiry.heard.max(heard);
        match (reply.body, &inquiry.holder) {
            // Anyone may relay a query, but only the socket's holder can send from its port.
            (Body::Answer { holder }, known)
                if (ends.kind == Kind::Rds || from.port() == ends.destination.port())
                    && known.as_ref().is_none_or(|known| known.engine != holder.engine) =>
            {
                self.handle_answer(id, holder);
            }
            (Body::Grant { pass, voucher }, Some(holder)) if from.port() == holder.port => {
                self.handle_grant(id, pass, voucher);
            }
            (Body::Denial { cause: Denial::NotAPeer }, None) => {
                self.handle_refusal(id, from, Cause::NotAPeer)
            }
            (Body::Denial { cause }, _) => self.handle_denial(id, cause),
            (Body::OtherVersion { version }, None) => {
                self.handle_refusal(id, from, Cause::Version { theirs: version });
            }
            _ => {}
        }
    }

    fn session_for(&self, flow: &Flow<H::Socket>, holder: &Holder) -> (SessionKey, Peer) {
        let address = flow.ends.destination.ip();
        let issued = self.secrets.ticket(holder.engine, SocketAddr::new(address, holder.port));
        let key =
            SessionKey { issued: issued.name, received: holder.ticket.name, is_mirror: false };
        (key, Peer { engine: holder.engine, address, port: holder.port, ticket: holder.ticket })
    }

    fn handle_answer(&mut self, id: FlowId, holder: Holder) {
        let Some(flow) = self.flows.get(id) else { return };
        let address = flow.ends.destination.ip();
        if self.absences.get(&address).is_some_and(|old| old.reason == Counter::FallbackNoEngine) {
            self.absences.remove(&address);
        }
        let known = self.sessions_by_key.get(&self.session_for(flow, &holder).0).copied();
        if let Some(session) = known.filter(|_| known == flow.session()) {
            // The same engine still serves the flow, so only a path is missing.
            self.end_inquiry(id);
            self.ask_later(id);
            return self.learn_listeners(session, holder.listeners);
        }
        let flow = self.flows.get_mut(id);
        let Some(inquiry) = flow.and_then(|flow| flow.inquiry.as_mut()) else { return };
        if inquiry.holder.replace(holder).is_none() || std::mem::take(&mut inquiry.was_refused) {
            inquiry.gives_up_at = self.now + self.config.discovery_timeout * PATIENCE;
        }
        inquiry.sends_at = self.now;
        inquiry.pause = FIRST_PAUSE;
        inquiry.sends = 0;
        self.tend_inquiry(id);
    }

    fn handle_grant(&mut self, id: FlowId, pass: u64, voucher: u64) {
        let Some(holder) = self.end_inquiry(id).and_then(|inquiry| inquiry.holder) else { return };
        self.detach(id, Fate::Unknown);
        let Some(flow) = self.flows.get(id) else { return };
        let (key, peer) = self.session_for(flow, &holder);
        let address = flow.ends.source.ip();
        if flow.inbox != holder.inbox {
            self.lose(id, flow.doubtful, Counter::LostPeerDied);
        }
        let Some(session_id) = self.find_or_create_session(key, address, peer) else {
            self.report_limit(peer.address, Counter::RefusedSessionLimit);
            return self.fall_back(id, Counter::FallbackResources);
        };
        let (Some(flow), Some(session)) =
            (self.flows.get_mut(id), self.sessions.get_mut(session_id))
        else {
            return;
        };
        (flow.inbox, flow.voucher) = (holder.inbox, voucher);
        session.is_proved |= session.address == address;
        flow.route = Some(Route { session: session_id, pass });
        session.flows.insert(id);
        session.used_at = self.now;
        if session.is_up() {
            self.carry(id);
        } else {
            self.learn_listeners(session_id, holder.listeners);
            self.start_repair(session_id, None);
        }
    }

    /// The flow's session is ready for it.
    pub(super) fn carry(&mut self, id: FlowId) {
        self.end_inquiry(id);
        let Some(flow) = self.flows.get_mut(id) else { return };
        flow.fallback = None;
        flow.was_carried = true;
        self.absences.remove(&flow.ends.destination.ip());
        self.make_ready(id);
    }

    fn handle_refusal(&mut self, id: FlowId, from: SocketAddr, cause: Cause) {
        self.report_refusal_by(from.ip(), cause);
        self.handle_denial(id, Denial::NotAPeer);
    }

    fn handle_denial(&mut self, id: FlowId, denial: Denial) {
        let Some(flow) = self.flows.get(id).filter(|flow| self.is_forsaken(flow)) else { return };
        let (ends, doubtful) = (flow.ends, flow.doubtful);
        let Some(inquiry) = self.end_inquiry(id) else { return };
        self.absences.remove(&ends.destination.ip());
        match (denial, ends.kind) {
            (Denial::NoSocket, Kind::Rds) => {
                self.detach(id, Fate::Unknown);
                self.lose(id, doubtful, Counter::LostPeerDied);
                self.lose(id, inquiry.covers, Counter::LostNoSocket);
                self.tend_flow(id);
            }
            (Denial::NoSocket, Kind::Udp) => self.fall_back(id, Counter::FallbackNoSocket),
            (Denial::Unheard, _) => self.fall_back(id, Counter::FallbackUnheard),
            (Denial::Unrouted, _) => self.fall_back(id, Counter::FallbackNoEngine),
            (Denial::NotAPeer, _) => self.fall_back(id, Counter::FallbackRefused),
        }
    }

    /// The flow has lost its route, and the destination's host is within reach.
    pub(super) fn reroute(&mut self, id: FlowId, fate: Fate) {
        self.detach(id, fate);
        let Some(flow) = self.flows.get_mut(id) else { return };
        flow.ask_at = self.now;
        if flow.queue.is_empty() && flow.was_carried {
            return;
        }
        match flow.setbacks {
            0 => flow.setbacks = 1,
            1..MAX_SETBACKS => self.ask_later(id),
            _ => return self.fall_back(id, Counter::FallbackNoLink),
        }
        self.seek_route(id);
    }

    fn ask_later(&mut self, id: FlowId) {
        let Some(flow) = self.flows.get_mut(id) else { return };
        let rest = (FIRST_PAUSE * (1 << flow.setbacks.min(8))).min(LONGEST_REST);
        flow.setbacks = flow.setbacks.saturating_add(1);
        flow.ask_at = self.now + rest;
        if !flow.queue.is_empty() {
            self.schedule(Target::Flow(id), self.now + rest);
        }
    }

    /// No link can carry the flow for now. UDP goes through the kernel, in order; RDS waits.
    pub(super) fn fall_back(&mut self, id: FlowId, reason: Counter) {
        self.end_inquiry(id);
        self.detach(id, Fate::Unknown);
        self.ask_later(id);
        let Some(flow) = self.flows.get_mut(id) else { return };
        if flow.ends.kind == Kind::Rds {
            flow.ask_at = flow.ask_at.min(self.now + LONGEST_PAUSE);
            let at = flow.ask_at;
            if flow.origin.is_none() {
                self.lose(id, u64::MAX, Counter::LostNoLink);
            }
            return self.schedule(Target::Flow(id), at);
        }
        flow.was_carried = false;
        if flow.fallback.replace(reason) != Some(reason) {
            self.host.notify(Notice::FellBack { ends: flow.ends, reason });
        }
        let doubtful = flow.doubtful;
        self.lose(id, doubtful, Counter::LostPeerDied);
        self.send_queue_through_kernel(id, reason);
        let is_unbound = reason == Counter::FallbackNoSocket;
        self.lose(
            id,
            u64::MAX,
            if is_unbound { Counter::LostNoSocket } else { Counter::LostNoLink },
        );
        self.begin_afresh(id);
    }

    fn send_queue_through_kernel(&mut self, id: FlowId, reason: Counter) {
        let Some(flow) = self.flows.get(id).filter(|_| self.config.fallback) else { return };
        let (Some(origin), ends) = (&flow.origin, flow.ends) else { return };
        let mut sent = 0;
        let sequences = flow.queue.first()..=flow.queue.last();
        for entry in sequences.filter_map(|sequence| flow.queue.get(sequence)) {
            let payload = flow.queue.read(entry, 0, entry.length as usize).concat();
            let envelope = ends.envelope(entry.tos, entry.ttl);
            sent += u64::from(self.host.send_from(origin, &envelope, &payload).is_ok());
        }
        self.host.count(reason, sent);
        let refused = self.release(id, u64::MAX) - sent;
        self.report_loss(ends, refused, Counter::LostNoLink);
    }

    pub(super) fn note_unreachable_engine(&mut self, destination: SocketAddr) {
        self.note_absence(destination, Counter::FallbackNoLink, SILENCE_REMEMBERED);
    }

    fn note_absence(&mut self, destination: SocketAddr, reason: Counter, lasts: Duration) {
        if self.absences.len() >= MAX_ABSENCES {
            self.absences.pop_first();
        }
        let absence = Absence { reason, until: self.now + lasts, ask_at: self.now + FIRST_PAUSE };
        self.absences.insert(destination.ip(), absence);
    }

    pub(super) fn recall_absence(&self, flow: &mut Flow<H::Socket>) {
        let absence = self.absences.get(&flow.ends.destination.ip());
        let is_udp = flow.ends.kind == Kind::Udp;
        if let Some(absence) = absence.filter(|absence| is_udp && self.now < absence.until) {
            flow.fallback = Some(absence.reason);
            flow.ask_at = absence.ask_at;
        }
    }
}
