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

static TAP: PerProcess<Tap> = PerProcess::new();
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

    /// The lease, as an error if it has run out.
    fn check_lease(&self) -> Result<u64, u64> {
        let lease = self.leased_until.load(Relaxed);
        // One that is too far ahead was written before the clock was set back.
        let left = lease.checked_sub(clock::wall_time()).map(Duration::from_nanos);
        if left.is_some_and(|left| left <= 2 * LEASE) { Ok(lease) } else { Err(lease) }
    }
}

#[derive(Default)]
struct Tap {
    ring: Lock<Option<Writer>>,
    /// Held while the ring is made, which is slow.
    making: Lock<()>,
}

impl Tap {
    /// `counted` is how many datagrams it will not see.
    fn make_ring(&self, control: &Control, counted: u64) {
        let _making = self.making.lock();
        if control.check_lease().is_ok() && self.ring.lock().is_none() {
            let ring = Writer::create(counted).ok();
            *self.ring.lock() = ring;
            control.rings_made.fetch_add(1, Release);
        }
    }

    fn copy<'a>(&self, control: &Control, seen: &Sighting, parts: impl Iterator<Item = &'a [u8]>) {
        let mut ring = self.ring.lock();
        match (control.check_lease(), &mut *ring) {
            (Ok(_), Some(ring)) => ring.append(seen, parts),
            (Ok(lease) | Err(lease), _) => {
                *ring = None;
                let _ = control.leased_until.compare_exchange(lease, 0, Relaxed, Relaxed);
            }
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
    let (tap, control) = (TAP.get_or_init(Tap::default), page.tap_control());
    if tap.ring.lock().is_some() {
        return tap.copy(control, seen, parts);
    }
    // The datagram in hand has been counted already.
    let (seen, counted) = (*seen, datagrams_counted(page).saturating_sub(1));
    let bytes = parts.collect::<Vec<_>>().concat();
    slow::when_allowed(move || {
        tap.make_ring(control, counted);
        tap.copy(control, &seen, [&*bytes].into_iter());
    });
}
