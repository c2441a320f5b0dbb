//! The fast path of a send: a call like the last one goes the same way, with nothing decoded or
//! decided again.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use keelgram_ops::stats::{self, Counter, tap};
use keelgram_proto::{Envelope, Kind};
use keelgram_shm::Inbox;
use keelgram_sys::clock::Tick;
use keelgram_sys::raw::Outgoing;
use keelgram_sys::sockaddr;

use super::cache::{Cacheable, CachedPath, SendCache, SendKey};
use super::{SenderState, Sending};
use crate::wait::pattern;
use crate::{Socket, multicast};

/// The lowest bit of the cache's version.
const REPEATED: u64 = 1;

/// Keeps one socket's cache, and sends by it.
#[derive(Clone, Copy)]
pub(crate) struct Repeater<'a> {
    socket: &'a Arc<Socket>,
    inbox: &'a Inbox,
    state: &'a SenderState,
}

impl<'a> Repeater<'a> {
    #[inline(always)]
    pub(crate) fn new(socket: &'a Arc<Socket>, state: &'a SenderState) -> Self {
        Self { socket, inbox: socket.inbox(), state }
    }

    /// Ask before reading any option. `None` for a send that is out of the ordinary.
    #[inline(always)]
    pub(crate) fn key(self, message: &Outgoing<'_>) -> Option<SendKey> {
        let name = message.name.map_or(Some([0; 4]), sockaddr::words)?;
        let revision = self.inbox.state().revision();
        message.control.is_empty().then_some(SendKey { name, flags: message.flags, revision })
    }

    /// Returns the datagram's length if it was sent.
    #[inline(always)]
    pub(crate) fn send_as_cached(self, message: &Outgoing<'_>, now: Tick) -> Option<usize> {
        let sending = self.state.sending.lock();
        let cache = sending.cache.as_ref()?;
        self.may_follow(cache, message, now).then_some(())?;
        let version = &self.state.cache_version;
        version.store(version.load(Relaxed) | REPEATED, Relaxed);
        if let CachedPath::Net(envelope) = cache.way {
            drop(sending);
            return self.repeat_by_link(&envelope, message);
        }
        self.write_as_cached(&cache.way, message)
    }

    /// Call with no lock held, for a send that may follow the cache.
    #[inline(always)]
    pub(crate) fn repeat_by_link(
        self,
        envelope: &Envelope,
        message: &Outgoing<'_>,
    ) -> Option<usize> {
        pattern::note_send();
        let is_hurried = message.flags & libc::MSG_DONTWAIT != 0;
        self.socket
            .sender()
            .send_by_link(envelope, message.parts, is_hurried)
            .ok()
            .map(|()| message.bytes())
    }

    /// Whether a send may follow what `with_cache` once gave.
    #[inline(always)]
    pub(crate) fn may_follow_copy(
        self,
        cache: &SendCache,
        version: u64,
        message: &Outgoing<'_>,
        now: Tick,
    ) -> bool {
        self.has_cache(version) && self.may_follow(cache, message, now)
    }

    /// Like `send_as_cached` on this host, with no lock and with what `with_cache` once gave.
    #[inline(always)]
    pub(crate) fn send_by_copy_of_cache(
        self,
        cache: &SendCache,
        version: u64,
        message: &Outgoing<'_>,
        now: Tick,
    ) -> Option<usize> {
        if !self.may_follow_copy(cache, version, message, now) {
            return None;
        }
        let bytes = self.write_as_cached(&cache.way, message)?;
        if self.socket.kind() == Kind::Rds {
            stats::add(Counter::RdsSendQueued, 1);
        }
        Some(bytes)
    }

    #[inline(always)]
    fn may_follow(self, cache: &SendCache, message: &Outgoing<'_>, now: Tick) -> bool {
        message.control.is_empty()
            && cache.cacheable.key.matches(
                message.name,
                message.flags,
                self.inbox.state().revision(),
            )
            && message.bytes() <= cache.cacheable.max_bytes
            && cache.checked_at == now
            && cache.bindings == self.socket.runtime().bindings()
            && !self.socket.sender().is_corked()
            && !self.socket.gate().is_full_client()
            && !tap::was_on()
    }

    /// Never waits.
    #[inline(always)]
    fn write_as_cached(self, way: &CachedPath, message: &Outgoing<'_>) -> Option<usize> {
        let bytes = message.bytes();
        let (record, inbox, epoch) = match way {
            CachedPath::Inbox { record, inbox, epoch } => (record, &**inbox, *epoch),
            CachedPath::Ring { record, ring } => {
                pattern::note_send();
                ring.send(record, message.parts).then(|| self.socket.sender().count_sent(bytes))?;
                return Some(bytes);
            }
            CachedPath::Net(_) => return None,
            CachedPath::Members { record, inboxes } => {
                return multicast::send::to_cached(record, inboxes, message.parts, bytes);
            }
        };
        let is_open = epoch == inbox.epoch() && inbox.stalled_since().is_none();
        if !is_open || inbox.push(record, message.parts, bytes).is_err() {
            return None;
        }
        inbox.expect_more(pattern::note_local_send(), bytes);
        self.socket.sender().count_sent(bytes);
        Some(bytes)
    }

    /// Has sends like this one go `way`, for as long as the tick and the count of bindings last.
    pub(crate) fn cache(
        self,
        cacheable: Cacheable,
        way: CachedPath,
        (checked_at, bindings): (Tick, u32),
    ) {
        let cache = SendCache { cacheable, way, checked_at, bindings };
        self.set_cache(&mut self.state.sending.lock(), Some(cache));
    }

    #[inline(always)]
    pub(crate) fn has_cache(self, version: u64) -> bool {
        self.state.cache_version.load(Relaxed) == version
    }

    /// Whether the cache has served a send.
    #[inline(always)]
    pub(crate) fn has_repeated_itself(self) -> bool {
        self.state.cache_version.load(Relaxed) & REPEATED != 0
    }

    /// Shows the cache and its version, under a lock that `fork` takes.
    pub(crate) fn with_cache(self, work: impl FnOnce(&SendCache, u64)) {
        let sending = self.state.sending.lock();
        if let Some(cache) = &sending.cache {
            work(cache, self.state.cache_version.load(Relaxed));
        }
    }

    /// Outdates every copy of the cache too.
    #[inline(always)]
    pub(super) fn set_cache(self, sending: &mut Sending, cache: Option<SendCache>) {
        let version = &self.state.cache_version;
        version.store((version.load(Relaxed) | REPEATED) + 1, Relaxed);
        sending.cache = cache;
    }
}
