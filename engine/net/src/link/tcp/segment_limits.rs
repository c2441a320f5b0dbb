//! The hosts that only small segments reach, because the path drops large ones without a word.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use keelgram_sys::throttled;

/// With their headers, these fit the packets that every IPv6 path and every IPv4 host must take.
const STEPS: [usize; 2] = [1200, LEAST_BYTES];
pub const LEAST_BYTES: usize = 500;
/// As long as Linux believes a path's MTU.
const REMEMBERED_FOR: Duration = Duration::from_secs(600);
/// The session's next connection may go to another address of the same host, over the same path.
const SHARED_FOR: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
struct Limit {
    bytes: usize,
    found_at: Instant,
}

#[derive(Default)]
pub struct SegmentLimits {
    by_peer: BTreeMap<IpAddr, Limit>,
    latest: Option<Limit>,
}

impl SegmentLimits {
    pub fn get(&self, peer: IpAddr) -> Option<usize> {
        let own = self.by_peer.get(&peer).filter(|limit| limit.found_at.elapsed() < REMEMBERED_FOR);
        let shared = self.latest.as_ref().filter(|limit| limit.found_at.elapsed() < SHARED_FOR);
        own.into_iter().chain(shared).map(|limit| limit.bytes).min()
    }

    /// Notes that segments of `dropped_bytes` do not reach `peer`.
    pub fn lower(&mut self, peer: IpAddr, dropped_bytes: usize, now: Instant) {
        let Some(bytes) = STEPS.into_iter().find(|step| *step < dropped_bytes) else { return };
        self.by_peer.retain(|_, limit| now - limit.found_at < REMEMBERED_FOR);
        self.by_peer.insert(peer, *self.latest.insert(Limit { bytes, found_at: now }));
        throttled!(
            warn,
            "the path to {peer} drops TCP segments of {dropped_bytes} bytes and carries small ones: \
             using {bytes}; check its MTU"
        );
    }
}
