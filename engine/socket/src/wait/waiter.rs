//! The wait protocol, which the blocking receive, `poll` and `epoll` share.
//!
//! A routed socket has three sources of input: the kernel socket, the door, and the inbox with its
//! doorbell. A wait repeats these steps until it has something to report:
//!
//! 1. [`Waiter::take_events`] looks at the inbox, with no system call. A spin repeats only this.
//! 2. [`Waiter::arm`] makes the next datagram notify the doorbell, and says whether to sleep.
//! 3. The thread sleeps on [`Waiter::sources`]: no longer than [`Waiter::review_interval`].
//! 4. [`Waiter::woke`] takes in what the kernel has found.
//!
//! An epoll keeps the sources registered, and so passes each event on as it comes, to
//! [`Waiter::handle_kernel_events`] or [`Waiter::handle_callers`].

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use keelgram_proto::Kind;
use keelgram_shm::{Flags, Inbox};
use keelgram_sys::{raw, sleep};
use libc::{POLLIN, POLLOUT, POLLRDHUP, POLLRDNORM, POLLWRBAND, POLLWRNORM, pollfd};

use super::{Wait, backoff_since};
use crate::Socket;

pub const READABLE: i16 = POLLIN | POLLRDNORM;
pub const WRITABLE: i16 = POLLOUT | POLLWRNORM | POLLWRBAND;

/// How a sleeper watches the doorbell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trigger {
    /// It wakes at each notification.
    Edge,
    /// It sleeps while the doorbell is not readable. `was_notified`: its last sleep found it so.
    Level { was_notified: bool },
}

/// What to poll for one socket. A descriptor is -1 if there is none to watch.
#[derive(Clone, Copy)]
pub struct Sources {
    pub kernel: pollfd,
    pub door: pollfd,
    pub doorbell: pollfd,
}

/// One socket's side of a wait.
#[derive(Clone, Copy)]
pub struct Waiter<'a> {
    socket: &'a Arc<Socket>,
    inbox: &'a Inbox,
}

impl<'a> Waiter<'a> {
    #[inline(always)]
    pub(crate) fn new(socket: &'a Arc<Socket>) -> Self {
        Self { socket, inbox: socket.inbox() }
    }

    #[inline(always)]
    pub(crate) fn has_datagram(self) -> bool {
        (self.inbox.has_data() || self.socket.rings().poll() && self.inbox.has_data())
            && !self.socket.receiver().is_abandoned()
    }

    /// `has_datagram` for a spin.
    #[inline(always)]
    pub(crate) fn expect_datagram(self) -> bool {
        self.prefetch();
        self.has_datagram()
    }

    /// Call on each turn of a spin.
    #[inline(always)]
    pub fn prefetch(self) {
        self.inbox.prefetch_next_record();
    }

    /// Whether a read would return something without the kernel.
    #[inline(always)]
    pub fn has_input(self) -> bool {
        self.has_datagram() || self.socket.rds().is_some_and(|rds| rds.congestion().is_pending())
    }

    /// Whether a read would return at once, if only with the end of the input.
    #[inline(always)]
    pub fn is_readable(self) -> bool {
        self.has_input() || self.inbox.state().is_read_shut()
    }

    /// The events that routed traffic gives the socket. Asking uses up RDS's one-time news.
    #[inline(always)]
    pub fn take_events(self) -> i16 {
        let input = if self.has_input() { READABLE } else { 0 };
        let input = if self.inbox.state().is_read_shut() { READABLE | POLLRDHUP } else { input };
        match self.socket.rds() {
            None if self.withholds_output() => input,
            None => input | WRITABLE,
            Some(rds) => {
                let news = if rds.congestion().take_news() { READABLE | POLLWRBAND } else { 0 };
                input | news | if self.withholds_output() { 0 } else { POLLOUT | POLLWRNORM }
            }
        }
    }

    /// Call if `take_events` said readable and the program is not told.
    pub fn return_news(self) {
        if let Some(rds) = self.socket.rds().filter(|_| !self.is_readable()) {
            rds.congestion().give_news();
        }
    }

    /// Whether the socket is not writable, whatever the kernel says.
    #[inline(always)]
    pub fn withholds_output(self) -> bool {
        match self.socket.kind() {
            Kind::Udp => self.socket.blocked().has_any(),
            Kind::Rds => {
                self.socket.runtime().has_sessions()
                    && self
                        .socket
                        .net()
                        .unacknowledged_bytes(self.socket.cookie(), self.socket.sender().limit())
                        >= self.socket.sender().limit()
            }
        }
    }

    /// Checks whether destinations that refused a send take datagrams again.
    #[inline(always)]
    pub fn review(self) {
        if self.socket.blocked().has_any() {
            let monitors = self.inbox.state().monitors_congestion();
            self.socket.blocked().review(|target| {
                if let Some(rds) = self.socket.rds() {
                    rds.congestion().note_end(target.destination.port(), monitors);
                }
            });
        }
    }

    /// A number that changes with every new datagram, for edge-triggered waits. `known` is an earlier
    /// result, or 0.
    #[inline]
    pub fn arrivals(self, known: u64) -> u64 {
        self.inbox.queue().end_from(known)
    }

    /// A number that changes when the socket stops being writable.
    #[inline]
    pub fn refusals(self) -> u32 {
        self.socket.blocked().refusals()
    }

    /// Whether `review` or `withholds_output` may change its answer with no descriptor telling.
    #[inline]
    pub fn needs_review(self) -> bool {
        self.socket.blocked().has_any() || self.withholds_output()
    }

    /// How long `wait` may sleep before the next review, if one is needed. It grows with the age of
    /// the refusal, or an event loop's many short waits would each begin with the shortest naps, and
    /// a crowd of such loops would take the processor from the reader that they wait for.
    pub fn review_interval(self, wait: &Wait) -> Option<Duration> {
        let interval = || self.socket.blocked().since().map_or(wait.backoff(), backoff_since);
        self.needs_review().then(interval)
    }

    /// Whether there is a notice or news, which `arrivals` does not count.
    #[inline]
    pub fn has_news(self) -> bool {
        self.socket.rds().is_some_and(|rds| rds.congestion().has_news())
    }

    pub fn doorbell_fd(self) -> RawFd {
        self.inbox.doorbell_fd().as_raw_fd()
    }

    /// The door, if it is not the program's descriptor.
    pub fn door_fd(self) -> Option<RawFd> {
        self.socket.door().own_fd()
    }

    /// Makes the next datagram notify the doorbell. Returns false if there is input already.
    pub fn arm(self, trigger: Trigger) -> bool {
        let doorbell = self.inbox.doorbell();
        if matches!(trigger, Trigger::Level { was_notified } if was_notified || !doorbell.is_armed())
        {
            return doorbell.clear_and_arm(|| self.has_input());
        }
        doorbell.arm();
        !self.has_input()
    }

    /// For a wait for `events` on the program's descriptor `fd`.
    pub fn sources(self, fd: RawFd, events: i16) -> Sources {
        let kernel = match self.socket.kind() {
            // The descriptor is the door.
            Kind::Rds => raw::poll_entry(-1, events),
            Kind::Udp if self.withholds_output() => raw::poll_entry(fd, events & !WRITABLE),
            Kind::Udp => raw::poll_entry(fd, events),
        };
        let input = |fd: Option<RawFd>| {
            raw::poll_entry(fd.filter(|_| events & READABLE != 0).unwrap_or(-1), POLLIN)
        };
        Sources {
            kernel,
            door: input(self.socket.door().fd(fd)),
            doorbell: input(Some(self.doorbell_fd())),
        }
    }

    /// Call once the sources have been polled.
    pub fn woke(self, sources: &Sources) {
        self.handle_kernel_events(sources.kernel.revents);
        if sources.door.revents != 0 && !self.handle_callers() && !self.has_input() {
            // Most likely the process is out of descriptors, and the door will be readable again.
            sleep::briefly(Duration::from_millis(1));
        }
        if !self.has_input() {
            self.socket.door_server().await_other_answerer();
        }
        self.review();
    }

    pub fn handle_kernel_events(self, events: i16) {
        self.socket.lookout().note_kernel_events(events);
    }

    /// The door is readable. Returns false if callers had to be left waiting.
    pub fn handle_callers(self) -> bool {
        self.socket.door_server().answer()
    }

    /// Keeps the doorbell readable exactly while there is input, for a waiter that never calls a hook
    /// before it sleeps. It costs every datagram a system call.
    pub fn mirror_input(self) {
        self.notify_always();
        if !self.is_notified() {
            self.arm(Trigger::Level { was_notified: true });
        }
    }

    /// Makes every datagram from now on notify the doorbell, armed or not.
    pub fn notify_always(self) {
        self.inbox.set(Flags::NOTIFY_ALWAYS, true);
    }

    pub fn notifies_always(self) -> bool {
        self.inbox.has(Flags::NOTIFY_ALWAYS)
    }

    /// Whether the doorbell is readable, and will be for as long as there is input.
    pub fn is_notified(self) -> bool {
        self.notifies_always()
            && self.has_input()
            && raw::events_now(self.doorbell_fd(), POLLIN) != 0
    }

    /// Wakes the socket's sleepers, to look at it again.
    pub fn wake(self) {
        self.inbox.notify();
    }

    /// `POLLERR` and `POLLHUP`, which Linux reports along with any event.
    #[inline(always)]
    pub fn kernel_conditions(self) -> i16 {
        if !self.inbox.state().may_have_error() && !self.inbox.state().is_read_shut() {
            return 0;
        }
        self.socket.descriptors().with_any(|fd| raw::events_now(fd, 0)).unwrap_or(0)
    }

    /// A number that changes with each refusal. That is an edge for `epoll`, even once the program has
    /// taken the error.
    #[inline(always)]
    pub fn errors(self) -> u64 {
        self.inbox.state().errors()
    }
}
