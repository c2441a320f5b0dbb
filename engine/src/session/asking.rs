//! Discovery, as the sender sees it: query, answer, proof, grant; or the fall back to kernel UDP.

use std::net::SocketAddr;
use std::time::Duration;

use super::absences::{Absence, SILENCE_REMEMBERED};
use super::engine::Engine;
use super::flow::{Fate, Flow, Heard, Inquiry, Route};
use super::host::{Host, Notice};
use super::recall::REST_WHEN_BLOCKED;
use super::replay::Pacer;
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
/// Rejections in a row by an engine that goes on answering, after which its links count as blocked.
const REJECTIONS_WHEN_BLOCKED: u32 = 3;
/// Repeated answers, with a proof or recall sent after each, that show the private port to be deaf.
const ANSWERS_WHEN_DEAF: u32 = 2;
/// How long the last of those proofs or recalls is given, beyond what the answers have taken.
const LAST_CHANCE: Duration = Duration::from_millis(100);
/// A timer that is later than this shows that this process was not running.
const LATE: Duration = Duration::from_millis(20);
/// Linux sends a host one ICMP error a second, so asking more often would meet silence.
const REFUSAL_REMEMBERED: Duration = Duration::from_secs(1);

impl<H: Host> Engine<H> {
    /// Starts an inquiry if the flow has no route, or one whose far end may have gone.
    pub(super) fn seek_route(&mut self, id: FlowId) {
        let Some(flow) = self.flows.get_mut(id) else { return };
        if flow.is_replaying() {
            return;
        }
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
        self.absences.postpone(flow.ends.destination, self.now + LONGEST_REST);
        self.begin_inquiry(id, None);
    }

    /// `recall` names the holder to take the flow back from, and the rest that follows.
    pub(super) fn begin_inquiry(&mut self, id: FlowId, recall: Option<(Holder, Duration)>) {
        let Some(flow) = self.flows.get(id) else { return };
        let (holder, recall_rest) = recall.unzip();
        // A session that is just now leaving a dead rail will soon offer a detour.
        let is_known = self.has_session_along(flow.ends);
        let Some(flow) = self.flows.get_mut(id) else { return };
        let nonce = self.secrets.random();
        let timeouts = if flow.was_carried || is_known { PATIENCE } else { 1 };
        flow.inquiry = Some(Box::new(Inquiry {
            nonce,
            holder,
            gives_up_at: self.now + self.config.discovery_timeout * timeouts,
            sends_at: self.now,
            pause: FIRST_PAUSE,
            sends: 0,
            covers: flow.queue.last(),
            heard: Heard::Never,
            was_refused: false,
            began_at: self.now,
            repeated_answers: 0,
            recall_rest,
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
        // Time in which this process could neither ask nor listen says nothing of the peer.
        let lateness = self.now - inquiry.sends_at.min(inquiry.gives_up_at).min(self.now);
        if lateness > LATE {
            inquiry.gives_up_at += lateness;
        }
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
        let sends = inquiry.sends;
        // The holder that answered may have died since, so repeats alternate with queries.
        self.send_question(id, sends < 2 || sends % 2 == 1)
    }

    fn send_question(&mut self, id: FlowId, is_for_holder: bool) -> Option<()> {
        let flow = self.flows.get(id)?;
        let inquiry = flow.inquiry.as_ref()?;
        let Inquiry { nonce, sends, heard, .. } = **inquiry;
        let Flow { ends, name, voucher, pass, .. } = **flow;
        let holder = inquiry.holder.as_ref().filter(|_| is_for_holder);
        let (is_recall, connection) =
            (inquiry.recall_rest.is_some(), flow.carrier.map_or(0, |it| it.connection));
        let (engine, private_port, is_proof) =
            (self.incarnation, self.config.private_port, holder.is_some());
        let message = |is_detoured| {
            let asker = Asker { ends, engine, port: private_port, is_detoured };
            let body = match is_proof {
                true if is_recall => Body::Recall { asker, flow: name, pass, connection },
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
            !is_recall
                && (sends > 0 || is_cut_off || session.totals.failovers > 0)
                && holder.is_none_or(|holder| holder.engine == session.peer.engine)
        });
        let detours: Vec<_> = detours.map(|(id, _)| id).collect();
        let detour = detours.get(sends as usize % detours.len().max(1)).copied();
        let witness =
            flow.origin.clone().filter(|_| is_proof && !is_recall && ends.kind == Kind::Udp);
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
        if inquiry.repeated_answers >= ANSWERS_WHEN_DEAF {
            return self.leave_links(id, inquiry.recall_rest.unwrap_or(REST_WHEN_BLOCKED));
        }
        let is_trustworthy = inquiry.was_refused && self.is_forsaken(flow);
        if flow.route.is_some() && !is_trustworthy {
            // Silence while the session is down is only the same outage.
            return self.ask_later(id);
        }
        if inquiry.heard == Heard::OnlyByDetour && !inquiry.was_refused && flow.origin.is_some() {
            // The kernel would send the datagrams down the route that has just proved dead.
            return self.ask_later(id);
        }
        if flow.ends.kind == Kind::Udp && flow.origin.is_some() {
            let lasts = if inquiry.was_refused { REFUSAL_REMEMBERED } else { SILENCE_REMEMBERED };
            let (until, ask_at) = (self.now + lasts, self.now + FIRST_PAUSE);
            let destination = flow.ends.destination;
            let port = (inquiry.heard != Heard::Never).then_some(destination.port());
            let absence = Absence { reason: Counter::FallbackNoEngine, until, ask_at };
            self.absences.insert(destination.ip(), port, absence);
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
                if ends.kind == Kind::Rds || from.port() == ends.destination.port() =>
            {
                if known.as_ref().is_none_or(|known| known.engine != holder.engine) {
                    self.handle_answer(id, holder, heard);
                } else if heard == Heard::Directly {
                    self.handle_repeated_answer(id);
                }
            }
            (Body::Recalled { delivered }, Some(holder)) if from.port() == holder.port => {
                if let Some(rest) = inquiry.recall_rest {
                    let engine = holder.engine;
                    self.handle_recalled(id, engine, delivered, rest);
                }
            }
            // The holder has the query, so it is busy and not absent.
            (Body::Relayed, None) if !inquiry.was_refused => {
                let patient_until = inquiry.began_at + self.config.discovery_timeout * PATIENCE;
                inquiry.gives_up_at = inquiry.gives_up_at.max(patient_until);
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

    /// The holder answers queries, and not what goes to its private port. A firewall may admit only
    /// the one, or it may be of the first release, which knows no recall.
    fn handle_repeated_answer(&mut self, id: FlowId) {
        let Some(flow) = self.flows.get_mut(id) else { return };
        let can_leave =
            flow.ends.kind == Kind::Udp && flow.origin.is_some() && flow.route.is_none();
        let Some(inquiry) = flow.inquiry.as_mut().filter(|_| can_leave) else { return };
        // Every second repeat is a query. Late answers to earlier ones prove nothing.
        if inquiry.sends <= 2 * (inquiry.repeated_answers + 1) {
            return;
        }
        inquiry.repeated_answers += 1;
        if inquiry.repeated_answers == ANSWERS_WHEN_DEAF {
            let slowness = self.now - inquiry.began_at;
            inquiry.gives_up_at = inquiry.gives_up_at.min(self.now + LAST_CHANCE + slowness);
        }
        self.send_question(id, true);
        self.tend_inquiry(id);
    }

    fn handle_answer(&mut self, id: FlowId, holder: Holder, heard: Heard) {
        let Some(flow) = self.flows.get(id) else { return };
        self.absences.note_engine(flow.ends.destination);
        let known = self.sessions_by_key.get(&self.session_for(flow, &holder).0).copied();
        if let Some(session) = known.filter(|_| known == flow.session()) {
            // The same engine still serves the flow, so only a path is missing.
            let asked_at = self.end_inquiry(id).map_or(self.now, |inquiry| inquiry.began_at);
            self.ask_later(id);
            self.learn_listeners(session, holder.listeners);
            if heard == Heard::Directly {
                self.handle_sign_of_life(session, asked_at);
            }
            return;
        }
        // A firewall that rejects connections ends each session as the peer's death would.
        let is_rejected = flow.rejections >= REJECTIONS_WHEN_BLOCKED
            && (flow.granted_by, flow.inbox) == (holder.engine, holder.inbox)
            && flow.fallback.is_none()
            && known.is_none();
        if is_rejected && self.recall(id, holder.clone(), REST_WHEN_BLOCKED) {
            return;
        }
        let flow = self.flows.get_mut(id);
        let Some(inquiry) = flow.and_then(|flow| flow.inquiry.as_mut()) else { return };
        if inquiry.holder.replace(holder).is_none() || std::mem::take(&mut inquiry.was_refused) {
            inquiry.gives_up_at = self.now + self.config.discovery_timeout * PATIENCE;
        }
        inquiry.sends_at = self.now;
        inquiry.pause = FIRST_PAUSE;
        (inquiry.sends, inquiry.repeated_answers, inquiry.recall_rest) = (0, 0, None);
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
        (flow.granted_by, flow.pass) = (holder.engine, pass);
        flow.route = Some(Route { session: session_id });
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
        (flow.was_carried, flow.rejections) = (true, 0);
        self.absences.remove(flow.ends.destination);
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
        self.absences.remove(ends.destination);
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
            if reason == Counter::FallbackNoLink {
                self.host.notify(Notice::Unlinked { ends: flow.ends });
            }
            if flow.origin.is_none() {
                self.lose(id, u64::MAX, Counter::LostNoLink);
            }
            return self.schedule(Target::Flow(id), at);
        }
        (flow.was_carried, flow.pacer) = (false, Pacer::new(self.now));
        if flow.fallback.replace(reason) != Some(reason) {
            self.host.notify(Notice::FellBack { ends: flow.ends, reason });
        }
        let doubtful = flow.doubtful;
        self.lose(id, doubtful, Counter::LostPeerDied);
        match self.flows.get(id).is_some_and(|flow| flow.is_replaying()) {
            true => self.replay(id),
            false => self.begin_afresh(id),
        }
    }
}
