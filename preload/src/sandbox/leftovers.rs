//! Datagrams that were in an inbox when the library stepped aside. They are read first, from memory,
//! and waits report them. No system call is made here unless the filter is known to allow it.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use keelgram_sys::clock::Tick;
use keelgram_sys::lock::Lock;
use keelgram_sys::section::Section;
use keelgram_sys::{raw, sandbox};
use libc::{POLLIN, POLLRDNORM, epoll_event, pollfd};

use crate::fd::table;
use crate::fd::table::Use;

const READABLE: i16 = POLLIN | POLLRDNORM;
const ONCE: u32 = (libc::EPOLLET | libc::EPOLLONESHOT) as u32;
/// How long an empty socket stays watched, for a sender that was stopped in the middle of a write.
const GRACE: Duration = Duration::from_secs(1);

/// A socket's registration in an epoll.
struct Watch {
    epoll: RawFd,
    fd: RawFd,
    event: epoll_event,
    since: Tick,
}

static WATCHES: Lock<Vec<Watch>> = Lock::new(Vec::new());

fn with_watches<R>(work: impl FnOnce(&mut Vec<Watch>) -> R) -> R {
    work(&mut WATCHES.lock())
}

/// Runs `work` in a section if the library has been shut out. Everything below needs one.
pub fn inside<R>(work: impl FnOnce() -> R) -> Option<R> {
    let _section = sandbox::is_shut_out().then(Section::enter)??;
    Some(work())
}

pub fn has_any(fd: RawFd) -> bool {
    table::file(fd).is_some_and(|file| file.socket.get().is_some_and(|it| it.leftovers().has_any()))
}

pub fn watch(epoll: RawFd, fd: RawFd, event: epoll_event) {
    with_watches(|watches| watches.push(Watch { epoll, fd, event, since: Tick::now() }));
}

/// The socket or epoll `closed` is gone.
pub fn forget(closed: RawFd) {
    with_watches(|watches| watches.retain(|it| it.fd != closed && it.epoll != closed));
    table::replace(closed, None);
}

pub fn add_duplicate(old: RawFd, new: RawFd) {
    forget(new);
    if has_any(old) {
        table::replace(new, table::file(old).map(|file| (file, Use::Routed)));
    }
}

/// Follows an `epoll_ctl` that has succeeded. `event` is `None` for a deletion.
pub fn note_control(epoll: RawFd, fd: RawFd, event: Option<epoll_event>) {
    with_watches(|watches| watches.retain(|it| (it.epoll, it.fd) != (epoll, fd)));
    if let Some(event) = event.filter(|_| has_any(fd)) {
        if table::usage(epoll) == Use::Foreign {
            table::replace(epoll, Some((Arc::default(), Use::RoutedEpoll)));
        }
        watch(epoll, fd, event);
    }
}

/// `None` leaves the wait to the kernel.
#[cold]
pub fn poll(entries: &mut [pollfd]) -> Option<usize> {
    let found = |entry: &pollfd| if has_any(entry.fd) { entry.events & READABLE } else { 0 };
    entries.iter().find(|entry| found(entry) != 0)?;
    entries.iter_mut().for_each(|entry| entry.revents = 0);
    if sandbox::allows(libc::SYS_poll) {
        let _ = raw::poll_now(entries);
    }
    entries.iter_mut().for_each(|entry| entry.revents |= found(entry));
    Some(entries.iter().filter(|entry| entry.revents != 0).count())
}

/// `None` leaves the wait to the kernel.
#[cold]
pub fn epoll_wait(epoll: RawFd, events: &mut [epoll_event], fetched: usize) -> Option<c_int> {
    let is_ready =
        |it: &Watch| it.epoll == epoll && it.event.events & READABLE as u32 != 0 && has_any(it.fd);
    let mut filled = fetched;
    with_watches(|watches| {
        let now = Tick::now();
        watches.retain(|it| now.since(it.since) < GRACE || has_any(it.fd));
        if filled == 0 && watches.iter().any(is_ready) && sandbox::allows(libc::SYS_epoll_wait) {
            let arguments = [epoll as usize, events.as_mut_ptr() as usize, events.len(), 0, 0, 0];
            // SAFETY: the kernel writes only to the events.
            filled = unsafe { raw::syscall(libc::SYS_epoll_wait, arguments) }.unwrap_or(0);
        }
        for watch in watches.iter_mut().filter(|it| is_ready(it)) {
            let epoll_event { events: asked, u64: data } = watch.event;
            let place = events[..filled].iter().position(|it| { it.u64 } == data);
            let Some(event) = events.get_mut(place.unwrap_or(filled)) else { break };
            let others = if place.is_some() { event.events } else { 0 };
            *event = epoll_event { events: others | asked & READABLE as u32, u64: data };
            filled += usize::from(place.is_none());
            if asked & ONCE != 0 {
                watch.event.events = 0;
            }
        }
    });
    (filled > 0).then_some(filled as c_int)
}
