//! All the flows that a process sends.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::net::SocketAddr;
use std::ops::{Index, IndexMut};
use std::time::Instant;

use slotmap::SlotMap;

use super::Flow;
use crate::context::{AccountId, Context, FlowId};
use crate::datagram::{Envelope, Kind};
use crate::host::Host;
use crate::wire::FlowAddrs;

pub(crate) struct Flows<S> {
    flows: SlotMap<FlowId, Box<Flow<S>>>,
    /// By cookie.
    sockets: BTreeMap<u64, SocketFlows>,
    /// The last that each socket sent on, and so the likeliest to be next. Cookies share places.
    recent: [FlowId; 8],
}

struct SocketFlows {
    account: AccountId,
    flows: BTreeMap<FlowAddrs, FlowId>,
}

/// The last datagram that each flow had queued at some moment.
pub struct FlushMark(Vec<(FlowId, u64)>);

/// An RDS message that has not been acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueuedMessage {
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub sequence: u64,
    pub bytes: u32,
    pub was_sent: bool,
}

impl<S: Clone> Flows<S> {
    pub(crate) fn new() -> Self {
        Self { flows: SlotMap::default(), sockets: BTreeMap::new(), recent: Default::default() }
    }

    pub(crate) fn len(&self) -> usize {
        self.flows.len()
    }

    #[cfg(any(test, fuzzing))]
    pub(crate) fn is_empty(&self) -> bool {
        self.flows.is_empty() && self.sockets.is_empty()
    }

    pub(crate) fn ids(&self) -> Vec<FlowId> {
        self.flows.keys().collect()
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, id: FlowId) -> Option<&mut Flow<S>> {
        self.flows.get_mut(id).map(|flow| &mut **flow)
    }

    pub(crate) fn find(&self, cookie: u64, addrs: FlowAddrs) -> Option<FlowId> {
        self.sockets.get(&cookie)?.flows.get(&addrs).copied()
    }

    #[inline(always)]
    fn recent_place(&mut self, cookie: u64) -> &mut FlowId {
        &mut self.recent[cookie as usize % self.recent.len()]
    }

    /// The flow of the socket's last send, if this one is for it too.
    #[inline(always)]
    pub(crate) fn recent(&mut self, cookie: u64, envelope: &Envelope) -> Option<&mut Flow<S>> {
        let id = *self.recent_place(cookie);
        let flow = self.get_mut(id)?;
        let FlowAddrs { source, destination, .. } = &flow.addrs;
        let is_same = (source, destination) == (&envelope.source, &envelope.destination);
        (is_same && flow.cookie == cookie && flow.origin.is_some()).then_some(flow)
    }

    /// As [`Self::find`], for a socket that is about to send.
    pub(crate) fn find_for_send(
        &mut self,
        cookie: u64,
        addrs: FlowAddrs,
        origin: &S,
    ) -> Option<FlowId> {
        let id = self.find(cookie, addrs)?;
        *self.recent_place(cookie) = id;
        // A process that closed a socket can be handed it again.
        self.flows[id].origin.get_or_insert_with(|| origin.clone());
        Some(id)
    }

    pub(crate) fn of_socket(&self, cookie: u64) -> Vec<FlowId> {
        let socket = self.sockets.get(&cookie);
        socket.into_iter().flat_map(|socket| socket.flows.values()).copied().collect()
    }

    pub(crate) fn unacknowledged_bytes<H>(&self, cookie: u64, cx: &Context<H>) -> usize {
        self.sockets.get(&cookie).map_or(0, |socket| cx.send_memory.payload_bytes(socket.account))
    }

    pub(crate) fn insert<H: Host>(
        &mut self,
        cookie: u64,
        addrs: FlowAddrs,
        origin: Option<S>,
        cx: &mut Context<H>,
    ) -> &mut Flow<S> {
        let socket = self.sockets.entry(cookie).or_insert_with(|| SocketFlows {
            account: cx.send_memory.open_account(),
            flows: BTreeMap::new(),
        });
        let owner = (cookie, socket.account);
        let id = self.flows.insert_with_key(|id| Box::new(Flow::new(id, owner, addrs, origin, cx)));
        socket.flows.insert(addrs, id);
        *self.recent_place(cookie) = id;
        self.flows[id].wake_at_next_tick(cx);
        &mut self.flows[id]
    }

    /// The flow must be empty and detached.
    pub(crate) fn remove<H>(&mut self, id: FlowId, cx: &mut Context<H>) {
        let Some(flow) = self.flows.remove(id) else { return };
        debug_assert!(flow.queue.is_empty() && flow.session().is_none());
        if let Entry::Occupied(mut socket) = self.sockets.entry(flow.cookie) {
            socket.get_mut().flows.remove(&flow.addrs);
            if socket.get().flows.is_empty() {
                cx.send_memory.close_account(socket.remove().account);
            }
        }
    }

    pub(crate) fn flush_mark(&self) -> FlushMark {
        FlushMark(self.flows.iter().map(|(id, flow)| (id, flow.queue.last())).collect())
    }

    pub(crate) fn last_progress(&self, mark: &FlushMark) -> Option<Instant> {
        let waiting = mark.0.iter().filter_map(|&(id, last)| {
            self.flows.get(id).filter(|flow| flow.queue.get(last).is_some())
        });
        waiting.map(|flow| flow.progressed_at).max()
    }

    pub(crate) fn queued_rds_messages(&self) -> impl Iterator<Item = QueuedMessage> {
        self.flows.values().filter(|flow| flow.addrs.kind == Kind::Rds).flat_map(|flow| {
            (flow.queue.first()..).map_while(|sequence| {
                Some(QueuedMessage {
                    source: flow.addrs.source,
                    destination: flow.addrs.destination,
                    sequence,
                    bytes: flow.queue.get(sequence)?.length,
                    was_sent: sequence <= flow.cursor.sent.max(flow.maybe_delivered),
                })
            })
        })
    }
}

/// For an id that an invariant keeps alive, such as that of a flow that a session lists.
impl<S> Index<FlowId> for Flows<S> {
    type Output = Flow<S>;

    #[inline]
    fn index(&self, id: FlowId) -> &Flow<S> {
        &self.flows[id]
    }
}

impl<S> IndexMut<FlowId> for Flows<S> {
    #[inline]
    fn index_mut(&mut self, id: FlowId) -> &mut Flow<S> {
        &mut self.flows[id]
    }
}
