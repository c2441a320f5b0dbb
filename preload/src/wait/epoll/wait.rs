//! `epoll_wait`. Sockets that have had traffic lately are *hot*, and are looked at directly; the rest
//! cost nothing until their doorbell is notified.

use std::os::fd::RawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use keelgram_socket::wait::{Entries, Trigger, Wait};
use keelgram_socket::{Kind, Runtime, wait};
use keelgram_sys::clock::Tick;
use keelgram_sys::fork_lock::Guard;
use keelgram_sys::section::interruption;
use keelgram_sys::{Errno, Result, raw, sleep};
use libc::epoll_event;

use super::member::{DOOR, DOORBELL, Member, Site, Tag};
use super::{Epoll, State};

/// A member with no event for this many waits goes cold.
const IDLE_WAITS: u32 = 64;

/// The program's array, as it fills.
struct Output<'a> {
    events: &'a mut [epoll_event],
    filled: usize,
    round: u64,
    has_asked_kernel: bool,
    /// The kernel had events of the program's own.
    has_kernel_events: bool,
}

impl Output<'_> {
    fn is_full(&self) -> bool {
        self.filled == self.events.len()
    }

    fn push(&mut self, event: epoll_event) {
        self.events[self.filled] = event;
        self.filled += 1;
    }

    /// Takes the kernel's events without waiting, and returns their number.
    fn fetch(&mut self, epoll_fd: RawFd) -> Result<usize> {
        self.has_asked_kernel = true;
        let room = &mut self.events[self.filled..];
        let arguments = [epoll_fd as usize, room.as_mut_ptr() as usize, room.len(), 0, 0, 0];
        // SAFETY: the kernel writes only to the room given.
        unsafe { raw::syscall(libc::SYS_epoll_wait, arguments) }
    }
}

impl Epoll {
    /// `fetched` events have already been taken from the kernel, by a wait that began unrouted.
    pub fn wait(
        &self,
        epoll_fd: RawFd,
        events: &mut [epoll_event],
        fetched: usize,
        timeout: Option<Duration>,
        mask: Option<u64>,
    ) -> Result<usize> {
        let site = Site { epoll_fd, is_nested: self.is_nested.load(Relaxed) };
        let now = Tick::now();
        let mut state = self.state.lock();
        state.round += 1;
        let round = state.round;
        let mut out =
            Output { events, filled: 0, round, has_asked_kernel: false, has_kernel_events: false };
        state.begin(site);
        state.translate(site, &mut out, fetched);
        let may_skip_kernel = state.kernel_skip.may_skip(now);
        let is_instant = timeout == Some(Duration::ZERO);
        let spins = !state.hot.is_empty() && wait::is_spinning() && !is_instant;
        let mut result = Ok(());
        if may_skip_kernel {
            state.report_hot(site, &mut out);
        }
        if out.filled == 0 && (is_instant || spins && !may_skip_kernel || state.has_ready()) {
            if is_instant {
                Runtime::get().progress(state.shards());
            }
            result = state.collect(site, &mut out);
        }
        if out.filled == 0 && result.is_ok() && !(is_instant && mask.is_none()) {
            let wait = Wait::new(Runtime::get(), state.shards(), timeout);
            drop(state);
            result = self.block(site, &mut out, wait, spins, mask);
            state = self.state.lock();
        }
        state.end(&out, now);
        if out.filled > 0 { Ok(out.filled) } else { result.map(|()| 0) }
    }

    #[inline(always)]
    fn block(
        &self,
        site: Site,
        out: &mut Output<'_>,
        mut wait: Wait,
        spins: bool,
        mask: Option<u64>,
    ) -> Result<()> {
        if spins {
            let out = std::cell::RefCell::new(&mut *out);
            let scan = || {
                let mut out = out.borrow_mut();
                self.state.lock().report_hot(site, &mut out);
                out.filled > 0
            };
            let look = || {
                let mut out = out.borrow_mut();
                self.state.lock().collect(site, &mut out).is_err() || out.filled > 0
            };
            wait.spin_with(scan, wait::paced(look));
        }
        while out.filled == 0 {
            let mut state = self.state.lock();
            state.cool(site, |_| true);
            if state.has_ready() {
                state.collect(site, out)?;
                continue;
            }
            let longest = state.review_interval(&wait);
            let sleeper = Sleeper::new(self, state);
            let fetched = sleep_in_kernel(site.epoll_fd, out, &wait, longest, mask);
            drop(sleeper);
            let mut state = self.state.lock();
            state.translate(site, out, fetched.unwrap_or(0));
            state.review(site);
            state.report_hot(site, out);
            fetched?;
            if interruption().is_some() {
                return Err(Errno::INTR);
            }
            if wait.is_over() {
                break;
            }
        }
        Ok(())
    }
}

/// Counts a sleeping thread, also through cancellation.
struct Sleeper<'a>(&'a Epoll);

impl<'a> Sleeper<'a> {
    fn new(epoll: &'a Epoll, mut state: Guard<'_, State>) -> Self {
        state.sleepers += 1;
        Self(epoll)
    }
}

impl Drop for Sleeper<'_> {
    fn drop(&mut self) {
        self.0.state.lock().sleepers -= 1;
    }
}

fn sleep_in_kernel(
    epoll_fd: RawFd,
    out: &mut Output<'_>,
    wait: &Wait,
    longest: Option<Duration>,
    mask: Option<u64>,
) -> Result<usize> {
    static LACKS_PWAIT2: AtomicBool = AtomicBool::new(false);
    out.has_asked_kernel = true;
    if !Runtime::get().has_sessions() && !LACKS_PWAIT2.load(Relaxed) {
        match wait.sleep_with(longest, |timeout| {
            sleep::epoll(epoll_fd, out.events, timeout, mask.as_ref())
        }) {
            Err(Errno::NOSYS | Errno::PERM) => LACKS_PWAIT2.store(true, Relaxed),
            result => return result,
        }
    }
    wait.sleep(
        &mut Entries::from_slice(&[raw::poll_entry(epoll_fd, libc::POLLIN)]),
        longest,
        mask.as_ref(),
    )?;
    out.fetch(epoll_fd)
}

impl State {
    #[inline(always)]
    fn begin(&mut self, site: Site) {
        if !self.departed.is_empty() {
            self.bury_departed(site.epoll_fd);
        }
        if self.inherited_from.is_some() {
            self.share_with_parent();
            self.sockets().for_each(|socket| socket.service().ensure_tasks());
        }
        self.review(site);
        let mut has_idle = false;
        self.for_each_hot(|member| {
            member.idle_waits = member.idle_waits.map(|waits| waits + 1);
            has_idle |= member.idle_waits > Some(IDLE_WAITS);
        });
        if has_idle {
            self.cool(site, |member| member.idle_waits > Some(IDLE_WAITS));
        }
    }

    #[inline(always)]
    fn end(&mut self, out: &Output<'_>, now: Tick) {
        if out.has_asked_kernel {
            self.kernel_skip.note(out.filled > 0 && !out.has_kernel_events, now);
        }
        if out.is_full() {
            self.inboxes_go_first = !self.inboxes_go_first;
        }
        // This thread may now be busy for long, and those that sleep rely on the doorbell.
        let has_sleepers = self.sleepers > 0;
        self.for_each_hot(|member| {
            if let Some(socket) = member.socket().filter(|_| has_sleepers || member.is_exclusive())
            {
                socket.waiter().arm(Trigger::Edge);
                if has_sleepers && member.is_ready() {
                    socket.waiter().wake();
                }
            }
        });
    }

    #[inline(always)]
    fn for_each_hot(&mut self, mut act: impl FnMut(&mut Member)) {
        self.hot.iter().for_each(|&index| self.members[index].iter_mut().for_each(&mut act));
    }

    #[inline(always)]
    fn has_ready(&self) -> bool {
        self.hot.iter().any(|&index| self.members[index].as_ref().is_some_and(Member::is_ready))
    }

    #[inline(always)]
    fn review(&mut self, site: Site) {
        self.for_each_hot(|member| {
            if let Some(socket) =
                member.socket().filter(|it| it.waiter().needs_review() || member.has_callers)
            {
                socket.waiter().review();
                member.has_callers = member.has_callers && !socket.waiter().handle_callers();
                member.synchronise(site);
            }
        });
    }

    /// What stays hot without an event is waiting for something that cannot wake us.
    fn review_interval(&self, wait: &Wait) -> Option<Duration> {
        let interval = |member: &Member| {
            let socket = member.socket().filter(|_| !member.has_callers);
            socket.and_then(|it| it.waiter().review_interval(wait)).unwrap_or(wait.backoff())
        };
        self.hot.iter().filter_map(|&index| self.members[index].as_ref()).map(interval).min()
    }

    /// Arms the doorbells of the chosen members, and drops from the hot list those with nothing to do.
    fn cool(&mut self, site: Site, is_chosen: impl Fn(&Member) -> bool) {
        let members = &mut self.members;
        self.hot.retain(|&index| {
            let Some(member) = members[index].as_mut().filter(|member| is_chosen(member)) else {
                return true;
            };
            member.synchronise(site);
            let Some(socket) = member.socket() else { return false };
            if site.is_nested && !socket.waiter().has_input() {
                socket.waiter().arm(Trigger::Level { was_notified: true });
            }
            socket.waiter().arm(Trigger::Edge);
            let stays = member.is_ready() || socket.waiter().needs_review() || member.has_callers;
            member.idle_waits = stays.then_some(0);
            stays
        });
    }

    /// One turn each for the kernel and the inboxes.
    fn collect(&mut self, site: Site, out: &mut Output<'_>) -> Result<()> {
        if self.inboxes_go_first {
            self.report_hot(site, out);
        }
        // Bells and doors take room in the array but may leave no event, so there may be more.
        for _ in 0..4 {
            let room = out.events.len() - out.filled;
            let fetched = if room == 0 { 0 } else { out.fetch(site.epoll_fd)? };
            self.translate(site, out, fetched);
            if fetched < room || out.is_full() {
                break;
            }
        }
        self.report_hot(site, out);
        Ok(())
    }

    /// Turns what the kernel has just put after the filled events into the program's events.
    fn translate(&mut self, site: Site, out: &mut Output<'_>, fetched: usize) {
        for place in out.filled..out.filled + fetched {
            let event = out.events[place];
            // Another process that shares the epoll may have used any index.
            let is_issued = |tag: &Tag| self.is_shared || tag.index() < self.members.len();
            let Some(tag) = Tag::parse(event.u64).filter(is_issued) else {
                out.has_kernel_events = true;
                out.push(event);
                continue;
            };
            let member = self.members.get_mut(tag.index()).and_then(Option::as_mut);
            let Some(member) = member.filter(|member| member.has_tag(tag)) else { continue };
            let Some(socket) = member.socket() else { continue };
            match tag.part() {
                DOORBELL if site.is_nested && !socket.waiter().has_input() => {
                    socket.waiter().arm(Trigger::Level { was_notified: true });
                }
                DOORBELL => {}
                part if part == DOOR || socket.kind() == Kind::Rds => {
                    member.has_callers = !socket.waiter().handle_callers();
                }
                part => {
                    socket.waiter().handle_kernel_events(event.events as i16);
                    out.has_kernel_events = true;
                    report(member, site, out, Some((part, event.events)));
                }
            }
            self.heat(tag.index());
        }
    }

    #[inline(always)]
    fn report_hot(&mut self, site: Site, out: &mut Output<'_>) {
        for turn in 0..self.hot.len() {
            if let Some(member) = &mut self.members[self.hot[turn]] {
                report(member, site, out, None);
            }
            if out.is_full() {
                // Those that had no turn go first next time.
                return self.hot.rotate_left(turn + 1);
            }
        }
    }
}

/// Reports one registration that the kernel has events for, or else each that is ready.
#[inline(always)]
fn report(member: &mut Member, site: Site, out: &mut Output<'_>, from_kernel: Option<(u8, u32)>) {
    let Some((socket, registrations)) = member.parts() else { return };
    socket.waiter().prefetch();
    let mut has_reported = false;
    for it in registrations {
        let kernel_events = match from_kernel {
            Some((part, events)) if part == it.part => events,
            None if it.is_ready(socket) => 0,
            _ => continue,
        };
        let (round, place) = it.reported;
        if round == out.round && place < out.filled {
            out.events[place].events |= it.take_events(socket, kernel_events);
        } else if !out.is_full() {
            let events = it.take_events(socket, kernel_events);
            if events != 0 {
                it.reported = (out.round, out.filled);
                out.push(epoll_event { events, u64: it.interest.data });
            }
        }
        has_reported = true;
    }
    if has_reported {
        member.idle_waits = member.idle_waits.and(Some(0));
        member.synchronise_after_report(site);
    }
}
