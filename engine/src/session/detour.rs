//! Discovery by way of a session, for when its own addresses do not reach each other.
//!
//! A proved session vouches for its two addresses and its two engines, and for no UDP port. So
//! what must come from a socket still does, from the same address and through the kernel's checks,
//! and only goes to another of the peer's rails. The rest goes on the control channel.

use std::net::{IpAddr, SocketAddr};

use super::engine::Engine;
use super::flow::Heard;
use super::host::Host;
use super::state::{Session, SessionId};
use super::wire::Ends;
use super::wire::control::Control;
use super::wire::discovery::{Asker, Body, Discovery, Holder};
use crate::envelope::Kind;
use crate::stats::Counter;

impl<H: Host> Session<H> {
    fn joins(&self, own: IpAddr, peer: IpAddr) -> bool {
        self.is_proved && (self.address, self.peer.address) == (own, peer)
    }

    fn vouches_for(&self, asker: Asker) -> bool {
        self.joins(asker.ends.destination.ip(), asker.ends.source.ip())
            && (self.peer.engine, self.peer.port) == (asker.engine, asker.port)
    }

    fn may_reply(&self, ends: Ends, reply: &Body) -> bool {
        let is_own =
            |holder: &Holder| (holder.engine, holder.port) == (self.peer.engine, self.peer.port);
        self.joins(ends.source.ip(), ends.destination.ip())
            && match reply {
                Body::Answer { holder } => ends.kind == Kind::Rds && is_own(holder),
                _ => true,
            }
    }

    /// Whether it is worth a short repair even without flows, since the next may need a detour.
    pub(super) fn could_be_detour(&self) -> bool {
        self.is_proved && self.generation > 0
    }

    /// Whether it is connected, and not between its own two addresses.
    pub(super) fn is_detour(&self) -> bool {
        let path = self.connection.as_ref().map(|connection| connection.path);
        path.is_some_and(|path| (path.local, path.remote) != (self.address, self.peer.address))
    }
}

impl<H: Host> Engine<H> {
    /// Whether a proved session joins the addresses of a flow that this engine sends.
    pub(super) fn has_session_along(&self, ends: Ends) -> bool {
        let (own, peer) = (ends.source.ip(), ends.destination.ip());
        self.sessions_to(peer).any(|(_, session)| session.joins(own, peer))
    }

    /// Those of them that are connected by other addresses.
    pub(super) fn detours_along(
        &self,
        ends: Ends,
    ) -> impl Iterator<Item = (SessionId, &Session<H>)> {
        let sessions = self.detours.iter().filter_map(|&id| Some((id, &**self.sessions.get(id)?)));
        sessions.filter(move |(_, session)| {
            session.is_detour() && session.joins(ends.source.ip(), ends.destination.ip())
        })
    }

    pub(super) fn session_with(&self, asker: Asker) -> Option<SessionId> {
        let mut sessions = self.sessions_to(asker.ends.source.ip());
        sessions.find(|(_, session)| session.vouches_for(asker)).map(|(id, _)| id)
    }

    pub(super) fn send_detour(&mut self, id: SessionId, Discovery { nonce, body }: Discovery) {
        let most_queued = self.config.limits.flows;
        // A stopped peer reads nothing, and repeats must not pile up for it.
        if self.connection(id).is_ok_and(|connection| connection.outbox.len() < most_queued) {
            self.host.count(Counter::DiscoverySent, 1);
            self.say(id, Control::Detour { nonce, body });
        }
    }

    /// Sends from a program's socket, at `source`, to the peer's private port on the rail in use.
    pub(super) fn send_detour_from(
        &mut self,
        socket: &H::Socket,
        source: SocketAddr,
        id: SessionId,
        message: &Discovery,
    ) -> std::io::Result<()> {
        let Some(session) = self.sessions.get(id) else { return Ok(()) };
        let Some(connection) = &session.connection else { return Ok(()) };
        let destination = SocketAddr::new(connection.path.remote, session.peer.port);
        if source.is_ipv4() == destination.is_ipv4() {
            let envelope = Ends { kind: Kind::Udp, source, destination }.plain_envelope();
            self.host.count(Counter::DiscoverySent, 1);
            self.host.send_from(socket, &envelope, &message.encode())?;
        }
        Ok(())
    }

    pub(super) fn handle_detour(&mut self, id: SessionId, nonce: u64, body: Body) {
        let Some(session) = self.sessions.get(id) else { return };
        let is_vouched = |asker: Asker| asker.is_detoured && session.vouches_for(asker);
        match body {
            Body::Query { asker, is_repeat } if is_vouched(asker) => {
                self.handle_query(nonce, asker, is_repeat);
            }
            Body::Proof { asker, flow, voucher } if is_vouched(asker) => {
                let shown = (asker.ends.kind == Kind::Udp).then_some(voucher);
                self.handle_proof(nonce, asker, flow, shown);
            }
            Body::Query { .. } | Body::Proof { .. } => {}
            body => {
                let peer = session.peer;
                if self.inquirer(nonce).is_some_and(|ends| session.may_reply(ends, &body)) {
                    let from = SocketAddr::new(peer.address, peer.port);
                    self.handle_reply(from, Heard::OnlyByDetour, Discovery { nonce, body });
                }
            }
        }
    }
}
