//! Hosts and ports that no link reaches. New UDP flows to them use the kernel without waiting.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use crate::datagram::Kind;
use crate::flow::FIRST_PAUSE;
use crate::reason::Fallback;
use crate::wire::FlowAddrs;

const SILENCE_REMEMBERED: Duration = Duration::from_secs(30);
/// Linux sends a host one ICMP error a second, so asking more often would meet silence.
const REFUSAL_REMEMBERED: Duration = Duration::from_secs(1);
const MAX_ENTRIES: usize = 4096;

#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub reason: Fallback,
    /// When a new flow may ask again, which it does without waiting for the answer.
    pub ask_at: Instant,
    until: Instant,
}

/// By address, and by port unless the whole host is meant.
#[derive(Default)]
pub(super) struct NegativeCache(BTreeMap<(IpAddr, Option<u16>), Entry>);

impl NegativeCache {
    pub(super) fn find(&self, addrs: FlowAddrs, now: Instant) -> Option<Entry> {
        let known = keys(addrs.destination).into_iter().filter_map(|key| self.0.get(&key));
        known.copied().find(|entry| addrs.kind == Kind::Udp && now < entry.until)
    }

    /// No endpoint has answered for this port, or for any with `None`.
    pub(super) fn note_absent(
        &mut self,
        host: IpAddr,
        port: Option<u16>,
        by_icmp: bool,
        now: Instant,
    ) {
        let until = now + if by_icmp { REFUSAL_REMEMBERED } else { SILENCE_REMEMBERED };
        let entry = Entry { reason: Fallback::NoEngine, ask_at: now + FIRST_PAUSE, until };
        self.insert((host, port), entry);
    }

    /// The host has an endpoint, and links to it should not be tried again for `rest`.
    pub(super) fn note_unlinked(&mut self, host: IpAddr, rest: Duration, now: Instant) {
        let (ask_at, until) = (now + rest, now + SILENCE_REMEMBERED);
        self.insert((host, None), Entry { reason: Fallback::NoLink, ask_at, until });
    }

    /// One flow is asking, so that others need not before `until`.
    pub(super) fn postpone(&mut self, destination: SocketAddr, until: Instant) {
        for key in keys(destination) {
            self.0.entry(key).and_modify(|entry| entry.ask_at = entry.ask_at.max(until));
        }
    }

    /// An endpoint has answered for `destination`, which says nothing yet of the links.
    pub(super) fn note_answer(&mut self, destination: SocketAddr) {
        for key in keys(destination) {
            if self.0.get(&key).is_some_and(|old| old.reason == Fallback::NoEngine) {
                self.0.remove(&key);
            }
        }
    }

    pub(super) fn remove(&mut self, destination: SocketAddr) {
        keys(destination).iter().for_each(|key| _ = self.0.remove(key));
    }

    fn insert(&mut self, key: (IpAddr, Option<u16>), entry: Entry) {
        if self.0.len() >= MAX_ENTRIES {
            self.0.pop_first();
        }
        self.0.insert(key, entry);
    }
}

fn keys(destination: SocketAddr) -> [(IpAddr, Option<u16>); 2] {
    [(destination.ip(), None), (destination.ip(), Some(destination.port()))]
}
