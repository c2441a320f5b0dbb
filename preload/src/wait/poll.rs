//! `poll` over a mix of routed sockets and anything else.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use keelgram_socket::wait::{Entries, KernelPollSkip, READABLE, Sources, Trigger, WRITABLE, Wait};
use keelgram_socket::{Kind, Runtime, ShardSet, Socket, wait};
use keelgram_sys::clock::Tick;
use keelgram_sys::section::interruption;
use keelgram_sys::{Errno, Result, raw};
use libc::{POLLNVAL, pollfd};
use smallvec::SmallVec;

use crate::fd::files::File;
use crate::fd::plain::PlainWait;
use crate::fd::table::Use;
use crate::fd::{files, table};
use crate::wait::epoll::Epoll;

const RECENT_SETS: usize = 4;

thread_local! {
    /// By a hash of the set, since one thread may take turns on several.
    static RECENT: [Cell<(u64, KernelPollSkip)>; RECENT_SETS] = const { [const { Cell::new((0, KernelPollSkip::NEW)) }; RECENT_SETS] };
}

/// A routed socket in the program's array.
struct Watch {
    index: usize,
    file: Arc<File>,
    was_notified: bool,
    /// Routed events found so far, some of which are reported only once.
    found: i16,
}

struct Poll<'a> {
    asked: &'a mut [pollfd],
    watches: SmallVec<[Watch; 4]>,
    plain_waits: SmallVec<[PlainWait; 4]>,
    /// The kernel has events of its own to report.
    has_kernel_events: bool,
    has_asked_kernel: bool,
}

pub fn wait(asked: &mut [pollfd], timeout: Option<Duration>, mask: Option<u64>) -> Result<usize> {
    let now = Tick::now();
    let (mut poll, hash) = Poll::new(asked, timeout, now);
    let remembered = RECENT.with(|recent| recent[hash as usize % RECENT_SETS].get());
    let mut kernel_skip = if remembered.0 == hash { remembered.1 } else { KernelPollSkip::NEW };
    let result = poll.run(kernel_skip.may_skip(now), timeout, mask);
    let ready = poll.finish();
    if poll.has_asked_kernel {
        kernel_skip.note(ready > 0 && !poll.has_kernel_events, now);
    }
    RECENT.with(|recent| recent[hash as usize % RECENT_SETS].set((hash, kernel_skip)));
    if ready > 0 { Ok(ready) } else { result.map(|()| 0) }
}

impl Watch {
    #[inline(always)]
    fn socket(&self) -> &Arc<Socket> {
        self.file.socket.wait()
    }
}

impl<'a> Poll<'a> {
    #[inline(always)]
    fn new(asked: &'a mut [pollfd], timeout: Option<Duration>, now: Tick) -> (Self, u64) {
        let (mut watches, mut plain_waits, mut hash) = (SmallVec::new(), SmallVec::new(), 0u64);
        for (index, entry) in asked.iter_mut().enumerate() {
            let fd = entry.fd;
            entry.revents = 0;
            hash = (hash ^ (fd as u64) << 16 ^ entry.events as u64)
                .wrapping_mul(0x9e37_79b9_7f4a_7c15)
                .rotate_left(9);
            let may_block = entry.events & READABLE != 0 && timeout != Some(Duration::ZERO);
            match table::usage(fd) {
                Use::Foreign | Use::Ring => continue,
                Use::Routed => {}
                Use::Epoll | Use::RoutedEpoll => Epoll::note_nested(fd),
                // Another thread's first send may route it while this one waits.
                Use::Unbound if may_block => drop(files::route(fd)),
                Use::Unbound => files::classify(fd, true),
                Use::Plain => plain_waits.extend(PlainWait::begin(fd)),
            }
            let is_live = |file: &Arc<File>| {
                file.socket.get().is_some_and(|socket| files::check_in(socket, fd, now))
            };
            let file = table::file(fd).filter(is_live);
            watches.extend(file.map(|file| Watch { index, file, was_notified: false, found: 0 }));
        }
        (
            Self { asked, watches, plain_waits, has_kernel_events: false, has_asked_kernel: false },
            hash,
        )
    }

    #[inline(always)]
    fn run(
        &mut self,
        may_skip_kernel: bool,
        timeout: Option<Duration>,
        mask: Option<u64>,
    ) -> Result<()> {
        self.watches.iter().for_each(|watch| watch.socket().waiter().review());
        let is_ready = self.scan();
        if is_ready && may_skip_kernel {
            return Ok(());
        }
        let is_instant = timeout == Some(Duration::ZERO);
        let spins = !self.watches.is_empty() && wait::is_spinning() && !is_instant;
        if is_ready || is_instant && mask.is_none() || spins && !may_skip_kernel {
            if !is_ready {
                Runtime::get().progress(self.shards());
            }
            if self.ask_kernel(None)? || is_instant {
                return Ok(());
            }
        }
        let mut wait = Wait::new(Runtime::get(), self.shards(), timeout);
        if spins {
            let this = std::cell::RefCell::new(&mut *self);
            let look = wait::paced(|| this.borrow_mut().ask_kernel(None) == Ok(true));
            if wait.spin_with(|| this.borrow_mut().scan(), look) {
                return Ok(());
            }
        }
        while !self.ask_kernel(Some((&wait, mask)))? && !wait.is_over() {}
        Ok(())
    }

    #[inline(always)]
    fn shards(&self) -> ShardSet {
        self.watches.iter().fold(ShardSet::NONE, |all, watch| all.with(watch.socket().shard()))
    }

    /// Looks at the inboxes, and returns whether any has an event that the program asked for.
    #[inline(always)]
    fn scan(&mut self) -> bool {
        let mut is_ready = false;
        for watch in &mut self.watches {
            watch.socket().waiter().prefetch();
            watch.found |= watch.socket().waiter().take_events() & self.asked[watch.index].events;
            is_ready |= watch.found != 0;
        }
        is_ready
    }

    /// Polls the descriptors, doors and doorbells, sleeping if given a wait. Returns whether there is
    /// anything to report.
    fn ask_kernel(&mut self, sleep: Option<(&Wait, Option<u64>)>) -> Result<bool> {
        let mut entries = Entries::from_slice(self.asked);
        let mut may_sleep = sleep.is_some();
        for watch in &self.watches {
            let (waiter, entry) = (watch.socket().waiter(), &mut entries[watch.index]);
            let Sources { kernel, door, mut doorbell } = waiter.sources(entry.fd, entry.events);
            if sleep.is_none() {
                doorbell.fd = -1;
            }
            let trigger = Trigger::Level { was_notified: watch.was_notified };
            may_sleep &= doorbell.fd < 0 || waiter.arm(trigger);
            *entry = kernel;
            entries.extend([door, doorbell]);
        }
        let result = match sleep.filter(|_| may_sleep) {
            Some((wait, mask)) => {
                let waiters = self.watches.iter().map(|watch| watch.socket().waiter());
                let longest = waiters.filter_map(|waiter| waiter.review_interval(wait)).min();
                wait.sleep(&mut entries, longest, mask.as_ref())
            }
            None => raw::poll_now(&mut entries),
        };
        self.has_asked_kernel = true;
        let (own, extra) = entries.split_at(self.asked.len());
        for (asked, answered) in self.asked.iter_mut().zip(own) {
            asked.revents = answered.revents;
        }
        for (watch, extra) in self.watches.iter_mut().zip(extra.chunks(2)) {
            watch.was_notified = extra[1].revents != 0;
            let (socket, entry) = (watch.socket(), &mut self.asked[watch.index]);
            socket.waiter().woke(&Sources { kernel: *entry, door: extra[0], doorbell: extra[1] });
            // Writability is the routed path's to say.
            entry.revents &= !WRITABLE;
            if table::usage(entry.fd) == Use::Foreign && socket.kind() == Kind::Rds {
                entry.revents = POLLNVAL;
            }
        }
        self.has_kernel_events = self.asked.iter().any(|entry| entry.revents != 0);
        match result {
            _ if self.scan() | self.has_kernel_events => Ok(true),
            Ok(_) if interruption().is_some() && sleep.is_some() => Err(Errno::INTR),
            result => result.map(|_| false),
        }
    }

    #[inline(always)]
    fn finish(&mut self) -> usize {
        self.plain_waits.clear();
        for watch in &self.watches {
            self.asked[watch.index].revents |= watch.found;
        }
        self.asked.iter().filter(|entry| entry.revents != 0).count()
    }
}
