//! Which pages of an inbox are known to have memory.
//!
//! Whoever first touches a page pays for it, and gets `SIGBUS` if there is none to be had. So a writer
//! asks for each page before it, or any reader, can touch it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use keelgram_sys::memory::budget::{self, Charge};
use keelgram_sys::memory::{Mapping, PAGE_BYTES};

use crate::layout::RECORDS_AT;
use crate::queue::Rejected;

/// Whether memory may be refused to spare the program's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    /// The datagram can go by kernel UDP, or wait where it is.
    WithinBudget,
    /// It has nowhere else to go.
    Regardless,
}

pub(crate) struct Backing {
    pages: Box<[AtomicU64]>,
    charge: Charge,
}

impl Backing {
    pub fn new(file_bytes: usize) -> Self {
        let words = file_bytes.div_ceil(64 * PAGE_BYTES);
        Self { pages: (0..words).map(|_| AtomicU64::new(0)).collect(), charge: Charge::default() }
    }

    #[inline(always)]
    pub fn covers(&self, offset: usize) -> bool {
        let page = offset / PAGE_BYTES;
        self.pages.get(page / 64).is_some_and(|word| word.load(Relaxed) & 1 << (page % 64) != 0)
    }

    /// Gives memory to the bytes from `start` to `end`.
    #[cold]
    pub fn provide(
        &self,
        memory: &Mapping<RECORDS_AT>,
        start: usize,
        end: usize,
        claim: Claim,
    ) -> Result<(), Rejected> {
        let pages = start / PAGE_BYTES..end.div_ceil(PAGE_BYTES);
        let bytes =
            pages.clone().filter(|page| !self.covers(page * PAGE_BYTES)).count() * PAGE_BYTES;
        if bytes == 0 {
            return Ok(());
        }
        if claim == Claim::WithinBudget && !budget::can_charge(bytes) {
            return Err(Rejected::NoMemory);
        }
        memory.populate(start, end - start).or(Err(Rejected::NoMemory))?;
        self.charge.add(bytes);
        pages.for_each(|page| _ = self.pages[page / 64].fetch_or(1 << (page % 64), Relaxed));
        Ok(())
    }
}
