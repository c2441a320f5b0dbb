//! Answering the way one was asked.
//!
//! A request that came by kernel UDP may have had its addresses translated, which only a reply through
//! the kernel undoes. So a socket on a listed port remembers who last reached it that way.
//!
//! Two such sockets could keep each other on the kernel for ever. So one that has fallen back for a
//! reason of its own takes what then comes by kernel for an answer, and goes on trying its route.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use keelgram_sys::clock::Tick;
use keelgram_sys::sockaddr;

/// As long as Linux keeps the translation of a request that has had no reply.
const ASKED_SECONDS: u16 = 30;
/// Outlasts the mark that the fallback left at the other end.
const FELL_BACK_SECONDS: u16 = 2 * ASKED_SECONDS;
const BUCKETS: usize = 2048;

/// A cache for all of the process's sockets, in which the oldest mark of a bucket gives way. Races cost
/// at most a mark, and pages that are never written take no memory.
static MARKS: [[AtomicU64; 4]; BUCKETS] = [const { [const { AtomicU64::new(0) }; 4] }; BUCKETS];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reason {
    Asked,
    FellBack,
}

/// `| key: 47 | fell back: 1 | second: 16 |`, or 0.
#[derive(Clone, Copy)]
struct Mark(u64);

impl Mark {
    const KEY_SHIFT: u32 = 17;

    fn new(key: u64, reason: Reason, now: Tick) -> Self {
        Self(key << Self::KEY_SHIFT | (reason as u64) << 16 | u64::from(second(now)))
    }

    fn age(self, now: Tick) -> u16 {
        if self.0 == 0 { u16::MAX } else { second(now).wrapping_sub(self.0 as u16) }
    }

    fn reason(self, now: Tick) -> Option<Reason> {
        let (reason, life) = match self.0 & 1 << 16 {
            0 => (Reason::Asked, ASKED_SECONDS),
            _ => (Reason::FellBack, FELL_BACK_SECONDS),
        };
        (self.age(now) <= life).then_some(reason)
    }
}

fn second(now: Tick) -> u16 {
    (now.0 / 1_000_000_000) as u16
}

/// One socket's view of the marks.
pub(crate) struct Askers {
    cookie: u64,
    has_had_any: AtomicBool,
}

impl Askers {
    pub fn of(cookie: u64) -> Self {
        Self { cookie, has_had_any: AtomicBool::new(false) }
    }

    #[inline(always)]
    pub fn may_have_any(&self) -> bool {
        self.has_had_any.load(Relaxed)
    }

    pub fn contains(&self, peer: SocketAddr, now: Tick) -> bool {
        self.may_have_any() && self.reason(peer, now) == Some(Reason::Asked)
    }

    /// A datagram has come by the kernel. Returns whether that changes the way back.
    pub fn note_kernel(&self, peer: SocketAddr, now: Tick) -> bool {
        self.has_had_any.store(true, Relaxed);
        self.mark(peer, Reason::Asked, now)
    }

    /// A routed datagram has come. Returns whether that changes the way back.
    pub fn note_routed(&self, peer: SocketAddr) -> bool {
        let place = find(self.key(peer));
        let is_asker =
            |it: &&AtomicU64| Mark(it.load(Relaxed)).reason(Tick::now()) == Some(Reason::Asked);
        place.filter(is_asker).inspect(|place| place.store(0, Relaxed)).is_some()
    }

    pub fn note_fallback(&self, peer: SocketAddr, now: Tick) {
        self.mark(peer, Reason::FellBack, now);
    }

    /// The first reason stands for as long as it is renewed. Returns whether this one is new.
    fn mark(&self, peer: SocketAddr, reason: Reason, now: Tick) -> bool {
        let (key, before) = (self.key(peer), self.reason(peer, now));
        let oldest = || bucket(key).iter().max_by_key(|it| Mark(it.load(Relaxed)).age(now));
        if let Some(place) =
            find(key).or_else(oldest).filter(|_| before.is_none_or(|it| it == reason))
        {
            place.store(Mark::new(key, reason, now).0, Relaxed);
        }
        before.is_none()
    }

    fn reason(&self, peer: SocketAddr, now: Tick) -> Option<Reason> {
        Mark(find(self.key(peer))?.load(Relaxed)).reason(now)
    }

    /// Never 0.
    fn key(&self, peer: SocketAddr) -> u64 {
        let [high, low] = sockaddr::ip_words(peer.ip());
        let mix = |hash: u64, word: u64| {
            (hash.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        ([self.cookie, high, low, peer.port().into(), 0].into_iter().fold(0, mix)
            >> Mark::KEY_SHIFT)
            .max(1)
    }
}

fn bucket(key: u64) -> &'static [AtomicU64; 4] {
    &MARKS[(key >> 32) as usize % BUCKETS]
}

fn find(key: u64) -> Option<&'static AtomicU64> {
    bucket(key).iter().find(|place| place.load(Relaxed) >> Mark::KEY_SHIFT == key)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn peer(port: u16) -> SocketAddr {
        ([10, 0, 0, 1], port).into()
    }

    #[test]
    fn a_peer_is_answered_by_kernel_until_it_is_routed_or_long_silent() {
        let (askers, other_socket, now) = (Askers::of(1), Askers::of(2), Tick::now());
        assert!((1..=500).all(|port| askers.note_kernel(peer(port), now)));
        assert!((1..=500).all(|port| askers.contains(peer(port), now)));
        assert!(other_socket.note_kernel(peer(1), now) && !other_socket.contains(peer(2), now));
        assert!(askers.note_routed(peer(1)) && !askers.contains(peer(1), now));
        assert!(!askers.contains(peer(2), now.after(Duration::from_secs(32))));
    }

    #[test]
    fn the_answer_to_a_fallback_is_no_request() {
        let (askers, now) = (Askers::of(3), Tick::now());
        askers.note_fallback(peer(1), now);
        assert!(!askers.note_kernel(peer(1), now) && !askers.contains(peer(1), now));
        askers.note_kernel(peer(2), now);
        askers.note_fallback(peer(2), now);
        assert!(askers.contains(peer(2), now));
    }
}
