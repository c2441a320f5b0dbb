//! Makes one story of what several processes saw: in order of time, and each datagram once.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use keelgram_ops::stats::tap::{Direction, Sighting};
use keelgram_sys::clock;

/// A sender copies its datagram after the send, by when the answer may have been copied.
const HOLD: Duration = Duration::from_millis(50);
/// More than a socket can queue, so that a sent datagram is remembered until it is read.
const REMEMBERED: usize = 1 << 18;

pub struct Datagram {
    pub seen: Sighting,
    pub payload: Box<[u8]>,
}

#[derive(Default)]
pub struct Timeline {
    held: Vec<Datagram>,
    twins: Twins,
}

impl Timeline {
    pub fn add(&mut self, mut seen: Sighting, payload: &[u8]) {
        // A time in the future would be held for ever.
        seen.time = seen.time.min(clock::wall_time());
        self.held.push(Datagram { seen, payload: payload.into() });
    }

    /// Those that no earlier one is likely to follow or, at the end, all.
    pub fn take(&mut self, is_end: bool) -> impl Iterator<Item = Datagram> {
        self.held.sort_by_key(|it| it.seen.time);
        let settled = clock::wall_time().saturating_sub(HOLD.as_nanos() as u64);
        let count = self.held.partition_point(|it| is_end || it.seen.time < settled);
        self.held.drain(..count).filter(|it| self.twins.is_first(it))
    }
}

/// Pairs a sender's copy of a datagram with its receiver's, when both are being captured.
#[derive(Default)]
struct Twins {
    hasher: RandomState,
    /// Sent less received, of each kind of equal datagrams. The older table is forgotten whole.
    newer: HashMap<u64, i64>,
    older: HashMap<u64, i64>,
}

impl Twins {
    fn is_first(&mut self, Datagram { seen, payload }: &Datagram) -> bool {
        let envelope = seen.envelope;
        let key =
            self.hasher.hash_one((envelope.kind, envelope.source, envelope.destination, payload));
        let before = self.newer.remove(&key).or_else(|| self.older.remove(&key)).unwrap_or(0);
        let after = before + if seen.direction == Direction::Sent { 1 } else { -1 };
        if after != 0 {
            self.newer.insert(key, after);
        }
        if self.newer.len() == REMEMBERED {
            self.older = std::mem::take(&mut self.newer);
        }
        after.abs() > before.abs()
    }
}

#[cfg(test)]
mod tests {
    use keelgram_proto::{Envelope, Kind};

    use super::*;

    #[test]
    fn equal_datagrams_all_appear_and_none_twice() {
        use Direction::*;
        let (source, destination) = (([127, 0, 0, 1], 1).into(), ([127, 0, 0, 1], 2).into());
        let envelope = Envelope { kind: Kind::Udp, source, destination, tos: 0, ttl: 64 };
        let mut timeline = Timeline::default();
        for (time, direction, payload) in [
            (6, Received, b"a"),
            (2, Received, b"a"),
            (4, Received, b"b"),
            (1, Sent, b"a"),
            (3, Sent, b"a"),
            (5, Sent, b"a"),
        ] {
            let seen = Sighting { envelope, direction, time, bytes: 1, segment_bytes: 0 };
            timeline.add(seen, payload);
        }
        assert_eq!(timeline.take(false).map(|it| it.seen.time).collect::<Vec<_>>(), [1, 3, 4, 5]);
    }
}
