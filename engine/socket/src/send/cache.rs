//! The fast path of a send: a call like the last one goes the same way, with nothing decoded or
//! decided again.

use std::sync::Arc;

use keelgram_proto::Envelope;
use keelgram_shm::{Inbox, Record};
use keelgram_sys::clock::Tick;

use crate::send::routes::Route;

/// All that decides a send's fate, short of its length and its route.
#[derive(Clone, Copy)]
pub(crate) struct SendKey {
    /// The program's own bytes, in words.
    pub name: [u64; 4],
    pub flags: i32,
    pub revision: u64,
}

/// A send that others may follow.
#[derive(Clone, Copy)]
pub(crate) struct Cacheable {
    pub key: SendKey,
    pub max_bytes: usize,
}

/// Holds for as long as the route that it was made from is fresh.
pub(crate) struct SendCache {
    pub cacheable: Cacheable,
    pub way: CachedPath,
    pub checked_at: Tick,
    pub bindings: u32,
}

pub(crate) enum CachedPath {
    Inbox {
        record: Record,
        inbox: Arc<Inbox>,
        epoch: u32,
    },
    Net(Envelope),
    /// A group whose members are all on this host, each with its epoch.
    Members {
        record: Record,
        inboxes: Box<[(Arc<Inbox>, u32)]>,
    },
}

impl SendCache {
    #[inline(always)]
    pub fn new(cacheable: Cacheable, route: &Route, way: CachedPath) -> Self {
        Self { cacheable, way, checked_at: route.checked_at, bindings: route.bindings }
    }
}

impl SendKey {
    /// Word by word: wider loads would stall on the stores that have just made one side.
    #[inline(always)]
    pub fn matches(&self, other: &Self) -> bool {
        (0..4).all(|word| self.name[word] == other.name[word])
            && self.flags == other.flags
            && self.revision == other.revision
    }
}
