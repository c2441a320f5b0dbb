//! Finding the endpoint behind an address and port: query, answer, proof, grant.
//!
//! [`Router`] is the asking side, and [`Responder`] the answering one.
//!
//! When the route between a flow's two addresses is dead, messages take a *detour* by a session that
//! lives on another rail. A proved session vouches for its two addresses and its two endpoints, and for
//! no UDP port. So what must come from a socket still does, from the same address and through the
//! kernel's checks, and only goes to another of the peer's rails. The rest goes on the control channel.

mod negative_cache;
mod question;
mod responder;
mod router;
mod token_bucket;

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use self::negative_cache::NegativeCache;
use self::responder::Responder;
#[cfg(any(test, fuzzing))]
pub(crate) use self::router::REST_WHEN_FRUITLESS;
pub(crate) use self::router::Router;
use self::token_bucket::TokenBucket;
use crate::context::{Context, FlowId, SessionId};
use crate::datagram::Kind;
use crate::flow::{Flow, Flows, Heard};
use crate::host::Host;
use crate::metric::Metric;
use crate::session::{Session, Sessions};
use crate::wire::FlowAddrs;
use crate::wire::discovery::{Asker, Body, Message, Offer, QUERY_BYTES};

/// The flows that are asking, by nonce.
type Askers = BTreeMap<u64, FlowId>;

pub(crate) struct Discovery {
    askers: Askers,
    negative_cache: NegativeCache,
    answer_rate: TokenBucket,
}

impl Discovery {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            askers: Askers::new(),
            negative_cache: NegativeCache::default(),
            answer_rate: TokenBucket::new(now),
        }
    }

    #[cfg(any(test, fuzzing))]
    pub(crate) fn askers(&self) -> &Askers {
        &self.askers
    }

    pub(crate) fn router<'a, H: Host>(
        &'a mut self,
        flow: &'a mut Flow<H::Socket>,
        sessions: &'a mut Sessions<H>,
        cx: &'a mut Context<H>,
    ) -> Router<'a, H> {
        Router::new(flow, &mut self.askers, &mut self.negative_cache, sessions, cx)
    }

    pub(crate) fn responder<'a, H: Host>(
        &'a mut self,
        sessions: &'a mut Sessions<H>,
        cx: &'a mut Context<H>,
    ) -> Responder<'a, H> {
        Responder::new(&mut self.answer_rate, &mut self.negative_cache, sessions, cx)
    }

    /// A datagram has come to the discovery port or the private port, at the address `to`.
    pub(crate) fn on_datagram<H: Host>(
        &mut self,
        (from, to): (SocketAddr, IpAddr),
        bytes: &[u8],
        flows: &mut Flows<H::Socket>,
        sessions: &mut Sessions<H>,
        cx: &mut Context<H>,
    ) {
        let Message { nonce, body } = match Message::decode(bytes) {
            Some(Ok(message)) => message,
            Some(Err(foreign)) if bytes.len() >= QUERY_BYTES => {
                return self.responder(sessions, cx).on_foreign(foreign, from, to);
            }
            Some(Err(_)) | None => return cx.host.count(Metric::Malformed, 1),
        };
        match body {
            Body::Query { asker, is_repeat } => {
                let is_direct = !asker.is_detoured && to == asker.addrs.destination.ip();
                if from == asker.private_address() && is_direct {
                    self.responder(sessions, cx).on_query(nonce, asker, is_repeat);
                }
            }
            Body::Proof { asker, flow, resume_token } => {
                // The kernel has checked both addresses, so a grant opens no door that UDP lacks.
                let prover = match asker.addrs.kind {
                    Kind::Udp => asker.addrs.source,
                    Kind::Rds => asker.private_address(),
                };
                // A detour's grant goes only on a session that has reached the destination address.
                let has_arrived = asker.is_detoured || to == asker.addrs.destination.ip();
                if has_arrived && (from == prover || from == asker.private_address()) {
                    let shown = (from != prover).then_some(resume_token);
                    self.responder(sessions, cx).on_proof(nonce, asker, flow, shown);
                }
            }
            Body::EarlyProof { asker, flow, inbox, reply } => {
                let FlowAddrs { kind, source, destination } = asker.addrs;
                if (kind, from, to) == (Kind::Udp, source, destination.ip()) && !asker.is_detoured {
                    self.responder(sessions, cx).on_early_proof(nonce, asker, flow, inbox, reply);
                }
            }
            Body::Recall { asker, flow, flow_token, connection, inbox } => {
                let is_direct = !asker.is_detoured && to == asker.addrs.destination.ip();
                if from == asker.private_address() && is_direct {
                    let mut responder = self.responder(sessions, cx);
                    responder.on_recall(nonce, asker, (flow, flow_token), (connection, inbox));
                }
            }
            reply => {
                let Some(flow) = self.askers.get(&nonce).map(|id| &mut flows[*id]) else { return };
                let is_direct = to == flow.addrs().source.ip();
                if is_direct || matches!(reply, Body::Answer { .. }) {
                    let heard = if is_direct { Heard::Directly } else { Heard::OnlyByDetour };
                    self.router(flow, sessions, cx).on_reply(from, heard, reply);
                }
            }
        }
    }

    /// A message has come on the control channel of the session `id`.
    pub(crate) fn on_detour<H: Host>(
        &mut self,
        id: SessionId,
        Message { nonce, body }: Message,
        flows: &mut Flows<H::Socket>,
        sessions: &mut Sessions<H>,
        cx: &mut Context<H>,
    ) {
        let Some(session) = sessions.get_mut(id) else { return };
        let is_vouched = |asker: Asker| asker.is_detoured && vouches_for(session, asker);
        match body {
            Body::Query { asker, is_repeat } if is_vouched(asker) => {
                self.responder(sessions, cx).on_query(nonce, asker, is_repeat);
            }
            Body::Proof { asker, flow, resume_token } if is_vouched(asker) => {
                let shown = (asker.addrs.kind == Kind::Udp).then_some(resume_token);
                self.responder(sessions, cx).on_proof(nonce, asker, flow, shown);
            }
            Body::Query { .. } | Body::Proof { .. } => {}
            reply => {
                let Some(flow) = self.askers.get(&nonce).map(|id| &mut flows[*id]) else { return };
                if may_reply(session, flow.addrs(), &reply) {
                    let peer = session.identity().peer;
                    let from = SocketAddr::new(peer.address, peer.port);
                    self.router(flow, sessions, cx).on_reply(from, Heard::OnlyByDetour, reply);
                }
            }
        }
    }

    /// `host` has answered a query with "port unreachable".
    pub(crate) fn on_unreachable<H: Host>(
        &mut self,
        host: IpAddr,
        flows: &mut Flows<H::Socket>,
        sessions: &mut Sessions<H>,
        cx: &mut Context<H>,
    ) {
        for id in self.askers.values().copied().collect::<Vec<_>>() {
            let addrs = flows[id].addrs();
            if addrs.destination.ip() == host && addrs.kind == Kind::Udp {
                self.router(&mut flows[id], sessions, cx).on_unreachable();
            }
        }
    }
}

fn vouches_for<H: Host>(session: &Session<H>, asker: Asker) -> bool {
    let peer = session.identity().peer;
    session.joins(asker.addrs.destination.ip(), asker.addrs.source.ip())
        && (peer.endpoint, peer.port) == (asker.endpoint, asker.port)
}

fn may_reply<H: Host>(session: &Session<H>, addrs: FlowAddrs, reply: &Body) -> bool {
    let peer = session.identity().peer;
    let is_own = |offer: &Offer| (offer.endpoint, offer.port) == (peer.endpoint, peer.port);
    session.joins(addrs.source.ip(), addrs.destination.ip())
        && match reply {
            Body::Answer { offer } => addrs.kind == Kind::Rds && is_own(offer),
            _ => true,
        }
}

/// Sends from a program's socket, at `source`, to the peer's private port on the session's rail.
fn send_detour_from<H: Host>(
    socket: &H::Socket,
    source: SocketAddr,
    session: &Session<H>,
    message: &Message,
    cx: &mut Context<H>,
) -> io::Result<()> {
    let destination = session.detour_address().filter(|to| to.is_ipv4() == source.is_ipv4());
    let Some(destination) = destination else { return Ok(()) };
    let envelope = FlowAddrs { kind: Kind::Udp, source, destination }.plain_envelope();
    cx.host.count(Metric::DiscoveryMessages, 1);
    cx.host.send_from(socket, &envelope, &message.encode())
}
