//! Sending a lookup's next query, proof or recall, by every way that may reach the destination.

use std::net::SocketAddr;

use super::send_detour_from;
use crate::context::{Context, SessionId};
use crate::datagram::Kind;
use crate::flow::{Flow, Heard, Lookup};
use crate::host::Host;
use crate::metric::Metric;
use crate::session::Sessions;
use crate::wire::FlowAddrs;
use crate::wire::discovery::{Asker, Body, Message, Offer, ReplyGrant};

/// Sends a query, or with `is_for_holder` what follows the answer that the lookup has had.
pub(super) fn send<H: Host>(
    flow: &Flow<H::Socket>,
    is_for_holder: bool,
    sessions: &mut Sessions<H>,
    cx: &mut Context<H>,
) {
    let Some(lookup) = flow.state().lookup() else { return };
    let (addrs, offer) = (flow.addrs(), lookup.offer().filter(|_| is_for_holder));
    let is_recall = lookup.recall().is_some();
    let (endpoint, private_port, grant) = (cx.endpoint_id, cx.config.private_port, flow.grant());
    let is_repeat = lookup.sends() > 0 || flow.state().fallback().is_some();
    let early = offer.filter(|_| lookup.is_early());
    let early = early.and_then(|offer| Some((offer.inbox, grant_reply(flow, offer, cx)?)));
    let message = |is_detoured: bool| {
        let asker = Asker { addrs, endpoint, port: private_port, is_detoured };
        let body = match (offer, early.filter(|_| !is_detoured)) {
            (_, Some((inbox, reply))) => {
                Body::EarlyProof { asker, flow: flow.name(), inbox, reply }
            }
            (None, _) => Body::Query { asker, is_repeat },
            _ if is_recall => Body::Recall {
                asker,
                flow: flow.name(),
                flow_token: grant.flow_token,
                connection: flow.last_opening().map_or(0, |opening| opening.connection),
                inbox: grant.inbox,
            },
            _ => Body::Proof { asker, flow: flow.name(), resume_token: grant.resume_token },
        };
        Message { nonce: lookup.nonce(), body }
    };
    // Only a datagram from the source socket itself proves its port.
    let prover = flow.origin().filter(|_| offer.is_some() && !is_recall && addrs.kind == Kind::Udp);

    if let Some(id) = choose_detour(addrs, lookup, offer, sessions).filter(|_| !is_recall) {
        match prover {
            Some(socket) => {
                _ = send_detour_from(socket, addrs.source, &sessions[id], &message(true), cx);
            }
            None => sessions[id].send_detour(message(true), cx),
        }
        // On a dead route the proof would earn the program's socket an ICMP error.
        if lookup.heard() == Heard::OnlyByDetour && offer.is_some() {
            return;
        }
    }

    let port = offer.map_or(cx.config.discovery_port, |offer| offer.port);
    let relay = offer.is_none().then(|| relay_port(flow, lookup, sessions)).flatten();
    let bytes = message(false).encode();
    for port in relay.into_iter().chain([port]) {
        let to = SocketAddr::new(addrs.destination.ip(), port);
        match prover {
            Some(socket) => {
                let envelope = FlowAddrs { destination: to, ..addrs }.plain_envelope();
                _ = cx.host.send_from(socket, &envelope, &bytes);
            }
            None => cx.host.send_private(addrs.source.ip(), to, &bytes),
        }
        cx.host.count(Metric::DiscoveryMessages, 1);
    }
}

/// Grants the holder of `offer` a flow back. Its answer has proved its port.
fn grant_reply<H: Host>(
    flow: &Flow<H::Socket>,
    offer: &Offer,
    cx: &mut Context<H>,
) -> Option<ReplyGrant> {
    let addrs = flow.addrs().reversed();
    let asker = Asker { addrs, endpoint: offer.endpoint, port: offer.port, is_detoured: false };
    let (secret, name) = (cx.socket_secret(flow.origin()?), cx.secrets.random());
    let ticket = cx.secrets.ticket(asker.endpoint, asker.private_address());
    Some(ReplyGrant {
        flow: name,
        inbox: secret.inbox(),
        flow_token: cx.secrets.flow_token(ticket.name, name, addrs),
        resume_token: secret.resume_token(asker, name),
    })
}

/// The endpoint on the discovery port may be stopped, so some queries also go to another on its
/// host, which can relay: one that has a session, or the one that last granted the flow.
fn relay_port<H: Host>(
    flow: &Flow<H::Socket>,
    lookup: &Lookup,
    sessions: &Sessions<H>,
) -> Option<u16> {
    // A recheck's delay counts towards the time that a blocked link holds traffic up.
    let turn = if flow.session().is_some() { 0 } else { 1 };
    (lookup.sends() % 4 == turn).then_some(())?;
    let connected = sessions.to(flow.addrs().destination.ip()).find(|session| session.is_up());
    let granter = Some(flow.grant().port).filter(|&port| port != 0);
    connected.map(|session| session.identity().peer.port).or(granter)
}

/// Detours take turns. A first message takes one only if the direct route is in doubt.
fn choose_detour<H: Host>(
    addrs: FlowAddrs,
    lookup: &Lookup,
    offer: Option<&Offer>,
    sessions: &Sessions<H>,
) -> Option<SessionId> {
    let is_in_doubt = lookup.sends() > 0 || lookup.heard() == Heard::OnlyByDetour;
    let detours = sessions.detours_along(addrs).filter(|session| {
        (is_in_doubt || session.has_failed_over())
            && offer.is_none_or(|offer| offer.endpoint == session.identity().peer.endpoint)
    });
    let detours: Vec<_> = detours.map(|session| session.identity().id).collect();
    detours.get(lookup.sends() as usize % detours.len().max(1)).copied()
}
