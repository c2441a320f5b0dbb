//! Keeps the flows' queues within the library's share of memory. A failed allocation would abort the
//! program, whereas a full queue only makes its sender wait.

use std::time::{Duration, Instant};

use keelgram_sys::memory::budget;

/// Queues may always hold this much, and below it nobody asks the kernel.
const ASSURED_BYTES: usize = 256 << 10;
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);
/// A queue grows by doubling.
const SLACK: usize = 2;

pub struct QueueBudget {
    most_bytes: usize,
    review_at: Instant,
}

impl QueueBudget {
    pub fn new(most_bytes: usize, now: Instant) -> Self {
        Self { most_bytes, review_at: now }
    }

    /// If it is time for a new limit for the queues, returns the slow call that works it out.
    #[inline]
    pub fn review(
        &mut self,
        queued_bytes: usize,
        now: Instant,
    ) -> Option<impl FnOnce() -> usize + use<>> {
        (queued_bytes >= ASSURED_BYTES && now >= self.review_at).then(|| {
            self.review_at = now + REVIEW_INTERVAL;
            let most_bytes = self.most_bytes;
            move || {
                let share = budget::heap_share(queued_bytes * SLACK) / SLACK;
                share.clamp(2 * ASSURED_BYTES, most_bytes)
            }
        })
    }
}
