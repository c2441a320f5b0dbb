//! Waking readers without a system call while they are busy.
//!
//! The rule: whenever a reader sleeps, either the doorbell is readable, or it is armed and the queue was
//! seen empty after arming. A writer notifies before it disarms, so one that is killed in between
//! leaves the doorbell armed for the next.

use std::os::fd::AsFd;

use keelgram_sys::fd::PrivateFd;

use crate::word::Word;

const ARMED: u64 = 1;

/// Something that stays readable from `notify` until `clear`.
pub trait EventFd {
    fn notify(&self);
    fn clear(&self);
}

impl EventFd for PrivateFd {
    fn notify(&self) {
        let _ = rustix::io::write(self.as_fd(), &1u64.to_ne_bytes());
    }

    fn clear(&self) {
        let _ = rustix::io::read(self.as_fd(), &mut [0; 8]);
    }
}

pub struct Doorbell<'a, W, G> {
    /// `ARMED`, above a count of armings that keeps a slow writer from undoing a newer one.
    pub state: &'a W,
    pub eventfd: &'a G,
}

impl<W: Word, G: EventFd> Doorbell<'_, W, G> {
    /// Call after publishing.
    #[inline(always)]
    pub fn notify_if_armed(&self) {
        let state = self.state.get();
        if state & ARMED != 0 {
            self.eventfd.notify();
            self.state.replace(state, state & !ARMED);
        }
    }

    pub fn is_armed(&self) -> bool {
        self.state.get() & ARMED != 0
    }

    /// For a reader that waits for edges, and looks at the queue once more afterwards.
    pub fn arm(&self) {
        loop {
            let state = self.state.get();
            if self.state.replace(state, state.wrapping_add(2) | ARMED) {
                return;
            }
        }
    }

    /// For a reader that waits for the doorbell to be readable. Returns whether it may sleep.
    pub fn clear_and_arm(&self, has_data: impl Fn() -> bool) -> bool {
        self.eventfd.clear();
        self.arm();
        let has_data = has_data();
        if has_data {
            // Another sleeper may have missed the notification that was just cleared.
            self.eventfd.notify();
        }
        !has_data
    }
}
