//! The path map: which pairs of rails join two endpoints, and which to try next.

use std::collections::VecDeque;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use crate::config::{Config, LocalNetwork};
use crate::link::LinkKind;
use crate::wire::{Listener, MAX_LISTENERS};

/// How long after failing a path is first tried for a return. It doubles while the path flaps.
const FIRST_REST: Duration = Duration::from_millis(500);
const MAX_REST: Duration = Duration::from_secs(4);
/// A path that carried a session for this long has stopped flapping.
const FORGIVEN_AFTER: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    pub link: LinkKind,
    pub local: IpAddr,
    pub remote: IpAddr,
}

impl fmt::Display for Path {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?} from {} to {}", self.link, self.local, self.remote)
    }
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    path: Path,
    port: u16,
    is_withdrawn: bool,
}

#[derive(Clone, Copy, Debug)]
struct Failure {
    path: Path,
    rest: Duration,
    rested_at: Instant,
}

#[derive(Debug, Default)]
pub(super) struct PathMap {
    listeners: Vec<Listener>,
    shares_memory: bool,
    /// A last resort: news that a rail is back may have had no path to come by.
    withdrawn: Vec<Listener>,
    /// Best first.
    entries: Vec<Entry>,
    /// Kept apart from the entries, since a flapping path leaves the map and comes back.
    failures: Vec<Failure>,
}

impl PathMap {
    pub(super) fn set_shares_memory(&mut self, shares_memory: bool) {
        self.shares_memory = shares_memory;
    }

    pub(super) fn set_listeners(&mut self, listeners: Vec<Listener>) {
        let rail = |listener: &Listener| (listener.link, listener.address.ip());
        self.withdrawn.splice(..0, std::mem::replace(&mut self.listeners, listeners));
        self.withdrawn.retain(|old| self.listeners.iter().all(|new| rail(new) != rail(old)));
        self.withdrawn.truncate(MAX_LISTENERS);
    }

    /// Works the map out afresh for the session between the addresses `own` and `peer`, so that it
    /// depends on the present state of both ends and not on the order of events.
    pub(super) fn rebuild(
        &mut self,
        config: &Config,
        network: &LocalNetwork,
        own: IpAddr,
        peer: IpAddr,
    ) {
        let joins = |local: IpAddr, remote: IpAddr| {
            let is_routable = !network.is_attached(remote) && config.admits(network, remote);
            local.is_ipv4() == remote.is_ipv4()
                && local.is_loopback() == remote.is_loopback()
                // Hosts often share a private bridge address, which would lead back here.
                && (network.is_local(peer) || !network.is_local(remote))
                && (network.are_neighbours(local, remote)
                    || (local, remote) == (own, peer)
                    || is_routable)
        };
        self.entries.clear();
        if self.shares_memory {
            let path = Path { link: LinkKind::Shm, local: own, remote: peer };
            self.entries.push(Entry { path, port: 0, is_withdrawn: false });
        }
        for (listeners, is_withdrawn) in [(&self.listeners, false), (&self.withdrawn, true)] {
            for far in listeners {
                for near in network.listeners.iter().filter(|near| near.link == far.link) {
                    let (local, remote) = (near.address.ip(), far.address.ip());
                    if joins(local, remote) {
                        let path = Path { link: far.link, local, remote };
                        self.entries.push(Entry { path, port: far.address.port(), is_withdrawn });
                    }
                }
            }
        }
        self.entries.sort_by_key(|&Entry { path, is_withdrawn, .. }| {
            let link = config.links.iter().position(|link| *link == path.link);
            let rail = network.rails.iter().position(|rail| *rail == path.local);
            let chosen_rail = rail.filter(|_| config.rails_are_ranked);
            let is_routed = !network.are_neighbours(path.local, path.remote);
            let is_indirect = (path.remote != peer, path.local != own, is_routed);
            let is_other_family = path.local.is_ipv4() != own.is_ipv4();
            (is_withdrawn, link, chosen_rail, is_indirect, is_other_family, rail, path.remote)
        });
    }

    pub(super) fn listener(&self, path: Path) -> Option<SocketAddr> {
        let entry = self.entries.iter().find(|entry| entry.path == path)?;
        Some(SocketAddr::new(path.remote, entry.port))
    }

    /// The paths that the peer offers now, best first.
    pub(super) fn offered(&self) -> impl Iterator<Item = Path> {
        self.entries.iter().filter(|entry| !entry.is_withdrawn).map(|entry| entry.path)
    }

    /// Every path in the order to try them: the one that `failed` goes to the back of its link's.
    pub(super) fn rotation(&self, failed: Option<Path>) -> VecDeque<Path> {
        let mut entries = self.entries.clone();
        let class = |entry: &Entry| (entry.is_withdrawn, entry.path.link);
        for peers in entries.chunk_by_mut(|left, right| class(left) == class(right)) {
            peers.sort_by_key(|entry| Some(entry.path) == failed);
        }
        entries.iter().map(|entry| entry.path).collect()
    }

    /// The paths that rank above `current` and have rested since they last failed.
    pub(super) fn worth_returning_to(
        &self,
        current: Path,
        now: Instant,
    ) -> impl Iterator<Item = Path> {
        let rank = self.entries.iter().position(|entry| entry.path == current);
        self.offered().take(rank.unwrap_or(0)).filter(move |path| {
            !self.failures.iter().any(|failure| failure.path == *path && now < failure.rested_at)
        })
    }

    /// Notes that `path` failed under the session, after carrying it for `served`.
    pub(super) fn note_failure(&mut self, path: Path, served: Duration, now: Instant) {
        let rest = match self.take_failure(path, now) {
            Some(failure) if served < FORGIVEN_AFTER => (failure.rest * 2).min(MAX_REST),
            _ => FIRST_REST,
        };
        self.failures.push(Failure { path, rest, rested_at: now + rest });
    }

    /// Notes that `path` is not back yet, which is no sign of flapping.
    pub(super) fn note_failed_trial(&mut self, path: Path, now: Instant) {
        let rest = self.take_failure(path, now).map_or(FIRST_REST, |failure| failure.rest);
        self.failures.push(Failure { path, rest, rested_at: now + FIRST_REST });
    }

    fn take_failure(&mut self, path: Path, now: Instant) -> Option<Failure> {
        self.failures.retain(|failure| now < failure.rested_at + FORGIVEN_AFTER);
        let index = self.failures.iter().position(|failure| failure.path == path)?;
        Some(self.failures.swap_remove(index))
    }
}
