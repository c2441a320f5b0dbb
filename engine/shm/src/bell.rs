//! Waking readers without a system call while they are busy.
//!
//! The rule: whenever a reader sleeps, either the bell is sounding, or it is armed and the queue was
//! seen empty after arming. A writer rings before it disarms, so one that is killed in between
//! leaves the bell armed for the next.

use std::os::fd::AsFd;

use keelgram_sys::fd::PrivateFd;

use crate::word::Word;

const ARMED: u64 = 1;

/// Something that stays readable from `ring` until `silence`.
pub trait Gong {
    fn ring(&self);
    fn silence(&self);
}

impl Gong for PrivateFd {
    fn ring(&self) {
        let _ = rustix::io::write(self.as_fd(), &1u64.to_ne_bytes());
    }

    fn silence(&self) {
        let _ = rustix::io::read(self.as_fd(), &mut [0; 8]);
    }
}

pub struct Bell<'a, W, G> {
    /// `ARMED`, above a count of armings that keeps a slow writer from undoing a newer one.
    pub state: &'a W,
    pub gong: &'a G,
}

impl<W: Word, G: Gong> Bell<'_, W, G> {
    /// Call after publishing.
    #[inline(always)]
    pub fn ring_if_armed(&self) {
        let state = self.state.get();
        if state & ARMED != 0 {
            self.gong.ring();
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

    /// For a reader that waits for the bell to be readable. Returns whether it may sleep.
    pub fn silence_and_arm(&self, has_data: impl Fn() -> bool) -> bool {
        self.gong.silence();
        self.arm();
        let has_data = has_data();
        if has_data {
            // Another sleeper may have missed the sound that was just silenced.
            self.gong.ring();
        }
        !has_data
    }
}
