//! How to write a stream of long payloads.
//!
//! Through the caches is much the quicker way if the reader's processor shares one with ours, and
//! much the slower if not. Threads move, and a virtual machine hides which it is. So both are timed.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// Each period of this many writes begins with a trial of each way.
const PERIOD: u32 = 1024;
const TRIAL: u32 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Way {
    PastCache,
    ThroughCache,
}

/// Threads may race on it, since a wrong choice costs only time.
#[derive(Default)]
pub(crate) struct LongCopies {
    writes: AtomicU32,
    /// By `Way`: nanoseconds for each KiB, summed over its last trial.
    costs: [AtomicU32; 2],
}

impl LongCopies {
    /// Has `write` copy `bytes` in the way that it is given.
    #[inline(never)]
    pub(crate) fn write(&self, bytes: usize, write: impl FnOnce(Way)) {
        let (way, is_trial) = self.next();
        let began = is_trial.then(Instant::now);
        write(way);
        if let Some(began) = began {
            self.charge(way, bytes, began.elapsed());
        }
    }

    fn next(&self) -> (Way, bool) {
        let turn = self.writes.load(Relaxed);
        self.writes.store((turn + 1) % PERIOD, Relaxed);
        if turn == 0 {
            self.costs.iter().for_each(|cost| cost.store(0, Relaxed));
        }
        let [past, through] = self.costs.each_ref().map(|cost| cost.load(Relaxed));
        match turn / TRIAL {
            0 => (Way::PastCache, true),
            1 => (Way::ThroughCache, true),
            _ if through < past => (Way::ThroughCache, false),
            _ => (Way::PastCache, false),
        }
    }

    fn charge(&self, way: Way, bytes: usize, time: Duration) {
        let each_kib = time.as_nanos() * 1024 / bytes.max(1) as u128;
        let cost = &self.costs[way as usize];
        let sum = u128::from(cost.load(Relaxed)) + each_kib;
        cost.store(sum.try_into().unwrap_or(u32::MAX), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_period_takes_the_way_that_was_quicker_in_its_trials() {
        let copies = LongCopies::default();
        for quick in [Way::ThroughCache, Way::PastCache, Way::ThroughCache] {
            let slow_writes = (0..PERIOD).filter(|_| {
                let (way, is_trial) = copies.next();
                if is_trial {
                    copies.charge(
                        way,
                        8192,
                        Duration::from_nanos(if way == quick { 250 } else { 700 }),
                    );
                }
                way != quick
            });
            assert_eq!(slow_writes.count(), TRIAL as usize);
        }
    }
}
