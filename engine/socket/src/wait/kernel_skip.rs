//! When a wait may answer from the inboxes alone.
//!
//! Asking the kernel about the other descriptors costs ten times a hand-off through memory. Once it
//! has had nothing to add for a long run of calls, it is asked only now and then: another descriptor
//! is then reported at most `SKIPS` calls or one clock tick late.

use std::time::Duration;

use keelgram_sys::clock::Tick;

const QUIET_CALLS: u16 = 64;
const SKIPS: u16 = 256;
/// How often a spinning wait asks the kernel.
const SPIN_CHECK: Duration = Duration::from_micros(5);

#[derive(Clone, Copy, Default)]
pub struct KernelPollSkip {
    quiet_calls: u16,
    skips_left: u16,
    asked_at: Tick,
}

impl KernelPollSkip {
    pub const NEW: Self = Self { quiet_calls: 0, skips_left: 0, asked_at: Tick(0) };

    #[inline(always)]
    pub fn may_skip(&mut self, now: Tick) -> bool {
        let may_skip = self.skips_left > 0 && self.asked_at == now;
        self.skips_left -= u16::from(may_skip);
        may_skip
    }

    /// A call that asked the kernel has returned.
    pub fn note(&mut self, has_only_routed_events: bool, now: Tick) {
        self.quiet_calls =
            if has_only_routed_events { QUIET_CALLS.min(self.quiet_calls + 1) } else { 0 };
        self.skips_left = if self.quiet_calls == QUIET_CALLS { SKIPS } else { 0 };
        self.asked_at = now;
    }
}

/// Wraps a look at the kernel, so that a spin takes it only every few microseconds.
pub fn paced(mut look: impl FnMut() -> bool) -> impl FnMut(Duration) -> bool {
    let mut next = SPIN_CHECK;
    move |spent| {
        spent >= next && {
            next = spent + SPIN_CHECK;
            look()
        }
    }
}
