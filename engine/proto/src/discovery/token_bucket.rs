//! A limit on a rate, which lets one second's worth come at once.

use std::time::{Duration, Instant};

pub(super) struct TokenBucket {
    full_at: Instant,
}

impl TokenBucket {
    pub(super) fn new(now: Instant) -> Self {
        Self { full_at: now }
    }

    /// Says whether there was a token.
    pub(super) fn take(&mut self, now: Instant, per_second: u32) -> bool {
        const SECOND: Duration = Duration::from_secs(1);
        let full_at = self.full_at.max(now) + SECOND / per_second;
        let is_allowed = full_at - now <= SECOND;
        if is_allowed {
            self.full_at = full_at;
        }
        is_allowed
    }
}
