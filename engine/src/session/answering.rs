//! Discovery, as the destination's host sees it. It keeps no state for any asker.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use super::engine::Engine;
use super::flow::Heard;
use super::host::{Host, Located, Notice};
use super::wire::discovery::{Asker, Body, Denial, Discovery, Holder, QUERY_BYTES};
use super::wire::greeting::Cause;
use super::wire::{Ends, VERSION};
use crate::envelope::Kind;
use crate::stats::Counter;

/// A token bucket that holds one second's worth.
pub struct Allowance {
    full_at: Instant,
}

impl Allowance {
    pub fn new(now: Instant) -> Self {
        Self { full_at: now }
    }

    fn take(&mut self, now: Instant, per_second: u32) -> bool {
        const SECOND: Duration = Duration::from_secs(1);
        let full_at = self.full_at.max(now) + SECOND / per_second;
        let is_allowed = full_at - now <= SECOND;
        if is_allowed {
            self.full_at = full_at;
        }
        is_allowed
    }
}

impl<H: Host> Engine<H> {
    /// A datagram has come to the discovery port or the private port, at the address `to`.
    pub fn handle_discovery(&mut self, from: SocketAddr, to: IpAddr, bytes: &[u8]) {
        match Discovery::decode(bytes) {
            Some(Ok(Discovery { nonce, body: Body::Query { asker, is_repeat } })) => {
                let is_direct = !asker.is_detoured && to == asker.ends.destination.ip();
                if from == asker.endpoint() && is_direct {
                    self.handle_query(nonce, asker, is_repeat);
                }
            }
            Some(Ok(Discovery { nonce, body: Body::Proof { asker, flow, voucher } })) => {
                // The kernel has checked both addresses, so a pass opens no door that UDP lacks.
                let sender = match asker.ends.kind {
                    Kind::Udp => asker.ends.source,
                    Kind::Rds => asker.endpoint(),
                };
                // A detour's grant goes only on a session that has reached the destination address.
                let has_arrived = asker.is_detoured || to == asker.ends.destination.ip();
                if has_arrived && (from == sender || from == asker.endpoint()) {
                    self.handle_proof(nonce, asker, flow, (from != sender).then_some(voucher));
                }
            }
            Some(Ok(Discovery { nonce, body: Body::Recall { asker, flow, pass, connection } })) => {
                if from == asker.endpoint()
                    && !asker.is_detoured
                    && self.may_answer(from.ip())
                    && let Some(body) = self.handle_recall(asker, flow, pass, connection)
                {
                    self.reply(nonce, asker, body);
                }
            }
            Some(Ok(reply)) => {
                if self.inquirer(reply.nonce).is_some_and(|ends| to == ends.source.ip()) {
                    self.handle_reply(from, Heard::Directly, reply);
                } else if matches!(reply.body, Body::Answer { .. }) {
                    self.handle_reply(from, Heard::OnlyByDetour, reply);
                }
            }
            Some(Err(foreign)) if bytes.len() >= QUERY_BYTES && self.may_answer(from.ip()) => {
                self.report_refusal(from.ip(), Cause::Version { theirs: foreign.version });
                let body = Body::OtherVersion { version: VERSION };
                self.host.send_private(
                    to,
                    from,
                    &Discovery { nonce: foreign.nonce, body }.encode(),
                );
            }
            Some(Err(_)) | None => self.host.count(Counter::RxErrors, 1),
        }
    }

    /// Some process on this host says that `bytes` is a query for `socket`.
    pub fn handle_relayed(&mut self, socket: &H::Socket, bytes: &[u8]) {
        let Some(Ok(Discovery { nonce, body: Body::Query { asker, .. } })) =
            Discovery::decode(bytes)
        else {
            return self.host.count(Counter::RxErrors, 1);
        };
        if self.may_answer(asker.ends.source.ip())
            && self
                .host
                .open(asker.ends)
                .is_some_and(|(_, held)| H::cookie(&held) == H::cookie(socket))
        {
            self.answer(nonce, asker, Some(socket));
        }
    }

    fn may_answer(&mut self, peer: IpAddr) -> bool {
        let is_allowed = self.allowance.take(self.now, self.config.limits.discovery_rate);
        if !is_allowed {
            self.report_limit(peer, Counter::RefusedDiscoveryRate);
        }
        is_allowed
    }

    /// Each engine applies its own list of peers, so a relay passes on even a stranger's query.
    pub(super) fn handle_query(&mut self, nonce: u64, asker: Asker, is_repeat: bool) {
        let peer = asker.ends.source.ip();
        if !self.may_answer(peer) {
            return;
        }
        if asker.ends.is_ping() {
            return self.answer(nonce, asker, None);
        }
        let query = Discovery { nonce, body: Body::Query { asker, is_repeat } }.encode();
        let body = match self.host.locate(asker.ends, &query) {
            Located::Here(socket) => return self.answer(nonce, asker, Some(&socket)),
            Located::Relayed if is_repeat && self.config.admits(&self.locality, peer) => {
                Body::Relayed
            }
            Located::Relayed => return,
            _ if !self.screen(peer) => Body::Denial { cause: Denial::NotAPeer },
            Located::Unrouted => Body::Denial { cause: Denial::Unrouted },
            Located::Nowhere => Body::Denial { cause: Denial::NoSocket },
        };
        self.reply(nonce, asker, body);
    }

    /// Whether `peer` may have a session. A stranger is reported.
    fn screen(&mut self, peer: IpAddr) -> bool {
        let is_admitted = self.config.admits(&self.locality, peer);
        if !is_admitted {
            self.report_refusal(peer, Cause::NotAPeer);
        }
        is_admitted
    }

    fn answer(&mut self, nonce: u64, asker: Asker, socket: Option<&H::Socket>) {
        let Ends { kind, source, destination } = asker.ends;
        if !self.screen(source.ip()) {
            return self.reply(nonce, asker, Body::Denial { cause: Denial::NotAPeer });
        }
        let udp_socket = socket.filter(|_| kind == Kind::Udp);
        if udp_socket.is_some_and(H::is_unheard) {
            return self.reply(nonce, asker, Body::Denial { cause: Denial::Unheard });
        }
        let holder = Holder {
            engine: self.incarnation,
            port: self.config.private_port,
            inbox: socket.map_or(self.incarnation, |it| self.secrets.of_socket::<H>(it).inbox()),
            ticket: self.secrets.ticket(asker.engine, asker.endpoint()),
            listeners: self.locality.listeners_for(source.ip()),
        };
        let body = Body::Answer { holder };
        let Some(socket) = udp_socket else { return self.reply(nonce, asker, body) };
        let message = Discovery { nonce, body };
        let sent = if asker.is_detoured {
            let Some(session) = self.session_with(asker) else { return };
            self.send_detour_from(socket, destination, session, &message)
        } else {
            let back = Ends { kind, source: destination, destination: asker.endpoint() };
            self.host.count(Counter::DiscoverySent, 1);
            self.host.send_from(socket, &back.plain_envelope(), &message.encode())
        };
        if sent.is_err_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe) {
            // A socket that is shut for writing can never answer.
            self.reply(nonce, asker, Body::Denial { cause: Denial::Unrouted });
        } else if asker.is_detoured {
            // A path filter may drop the answer, and the asker must not take this host for absent.
            self.reply(nonce, asker, Body::Relayed);
        }
    }

    /// `shown` is what the asker offers if nothing else has proved its source port.
    pub(super) fn handle_proof(&mut self, nonce: u64, asker: Asker, flow: u64, shown: Option<u64>) {
        let peer = asker.ends.source.ip();
        if !self.may_answer(peer) || !self.screen(peer) {
            return;
        }
        let target = (asker.ends.kind == Kind::Udp).then(|| self.host.open(asker.ends)).flatten();
        let voucher =
            target.map(|(_, socket)| self.secrets.of_socket::<H>(&socket).voucher(asker, flow));
        if shown.is_none() || shown == voucher {
            let ticket = self.secrets.ticket(asker.engine, asker.endpoint());
            let pass = self.secrets.pass(ticket.name, flow, asker.ends);
            self.reply(nonce, asker, Body::Grant { pass, voucher: voucher.unwrap_or(0) });
        }
    }

    fn reply(&mut self, nonce: u64, asker: Asker, body: Body) {
        if asker.is_detoured {
            let Some(session) = self.session_with(asker) else { return };
            return self.send_detour(session, Discovery { nonce, body });
        }
        let message = Discovery { nonce, body }.encode();
        self.host.count(Counter::DiscoverySent, 1);
        self.host.send_private(asker.ends.destination.ip(), asker.endpoint(), &message);
    }

    pub(super) fn report_limit(&mut self, peer: IpAddr, limit: Counter) {
        self.host.count(limit, 1);
        self.host.notify(Notice::Limited { peer, limit });
    }

    pub(super) fn report_refusal_by(&mut self, peer: IpAddr, cause: Cause) {
        if !matches!(cause, Cause::Crossed | Cause::Restarted) {
            self.host.count(Counter::RefusedByPeer, 1);
            self.host.notify(Notice::RefusedByPeer { peer, cause });
        }
    }

    pub(super) fn report_refusal(&mut self, peer: IpAddr, cause: Cause) {
        let counter = match cause {
            Cause::Version { .. } => Counter::RefusedVersion,
            Cause::Malformed => Counter::RxErrors,
            Cause::NotAPeer => Counter::RefusedNotAPeer,
            Cause::SessionLimit => Counter::RefusedSessionLimit,
            Cause::HandshakeLimit => Counter::RefusedHandshakeLimit,
            Cause::Key => Counter::RefusedKey,
            Cause::Restarted | Cause::Crossed => return,
        };
        self.host.count(counter, 1);
        self.host.notify(Notice::RefusedPeer { peer, cause });
    }
}

impl Asker {
    pub(super) fn endpoint(&self) -> SocketAddr {
        SocketAddr::new(self.ends.source.ip(), self.port)
    }
}
