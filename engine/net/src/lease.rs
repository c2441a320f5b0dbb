//! Who waits for packets: the program's threads while they keep at it, else the background thread.
//!
//! If both did, every datagram would wake two threads. For the same reason only *leaders* sleep on the
//! links. Other sleepers follow: they are woken by their sockets, once a leader has delivered.

use std::time::{Duration, Instant};

/// How long the background thread stands back after the program last polled.
const LEASE: Duration = Duration::from_millis(2);
/// The lease doubles this many times while the program keeps polling, since each look at it may take
/// the program's processor.
const MAX_DOUBLINGS: u32 = 3;
/// With just one, a thread that waits for ever on a quiet socket would make a busy one follow.
const MAX_LEADERS: usize = 2;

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
    leaders: usize,
    followers: usize,
    has_program_polled: bool,
    renewals: u32,
}

impl PollerLease {
    pub fn program_polls(&mut self) {
        self.has_program_polled = true;
    }

    /// A thread is about to sleep. Says whether it leads.
    pub fn on_sleep(&mut self) -> bool {
        let is_leader = self.leaders < MAX_LEADERS;
        *(if is_leader { &mut self.leaders } else { &mut self.followers }) += 1;
        is_leader
    }

    pub fn on_wake(&mut self, was_leader: bool, now: Instant) {
        *(if was_leader { &mut self.leaders } else { &mut self.followers }) -= 1;
        if self.leaders == 0 && self.followers > 0 {
            self.end(now);
        } else if self.leaders == 0 && self.poller == Poller::Armed {
            self.poller = Poller::Leased(now + LEASE);
        }
    }

    /// The program may not poll again soon, so the background thread must not wait to see.
    pub fn end(&mut self, now: Instant) {
        self.has_program_polled = false;
        if self.leaders == 0 && self.poller != Poller::Background {
            self.poller = Poller::Leased(now);
        }
    }

    /// Decides the background thread's part each time it runs.
    pub fn renew(&mut self, now: Instant) {
        if matches!(self.poller, Poller::Leased(until) if now < until) {
            return;
        }
        let is_renewed = self.has_program_polled && matches!(self.poller, Poller::Leased(_));
        self.renewals = if is_renewed { MAX_DOUBLINGS.min(self.renewals + 1) } else { 0 };
        self.poller = match (std::mem::take(&mut self.has_program_polled), self.leaders) {
            (_, 0) if self.followers > 0 => Poller::Background,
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
        self.is_background_polling() || self.leaders > 0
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

    #[test]
    fn few_threads_sleep_on_the_links_and_followers_are_never_left_alone() {
        let (mut lease, now) = (PollerLease::default(), Instant::now());
        assert_eq!([(); 4].map(|()| lease.on_sleep()), [true, true, false, false]);
        lease.renew(now);
        lease.on_wake(true, now);
        assert_eq!((lease.deadline(None), lease.is_background_polling()), (None, false));
        lease.on_wake(true, now);
        assert_eq!(lease.deadline(None), Some(now));
        lease.program_polls();
        lease.renew(now);
        assert!(lease.is_background_polling());
    }
}
