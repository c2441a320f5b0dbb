//! The RDMA groups that this process has joined.
//!
//! Joining and leaving are slow and run foreign code, so the background thread does them with the
//! engine unlocked. Until then, and after any failure, the sessions carry the feed.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use keelgram_net::link::Fabric;
use keelgram_sys::background::Handle;
use keelgram_sys::throttled;

use super::engine::Engine;
use super::stripe::Stripe;
use super::{Duty, Multicast};

/// How long one is kept that nothing asks for, and how soon one that failed is tried again.
pub(super) const REVIEW: Duration = Duration::from_secs(1);
/// Each takes five descriptors, and locks up to 1.3 MiB.
const MAX_JOINED: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    pub local: IpAddr,
    pub group: IpAddr,
    pub is_sender: bool,
}

pub(super) struct Joined {
    /// Ends before the descriptor that it watches closes.
    _task: Handle,
    pub fabric: Fabric,
}

struct Entry {
    joined: Option<Joined>,
    /// What [`Fabric::place`] last said. It holds while the fabric is lent to its task.
    place: Option<(u32, usize)>,
    has_failed: bool,
    wanted_at: Instant,
    tried_at: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Fabrics(BTreeMap<Key, Entry>);

impl Fabrics {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether some group has been asked for, and never tried.
    pub fn has_request(&self) -> bool {
        self.0.values().any(|entry| entry.tried_at.is_none())
    }

    pub fn ask_for(&mut self, key: Key, now: Instant) -> Option<(u32, usize)> {
        let new =
            Entry { joined: None, place: None, has_failed: false, wanted_at: now, tried_at: None };
        let entry = self.0.entry(key).or_insert(new);
        entry.wanted_at = now;
        entry.place.filter(|_| !entry.has_failed)
    }

    pub fn send(&mut self, key: Key, header: &[u8], payload: &[u8]) {
        if let Some(Entry { joined: Some(joined), has_failed: has_failed @ false, .. }) =
            self.0.get_mut(&key)
        {
            *has_failed = joined.fabric.send(header, payload).is_err();
        }
    }

    fn take(&mut self, key: Key) -> Option<Joined> {
        self.0.get_mut(&key)?.joined.take()
    }

    fn put(&mut self, key: Key, joined: Joined) {
        if let Some(entry) = self.0.get_mut(&key) {
            (entry.place, entry.joined) = (joined.fabric.place(), Some(joined));
        }
    }

    fn note_failure(&mut self, key: Key) {
        self.0.get_mut(&key).into_iter().for_each(|entry| entry.has_failed = true);
    }

    fn joined(&self) -> usize {
        self.0.values().filter(|entry| entry.joined.is_some()).count()
    }

    /// Returns those to leave, and those to join.
    fn review(&mut self, now: Instant) -> (Vec<Joined>, Vec<Key>) {
        let (mut unwanted, mut wanted) = (Vec::new(), Vec::new());
        self.0.retain(|key, entry| {
            let is_wanted = now - entry.wanted_at < 2 * REVIEW;
            if !is_wanted || std::mem::take(&mut entry.has_failed) {
                entry.place = None;
                unwanted.extend(entry.joined.take());
            } else if entry.joined.is_none() && entry.tried_at.is_none_or(|at| now - at >= REVIEW) {
                entry.tried_at = Some(now);
                wanted.push(*key);
            }
            is_wanted
        });
        (unwanted, wanted)
    }
}

impl Key {
    fn stripe(self, multicast: Multicast) -> Stripe {
        match self.is_sender {
            true => Stripe::for_group(multicast, self.group),
            false => Stripe::for_receiving(multicast),
        }
    }
}

pub(super) fn join_and_leave(multicast: Multicast) {
    let (mut joined, mut wanted) = (0, Vec::new());
    for stripe in Stripe::all(multicast) {
        let review = |it: &mut Engine| (it.fabrics().review(Instant::now()), it.fabrics().joined());
        let ((unwanted, keys), count) = stripe.with_engine(review).unwrap_or_default();
        drop(unwanted);
        joined += count;
        wanted.extend(keys);
    }
    wanted.retain(|key| multicast.runtime.shards().first().has_verbs_at(key.local));
    for key in wanted.into_iter().take(MAX_JOINED.saturating_sub(joined)) {
        let joined = Fabric::join(key.local, key.group, key.is_sender).and_then(|fabric| {
            Ok(Joined { _task: multicast.start_task(Duty::Fabric(key), fabric.as_fd())?, fabric })
        });
        match joined {
            Ok(joined) => {
                _ = key.stripe(multicast).with_engine(|engine| engine.fabrics().put(key, joined))
            }
            Err(error) => complain(key, &error),
        }
    }
}

/// A fabric's descriptor is readable.
pub(super) fn serve(multicast: Multicast, key: Key) {
    let stripe = key.stripe(multicast);
    let Some(Some(mut joined)) = stripe.with_engine(|it| it.fabrics().take(key)) else { return };
    let followed = joined.fabric.follow_events();
    let receive = |engine: &mut Engine| {
        let received = followed.and_then(|()| engine.read_fabric(&mut joined.fabric));
        match received {
            Ok(()) => {
                engine.fabrics().put(key, joined);
                None
            }
            Err(error) => {
                engine.fabrics().note_failure(key);
                Some((joined, error))
            }
        }
    };
    if let Some((_failed, error)) = stripe.drive(receive).flatten() {
        complain(key, &error);
    }
}

fn complain(Key { local, group, .. }: Key, error: &io::Error) {
    throttled!(info, "{group} at {local} uses sessions, and not RDMA multicast: {error}");
}
