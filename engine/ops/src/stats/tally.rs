//! Counting with no search for the page, for a path that one thread takes again and again.

use std::sync::atomic::Ordering::Relaxed;

use keelgram_sys::process;

use super::{Counter, LANES, Stripe, tap};

/// One thread's own copy of the counters. A forked child must not use its parent's.
#[derive(Clone, Copy)]
pub struct Tally {
    /// 0 if the thread that made this has no copy to itself.
    thread: u64,
    stripe: &'static Stripe,
    tap: &'static tap::Control,
}

impl Tally {
    pub fn for_this_thread() -> Option<Self> {
        let page = super::page()?;
        let (lane, is_alone) = page.lane();
        let thread = if is_alone { process::thread() } else { 0 };
        Some(Self { thread, stripe: &page.stripes()[LANES + lane], tap: page.tap_control() })
    }

    /// Right on any thread, and quick on its own.
    #[inline(always)]
    pub fn add<const N: usize>(&self, amounts: [(Counter, u64); N]) {
        let (stripe, is_own) = (self.stripe, self.thread == process::thread());
        for (counter, amount) in amounts {
            if is_own {
                let count = &stripe[counter as usize];
                count.store(count.load(Relaxed).wrapping_add(amount), Relaxed);
            } else {
                add_on_another_thread(counter, amount);
            }
        }
    }

    /// Whether a capture has asked for this process's datagrams.
    #[inline(always)]
    pub fn is_tapped(&self) -> bool {
        self.tap.is_leased()
    }
}

#[cold]
#[inline(never)]
fn add_on_another_thread(counter: Counter, amount: u64) {
    super::add(counter, amount);
}
