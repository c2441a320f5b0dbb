//! Who waits for packets: the program's threads while they keep at it, else the background thread.
//!
//! If both did, every datagram would wake two threads.

use std::time::{Duration, Instant};

/// How long the background thread stands back after the program last polled.
const LEASE: Duration = Duration::from_millis(2);
/// The lease doubles this many times while the program keeps polling, since each look at it may take
/// the program's processor.
const MAX_DOUBLINGS: u32 = 3;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Poller {
    /// The background thread waits on the links.
    #[default]
    Background,
    /// It looks again at this time.
    Leased(Instant),
    /// A thread of the program sleeps on the links, and will say when it stops.
    Armed,
}

#[derive(Default)]
pub struct PollerLease {
    poller: Poller,
    armed_threads: usize,
    has_program_polled: bool,
    renewals: u32,
}

impl PollerLease {
    pub fn program_polls(&mut self) {
        self.has_program_polled = true;
    }

    pub fn on_armed(&mut self) {
        self.armed_threads += 1;
    }

    pub fn on_disarmed(&mut self, now: Instant) {
        self.armed_threads -= 1;
        if self.armed_threads == 0 && self.poller == Poller::Armed {
            self.poller = Poller::Leased(now + LEASE);
        }
    }

    /// Decides the background thread's part each time it runs.
    pub fn renew(&mut self, now: Instant) {
        if matches!(self.poller, Poller::Leased(until) if now < until) {
            return;
        }
        let is_renewed = self.has_program_polled && matches!(self.poller, Poller::Leased(_));
        self.renewals = if is_renewed { MAX_DOUBLINGS.min(self.renewals + 1) } else { 0 };
        self.poller = match (std::mem::take(&mut self.has_program_polled), self.armed_threads) {
            (true, _) => Poller::Leased(now + LEASE * (1 << self.renewals)),
            (false, 0) => Poller::Background,
            (false, _) => Poller::Armed,
        };
    }

    pub fn is_background_polling(&self) -> bool {
        self.poller == Poller::Background
    }

    /// Whether a thread may be asleep on the links, which must therefore stay armed.
    pub fn has_sleeper(&self) -> bool {
        self.is_background_polling() || self.armed_threads > 0
    }

    /// When the background thread must run, given the engine's next timer. During a lease the
    /// program's polls run the timers.
    pub fn deadline(&self, timer: Option<Instant>) -> Option<Instant> {
        match self.poller {
            Poller::Leased(until) => Some(until),
            Poller::Background | Poller::Armed => timer,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_program_is_looked_at_less_often_and_an_absent_one_is_relieved() {
        let (mut lease, mut now) = (PollerLease::default(), Instant::now());
        let timer = Some(now);
        let mut renew = |has_polled| {
            lease.has_program_polled = has_polled;
            lease.renew(now);
            let until = lease.deadline(timer).filter(|_| !lease.is_background_polling())?;
            Some((until - std::mem::replace(&mut now, until)).as_millis())
        };
        assert_eq!([true; 5].map(&mut renew), [2, 4, 8, 16, 16].map(Some));
        assert_eq!([false, true].map(&mut renew), [None, Some(2)]);
    }
}
