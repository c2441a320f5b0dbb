//! What a socket remembers of its last send.

use std::sync::Arc;

use keelgram_proto::Envelope;
use keelgram_shm::{Inbox, Record};
use keelgram_sys::clock::Tick;
use keelgram_sys::sockaddr;

use crate::door::ring::OutboundRing;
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
#[derive(Clone)]
pub(crate) struct SendCache {
    pub cacheable: Cacheable,
    pub way: CachedPath,
    pub checked_at: Tick,
    pub bindings: u32,
}

#[derive(Clone)]
pub(crate) enum CachedPath {
    Inbox {
        record: Record,
        inbox: Arc<Inbox>,
        epoch: u32,
    },
    /// To another user.
    Ring {
        record: Record,
        ring: Arc<OutboundRing>,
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
    /// Whether a send with no control messages would have this key.
    #[inline(always)]
    pub fn matches(&self, name: Option<&[u8]>, flags: i32, revision: u64) -> bool {
        const MAX_NAME_BYTES: usize = size_of::<libc::sockaddr_storage>();
        let is_same_name = match name {
            None => self.name[0] == 0,
            Some(name) if self.name[0] as u16 == libc::AF_INET as u16 => {
                (sockaddr::V4_BYTES..=MAX_NAME_BYTES).contains(&name.len())
                    && name[..8] == self.name[0].to_ne_bytes()
            }
            Some(name) => self.has_long_name(name),
        };
        is_same_name && self.flags == flags && self.revision == revision
    }

    /// Word by word: wider loads would stall on the stores that have just made one side.
    #[inline(never)]
    fn has_long_name(&self, name: &[u8]) -> bool {
        sockaddr::words(name).is_some_and(|name| (0..4).all(|word| self.name[word] == name[word]))
    }
}
