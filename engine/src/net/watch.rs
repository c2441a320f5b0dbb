//! Who waits for packets: the program's threads while they keep at it, else the background thread.
//!
//! If both did, every datagram would wake two threads.

use std::time::{Duration, Instant};

/// How long the background thread stands back after the program last polled.
const LEASE: Duration = Duration::from_millis(2);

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
        self.duty = match (std::mem::take(&mut self.has_program_polled), self.attendants) {
            (true, _) => Duty::Leased(now + LEASE),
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

    pub fn deadline(&self) -> Option<Instant> {
        match self.duty {
            Duty::Leased(until) => Some(until),
            Duty::Background | Duty::Attended => None,
        }
    }
}
