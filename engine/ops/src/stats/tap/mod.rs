//! Copies of a process's routed datagrams, for `keelgram capture`.
//!
//! A capture writes a *lease* into the process's statistics page, and keeps renewing it. While the
//! lease runs, the process copies datagrams into a ring of its own, over the oldest ones. It never
//! looks at its readers, so any number may read, stop or die. The first datagram after the lease
//! has run out frees the ring.

mod listener;
mod ring;

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use keelgram_sys::lock::Lock;
use keelgram_sys::memory::Atomics;
use keelgram_sys::process::PerProcess;
use keelgram_sys::{clock, slow};
pub use listener::Listener;
pub use ring::{Direction, Sighting};
use zerocopy::FromBytes;

use self::ring::Writer;
use super::{Counter, Page};

/// How long a process goes on copying for a capture that has died or stopped.
pub const LEASE: Duration = Duration::from_secs(3);

static TAP: PerProcess<Lock<Tap>> = PerProcess::new();
static WAS_ON: AtomicBool = AtomicBool::new(false);

/// The tap's part of the statistics page.
#[derive(FromBytes)]
#[repr(C)]
pub(super) struct Control {
    /// Nanoseconds since 1970, which time namespaces leave alone, or 0.
    leased_until: AtomicU64,
    /// Tells a capture when to look for a new ring.
    rings_made: AtomicU64,
}

// SAFETY: its fields are atomics.
unsafe impl Atomics for Control {}

impl Control {
    #[inline(always)]
    pub(super) fn is_leased(&self) -> bool {
        self.leased_until.load(Relaxed) != 0
    }
}

#[derive(Default)]
struct Tap {
    ring: Option<Writer>,
}

impl Tap {
    /// `counted` is how many datagrams had been counted before this one.
    fn copy<'a>(
        &mut self,
        page: &Page,
        (seen, counted): (&Sighting, u64),
        parts: impl Iterator<Item = &'a [u8]>,
    ) {
        let control = page.tap_control();
        let lease = control.leased_until.load(Relaxed);
        // One that is too far ahead was written before the clock was set back.
        let left = lease.checked_sub(clock::wall_time()).map(Duration::from_nanos);
        if left.is_none_or(|left| left > 2 * LEASE) {
            self.ring = None;
        } else if self.ring.is_none() {
            self.ring = Writer::create(counted).ok();
            control.rings_made.fetch_add(1, Release);
        }
        match &mut self.ring {
            Some(ring) => ring.append(seen, parts),
            None => drop(control.leased_until.compare_exchange(lease, 0, Relaxed, Relaxed)),
        }
    }
}

fn datagrams_counted(page: &Page) -> u64 {
    page.value(Counter::TxPkts).wrapping_add(page.value(Counter::RxPkts))
}

/// Whether a capture has asked for this process's datagrams.
#[inline]
pub fn is_on() -> bool {
    let is_on = super::PAGE.get().is_some_and(|page| page.tap_control().is_leased());
    if is_on != was_on() {
        WAS_ON.store(is_on, Relaxed);
    }
    is_on
}

/// The last answer of [`is_on`], for a fast path whose slow path asks that every tick.
#[inline(always)]
pub fn was_on() -> bool {
    WAS_ON.load(Relaxed)
}

/// Copies a datagram, of which `parts` may hold only the start.
#[cold]
pub fn copy<'a>(seen: &Sighting, parts: impl Iterator<Item = &'a [u8]>) {
    let Some(page) = super::PAGE.get() else { return };
    let tap = TAP.get_or_init(Lock::default);
    let mut held = tap.lock();
    if held.ring.is_some() {
        return held.copy(page, (seen, 0), parts);
    }
    drop(held);
    // The datagram in hand has been counted already. Making the ring is slow.
    let (seen, counted) = (*seen, datagrams_counted(page).saturating_sub(1));
    let bytes = parts.collect::<Vec<_>>().concat();
    slow::when_allowed(move || tap.lock().copy(page, (&seen, counted), [&*bytes].into_iter()));
}
