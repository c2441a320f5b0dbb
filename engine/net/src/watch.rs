//! Who waits for packets: the program's threads while they keep at it, else the background thread.
//!
//! If both did, every datagram would wake two threads.

use std::time::{Duration, Instant};

/// How long the background thread stands back after the program last polled.
const LEASE: Duration = Duration::from_millis(2);
/// The lease doubles this many times while the program keeps polling, since each look at it may take
/// the program's processor.
const MOST_DOUBLINGS: u32 = 3;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Duty {
    /// The background thread waits on the links.
    #[default]
    Background,
    /// It looks again at this time.
    Leased(Instant),
    /// A thread of the program sleeps on the links, and will say when it stops.
    Attended,
}

#[derive(Default)]
pub struct Watch {
    duty: Duty,
    attendants: usize,
    has_program_polled: bool,
    renewals: u32,
}

impl Watch {
    pub fn program_polls(&mut self) {
        self.has_program_polled = true;
    }

    pub fn arrive(&mut self) {
        self.attendants += 1;
    }

    pub fn leave(&mut self, now: Instant) {
        self.attendants -= 1;
        if self.attendants == 0 && self.duty == Duty::Attended {
            self.duty = Duty::Leased(now + LEASE);
        }
    }

    /// Decides the background thread's part each time it runs.
    pub fn review(&mut self, now: Instant) {
        if matches!(self.duty, Duty::Leased(until) if now < until) {
            return;
        }
        let is_renewed = self.has_program_polled && matches!(self.duty, Duty::Leased(_));
        self.renewals = if is_renewed { MOST_DOUBLINGS.min(self.renewals + 1) } else { 0 };
        self.duty = match (std::mem::take(&mut self.has_program_polled), self.attendants) {
            (true, _) => Duty::Leased(now + LEASE * (1 << self.renewals)),
            (false, 0) => Duty::Background,
            (false, _) => Duty::Attended,
        };
    }

    pub fn is_background_duty(&self) -> bool {
        self.duty == Duty::Background
    }

    /// Whether a thread may be asleep on the links, which must therefore stay armed.
    pub fn has_sleeper(&self) -> bool {
        self.is_background_duty() || self.attendants > 0
    }

    /// When the background thread must run, given the engine's next timer. During a lease the
    /// program's polls run the timers.
    pub fn deadline(&self, timer: Option<Instant>) -> Option<Instant> {
        match self.duty {
            Duty::Leased(until) => Some(until),
            Duty::Background | Duty::Attended => timer,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_program_is_looked_at_less_often_and_an_absent_one_is_relieved() {
        let (mut watch, mut now) = (Watch::default(), Instant::now());
        let timer = Some(now);
        let mut lease = |has_polled| {
            watch.has_program_polled = has_polled;
            watch.review(now);
            let until = watch.deadline(timer).filter(|_| !watch.is_background_duty())?;
            Some((until - std::mem::replace(&mut now, until)).as_millis())
        };
        assert_eq!([true; 5].map(&mut lease), [2, 4, 8, 16, 16].map(Some));
        assert_eq!([false, true].map(&mut lease), [None, Some(2)]);
    }
}
