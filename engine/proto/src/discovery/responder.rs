//! Discovery, as the destination's host sees it. It keeps nothing but early proofs, briefly.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};

use tracing::debug;

use super::negative_cache::NegativeCache;
use super::router::REST_WHEN_BLOCKED;
use super::token_bucket::TokenBucket;
use super::{send_detour_from, vouches_for};
use crate::context::{Context, SessionId};
use crate::datagram::Kind;
use crate::flow::Flows;
use crate::host::{Host, Located};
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
        let query = Message { nonce, body: Body::Query { asker, is_repeat } }.encode();
        let body = match self.cx.host.locate(asker.addrs, &query) {
            Located::Here(socket) => return self.answer(nonce, asker, is_repeat, Some(&socket)),
            Located::Relayed if is_repeat && self.cx.admits(peer) => Body::Relayed,
            Located::Relayed => return,
            _ if !self.screen(peer) => Body::Denial { cause: Denial::NotAPeer },
            Located::Unrouted => Body::Denial { cause: Denial::Unrouted },
            Located::Nowhere => Body::Denial { cause: Denial::NoSocket },
        };
        self.reply(nonce, asker, body);
    }

    /// Some process on this host says that `bytes` is a query for `socket`.
    pub(crate) fn on_relayed(&mut self, socket: &H::Socket, bytes: &[u8]) {
        let Some(Ok(Message { nonce, body: Body::Query { asker, is_repeat } })) =
            Message::decode(bytes)
        else {
            return self.cx.host.count(Metric::Malformed, 1);
        };
        let is_same = |(_, held): (_, H::Socket)| H::cookie(&held) == H::cookie(socket);
        if self.may_answer(asker.addrs.source.ip())
            && self.cx.host.open(asker.addrs).is_some_and(is_same)
        {
            self.answer(nonce, asker, is_repeat, Some(socket));
        }
    }

    /// `shown` is the resume token that the asker offers if nothing else has proved its source port.
    pub(super) fn on_proof(&mut self, nonce: u64, asker: Asker, flow: u64, shown: Option<u64>) {
        let peer = asker.addrs.source.ip();
        if !self.may_answer(peer) || !self.screen(peer) {
            return;
        }
        let cx = &mut *self.cx;
        let target = (asker.addrs.kind == Kind::Udp).then(|| cx.host.open(asker.addrs)).flatten();
        let token = target.map(|(_, socket)| cx.socket_secret(&socket).resume_token(asker, flow));
        if shown.is_none() || shown == token {
            let ticket = cx.secrets.ticket(asker.endpoint, asker.private_address());
            let flow_token = cx.secrets.flow_token(ticket.name, flow, asker.addrs);
            self.reply(nonce, asker, Body::Grant { flow_token, resume_token: token.unwrap_or(0) });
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
        if !self.may_answer(peer) || !self.screen(peer) {
            return;
        }
        let cx = &mut *self.cx;
        let ticket = cx.secrets.ticket(asker.endpoint, asker.private_address()).name;
        cx.known_peers.note_proof(asker.addrs, (ticket, flow), reply, cx.now);
        let socket = cx.host.open(asker.addrs).filter(|(_, socket)| !H::is_reader_unseen(socket));
        let secret = socket.map(|(_, socket)| cx.socket_secret(&socket));
        let body = match secret.filter(|secret| secret.inbox() == inbox) {
            Some(secret) => Body::Grant {
                flow_token: cx.secrets.flow_token(ticket, flow, asker.addrs),
                resume_token: secret.resume_token(asker, flow),
            },
            None => Body::Denial { cause: Denial::NoSocket },
        };
        self.reply(nonce, asker, body);
    }

    /// The asker takes a flow off the links. `connection` is the last that it was opened on.
    pub(super) fn on_recall(
        &mut self,
        nonce: u64,
        asker: Asker,
        (flow, flow_token): (u64, u64),
        (connection, inbox): (u64, u64),
        flows: &mut Flows<H::Socket>,
    ) {
        let peer = asker.addrs.source.ip();
        if !self.may_answer(peer) {
            return;
        }
        let cx = &mut *self.cx;
        let Ticket { name: ticket, tag } =
            cx.secrets.ticket(asker.endpoint, asker.private_address());
        if ![tag, cx.secrets.flow_token(ticket, flow, asker.addrs)].contains(&flow_token) {
            return;
        }
        // A socket that has taken the port since cannot say what the one before it got.
        let target =
            cx.host.open(asker.addrs).filter(|it| cx.socket_secret(&it.1).inbox() == inbox);
        let Some((route, _)) = target else { return };
        let identities = self.sessions.to(peer).map(|session| session.identity());
        let own: Vec<_> = identities.filter(|it| it.key.issued == ticket).map(|it| it.id).collect();
        let in_sessions = own
            .into_iter()
            .map(|id| self.sessions[id].on_recall(flow, connection, flows, cx))
            .max();
        let delivered = cx.host.hand_to_kernel(&route, flow).max(in_sessions.unwrap_or(0));
        self.negative_cache.note_unlinked(peer, REST_WHEN_BLOCKED, cx.now);
        self.reply(nonce, asker, Body::Recalled { delivered });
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
