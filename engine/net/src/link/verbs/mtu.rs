//! Paths that have dropped packets as large as both of their ends allow.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

/// The largest that fits a plain Ethernet frame.
const STANDARD_MTU: usize = 1024;
const LEAST_MTU: usize = 256;
/// The switch may have been put right since.
const REMEMBERED_FOR: Duration = Duration::from_secs(600);
const MAX_PATHS: usize = 4096;

/// By the peer's address. Only the accepting end's matter, because it chooses the MTU.
#[derive(Default)]
pub struct NarrowPaths(BTreeMap<IpAddr, (usize, Instant)>);

impl NarrowPaths {
    /// The largest MTU that is worth trying.
    pub fn ceiling(&self, peer: IpAddr, now: Instant) -> usize {
        self.0.get(&peer).filter(|(_, until)| now < *until).map_or(usize::MAX, |(mtu, _)| *mtu)
    }

    /// A small packet crossed, and one of `mtu` bytes did not. Returns the new ceiling, if it fell.
    pub fn note_loss(&mut self, peer: IpAddr, mtu: usize, now: Instant) -> Option<usize> {
        let lower = (mtu / 2).clamp(LEAST_MTU, STANDARD_MTU);
        self.0.retain(|_, (_, until)| now < *until);
        (lower < self.ceiling(peer, now) && self.0.len() < MAX_PATHS).then(|| {
            self.0.insert(peer, (lower, now + REMEMBERED_FOR));
            lower
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ceiling_falls_once_for_each_size_and_is_forgotten() {
        let (mut paths, now) = (NarrowPaths::default(), Instant::now());
        let path = IpAddr::from([10, 0, 0, 2]);
        let lowered = [4096, 4096, 1024, 512, 256].map(|mtu| paths.note_loss(path, mtu, now));
        assert_eq!(lowered, [Some(1024), None, Some(512), Some(256), None]);
        assert_eq!(paths.ceiling(path, now), 256);
        assert_eq!(paths.ceiling(path, now + REMEMBERED_FOR), usize::MAX);
    }
}
