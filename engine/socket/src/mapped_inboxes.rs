//! Inboxes of other processes' sockets that this one may write to. They outlive the sockets that
//! sent to them, so that a new socket starts on the fast path.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use keelgram_proto::Kind;
use keelgram_shm::{Flags, Inbox, Store};
use keelgram_sys::clock::Tick;
use keelgram_sys::fd::Need;
use keelgram_sys::lock::Freeze;
use keelgram_sys::memory::budget;
use keelgram_sys::{diag, fd};

use crate::Runtime;
use crate::door::DoorName;
use crate::runtime::order::{Rank, Ranked};

const FIRST_SWEEP: usize = 16;
/// How long an unused mapping is kept when there are many, and when there are few.
const IDLE: Duration = Duration::from_secs(1);
const ABANDONED: Duration = Duration::from_secs(30);

struct Mapped {
    inbox: Arc<Inbox>,
    epoch: u32,
    used_at: Tick,
}

struct Mappings {
    by_door: BTreeMap<DoorName, Mapped>,
    sweep_at: usize,
    swept_at: Tick,
    made_way_at: Tick,
}

impl Mappings {
    fn sweep(&mut self, now: Tick, longest_unused: Duration) {
        // A changed epoch most often means that the socket has closed.
        self.by_door
            .retain(|_, it| it.epoch == it.inbox.epoch() && now.since(it.used_at) < longest_unused);
        (self.sweep_at, self.swept_at) = (FIRST_SWEEP.max(self.by_door.len() * 2), now);
    }
}

pub(crate) struct MappedInboxes(Ranked<Mappings>);

impl MappedInboxes {
    pub const fn new() -> Self {
        let by_door = BTreeMap::new();
        let never = Tick(0);
        let mappings =
            Mappings { by_door, sweep_at: FIRST_SWEEP, swept_at: never, made_way_at: never };
        Self(Ranked::new(Rank::MappedInboxes, mappings))
    }

    pub fn fork_lock(&self) -> &dyn Freeze {
        self.0.fork_lock()
    }

    /// Whether the program can spare what one more mapping takes. Idle ones make way.
    pub fn has_room(&self, runtime: &Runtime, now: Tick) -> bool {
        let can_spare = || {
            fd::can_spare(Need::Grant { beside_links: runtime.has_links() })
                && budget::spare_address_space() >= Store::window_bytes(Kind::Rds)
        };
        can_spare() || {
            let mut mappings = self.0.lock();
            let is_due = now.since(mappings.made_way_at) >= IDLE;
            if is_due {
                mappings.made_way_at = now;
                mappings.sweep(now, IDLE);
            }
            drop(mappings);
            is_due && can_spare()
        }
    }

    pub fn insert(&self, door: DoorName, inbox: Inbox) {
        let now = Tick::now();
        let mut mappings = self.0.lock();
        if mappings.by_door.len() >= mappings.sweep_at {
            mappings.sweep(now, IDLE);
        }
        mappings
            .by_door
            .insert(door, Mapped { epoch: inbox.epoch(), inbox: Arc::new(inbox), used_at: now });
    }

    /// The inbox behind a door and its epoch. The kernel has just said that a UDP socket exists; an RDS
    /// name may since have passed to another socket.
    pub fn find(&self, runtime: &Runtime, door: DoorName, now: Tick) -> Option<(Arc<Inbox>, u32)> {
        if let Some(own) = runtime.registry().by_door(door) {
            let epoch = own.inbox().epoch();
            // The flag tells a UDP sender why it must use the kernel.
            let is_telling =
                matches!(door, DoorName::Udp(_)) && own.inbox().has(Flags::KERNEL_ONLY);
            return (own.door().is_open() || is_telling).then(|| (Arc::clone(own.inbox()), epoch));
        }
        let mut mappings = self.0.lock();
        if let Some(mapping) = mappings.by_door.get_mut(&door) {
            (mapping.epoch, mapping.used_at) = (mapping.inbox.epoch(), now);
        }
        if now.since(mappings.swept_at) >= IDLE {
            mappings.sweep(now, ABANDONED);
        }
        let mapping = mappings.by_door.get(&door)?;
        let (cookie, inode) = mapping.inbox.identity();
        let exists = matches!(door, DoorName::Udp(_)) || diag::unix_socket_exists(inode, cookie);
        if exists && mapping.inbox.is_intact() {
            return Some((Arc::clone(&mapping.inbox), mapping.epoch));
        }
        mappings.by_door.remove(&door);
        None
    }

    pub fn clear(&self) {
        self.0.lock().by_door.clear();
    }
}
