//! Clocks cheap enough for the fast path, and comparable between processes.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// A reading of the coarse monotonic clock in nanoseconds. It changes once a scheduler tick.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tick(pub u64);

impl Tick {
    #[inline]
    pub fn now() -> Self {
        Self(nanoseconds(ClockId::MonotonicCoarse))
    }

    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    pub fn after(self, delay: Duration) -> Self {
        Self(self.0.saturating_add(delay.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}

/// Nanoseconds since 1970.
pub fn wall_time() -> u64 {
    nanoseconds(ClockId::Realtime)
}

#[inline]
fn nanoseconds(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    (time.tv_sec as u64).wrapping_mul(1_000_000_000).wrapping_add(time.tv_nsec as u64)
}
