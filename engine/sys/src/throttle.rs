//! A bound on how often one kind of warning is logged.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::time::{ClockId, clock_gettime};

const BURST: u64 = 5;
const INTERVAL_SECONDS: u64 = 10;

/// Logs as `tracing` does, at a bounded rate for each place that calls it.
#[macro_export]
macro_rules! throttled {
    ($level:ident, $($message:tt)*) => {{
        static THROTTLE: $crate::Throttle = $crate::Throttle::new();
        if THROTTLE.allow() {
            ::tracing::$level!($($message)*);
        }
    }};
}

/// Allows a burst of five, and then one every ten seconds.
#[derive(Debug, Default)]
pub struct Throttle {
    /// The second at which the whole burst is available again.
    rested_at: AtomicU64,
}

impl Throttle {
    pub const fn new() -> Self {
        Self { rested_at: AtomicU64::new(0) }
    }

    pub fn allow(&self) -> bool {
        self.allow_at(clock_gettime(ClockId::MonotonicCoarse).tv_sec.unsigned_abs())
    }

    fn allow_at(&self, now: u64) -> bool {
        let spend = |rested_at: u64| {
            Some(rested_at.max(now) + INTERVAL_SECONDS)
                .filter(|later| later - now <= BURST * INTERVAL_SECONDS)
        };
        self.rested_at.fetch_update(Relaxed, Relaxed, spend).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_followed_by_a_trickle() {
        let throttle = Throttle::new();
        let allowed_at = |now| (0..100).filter(|_| throttle.allow_at(now)).count();
        assert_eq!([100, 109, 110, 130, 1000].map(allowed_at), [5, 0, 1, 2, 5]);
    }
}
