//! When to hold a datagram back so that it shares a write with the next.

use std::time::{Duration, Instant};

/// Sends that follow each other more closely than this are a stream.
const STREAM_GAP: Duration = Duration::from_micros(20);
/// The first sends of a stream go at once, so a request in a few datagrams never waits.
const PROMPT_SENDS: u32 = 4;
/// How long a stream holds a datagram.
const HOLD: Duration = Duration::from_micros(100);
/// How long the end of a stream waits if the program then neither sends nor receives.
const TAIL: Duration = Duration::from_millis(1);

/// What is known to follow a send.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Company {
    None,
    /// The rest of a `sendmmsg`.
    Batch,
    /// Other threads wait for the lock. The last of them writes for all.
    Threads,
}

#[derive(Default)]
pub struct Coalescer {
    streak: u32,
    last_send: Option<Instant>,
    held_since: Option<Instant>,
    awaits_threads: bool,
}

impl Coalescer {
    /// Notes a send that began at `now`, and says whether its write may wait.
    pub fn holds(&mut self, company: Company, now: Instant) -> bool {
        let is_streaming = self.last_send.replace(now).is_some_and(|last| now - last < STREAM_GAP);
        self.streak = if is_streaming { self.streak.saturating_add(1) } else { 0 };
        let is_stream = self.streak >= PROMPT_SENDS;
        self.awaits_threads |= company == Company::Threads && !is_stream;
        (is_stream || company != Company::None) && now - *self.held_since.get_or_insert(now) < HOLD
    }

    pub fn awaits_threads(&self) -> bool {
        self.awaits_threads
    }

    /// Whether the program has sent since it last received.
    pub fn has_just_sent(&self) -> bool {
        self.last_send.is_some()
    }

    pub fn is_holding(&self) -> bool {
        self.held_since.is_some()
    }

    /// A send has spent the time until `now` writing, which is no gap in its stream.
    pub fn wrote(&mut self, now: Instant) {
        self.last_send = Some(now);
    }

    /// The program has turned to receiving.
    pub fn end_stream(&mut self) {
        self.last_send = None;
    }

    pub fn flushed(&mut self) {
        (self.held_since, self.awaits_threads) = (None, false);
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.held_since.map(|since| since + TAIL)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn writes(sends: u32, gap: Duration, receives_between: bool) -> usize {
        let (mut coalescer, start) = (Coalescer::default(), Instant::now());
        let is_written = |send: &u32| {
            let is_held = coalescer.holds(Company::None, start + gap * *send);
            if !is_held {
                coalescer.flushed();
            }
            if receives_between {
                coalescer.end_stream();
            }
            !is_held
        };
        (0..sends).filter(is_written).count()
    }

    #[test]
    fn only_a_stream_shares_writes() {
        let microsecond = Duration::from_micros(1);
        assert_eq!(writes(1000, microsecond, false), 13);
        assert_eq!(writes(1000, microsecond, true), 1000);
        assert_eq!(writes(1000, microsecond * 50, false), 1000);
    }

    #[test]
    fn a_send_waits_for_its_company_but_not_for_long() {
        for company in [Company::Batch, Company::Threads] {
            let (mut coalescer, start) = (Coalescer::default(), Instant::now());
            assert!(coalescer.holds(company, start));
            assert_eq!(coalescer.awaits_threads(), company == Company::Threads);
            assert!(!coalescer.holds(company, start + HOLD));
        }
    }
}
