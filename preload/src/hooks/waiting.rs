//! `poll` and `epoll`.

use std::ffi::c_int;
use std::time::Duration;

use keelgram_sys::clock::Tick;
use keelgram_sys::{Errno, Result};
use libc::{epoll_event, nfds_t, pollfd, sigset_t, timespec};
use rustix::process::{Resource, getrlimit};

use super::check_fits;
use crate::call::Answer;
use crate::fd::plain::wait_alone;
use crate::fd::table::{Lookup, Use};
use crate::fd::{files, plain, table};
use crate::real::hooks;
use crate::sandbox::leftovers;
use crate::uring::Ring;
use crate::wait::epoll::Epoll;
use crate::{abi, call, real};

/// The timeout and signal mask of a wait, or what is wrong with them.
pub type Terms = Result<(Option<Duration>, Option<u64>)>;

hooks! {
    fn poll(entries: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int {
        if count != 1 || abi::is_bad(entries) {
            // SAFETY: the program's own arguments.
            return unsafe { poll_several(entries, count, timeout) };
        }
        // SAFETY: there is one entry, and the pointer is not bad.
        match table::look_up(unsafe { (*entries).fd }) {
            // SAFETY: the program's own arguments.
            Lookup::Foreign => unsafe { real::poll(entries, count, timeout) },
            Lookup::Plain(slot) => {
                // SAFETY: the program's own arguments.
                unsafe { wait_alone!(slot, poll or poll_for_milliseconds(entries: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int) }
            }
            // SAFETY: the program's own arguments.
            Lookup::Other(_) => unsafe { poll_for_milliseconds(entries, count, timeout) },
        }
    }

    fn __poll(entries: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int {
        // SAFETY: the program's own arguments.
        unsafe { poll(entries, count, timeout) }
    }

    fn __poll_chk(entries: *mut pollfd, count: nfds_t, timeout: c_int, bytes: usize) -> c_int {
        check_fits(count as usize, bytes / size_of::<pollfd>());
        // SAFETY: the program's own arguments.
        unsafe { poll(entries, count, timeout) }
    }

    fn ppoll(entries: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t) -> c_int {
        // SAFETY: the program's own arguments.
        if !unsafe { has_known_entry(entries, count) } {
            // SAFETY: the program's own arguments.
            return unsafe { real::ppoll(entries, count, timeout, mask) };
        }
        // SAFETY: the program's own arguments.
        unsafe { ppoll_known(entries, count, timeout, mask) }
    }

    fn __ppoll_chk(entries: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t, bytes: usize) -> c_int {
        check_fits(count as usize, bytes / size_of::<pollfd>());
        // SAFETY: the program's own arguments.
        unsafe { ppoll(entries, count, timeout, mask) }
    }

    fn epoll_create(size: c_int) -> c_int {
        note_epoll(real::epoll_create(size))
    }

    fn epoll_create1(flags: c_int) -> c_int {
        note_epoll(real::epoll_create1(flags))
    }

    fn epoll_ctl(epoll: c_int, operation: c_int, fd: c_int, event: *mut epoll_event) -> c_int {
        if table::usage(fd) == Use::Foreign {
            // SAFETY: the program's own arguments.
            return unsafe { real::epoll_ctl(epoll, operation, fd, event) };
        }
        // SAFETY: the program's own arguments.
        unsafe { control_known(epoll, operation, fd, event) }
    }

    fn epoll_wait(epoll: c_int, events: *mut epoll_event, room: c_int, timeout: c_int) -> c_int {
        // SAFETY: the program's own arguments.
        unsafe { EpollCall { epoll, events, room, rest: timeout }.make(
            |timeout| Ok((abi::milliseconds(timeout), None)),
            |it| real::epoll_wait(it.epoll, it.events, it.room, it.rest),
        ) }
    }

    fn epoll_pwait(epoll: c_int, events: *mut epoll_event, room: c_int, timeout: c_int, mask: *const sigset_t) -> c_int {
        // SAFETY: the program's own arguments.
        unsafe { EpollCall { epoll, events, room, rest: (timeout, mask) }.make(
            |(timeout, mask)| terms(Ok(abi::milliseconds(timeout)), mask),
            |it| real::epoll_pwait(it.epoll, it.events, it.room, it.rest.0, it.rest.1),
        ) }
    }

    fn epoll_pwait2(epoll: c_int, events: *mut epoll_event, room: c_int, timeout: *const timespec, mask: *const sigset_t) -> c_int {
        // SAFETY: the program's own arguments.
        unsafe { EpollCall { epoll, events, room, rest: (timeout, mask) }.make(
            |(timeout, mask)| terms(abi::timeout(timeout), mask),
            |it| real::epoll_pwait2(it.epoll, it.events, it.room, it.rest.0, it.rest.1),
        ) }
    }
}

pub unsafe fn terms(timeout: Result<Option<Duration>>, mask: *const sigset_t) -> Terms {
    // SAFETY: the caller's contract.
    Ok((timeout?, unsafe { abi::mask(mask) }?))
}

#[inline(always)]
pub unsafe fn has_known_entry(entries: *const pollfd, count: nfds_t) -> bool {
    // SAFETY: the caller's contract.
    let is_known = |index| table::usage(unsafe { (*entries.add(index)).fd }) != Use::Foreign;
    let count = count as u32 as usize;
    table::has_had_any()
        && !abi::is_bad(entries)
        && (count <= libc::FD_SETSIZE || is_within_limit(count))
        && (0..count).any(is_known)
}

/// Linux refuses more entries than the descriptor limit, without reading any.
#[cold]
fn is_within_limit(count: usize) -> bool {
    getrlimit(Resource::Nofile).current.is_none_or(|limit| count as u64 <= limit)
}

/// Out of line, so that a `poll` of one descriptor needs no stack frame.
#[inline(never)]
unsafe fn poll_several(entries: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        match has_known_entry(entries, count) {
            true => poll_for_milliseconds(entries, count, timeout),
            false => real::poll(entries, count, timeout),
        }
    }
}

#[inline(never)]
unsafe fn poll_for_milliseconds(entries: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int {
    let terms = || Ok((abi::milliseconds(timeout), None));
    // SAFETY: the caller's contract.
    unsafe { poll_known(entries, count, terms, || real::poll(entries, count, timeout)) }
}

#[inline(never)]
unsafe fn ppoll_known(
    entries: *mut pollfd,
    count: nfds_t,
    timeout: *const timespec,
    mask: *const sigset_t,
) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        let terms = || terms(abi::timeout(timeout), mask);
        poll_known(entries, count, terms, || real::ppoll(entries, count, timeout, mask))
    }
}

#[inline(always)]
unsafe fn poll_known(
    entries: *mut pollfd,
    count: nfds_t,
    terms: impl FnOnce() -> Terms,
    in_kernel: impl Fn() -> c_int,
) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        let descriptors = (0..count as u32 as usize).map(|index| (*entries.add(index)).fd);
        plain::wait_on(descriptors, &in_kernel)
            .or_else(|| poll_routed(entries, count, terms()))
            .unwrap_or_else(in_kernel)
    }
}

#[inline(never)]
unsafe fn poll_routed(entries: *mut pollfd, count: nfds_t, terms: Terms) -> Option<c_int> {
    call::cancellation_point();
    call::answer(|| {
        let (timeout, mask) = terms?;
        // SAFETY: the caller's contract.
        let entries = unsafe { abi::slice_mut(entries, count as usize) }?;
        crate::wait::poll::wait(entries, timeout, mask).map(|ready| Some(ready as c_int))
    })
    .or_else(|| {
        // SAFETY: the caller's contract.
        let entries = unsafe { abi::slice_mut(entries, count as usize) }.ok()?;
        leftovers::inside(|| leftovers::poll(entries)).flatten().map(|ready| ready as c_int)
    })
}

fn note_epoll(fd: c_int) -> c_int {
    if fd >= 0 {
        call::with_table(|| files::add_epoll(fd));
    }
    fd
}

#[inline(never)]
unsafe fn control_known(
    epoll: c_int,
    operation: c_int,
    fd: c_int,
    event: *mut epoll_event,
) -> c_int {
    // SAFETY: the caller's contract.
    let answered = call::answer(|| unsafe { control_epoll(epoll, operation, fd, event) });
    // SAFETY: the caller's contract.
    answered.unwrap_or_else(|| unsafe {
        let result = real::epoll_ctl(epoll, operation, fd, event);
        if result == 0 {
            let event = (operation != libc::EPOLL_CTL_DEL).then(|| abi::read(event).ok()).flatten();
            leftovers::inside(|| leftovers::note_control(epoll, fd, event));
        }
        result
    })
}

/// `epoll_ctl` for a descriptor that is not foreign. Call inside a section.
pub unsafe fn control_epoll(
    epoll: c_int,
    operation: c_int,
    fd: c_int,
    event: *mut epoll_event,
) -> Answer<c_int> {
    if matches!(table::usage(fd), Use::Epoll | Use::RoutedEpoll) {
        Epoll::note_nested(fd);
        return Ok(None);
    }
    if table::usage(fd) == Use::Ring {
        Ring::note_in_epoll(fd);
        return Ok(None);
    }
    let event = match operation {
        libc::EPOLL_CTL_DEL => epoll_event { events: 0, u64: 0 },
        // SAFETY: the caller's contract.
        _ => unsafe { abi::read(event) }?,
    };
    if table::usage(fd) == Use::Unbound {
        files::classify(fd, true);
    }
    if files::socket(fd).is_some_and(|socket| !files::check_in(&socket, fd, Tick::now())) {
        files::forget(fd);
        return Ok(None);
    }
    Epoll::control(epoll, operation, fd, event).map(|()| Some(0))
}

/// The arguments of a wait, of which `rest` are the timeout and perhaps a mask.
#[derive(Clone, Copy)]
struct EpollCall<R> {
    epoll: c_int,
    events: *mut epoll_event,
    room: c_int,
    rest: R,
}

impl<R: Copy> EpollCall<R> {
    #[inline(always)]
    unsafe fn make(self, terms: impl Fn(R) -> Terms, in_kernel: impl Fn(Self) -> c_int) -> c_int {
        // Arguments in memory cost less to keep across the call than registers do.
        let kept = self;
        std::hint::black_box(&kept);
        let mut fetched = 0;
        if let Some(slot) = table::slot(self.epoll).filter(|slot| slot.usage() != Use::RoutedEpoll)
        {
            fetched = in_kernel(self);
            // A socket may have become routed meanwhile.
            if slot.usage() != Use::RoutedEpoll || fetched <= 0 {
                return fetched;
            }
        }
        // SAFETY: the caller's contract.
        unsafe { kept.go_on(fetched as usize, terms, in_kernel) }
    }

    #[inline(never)]
    unsafe fn go_on(
        &self,
        fetched: usize,
        terms: impl Fn(R) -> Terms,
        in_kernel: impl Fn(Self) -> c_int,
    ) -> c_int {
        // SAFETY: the caller's contract.
        unsafe {
            wait_on_routed_epoll(self.epoll, self.events, self.room, fetched, terms(self.rest))
        }
        .unwrap_or_else(|| in_kernel(*self))
    }
}

#[inline(never)]
unsafe fn wait_on_routed_epoll(
    epoll_fd: c_int,
    events: *mut epoll_event,
    room: c_int,
    fetched: usize,
    terms: Terms,
) -> Option<c_int> {
    call::cancellation_point();
    call::answer(|| {
        let (timeout, mask) = terms?;
        let room = usize::try_from(room).ok().filter(|&room| room > 0).ok_or(Errno::INVAL)?;
        // SAFETY: the caller's contract.
        let events = unsafe { abi::slice_mut(events, room) }?;
        let file = table::file(epoll_fd);
        let epoll = file.as_ref().and_then(|file| file.epoll.as_ref());
        epoll
            .map(|epoll| {
                epoll.wait(epoll_fd, events, fetched, timeout, mask).map(|ready| ready as c_int)
            })
            .transpose()
    })
    .or_else(|| {
        // SAFETY: the caller's contract.
        let events = unsafe { abi::slice_mut(events, room.try_into().ok()?) }.ok()?;
        leftovers::inside(|| leftovers::epoll_wait(epoll_fd, events, fetched)).flatten()
    })
}
