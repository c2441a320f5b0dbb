//! What `poll` and its like need to know, beyond what the kernel says of the program's descriptor.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use keelgram_proto::Kind;
use keelgram_shm::Flag;
use keelgram_sys::{raw, sleep};
use libc::{POLLIN, POLLOUT, POLLRDHUP, POLLRDNORM, POLLWRBAND, POLLWRNORM};

use crate::runtime::net;
use crate::{Opt, Socket};

const READABLE: i16 = POLLIN | POLLRDNORM;

impl Socket {
    #[inline(always)]
    pub(crate) fn has_datagram(&self) -> bool {
        self.inbox.has_data() && !self.pace.is_damaged.load(Relaxed)
    }

    /// `has_datagram` for a spin.
    #[inline(always)]
    pub(crate) fn expect_datagram(&self) -> bool {
        self.fetch_ahead();
        self.has_datagram()
    }

    /// Call on each turn of a spin.
    #[inline(always)]
    pub fn fetch_ahead(&self) {
        self.inbox.fetch_next_record();
    }

    /// Whether a read would return something without the kernel.
    #[inline(always)]
    pub fn has_input(&self) -> bool {
        self.has_datagram() || self.notices.is_pending()
    }

    /// Whether a read would return at once, if only with the end of the input.
    #[inline(always)]
    pub fn is_readable(&self) -> bool {
        self.has_input() || self.inbox.is(Opt::ReadShut)
    }

    /// The events that routed traffic gives the socket. Asking uses up RDS's one-time news.
    #[inline(always)]
    pub fn take_events(&self) -> i16 {
        let input = if self.has_input() { READABLE } else { 0 };
        let input = if self.inbox.is(Opt::ReadShut) { READABLE | POLLRDHUP } else { input };
        match self.kind() {
            Kind::Udp if self.withholds_output() => input,
            Kind::Udp => input | POLLOUT | POLLWRNORM | POLLWRBAND,
            Kind::Rds => {
                let news = if self.notices.take_news() { READABLE | POLLWRBAND } else { 0 };
                input | news | if self.withholds_output() { 0 } else { POLLOUT | POLLWRNORM }
            }
        }
    }

    /// Call if `take_events` said readable and the program is not told.
    pub fn return_news(&self) {
        if self.kind() == Kind::Rds && !self.is_readable() {
            self.notices.give_news();
        }
    }

    /// Whether the socket is not writable, whatever the kernel says.
    #[inline(always)]
    pub fn withholds_output(&self) -> bool {
        match self.kind() {
            Kind::Udp => self.is_obstructed.load(Relaxed),
            Kind::Rds => {
                net().is_active()
                    && net().unacknowledged_bytes(self.cookie, self.send_limit())
                        >= self.send_limit()
            }
        }
    }

    /// Checks whether destinations that refused a send take datagrams again.
    #[inline(always)]
    pub fn review(self: &Arc<Self>) {
        if self.is_obstructed.load(Relaxed) {
            self.review_obstacles(|target| self.note_relief(target.destination.port()));
        }
    }

    /// A number that changes with every new datagram, for edge-triggered waits. `known` is an earlier
    /// result, or 0.
    #[inline]
    pub fn arrivals(&self, known: u64) -> u64 {
        self.inbox.queue().end_from(known)
    }

    /// A number that changes when the socket stops being writable.
    #[inline]
    pub fn refusals(&self) -> u32 {
        self.refusals.load(Relaxed)
    }

    /// Whether `review` or `withholds_output` may change its answer with no descriptor telling.
    #[inline]
    pub fn needs_review(&self) -> bool {
        self.is_obstructed.load(Relaxed) || self.withholds_output()
    }

    /// Whether there is a notice or news, which `arrivals` does not count.
    #[inline]
    pub fn has_news(&self) -> bool {
        self.notices.has_news()
    }

    pub fn bell_fd(&self) -> RawFd {
        self.inbox.bell_fd().as_raw_fd()
    }

    /// Makes the next datagram ring the bell. Look at the socket once more afterwards.
    pub fn arm(&self) {
        self.inbox.bell().arm();
    }

    /// Makes the bell readable exactly when there is input from now on, and returns whether the
    /// caller may sleep on it. `was_heard`: the caller's last sleep found it readable.
    pub fn prepare_to_sleep(&self, was_heard: bool) -> bool {
        let bell = self.inbox.bell();
        if was_heard || !bell.is_armed() {
            return bell.silence_and_arm(|| self.has_input());
        }
        bell.arm();
        !self.has_input()
    }

    /// Keeps the bell readable exactly while there is input, for a waiter that never calls a hook
    /// before it sleeps. It costs every datagram a system call.
    pub fn mirror_input(&self) {
        self.ring_always();
        if !self.is_ringing() {
            self.prepare_to_sleep(true);
        }
    }

    /// Makes every datagram from now on ring the bell, armed or not.
    pub fn ring_always(&self) {
        self.inbox.set(Flag::Mirror, true);
    }

    pub fn rings_always(&self) -> bool {
        self.inbox.has(Flag::Mirror)
    }

    /// Whether the bell is readable, and will be for as long as there is input.
    pub fn is_ringing(&self) -> bool {
        self.rings_always() && self.has_input() && raw::events_now(self.bell_fd(), POLLIN) != 0
    }

    /// Wakes the socket's sleepers, to look at it again.
    pub fn wake(&self) {
        self.inbox.ring();
    }

    /// Answers the door for a thread that found it readable and would do so again at once.
    pub fn attend_door(self: &Arc<Self>) {
        if !self.answer_door() && !self.has_input() {
            // Most likely the process is out of descriptors.
            sleep::briefly(Duration::from_millis(1));
        }
    }
}
