//! All of an endpoint's sessions.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::{Index, IndexMut};
use std::time::Instant;

use slotmap::SlotMap;

use super::traffic::Traffic;
use super::{Identity, Peer, Session, SessionKey};
use crate::config::LocalNetwork;
use crate::context::{Closure, Context, SessionId};
use crate::datagram::Kind;
use crate::flow::{Flow, Flows};
use crate::host::Host;
use crate::wire::FlowAddrs;
use crate::wire::control::{Bounce, Control};

pub(crate) struct Sessions<H: Host> {
    sessions: SlotMap<SessionId, Box<Session<H>>>,
    by_key: BTreeMap<SessionKey, SessionId>,
    by_peer: BTreeMap<IpAddr, BTreeSet<SessionId>>,
    /// Those that have been connected by other addresses than their own.
    detours: BTreeSet<SessionId>,
}

impl<H: Host> Sessions<H> {
    pub(crate) fn new() -> Self {
        Self {
            sessions: SlotMap::default(),
            by_key: BTreeMap::new(),
            by_peer: BTreeMap::new(),
            detours: BTreeSet::new(),
        }
    }

    pub(crate) fn len(&self) -> usize {
        debug_assert_eq!(self.sessions.len(), self.by_key.len());
        self.sessions.len()
    }

    pub(crate) fn ids(&self) -> Vec<SessionId> {
        self.sessions.keys().collect()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Session<H>> {
        self.sessions.values().map(|session| &**session)
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, id: SessionId) -> Option<&mut Session<H>> {
        self.sessions.get_mut(id).map(|session| &mut **session)
    }

    pub(crate) fn find(&self, key: SessionKey) -> Option<SessionId> {
        self.by_key.get(&key).copied()
    }

    pub(crate) fn to(&self, peer: IpAddr) -> impl Iterator<Item = &Session<H>> {
        self.by_peer.get(&peer).into_iter().flatten().map(|id| &self[*id])
    }

    /// The proved sessions between a flow's addresses that are connected by others.
    pub(crate) fn detours_along(&self, addrs: FlowAddrs) -> impl Iterator<Item = &Session<H>> {
        let (own, peer) = (addrs.source.ip(), addrs.destination.ip());
        let sessions = self.detours.iter().map(|id| &self[*id]);
        sessions.filter(move |session| session.is_detour() && session.joins(own, peer))
    }

    /// When the reader of a flow's destination last made progress, if its port is stalled.
    #[inline]
    pub(crate) fn stalled_since(&self, flow: &Flow<H::Socket>) -> Option<Instant> {
        let addrs = flow.addrs();
        match (flow.session(), addrs.kind) {
            (Some(id), _) => self[id].stalled_since(addrs.port()),
            // An RDS port has one socket, so what others have heard of it holds for a new sender.
            (None, Kind::Rds) => (self.to(addrs.destination.ip()))
                .find_map(|it| it.stalled_since(addrs.port()).filter(|_| it.is_up())),
            (None, Kind::Udp) => None,
        }
    }

    /// `None` if there are too many, and none can make way.
    pub(crate) fn find_or_insert(
        &mut self,
        key: SessionKey,
        address: IpAddr,
        peer: Peer,
        cx: &mut Context<H>,
    ) -> Option<&mut Session<H>> {
        if let Some(id) = self.find(key) {
            return Some(&mut self[id]);
        }
        if self.len() >= cx.config.limits.sessions || !cx.host.can_spare_session(self.len()) {
            let spare = self.iter().find(|session| session.is_expendable())?.identity().id;
            self.remove(spare, Closure::Local, cx);
        }
        let new = |id| Box::new(Session::new(Identity { id, key, address, peer }, cx.now));
        let id = self.sessions.insert_with_key(new);
        self.by_key.insert(key, id);
        self.by_peer.entry(peer.address).or_default().insert(id);
        tracing::debug!(peer = %peer.address, own = %address, "created");
        Some(&mut self[id])
    }

    /// The flows that the session sends must have been detached.
    pub(crate) fn remove(&mut self, id: SessionId, closure: Closure, cx: &mut Context<H>) {
        let Some(mut session) = self.sessions.remove(id) else { return };
        session.close(closure, cx);
        let Identity { key, peer, .. } = *session.identity();
        self.by_key.remove(&key);
        self.detours.remove(&id);
        if let Entry::Occupied(mut to_peer) = self.by_peer.entry(peer.address) {
            to_peer.get_mut().remove(&id);
            if to_peer.get().is_empty() {
                to_peer.remove();
            }
        }
    }

    pub(crate) fn on_connected(&mut self, id: SessionId) {
        if self.sessions.get(id).is_some_and(|session| session.is_detour()) {
            self.detours.insert(id);
        }
    }

    /// The host's addresses or listeners were as in `old` until now.
    pub(crate) fn on_network_changed(&mut self, old: &LocalNetwork, cx: &mut Context<H>) {
        for session in self.sessions.values_mut() {
            let peer = session.identity().peer.address;
            let listeners = cx.network.listeners_for(peer);
            if listeners != old.listeners_for(peer) {
                session.queue_control(Control::Listeners { listeners }, cx);
            }
            session.update_paths(cx);
        }
    }

    pub(crate) fn on_reassembly_memory_changed(&mut self, cx: &mut Context<H>) {
        let is_short = cx.receive_memory.is_reassembly_short();
        for session in self.sessions.values_mut() {
            let news = if is_short { Control::StallPorts } else { Control::UnstallPorts };
            session.queue_control(news, cx);
        }
    }

    pub(crate) fn flows_into(
        &self,
        cookie: u64,
        cx: &Context<H>,
    ) -> impl Iterator<Item = (SessionId, FlowAddrs)> {
        let addrs = |(name, id)| Some((id, self[id].traffic.receiver.addrs(name)?));
        cx.flows_into(cookie).filter_map(addrs)
    }

    /// Sends back the flows into a socket that this process no longer holds.
    pub(crate) fn on_socket_closed(&mut self, cookie: u64, cx: &mut Context<H>) {
        for (name, id) in cx.flows_into(cookie).collect::<Vec<_>>() {
            let Traffic { receiver, outbox, .. } = &mut self[id].traffic;
            receiver.bounce_next(name, Bounce::Moved, outbox, cx);
        }
        self.poll_stalls(Some(cookie), cx);
    }

    /// Releases the ports whose sockets have drained, and that of the socket just `closed`.
    pub(crate) fn poll_stalls(&mut self, closed: Option<u64>, cx: &mut Context<H>) {
        let mut previous = None;
        while let Some(id) = cx.agenda.stalling_after(previous) {
            let Traffic { receiver, outbox, .. } = &mut self[id].traffic;
            receiver.poll_stalls(closed, outbox, cx);
            previous = Some(id);
        }
    }

    pub(crate) fn on_timer(
        &mut self,
        id: SessionId,
        due: Instant,
        flows: &Flows<H::Socket>,
        cx: &mut Context<H>,
    ) {
        let sessions = self.len();
        if let Some(session) = self.get_mut(id) {
            session.on_timer(due, sessions, flows, cx);
        }
    }

    pub(crate) fn on_ack_timer(&mut self, due: Instant, cx: &mut Context<H>) {
        for index in (0..cx.agenda.due_acks(due)).rev() {
            if let Some(session) = self.get_mut(cx.agenda.take_delayed_ack(index)) {
                let Traffic { receiver, outbox, .. } = &mut session.traffic;
                receiver.acks_mut().on_timer(outbox, cx);
            }
        }
    }

    pub(crate) fn on_stall_timer(&mut self, due: Instant, cx: &mut Context<H>) {
        if !cx.agenda.is_stall_poll_due(due) {
            return;
        }
        self.poll_stalls(None, cx);
        if cx.receive_memory.is_reassembly_short() {
            for session in self.sessions.values_mut() {
                let Traffic { receiver, outbox, .. } = &mut session.traffic;
                receiver.bounce_stuck(outbox, cx);
            }
        }
        if cx.receive_memory.is_short() {
            cx.receive_memory.set_unread(cx.host.unread_bytes());
            cx.check_receive_memory();
        }
        if cx.receive_memory.is_short() || cx.agenda.has_stalling() {
            cx.agenda.poll_stalls_again(&mut cx.timers, cx.now);
        }
    }
}

/// For an id that an invariant keeps alive, such as that of a flow's session or a channel's owner.
impl<H: Host> Index<SessionId> for Sessions<H> {
    type Output = Session<H>;

    #[inline]
    fn index(&self, id: SessionId) -> &Session<H> {
        &self.sessions[id]
    }
}

impl<H: Host> IndexMut<SessionId> for Sessions<H> {
    #[inline]
    fn index_mut(&mut self, id: SessionId) -> &mut Session<H> {
        &mut self.sessions[id]
    }
}
