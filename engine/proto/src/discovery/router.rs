//! Moves one flow between its states: asking, attached to a session, or sent through the kernel.

use std::net::SocketAddr;
use std::time::Duration;

use tracing::debug;
use tracing::span::EnteredSpan;

use super::negative_cache::NegativeCache;
use super::{Askers, question};
use crate::context::{Context, Holder, SessionEvent, SessionId, Verdict};
use crate::datagram::Kind;
use crate::flow::{self, Fate, Flow, Grant, Heard, Lookup, MAX_REST};
use crate::host::{Host, Notice};
use crate::reason::{Fallback, Loss, Refusal};
use crate::session::{Peer, SessionKey, Sessions};
use crate::wire::Ticket;
use crate::wire::discovery::{Body, Denial, Offer, ReplyGrant};
use crate::wire::greeting::Cause;

/// Routes that a UDP flow may lose in a row before it falls back.
const MAX_SETBACKS: u32 = 6;
/// Rejections in a row by an endpoint that goes on answering, after which its links count as blocked.
const REJECTIONS_WHEN_BLOCKED: u32 = 3;
/// A recall that had to be sent more often than this may have met an outage.
const PROMPT_SENDS: u32 = 2;
/// How long flows keep to the kernel before they try the links again.
pub(super) const REST_WHEN_BLOCKED: Duration = Duration::from_millis(500);
/// Longer where connections open and then carry nothing, since each try holds datagrams up.
pub(crate) const REST_WHEN_FRUITLESS: Duration = Duration::from_secs(30);
/// A run of unrelated faults looks the same, so the flow that met it has one early second try.
const FIRST_REST_WHEN_FRUITLESS: Duration = Duration::from_secs(3);

pub(crate) struct Router<'a, H: Host> {
    flow: &'a mut Flow<H::Socket>,
    askers: &'a mut Askers,
    negative_cache: &'a mut NegativeCache,
    sessions: &'a mut Sessions<H>,
    cx: &'a mut Context<H>,
    _span: EnteredSpan,
}

impl<'a, H: Host> Router<'a, H> {
    pub(super) fn new(
        flow: &'a mut Flow<H::Socket>,
        askers: &'a mut Askers,
        negative_cache: &'a mut NegativeCache,
        sessions: &'a mut Sessions<H>,
        cx: &'a mut Context<H>,
    ) -> Self {
        Self { _span: flow.span(), flow, askers, negative_cache, sessions, cx }
    }

    /// A new flow starts in the kernel if no link has lately reached its destination.
    pub(crate) fn on_created(&mut self) {
        if let Some(entry) = self.negative_cache.find(self.flow.addrs(), self.cx.now) {
            self.flow.state_mut().use_kernel(entry.reason);
            self.flow.backoff_mut().set_ask_at(entry.ask_at);
        }
    }

    /// Does what is due of a replay or a lookup.
    pub(crate) fn on_timer(&mut self) {
        flow::replay(self.flow, self.cx);
        self.advance_lookup();
    }

    /// Begins a lookup if the flow has no session, or one whose peer may have gone.
    pub(crate) fn seek_route(&mut self) {
        let (state, now) = (self.flow.state(), self.cx.now);
        let is_occupied = state.is_replaying() || state.lookup().is_some();
        if state.fallback().is_some() && !state.is_replaying() {
            self.flow.note_use(now);
        }
        if is_occupied {
            return;
        }
        if let Some(id) = self.flow.session() {
            self.sessions[id].connect(self.cx);
            if !self.sessions[id].is_in_doubt(now) {
                return;
            }
        }
        let (ask_at, destination) =
            (self.flow.backoff_mut().ask_at(), self.flow.addrs().destination);
        if now < ask_at {
            self.flow.wake_at(ask_at, self.cx);
        } else if self.cx.admits(destination.ip()) && self.start_early().is_none() {
            debug!("asking");
            self.negative_cache.postpone(destination, now + MAX_REST);
            let lookup = self.new_lookup();
            self.begin_lookup(lookup);
        }
    }

    pub(crate) fn on_session_event(&mut self, event: SessionEvent) {
        let is_waiting = !self.flow.queue().is_empty();
        match event {
            SessionEvent::Up => self.carry(),
            SessionEvent::RoundFailed { is_first_connection: true, was_slow }
                if !self.flow.was_carried() =>
            {
                if was_slow {
                    let host = self.flow.addrs().destination.ip();
                    self.negative_cache.note_unlinked(host, Duration::ZERO, self.cx.now);
                }
                self.fall_back(Fallback::NoLink);
            }
            _ if !is_waiting => {}
            // Another endpoint may serve the socket now.
            SessionEvent::RoundFailed { .. } | SessionEvent::ListenerLost => self.seek_route(),
            SessionEvent::Slow if self.flow.addrs().kind == Kind::Udp => {
                self.flow.backoff_mut().set_ask_at(self.cx.now);
                self.seek_route();
            }
            SessionEvent::Slow => {}
            SessionEvent::Unusable(verdict) => self.recall_from_session(verdict),
        }
    }

    /// Takes the flow off its session.
    pub(crate) fn detach(&mut self, fate: Fate) {
        if let Some(id) = self.flow.session() {
            self.sessions[id].detach(self.flow, fate, self.cx);
        }
    }

    /// Leaves the flow with no session and no lookup.
    pub(crate) fn disconnect(&mut self) {
        self.end_lookup();
        self.detach(Fate::Unknown);
    }

    /// The flow has lost its session, and the destination's host is within reach.
    pub(crate) fn reroute(&mut self) {
        let now = self.cx.now;
        self.flow.backoff_mut().set_ask_at(now);
        if self.flow.queue().is_empty() && self.flow.was_carried() {
            return;
        }
        match self.flow.backoff_mut().setbacks() {
            0 => {
                self.flow.backoff_mut().note_setback(now);
                self.flow.backoff_mut().set_ask_at(now);
            }
            1..MAX_SETBACKS => self.ask_later(),
            _ => return self.fall_back(Fallback::NoLink),
        }
        self.seek_route();
    }

    /// No link can carry the flow for now. UDP goes through the kernel, in order; RDS waits.
    pub(crate) fn fall_back(&mut self, reason: Fallback) {
        debug!(?reason, "no link");
        self.disconnect();
        if reason == Fallback::NoLink && self.flow.is_in_doubt() && self.can_use_kernel() {
            return self.recall(Verdict::Blocked);
        }
        self.ask_later();
        let (flow, cx) = (&mut *self.flow, &mut *self.cx);
        let addrs = flow.addrs();
        if addrs.kind == Kind::Rds {
            if reason == Fallback::NoLink {
                cx.host.notify(Notice::Unlinked { addrs });
            }
            if flow.origin().is_none() {
                flow.lose(u64::MAX, Loss::NoLink, cx);
            }
            let at = flow.backoff_mut().hurry(cx.now);
            return flow.wake_at(at, cx);
        }
        if flow.state().fallback() != Some(reason) {
            cx.host.notify(Notice::FellBack { addrs, reason });
        }
        flow.set_carried(false);
        flow.lose_maybe_delivered(Loss::PeerDied, cx);
        flow.state_mut().begin_replay(reason, cx.now);
        flow::replay(flow, cx);
    }

    fn ask_later(&mut self) {
        let at = self.flow.backoff_mut().note_setback(self.cx.now);
        if !self.flow.queue().is_empty() {
            self.flow.wake_at(at, self.cx);
        }
    }

    /// The flow's session is ready for it.
    fn carry(&mut self) {
        let Some(id) = self.flow.session() else { return };
        debug!("on a link");
        if !self.flow.grant().is_pending {
            self.end_lookup();
        }
        self.flow.state_mut().return_to_link();
        self.flow.set_carried(true);
        self.flow.backoff_mut().note_connection();
        self.negative_cache.remove(self.flow.addrs().destination);
        self.sessions[id].schedule(self.flow, self.cx);
    }

    // Early flows, which start on a known peer's session with no round trip.

    /// `None` if the flow must ask.
    fn start_early(&mut self) -> Option<()> {
        let flow = &*self.flow;
        let is_untroubled = flow.state().fallback().is_none()
            && flow.backoff().setbacks() == 0
            && !flow.is_in_doubt();
        // A wrong guess must leave the kernel to fall back on.
        (is_untroubled && flow.session().is_none() && self.can_use_kernel()).then_some(())?;
        self.start_as_reply().or_else(|| self.start_beside_proof())?;
        debug!("starting early");
        self.cx.early_flows += 1;
        self.carry();
        Some(())
    }

    fn start_as_reply(&mut self) -> Option<()> {
        let addrs = self.flow.addrs();
        let (own, peer) = (addrs.source.ip(), addrs.destination.ip());
        let (ticket, reply) = self.cx.known_peers.take_reply_grant(addrs, self.cx.now)?;
        let session = self.sessions.to(peer).find(|session| {
            let key = session.identity().key;
            key.issued == ticket && !key.is_loopback_callee && session.joins(own, peer)
        });
        let session = session.filter(|it| it.is_up() && !it.sends_flow_named(reply.flow))?;
        let (id, Peer { endpoint, port, .. }) = (session.identity().id, session.identity().peer);
        let ReplyGrant { flow, inbox, flow_token, resume_token } = reply;
        self.flow.rename(flow);
        self.attach(
            id,
            Grant { endpoint, port, inbox, flow_token, resume_token, is_pending: false },
        );
        Some(())
    }

    fn start_beside_proof(&mut self) -> Option<()> {
        let is_new = self.flow.last_opening().is_none()
            && self.flow.origin().is_some_and(|socket| !H::is_reader_unseen(socket));
        let holder = self.cx.known_peers.holder(self.flow.addrs(), self.cx.now);
        let Holder { session: id, inbox } = holder.filter(|_| is_new)?;
        let session = self.sessions.get_mut(id).filter(|session| session.takes_early_flows())?;
        let Peer { endpoint, port, ticket, .. } = session.identity().peer;
        let flow_token = ticket.tag;
        self.attach(
            id,
            Grant { endpoint, port, inbox, flow_token, resume_token: 0, is_pending: true },
        );
        let offer = Offer { endpoint, port, inbox, ticket, listeners: Vec::new() };
        let lookup = self.new_lookup().into_early(offer);
        self.begin_lookup(lookup);
        Some(())
    }

    fn attach(&mut self, id: SessionId, grant: Grant) {
        let source = self.flow.addrs().source.ip();
        self.flow.set_grant(grant, self.cx);
        self.sessions[id].attach(self.flow, source, self.cx.now);
    }

    /// The peer has sent the flow back. One that started early asks as any other would have.
    pub(crate) fn on_moved(&mut self) {
        self.detach(Fate::NotDelivered);
        if self.flow.grant().is_pending {
            self.abandon_early_start();
        }
        self.reroute();
    }

    /// The first datagram has outrun its proof. The flow waits for the grant.
    pub(crate) fn on_unproved(&mut self) {
        self.detach(Fate::NotDelivered);
        self.flow.set_carried(false);
        self.seek_route();
    }

    fn abandon_early_start(&mut self) {
        self.end_lookup();
        self.flow.set_carried(false);
        self.cx.known_peers.forget_holder(self.flow.addrs(), self.cx.now);
    }

    // Lookups.

    fn new_lookup(&mut self) -> Lookup {
        let addrs = self.flow.addrs();
        let (own, peer) = (addrs.source.ip(), addrs.destination.ip());
        // A session that is just now leaving a dead rail will soon offer a detour.
        let has_session = self.sessions.to(peer).any(|it| it.joins(own, peer));
        // Giving up would cost a flow what it has in doubt.
        let is_patient = has_session || self.flow.was_carried() || self.flow.is_in_doubt();
        let (nonce, timeout) = (self.cx.secrets.random(), self.cx.config.discovery_timeout);
        Lookup::new(nonce, self.flow.queue().last(), timeout, is_patient, self.cx.now)
    }

    fn begin_lookup(&mut self, lookup: Lookup) {
        self.askers.insert(lookup.nonce(), self.flow.id());
        self.flow.state_mut().begin_lookup(lookup);
        self.advance_lookup();
    }

    fn end_lookup(&mut self) -> Option<Box<Lookup>> {
        self.flow.state_mut().end_lookup().inspect(|lookup| _ = self.askers.remove(&lookup.nonce()))
    }

    fn advance_lookup(&mut self) {
        let (flow, now) = (&mut *self.flow, self.cx.now);
        let is_orphan = flow.addrs().kind == Kind::Udp && flow.origin().is_none();
        let (granted_inbox, was_carried) = (flow.grant().inbox, flow.was_carried());
        let Some(lookup) = flow.state_mut().lookup_mut() else { return };
        let is_due = lookup.is_send_due(now);
        // Without its own socket a flow can prove nothing to one that never granted it.
        let is_hopeless = is_orphan && lookup.offer().is_some_and(|it| it.inbox != granted_inbox);
        if lookup.times_out(now) || is_due && is_hopeless {
            return self.give_up();
        }
        if is_due {
            let is_for_holder = lookup.is_holders_turn();
            question::send(flow, is_for_holder, self.sessions, self.cx);
        }
        let Some(lookup) = flow.state_mut().lookup_mut() else { return };
        if is_due {
            lookup.note_sent(was_carried, now);
        }
        let at = lookup.deadline();
        flow.wake_at(at, self.cx);
    }

    fn give_up(&mut self) {
        let Some(lookup) = self.end_lookup() else { return };
        if lookup.is_holder_deaf() {
            return self.leave_links(lookup.recall().unwrap_or(Verdict::Blocked));
        }
        let (addrs, has_origin) = (self.flow.addrs(), self.flow.origin().is_some());
        let was_refused = lookup.was_refused();
        // Silence while the session is down is only the same outage.
        let is_outage = self.flow.session().is_some() && !(was_refused && self.believes_bad_news());
        // The kernel would send the datagrams down the route that has just proved dead.
        let is_route_dead = lookup.heard() == Heard::OnlyByDetour && !was_refused && has_origin;
        if is_outage || is_route_dead {
            return self.ask_later();
        }
        if addrs.kind == Kind::Udp && has_origin {
            let port = (lookup.heard() != Heard::Never).then_some(addrs.destination.port());
            self.negative_cache.note_absent(addrs.destination.ip(), port, was_refused, self.cx.now);
        }
        self.fall_back(Fallback::NoEngine);
    }

    /// Not while the flow has a session that may yet come back.
    fn believes_bad_news(&self) -> bool {
        self.flow.session().is_none_or(|id| self.sessions[id].has_lost_listener())
    }

    // Replies.

    pub(super) fn on_unreachable(&mut self) {
        // The socket of a flow that was carried may be between two serving processes.
        let has_grace = self.flow.was_carried();
        if let Some(lookup) = self.flow.state_mut().lookup_mut() {
            lookup.note_refusal(has_grace, self.cx.now);
            self.advance_lookup();
        }
    }

    pub(super) fn on_reply(&mut self, from: SocketAddr, heard: Heard, reply: Body) {
        let (addrs, session) = (self.flow.addrs(), self.flow.session());
        let lookup = self.flow.state_mut().lookup_mut();
        let Some(lookup) = lookup.filter(|_| from.ip() == addrs.destination.ip()) else { return };
        lookup.note_reply(heard);
        let holder = lookup.offer().map(|offer| (offer.endpoint, offer.port));
        let is_early = lookup.is_early();
        match (reply, holder) {
            // What has been sent early will be acknowledged or bounced, and is in doubt until then.
            (Body::Answer { .. } | Body::Denial { .. }, _)
                if is_early && session.is_some_and(|id| self.sessions[id].is_up()) => {}
            // It says only that the remembered holder is wrong.
            (Body::Denial { .. }, _) if is_early && session.is_none() => {
                self.abandon_early_start();
                self.seek_route();
            }
            // Anyone may relay a query, but only the socket's holder can send from its port.
            (Body::Answer { offer }, _)
                if addrs.kind == Kind::Rds || from.port() == addrs.destination.port() =>
            {
                if is_early || holder.is_none_or(|(endpoint, _)| endpoint != offer.endpoint) {
                    self.on_answer(offer, heard);
                } else if heard == Heard::Directly {
                    self.on_repeated_answer();
                }
            }
            (Body::Relayed, None) => lookup.note_relayed(),
            (Body::Grant { flow_token, resume_token }, Some((_, port))) if from.port() == port => {
                self.on_grant(flow_token, resume_token);
            }
            (Body::Recalled { delivered }, Some((endpoint, port))) if from.port() == port => {
                if let Some(cause) = lookup.recall() {
                    let was_prompt = lookup.sends() <= PROMPT_SENDS;
                    self.flow.settle_recall(endpoint, delivered, self.cx);
                    self.on_recalled(cause, was_prompt);
                }
            }
            (Body::Denial { cause: Denial::NotAPeer }, None) => {
                self.on_refusal(from, Cause::NotAPeer)
            }
            (Body::Denial { cause }, _) => self.on_denial(cause),
            (Body::OtherVersion { version }, None) => {
                self.on_refusal(from, Cause::Version { theirs: version });
            }
            _ => {}
        }
    }

    fn session_for(&self, offer: &Offer) -> (SessionKey, Peer) {
        let Offer { endpoint, port, ticket, .. } = *offer;
        let address = self.flow.addrs().destination.ip();
        let issued = self.cx.secrets.ticket(endpoint, SocketAddr::new(address, port)).name;
        let key = SessionKey { issued, received: ticket.name, is_loopback_callee: false };
        (key, Peer { endpoint, address, port, ticket })
    }

    fn on_answer(&mut self, offer: Offer, heard: Heard) {
        debug!(private_port = offer.port, "answered");
        self.negative_cache.note_answer(self.flow.addrs().destination);
        let known = self.sessions.find(self.session_for(&offer).0);
        if let Some(id) = known.filter(|_| known == self.flow.session()) {
            // The same endpoint still serves the flow, so only a path is missing.
            let asked_at = self.end_lookup().map_or(self.cx.now, |lookup| lookup.began_at());
            self.ask_later();
            self.sessions[id].set_listeners(offer.listeners, self.cx);
            if heard == Heard::Directly {
                self.sessions[id].on_sign_of_life(asked_at, self.cx);
            }
            return;
        }
        // A firewall that rejects connections ends each session as the peer's death would.
        let grant = self.flow.grant();
        let is_rejected = self.flow.backoff().rejections() >= REJECTIONS_WHEN_BLOCKED
            && (grant.endpoint, grant.inbox) == (offer.endpoint, offer.inbox)
            && self.flow.state().fallback().is_none()
            && known.is_none();
        if is_rejected && self.can_use_kernel() {
            self.recall(Verdict::Blocked);
        } else if let Some(lookup) = self.flow.state_mut().lookup_mut() {
            lookup.note_answer(offer, self.cx.now);
            self.advance_lookup();
        }
    }

    /// The holder answers queries, and not what goes to its private port. A firewall may admit only
    /// the one, or it may be of the first release, which knows no recall.
    fn on_repeated_answer(&mut self) {
        let flow = &mut *self.flow;
        let can_leave =
            flow.addrs().kind == Kind::Udp && flow.origin().is_some() && flow.session().is_none();
        let lookup = flow.state_mut().lookup_mut().filter(|_| can_leave);
        if lookup.is_some_and(|lookup| lookup.note_repeated_answer(self.cx.now)) {
            question::send(flow, true, self.sessions, self.cx);
            self.advance_lookup();
        }
    }

    fn on_grant(&mut self, flow_token: u64, resume_token: u64) {
        let Some(lookup) = self.end_lookup() else { return };
        let (is_early, Some(offer)) = (lookup.is_early(), lookup.into_offer()) else { return };
        debug!("granted");
        let Offer { endpoint, port, inbox, .. } = offer;
        let grant = Grant { endpoint, port, inbox, flow_token, resume_token, is_pending: false };
        if is_early && self.flow.session().is_some() {
            return self.flow.set_grant(grant, self.cx);
        }
        self.detach(Fate::Unknown);
        let (key, peer) = self.session_for(&offer);
        if is_early && self.sessions.find(key).is_none() {
            self.abandon_early_start();
            return self.seek_route();
        }
        let source = self.flow.addrs().source.ip();
        let Some(session) = self.sessions.find_or_insert(key, source, peer, self.cx) else {
            self.cx.report_limit(peer.address, Refusal::SessionLimit);
            return self.fall_back(Fallback::Resources);
        };
        if !is_early && self.flow.addrs().kind == Kind::Udp {
            let holder = Holder { session: session.identity().id, inbox };
            self.cx.known_peers.note_holder(self.flow.addrs(), holder, self.cx.now);
        }
        self.flow.set_grant(grant, self.cx);
        session.attach(self.flow, source, self.cx.now);
        if session.is_up() {
            self.carry();
        } else {
            if !is_early {
                session.set_listeners(offer.listeners, self.cx);
            }
            session.connect(self.cx);
        }
    }

    fn on_refusal(&mut self, from: SocketAddr, cause: Cause) {
        self.cx.report_refusal_by(from.ip(), cause);
        self.on_denial(Denial::NotAPeer);
    }

    fn on_denial(&mut self, denial: Denial) {
        let Some(lookup) = self.believes_bad_news().then(|| self.end_lookup()).flatten() else {
            return;
        };
        self.negative_cache.remove(self.flow.addrs().destination);
        match (denial, self.flow.addrs().kind) {
            (Denial::NoSocket, Kind::Rds) => {
                self.detach(Fate::Unknown);
                self.flow.lose_maybe_delivered(Loss::PeerDied, self.cx);
                self.flow.lose(lookup.covers(), Loss::NoSocket, self.cx);
                self.flow.wake_at(self.cx.now, self.cx);
            }
            (Denial::NoSocket, Kind::Udp) => self.fall_back(Fallback::NoSocket),
            (Denial::ReaderUnseen, _) => self.fall_back(Fallback::ReaderUnseen),
            (Denial::Unrouted, _) => self.fall_back(Fallback::NoEngine),
            (Denial::NotAPeer, _) => self.fall_back(Fallback::Refused),
        }
    }

    // Recalls. What was sent and not acknowledged on links that no longer work may or may not have
    // arrived. The receiver knows, and can be asked over the plain UDP that still does.

    fn can_use_kernel(&self) -> bool {
        self.flow.addrs().kind == Kind::Udp
            && self.flow.origin().is_some()
            && self.cx.config.fallback
    }

    fn recall_from_session(&mut self, cause: Verdict) {
        if self.flow.session().is_some() && self.can_use_kernel() {
            self.recall(cause);
        }
    }

    /// Asks the endpoint that last granted the flow.
    fn recall(&mut self, cause: Verdict) {
        let Grant { endpoint, port, inbox, .. } = self.flow.grant();
        let offer =
            Offer { endpoint, port, inbox, ticket: Ticket::default(), listeners: Vec::new() };
        debug!("recalling");
        let has_left = self.flow.last_opening().is_some();
        self.disconnect();
        let lookup = self.new_lookup().into_recall(offer, cause);
        self.begin_lookup(lookup);
        if !has_left {
            // There is nothing to learn. The one message spares the peer's replies the same wait.
            self.leave_links(cause);
        }
    }

    /// A flapping cable ends young connections too. If UDP was no better, the links get one more try.
    fn on_recalled(&mut self, cause: Verdict, was_prompt: bool) {
        if was_prompt || cause != (Verdict::Fruitless { is_repeat: false }) {
            return self.leave_links(cause);
        }
        self.end_lookup();
        self.flow.backoff_mut().set_ask_at(self.cx.now);
        self.seek_route();
    }

    /// Sends the flow through the kernel for a while, as new flows to its host will be.
    fn leave_links(&mut self, cause: Verdict) {
        let now = self.cx.now;
        let [hosts_rest, own_rest] = match cause {
            Verdict::Blocked => [REST_WHEN_BLOCKED; 2],
            _ if self.flow.backoff_mut().note_fruitless() => [REST_WHEN_FRUITLESS; 2],
            _ => [REST_WHEN_FRUITLESS, FIRST_REST_WHEN_FRUITLESS],
        };
        self.flow.lose_maybe_delivered(Loss::NoLink, self.cx);
        self.negative_cache.note_unlinked(self.flow.addrs().destination.ip(), hosts_rest, now);
        self.fall_back(Fallback::NoLink);
        let backoff = self.flow.backoff_mut();
        backoff.set_ask_at(backoff.ask_at().max(now + own_rest));
    }
}
