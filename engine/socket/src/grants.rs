//! Inboxes of other processes' sockets that this one may write to. They outlive the sockets that
//! sent to them, so that a new socket starts on the fast path.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use keelgram_proto::Kind;
use keelgram_shm::{Flag, Inbox, Store};
use keelgram_sys::clock::Tick;
use keelgram_sys::diag;
use keelgram_sys::fd::{self, Need};
use keelgram_sys::lock::Lock;
use keelgram_sys::memory::budget;

use crate::door::DoorName;
use crate::registry;
use crate::runtime::net;

const FIRST_SWEEP: usize = 16;
/// How long an unused grant is kept when there are many, and when there are few.
const IDLE: Duration = Duration::from_secs(1);
const ABANDONED: Duration = Duration::from_secs(30);

struct Grant {
    inbox: Arc<Inbox>,
    epoch: u32,
    used_at: Tick,
}

pub(crate) struct Grants {
    by_door: BTreeMap<DoorName, Grant>,
    sweep_at: usize,
    swept_at: Tick,
    made_way_at: Tick,
}

impl Grants {
    fn sweep(&mut self, now: Tick, longest_unused: Duration) {
        // A changed epoch most often means that the socket has closed.
        self.by_door
            .retain(|_, it| it.epoch == it.inbox.epoch() && now.since(it.used_at) < longest_unused);
        (self.sweep_at, self.swept_at) = (FIRST_SWEEP.max(self.by_door.len() * 2), now);
    }
}

pub(crate) static GRANTS: Lock<Grants> = Lock::new(Grants {
    by_door: BTreeMap::new(),
    sweep_at: FIRST_SWEEP,
    swept_at: Tick(0),
    made_way_at: Tick(0),
});

/// Whether the program can spare what one more grant takes. Idle ones make way.
pub(crate) fn has_room(now: Tick) -> bool {
    let can_spare = || {
        fd::can_spare(Need::Grant { beside_links: net().is_running() })
            && budget::spare_address_space() >= Store::window_bytes(Kind::Rds)
    };
    can_spare() || {
        let mut grants = GRANTS.lock();
        let is_due = now.since(grants.made_way_at) >= IDLE;
        if is_due {
            grants.made_way_at = now;
            grants.sweep(now, IDLE);
        }
        drop(grants);
        is_due && can_spare()
    }
}

pub(crate) fn insert(door: DoorName, inbox: Inbox) {
    let now = Tick::now();
    let mut grants = GRANTS.lock();
    if grants.by_door.len() >= grants.sweep_at {
        grants.sweep(now, IDLE);
    }
    grants
        .by_door
        .insert(door, Grant { epoch: inbox.epoch(), inbox: Arc::new(inbox), used_at: now });
}

/// The inbox behind a door and its epoch. The kernel has just said that a UDP socket exists; an RDS
/// name may since have passed to another socket.
pub(crate) fn find(door: DoorName, now: Tick) -> Option<(Arc<Inbox>, u32)> {
    if let Some(own) = registry::by_door(door) {
        let epoch = own.inbox.epoch();
        // The flag tells a UDP sender why it must use the kernel.
        let is_telling = matches!(door, DoorName::Udp(_)) && own.inbox.has(Flag::KernelOnly);
        return (own.is_open() || is_telling).then(|| (Arc::clone(&own.inbox), epoch));
    }
    let mut grants = GRANTS.lock();
    if let Some(grant) = grants.by_door.get_mut(&door) {
        (grant.epoch, grant.used_at) = (grant.inbox.epoch(), now);
    }
    if now.since(grants.swept_at) >= IDLE {
        grants.sweep(now, ABANDONED);
    }
    let grant = grants.by_door.get(&door)?;
    let (cookie, inode) = grant.inbox.identity();
    let exists = matches!(door, DoorName::Udp(_)) || diag::unix_socket_exists(inode, cookie);
    if exists && grant.inbox.is_intact() {
        return Some((Arc::clone(&grant.inbox), grant.epoch));
    }
    grants.by_door.remove(&door);
    None
}

pub(crate) fn forget_all() {
    GRANTS.lock().by_door.clear();
}
