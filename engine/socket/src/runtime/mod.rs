//! What the sockets of a process share, and what becomes of it at `fork`.

pub(crate) mod order;

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use keelgram_net::{Net, ShardSet, Shards};
use keelgram_shm::Flags;
use keelgram_sys::lock::Freeze;
use keelgram_sys::process::PerProcess;
use keelgram_sys::uring::Rings;
use keelgram_sys::{fd, process};

use crate::Socket;
use crate::door::client::DoorClients;
use crate::door::trust::Warrant;
use crate::inbound::Inbound;
use crate::mapped_inboxes::MappedInboxes;
use crate::multicast::{Multicast, MulticastState};
use crate::pool::{InboxHandle, InboxPool};
use crate::registry::{Index, Registry};
use crate::runtime::order::{Guard, Rank, Ranked};
use crate::udp::headroom::Headroom;
use crate::wait::link_use;

/// A child inherits all of it but `local`, which it makes anew.
pub struct Runtime {
    registry: Registry,
    mapped_inboxes: MappedInboxes,
    pool: InboxPool,
    warrant: Ranked<Option<Warrant>>,
    rings: Rings,
    /// Counts this process's binds and connects, any of which may draw traffic from another socket.
    bindings: AtomicU32,
    local: PerProcess<Local>,
}

/// `fork` takes none of these locks, so they may be held across slow calls.
struct Local {
    shards: Shards<Inbound>,
    multicast: MulticastState,
    door_clients: DoorClients,
    is_leaving: Ranked<bool>,
    redelivery_turn: Ranked<()>,
    door_buffer: Ranked<Vec<u8>>,
    absorber_buffer: Ranked<Vec<u8>>,
    headroom: Ranked<Headroom>,
}

impl Runtime {
    /// This process's own. Only tests make others.
    #[inline(always)]
    pub fn get() -> &'static Self {
        static RUNTIME: Runtime = Runtime::new();
        &RUNTIME
    }

    pub(crate) const fn new() -> Self {
        Self {
            registry: Registry::new(),
            mapped_inboxes: MappedInboxes::new(),
            pool: InboxPool::new(),
            warrant: Ranked::new(Rank::Warrant, None),
            rings: Rings::none(),
            bindings: AtomicU32::new(0),
            local: PerProcess::new(),
        }
    }

    pub fn registry(&self) -> &Registry {
        &self.registry
    }

    /// Call after any bind or connect.
    pub fn note_binding(&self) {
        self.bindings.fetch_add(1, Relaxed);
    }

    /// Whether this process has sessions, whose links a waiting thread must watch too.
    #[inline]
    pub fn has_sessions(&self) -> bool {
        self.local.get().is_some_and(|local| local.shards.has_sessions())
    }

    /// Those of `serving` that have sessions.
    #[inline]
    pub(crate) fn active_shards(&self, serving: ShardSet) -> ShardSet {
        self.local.get().map_or(ShardSet::NONE, |local| local.shards.active(serving))
    }

    /// Changes whenever [`Socket::shard`] does for any socket.
    #[inline]
    pub fn shard_transfers(&self) -> usize {
        self.local.get().map_or(0, |local| local.shards.transfers())
    }

    /// Lets this thread do the links' work for the sockets on these shards.
    #[inline]
    pub fn progress(&'static self, serving: ShardSet) {
        let polled = link_use::polled(self, serving);
        if !polled.is_empty() {
            self.shards().for_each(polled, Net::progress);
        }
    }

    /// Call before each send of a batch, whose datagrams to other hosts then leave together.
    #[inline]
    pub fn hold_next_send(&self) {
        Net::<Inbound>::hold_next_send();
    }

    pub fn end_batch(&'static self) {
        self.shards().end_batch();
    }

    pub(crate) fn has_links(&self) -> bool {
        self.local.get().is_some_and(|local| local.shards.first().is_running())
    }

    #[inline(always)]
    pub(crate) fn bindings(&self) -> u32 {
        self.bindings.load(Relaxed)
    }

    pub(crate) fn mapped_inboxes(&self) -> &MappedInboxes {
        &self.mapped_inboxes
    }

    pub(crate) fn pool(&self) -> &InboxPool {
        &self.pool
    }

    pub(crate) fn warrant(&self) -> Guard<'_, Option<Warrant>> {
        self.warrant.lock()
    }

    pub(crate) fn rings(&self) -> &Rings {
        &self.rings
    }

    /// For a call that may take a shard's lock.
    #[inline]
    #[track_caller]
    pub(crate) fn shards(&'static self) -> &'static Shards<Inbound> {
        Rank::Net.check();
        &self.local().shards
    }

    pub(crate) fn multicast(&'static self) -> Multicast {
        Multicast::new(self, &self.local().multicast)
    }

    pub(crate) fn door_clients(&'static self) -> &'static DoorClients {
        &self.local().door_clients
    }

    /// Held by a background task while it moves datagrams that an exit would lose.
    pub(crate) fn is_leaving(&'static self) -> Guard<'static, bool> {
        self.local().is_leaving.lock()
    }

    pub(crate) fn redelivery_turn(&'static self) -> Guard<'static, ()> {
        self.local().redelivery_turn.lock()
    }

    pub(crate) fn door_buffer(&'static self) -> Guard<'static, Vec<u8>> {
        self.local().door_buffer.lock()
    }

    pub(crate) fn absorber_buffer(&'static self) -> Guard<'static, Vec<u8>> {
        self.local().absorber_buffer.lock()
    }

    pub(crate) fn headroom(&'static self) -> Guard<'static, Headroom> {
        self.local().headroom.lock()
    }

    #[inline]
    fn local(&'static self) -> &'static Local {
        self.local.get_or_init(|| Local {
            shards: Shards::new(|shard| Inbound { runtime: self, shard }),
            multicast: MulticastState::new(),
            door_clients: DoorClients::new(),
            is_leaving: Ranked::new(Rank::Leaving, false),
            redelivery_turn: Ranked::new(Rank::Redelivery, ()),
            door_buffer: Ranked::new(Rank::DoorBuffer, Vec::new()),
            absorber_buffer: Ranked::new(Rank::AbsorberBuffer, Vec::new()),
            headroom: Ranked::new(Rank::Headroom, Headroom::default()),
        })
    }

    /// Call before `fork`. The parent then drops the result.
    pub fn freeze(&'static self) -> Frozen {
        for socket in self.registry.all() {
            socket.inbox().set(Flags::SHARED, true);
            socket.rings().close();
        }
        let (registry, sockets) = self.registry.lock();
        let frozen =
            Frozen { runtime: self, sockets, _registry: registry, _pool: self.pool.end_epoch() };
        frozen.sockets.iter().for_each(|socket| socket.inbox().set(Flags::SHARED, true));
        // SAFETY: the runtime stays in place, and `sockets` keeps the rest until `drop` thaws them.
        frozen.for_each_lock(|lock| unsafe { lock.freeze() });
        frozen
    }
}

/// Every lock that a child inherits, held by the forking thread until this is dropped.
pub struct Frozen {
    runtime: &'static Runtime,
    sockets: Vec<Arc<Socket>>,
    _registry: Guard<'static, Index>,
    _pool: Guard<'static, Option<InboxHandle>>,
}

impl Frozen {
    /// In the order of [`Rank`].
    fn for_each_lock(&self, act: impl Fn(&dyn Freeze)) {
        for rank in 0..Socket::FORK_LOCKS {
            self.sockets.iter().for_each(|socket| act(socket.fork_locks()[rank]));
        }
        act(self.runtime.mapped_inboxes.fork_lock());
        act(self.runtime.warrant.fork_lock());
        act(fd::fork_lock());
    }

    /// The child keeps its sockets and same-host routes, and none of the sessions.
    pub fn resume_in_child(self) {
        let runtime = self.runtime;
        process::begin_child();
        drop(self);
        fd::close_unwanted_in_child();
        for socket in runtime.registry.all() {
            socket.affinity().begin_in_child();
            socket.service().begin_in_child();
            if socket.is_carrier() {
                socket.descriptors().abandon();
            } else if socket.descriptors().is_closed() {
                socket.descriptors().retire();
            }
        }
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        // SAFETY: `freeze` froze these on this thread, which a guard keeps `self` from leaving.
        self.for_each_lock(|lock| unsafe { lock.thaw() });
    }
}
