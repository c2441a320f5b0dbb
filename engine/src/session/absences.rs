//! Hosts and ports that no link reaches. New UDP flows to them use the kernel without waiting.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use super::wire::Ends;
use crate::envelope::Kind;
use crate::stats::Counter;

pub const SILENCE_REMEMBERED: Duration = Duration::from_secs(30);
const MAX_ABSENCES: usize = 4096;

#[derive(Clone, Copy)]
pub struct Absence {
    pub reason: Counter,
    pub until: Instant,
    /// When a new flow may ask again, which it does without waiting for the answer.
    pub ask_at: Instant,
}

/// By address, and by port unless the whole host is meant.
#[derive(Default)]
pub struct Absences(BTreeMap<(IpAddr, Option<u16>), Absence>);

impl Absences {
    pub fn insert(&mut self, host: IpAddr, port: Option<u16>, absence: Absence) {
        if self.0.len() >= MAX_ABSENCES {
            self.0.pop_first();
        }
        self.0.insert((host, port), absence);
    }

    pub fn find(&self, ends: Ends, now: Instant) -> Option<Absence> {
        let known = keys(ends.destination).into_iter().filter_map(|key| self.0.get(&key));
        known.copied().find(|absence| ends.kind == Kind::Udp && now < absence.until)
    }

    /// One flow is asking, so that others need not before `until`.
    pub fn postpone(&mut self, destination: SocketAddr, until: Instant) {
        for key in keys(destination) {
            self.0.entry(key).and_modify(|absence| absence.ask_at = absence.ask_at.max(until));
        }
    }

    /// An engine has answered for `destination`, which says nothing yet of the links.
    pub fn note_engine(&mut self, destination: SocketAddr) {
        for key in keys(destination) {
            if self.0.get(&key).is_some_and(|old| old.reason == Counter::FallbackNoEngine) {
                self.0.remove(&key);
            }
        }
    }

    pub fn remove(&mut self, destination: SocketAddr) {
        keys(destination).iter().for_each(|key| _ = self.0.remove(key));
    }
}

fn keys(destination: SocketAddr) -> [(IpAddr, Option<u16>); 2] {
    [(destination.ip(), None), (destination.ip(), Some(destination.port()))]
}
