//! What differs between the two link formats: whether a sender waits for credit.

use super::credit::{Ledger, Size};

/// A peer of format 1 sends whenever it likes, and its adapter retries while no buffer is posted.
const FIRST_WINDOW: usize = 2;
const MAX_WINDOW: usize = 32;

pub enum Flow {
    /// Format 2.
    Credited(Ledger),
    /// Format 1. Any message may be large, so every buffer is. The window doubles when it runs out.
    Blind { posted: usize, window: usize },
}

impl Flow {
    pub fn new(is_credited: bool) -> Self {
        match is_credited {
            true => Self::Credited(Ledger::new()),
            false => Self::Blind { posted: 0, window: FIRST_WINDOW },
        }
    }

    /// The tag of the first message each way.
    pub fn format(&self) -> u32 {
        if self.is_credited() { 2 } else { 1 }
    }

    pub fn is_credited(&self) -> bool {
        self.ledger().is_some()
    }

    pub fn ledger(&self) -> Option<&Ledger> {
        if let Self::Credited(ledger) = self { Some(ledger) } else { None }
    }

    pub fn ledger_mut(&mut self) -> Option<&mut Ledger> {
        if let Self::Credited(ledger) = self { Some(ledger) } else { None }
    }

    /// How long the next message may be, if one may be sent.
    pub fn next_size(&self) -> Option<Size> {
        self.ledger().map_or(Some(Size::Large), Ledger::next_size)
    }

    pub fn spend(&mut self) {
        self.ledger_mut().map(Ledger::spend);
    }

    pub fn note_shortage(&mut self) {
        self.ledger_mut().map(Ledger::note_shortage);
    }

    pub fn header(&mut self, length: usize) -> Option<u32> {
        self.ledger_mut().map(|ledger| ledger.header(length))
    }

    pub fn wants_empty_message(&self) -> bool {
        self.ledger().is_some_and(Ledger::wants_empty_message)
    }

    /// `None` if the peer broke the rules.
    pub fn receive(&mut self, header: Option<u32>) -> Option<()> {
        match self {
            Self::Credited(ledger) => ledger.receive(header),
            Self::Blind { posted, window } => {
                *posted = posted.checked_sub(1)?;
                if *posted == 0 {
                    *window = MAX_WINDOW.min(2 * *window);
                }
                header.is_none().then_some(())
            }
        }
    }

    /// Whether the peer can send nothing until a large buffer is free.
    pub fn is_starved(&self) -> bool {
        matches!(self, Self::Blind { posted: 0, .. })
    }

    pub fn is_refill_urgent(&self) -> bool {
        match self {
            Self::Credited(ledger) => ledger.is_refill_urgent(),
            Self::Blind { posted, window } => 4 * posted <= 3 * window,
        }
    }

    /// See [`Ledger::refill`].
    pub fn refill(&mut self, depth: usize, mut post: impl FnMut(Size, usize) -> bool) {
        match self {
            Self::Credited(ledger) => ledger.refill(depth, post),
            Self::Blind { posted, window } => {
                while *posted < depth.min(*window) && post(Size::Large, *posted) {
                    *posted += 1;
                }
            }
        }
    }
}
