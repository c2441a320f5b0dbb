//! Discovery, as the destination's host sees it. It keeps nothing but early proofs, briefly.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};

use tracing::debug;

use super::negative_cache::NegativeCache;
use super::router::REST_WHEN_BLOCKED;
use super::token_bucket::TokenBucket;
use super::{send_detour_from, vouches_for};
use crate::context::{Context, Inquiry, Purpose, Request, SessionId};
use crate::datagram::Kind;
use crate::flow::Flows;
use crate::host::{Host, Inlet, Located};
use crate::metric::Metric;
use crate::reason::Refusal;
use crate::session::Sessions;
use crate::wire::discovery::{Asker, Body, Denial, Foreign, Message, Offer, ReplyGrant};
use crate::wire::greeting::Cause;
use crate::wire::{FlowAddrs, Ticket, VERSION};

pub(crate) struct Responder<'a, H: Host> {
    rate: &'a mut TokenBucket,
    negative_cache: &'a mut NegativeCache,
    sessions: &'a mut Sessions<H>,
    cx: &'a mut Context<H>,
}

impl<'a, H: Host> Responder<'a, H> {
    pub(super) fn new(
        rate: &'a mut TokenBucket,
        negative_cache: &'a mut NegativeCache,
        sessions: &'a mut Sessions<H>,
        cx: &'a mut Context<H>,
    ) -> Self {
        Self { rate, negative_cache, sessions, cx }
    }

    /// Each endpoint applies its own list of peers, so a relay passes on even a stranger's query.
    pub(super) fn on_query(&mut self, nonce: u64, asker: Asker, is_repeat: bool) {
        let peer = asker.addrs.source.ip();
        if !self.may_answer(peer) {
            return;
        }
        if asker.addrs.is_ping() {
            return self.answer(nonce, asker, is_repeat, None);
        }
        self.inquire(nonce, asker, Request::Query { is_repeat });
    }

    /// Some process on this host says that `bytes` is a query for `socket`.
    pub(crate) fn on_relayed(&mut self, socket: &H::Socket, bytes: &[u8]) {
        let Some(Ok(Message { nonce, body: Body::Query { asker, is_repeat } })) =
            Message::decode(bytes)
        else {
            return self.cx.host.count(Metric::Malformed, 1);
        };
        if self.may_answer(asker.addrs.source.ip()) {
            let cookie = H::cookie(socket);
            self.inquire(nonce, asker, Request::RelayedQuery { cookie, is_repeat });
        }
    }

    /// `shown` is as in [`Request::Proof`].
    pub(super) fn on_proof(&mut self, nonce: u64, asker: Asker, flow: u64, shown: Option<u64>) {
        let peer = asker.addrs.source.ip();
        if !self.may_answer(peer) || !self.screen(peer) {
            return;
        }
        match asker.addrs.kind {
            Kind::Udp => self.inquire(nonce, asker, Request::Proof { flow, shown }),
            Kind::Rds if shown.is_none() => self.reply(nonce, asker, self.grant(asker, flow, 0)),
            Kind::Rds => {}
        }
    }

    /// The flow's first datagram may be close behind, or may have come already.
    pub(super) fn on_early_proof(
        &mut self,
        nonce: u64,
        asker: Asker,
        flow: u64,
        inbox: u64,
        reply: ReplyGrant,
    ) {
        let peer = asker.addrs.source.ip();
        if self.may_answer(peer) && self.screen(peer) {
            let ticket = self.ticket(asker).name;
            self.cx.known_peers.note_proof(asker.addrs, (ticket, flow), reply, self.cx.now);
            self.inquire(nonce, asker, Request::EarlyProof { flow, inbox });
        }
    }

    /// The asker takes a flow off the links.
    pub(super) fn on_recall(
        &mut self,
        nonce: u64,
        asker: Asker,
        (flow, flow_token): (u64, u64),
        (connection, inbox): (u64, u64),
    ) {
        let Ticket { name, tag } = self.ticket(asker);
        if self.may_answer(asker.addrs.source.ip())
            && [tag, self.cx.secrets.flow_token(name, flow, asker.addrs)].contains(&flow_token)
        {
            self.inquire(nonce, asker, Request::Recall { flow, connection, inbox });
        }
    }

    fn inquire(&mut self, nonce: u64, asker: Asker, request: Request) {
        let purpose = Purpose::Discovery { nonce, asker, request };
        self.cx.inquiries.push(Inquiry { addrs: asker.addrs, purpose });
    }

    /// Replies to a request, now that the kernel has said whose the socket is.
    pub(crate) fn on_located(
        &mut self,
        (nonce, asker, request): (u64, Asker, Request),
        located: Located<H::InboundRoute, H::Socket>,
        flows: &mut Flows<H::Socket>,
    ) {
        let peer = asker.addrs.source.ip();
        let reply = match (request, located) {
            (Request::Query { is_repeat }, Located::Here(Inlet { socket, .. })) => {
                return self.answer(nonce, asker, is_repeat, Some(&socket));
            }
            (Request::Query { is_repeat }, Located::Relayed) => {
                (is_repeat && self.cx.admits(peer)).then_some(Body::Relayed)
            }
            (Request::Query { .. }, located) => {
                let cause = match located {
                    _ if !self.screen(peer) => Denial::NotAPeer,
                    Located::Unrouted => Denial::Unrouted,
                    _ => Denial::NoSocket,
                };
                Some(Body::Denial { cause })
            }
            (Request::RelayedQuery { cookie, is_repeat }, located) => {
                let inlet = located.here().filter(|it| H::cookie(&it.socket) == cookie);
                let Some(Inlet { socket, .. }) = inlet else { return };
                return self.answer(nonce, asker, is_repeat, Some(&socket));
            }
            (Request::Proof { flow, shown }, located) => {
                let secret = located.here().map(|it| self.cx.socket_secret(&it.socket));
                let token = secret.map(|secret| secret.resume_token(asker, flow));
                (shown.is_none() || shown == token)
                    .then(|| self.grant(asker, flow, token.unwrap_or(0)))
            }
            (Request::EarlyProof { flow, inbox }, located) => {
                let inlet = located.here().filter(|it| !H::is_reader_unseen(&it.socket));
                let secret = inlet.map(|it| self.cx.socket_secret(&it.socket));
                Some(match secret.filter(|secret| secret.inbox() == inbox) {
                    Some(secret) => self.grant(asker, flow, secret.resume_token(asker, flow)),
                    None => Body::Denial { cause: Denial::NoSocket },
                })
            }
            // A socket that has taken the port since cannot say what the one before it got.
            (Request::Recall { flow, connection, inbox }, located) => (located.here())
                .filter(|it| self.cx.socket_secret(&it.socket).inbox() == inbox)
                .map(|it| self.recall(asker, (flow, connection), &it.route, flows)),
        };
        reply.into_iter().for_each(|body| self.reply(nonce, asker, body));
    }

    fn ticket(&self, asker: Asker) -> Ticket {
        self.cx.secrets.ticket(asker.endpoint, asker.private_address())
    }

    fn grant(&self, asker: Asker, flow: u64, resume_token: u64) -> Body {
        let flow_token = self.cx.secrets.flow_token(self.ticket(asker).name, flow, asker.addrs);
        Body::Grant { flow_token, resume_token }
    }

    fn recall(
        &mut self,
        asker: Asker,
        (flow, connection): (u64, u64),
        route: &H::InboundRoute,
        flows: &mut Flows<H::Socket>,
    ) -> Body {
        let (peer, ticket) = (asker.addrs.source.ip(), self.ticket(asker).name);
        let cx = &mut *self.cx;
        let identities = self.sessions.to(peer).map(|session| session.identity());
        let own: Vec<_> = identities.filter(|it| it.key.issued == ticket).map(|it| it.id).collect();
        let in_sessions = own
            .into_iter()
            .map(|id| self.sessions[id].on_recall(flow, connection, flows, cx))
            .max();
        let delivered = cx.host.hand_to_kernel(route, flow).max(in_sessions.unwrap_or(0));
        self.negative_cache.note_unlinked(peer, REST_WHEN_BLOCKED, cx.now);
        Body::Recalled { delivered }
    }

    /// A message of another version has come to the address `to`.
    pub(super) fn on_foreign(&mut self, foreign: Foreign, from: SocketAddr, to: IpAddr) {
        if !self.may_answer(from.ip()) {
            return self.cx.host.count(Metric::Malformed, 1);
        }
        self.cx.report_refusal(from.ip(), Cause::Version { theirs: foreign.version });
        let reply = Message { nonce: foreign.nonce, body: Body::OtherVersion { version: VERSION } };
        self.cx.host.send_private(to, from, &reply.encode());
    }

    fn may_answer(&mut self, peer: IpAddr) -> bool {
        let is_allowed = self.rate.take(self.cx.now, self.cx.config.limits.discovery_rate);
        if !is_allowed {
            self.cx.report_limit(peer, Refusal::DiscoveryRate);
        }
        is_allowed
    }

    /// Whether `peer` may have a session. A stranger is reported.
    fn screen(&mut self, peer: IpAddr) -> bool {
        let is_admitted = self.cx.admits(peer);
        if !is_admitted {
            self.cx.report_refusal(peer, Cause::NotAPeer);
        }
        is_admitted
    }

    fn answer(&mut self, nonce: u64, asker: Asker, is_repeat: bool, socket: Option<&H::Socket>) {
        let FlowAddrs { kind, source, destination } = asker.addrs;
        if !self.screen(source.ip()) {
            return self.reply(nonce, asker, Body::Denial { cause: Denial::NotAPeer });
        }
        let udp_socket = socket.filter(|_| kind == Kind::Udp);
        if udp_socket.is_some_and(H::is_reader_unseen) {
            return self.reply(nonce, asker, Body::Denial { cause: Denial::ReaderUnseen });
        }
        // The asker may have used the kernel. If it took a link and then had to leave it, the socket
        // could not order three unread runs of the flow.
        if is_repeat && udp_socket.is_some_and(H::has_kernel_backlog) {
            return self.reply(nonce, asker, Body::Relayed);
        }
        debug!(from = %source, to = %destination, "answering");
        let cx = &mut *self.cx;
        let offer = Offer {
            endpoint: cx.endpoint_id,
            port: cx.config.private_port,
            inbox: socket.map(|it| cx.socket_secret(it).inbox()).unwrap_or(cx.endpoint_id),
            ticket: cx.secrets.ticket(asker.endpoint, asker.private_address()),
            listeners: cx.network.listeners_for(source.ip()),
        };
        let body = Body::Answer { offer };
        let Some(socket) = udp_socket else { return self.reply(nonce, asker, body) };
        let message = Message { nonce, body };
        let sent = if asker.is_detoured {
            let Some(id) = self.session_with(asker) else { return };
            send_detour_from(socket, destination, &self.sessions[id], &message, self.cx)
        } else {
            let back =
                FlowAddrs { kind, source: destination, destination: asker.private_address() };
            cx.host.count(Metric::DiscoveryMessages, 1);
            cx.host.send_from(socket, &back.plain_envelope(), &message.encode())
        };
        if sent.is_err_and(|error| error.kind() == ErrorKind::BrokenPipe) {
            // A socket that is shut for writing can never answer.
            self.reply(nonce, asker, Body::Denial { cause: Denial::Unrouted });
        } else if asker.is_detoured {
            // A path filter may drop the answer, and the asker must not take this host for absent.
            self.reply(nonce, asker, Body::Relayed);
        }
    }

    fn reply(&mut self, nonce: u64, asker: Asker, body: Body) {
        let message = Message { nonce, body };
        if !asker.is_detoured {
            let from = asker.addrs.destination.ip();
            self.cx.host.count(Metric::DiscoveryMessages, 1);
            self.cx.host.send_private(from, asker.private_address(), &message.encode());
        } else if let Some(id) = self.session_with(asker) {
            self.sessions[id].send_detour(message, self.cx);
        }
    }

    fn session_with(&self, asker: Asker) -> Option<SessionId> {
        let mut sessions = self.sessions.to(asker.addrs.source.ip());
        sessions.find(|session| vouches_for(session, asker)).map(|session| session.identity().id)
    }
}
