//! `select`, by way of `poll`.

use std::ffi::c_int;
use std::time::{Duration, Instant};

use keelgram_socket::wait::Entries;
use keelgram_socket::{Runtime, ShardSet};
use keelgram_sys::{Errno, raw};
use libc::{fd_set, pollfd, sigset_t, timespec, timeval};

use super::waiting::{Terms, terms};
use crate::fd::plain::wait_alone;
use crate::fd::select_limit::within_sets;
use crate::fd::table::Use;
use crate::fd::{files, plain, select_limit, table};
use crate::real::hooks;
use crate::sandbox::leftovers;
use crate::{abi, call, real};

hooks! {
    fn select(end: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *mut timeval) -> c_int {
        // SAFETY: the program's own arguments.
        let known = unsafe { perhaps_known(end, [read, write, except]) };
        if known == 0 {
            // SAFETY: the program's own arguments.
            return unsafe { real::select(end, read, write, except, timeout) };
        }
        if known & (known - 1) == 0
            && let Some(slot) = table::slot(known.trailing_zeros() as c_int)
        {
            // SAFETY: the program's own arguments.
            return unsafe { wait_alone!(slot, select or select_known(end: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *mut timeval) -> c_int) };
        }
        // SAFETY: the program's own arguments.
        unsafe { select_known(end, read, write, except, timeout) }
    }

    fn __select(end: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *mut timeval) -> c_int {
        // SAFETY: the program's own arguments.
        unsafe { select(end, read, write, except, timeout) }
    }

    fn pselect(end: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *const timespec, mask: *const sigset_t) -> c_int {
        // SAFETY: the program's own arguments.
        if unsafe { perhaps_known(end, [read, write, except]) } == 0 {
            // SAFETY: the program's own arguments.
            return unsafe { real::pselect(end, read, write, except, timeout, mask) };
        }
        // SAFETY: the program's own arguments.
        unsafe { pselect_known(end, read, write, except, timeout, mask) }
    }
}

/// The members that may not be foreign, as bits. All of them, unless the sets fit in one word.
#[inline(always)]
unsafe fn perhaps_known(end: c_int, sets: [*mut fd_set; 3]) -> u64 {
    if !(1..=64).contains(&end) {
        return if table::has_had_any() { u64::MAX } else { 0 };
    }
    // SAFETY: the caller's contract.
    let word = |set: usize| unsafe { abi::read(sets[set].cast::<u64>()) }.unwrap_or(0);
    let known = table::known_low();
    if known == 0 {
        return 0;
    }
    if sets[1].addr() | sets[2].addr() == 0 {
        return word(0) & known;
    }
    (word(0) | word(1) | word(2)) & known
}

#[inline(never)]
unsafe fn select_known(
    end: c_int,
    read: *mut fd_set,
    write: *mut fd_set,
    except: *mut fd_set,
    timeout: *mut timeval,
) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        let in_kernel = |end| real::select(end, read, write, except, timeout);
        wait_on_known(end, [read, write, except], |sets| select_timed(sets, timeout), in_kernel)
    }
}

#[inline(never)]
unsafe fn pselect_known(
    end: c_int,
    read: *mut fd_set,
    write: *mut fd_set,
    except: *mut fd_set,
    timeout: *const timespec,
    mask: *const sigset_t,
) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        let routed = |sets: &Sets| sets.wait(terms(abi::timeout(timeout), mask));
        let in_kernel = |end| real::pselect(end, read, write, except, timeout, mask);
        wait_on_known(end, [read, write, except], routed, in_kernel)
    }
}

#[inline(always)]
unsafe fn wait_on_known(
    end: c_int,
    sets: [*mut fd_set; 3],
    routed: impl Fn(&Sets) -> Option<c_int>,
    in_kernel: impl Fn(c_int) -> c_int,
) -> c_int {
    // SAFETY: the caller's contract.
    let mut sets = unsafe { Sets::new(end, sets) };
    loop {
        let in_kernel = || in_kernel(sets.end);
        let result = plain::wait_on(sets.members(), in_kernel)
            .or_else(|| routed(&sets))
            .unwrap_or_else(in_kernel);
        let has_met_closed = result < 0 && call::last_error() == Errno::BADF;
        match has_met_closed.then(|| select_limit::short_of(sets.end)).flatten() {
            Some(end) => sets.end = end,
            None => return result,
        }
    }
}

pub unsafe fn has_known_member(end: c_int, sets: [*mut fd_set; 3]) -> bool {
    // SAFETY: the caller's contract.
    unsafe { Sets::new(end, sets) }.members().any(|fd| table::usage(fd) != Use::Foreign)
}

#[inline(never)]
unsafe fn select_timed(sets: &Sets, timeout: *mut timeval) -> Option<c_int> {
    // SAFETY: the caller's contract.
    unsafe {
        if timeout.is_null() {
            return sets.wait(Ok((None, None)));
        }
        let time = abi::read(timeout).ok()?;
        let limit = Duration::from_secs(time.tv_sec.try_into().ok()?)
            + Duration::from_micros(time.tv_usec.try_into().ok()?);
        let start = Instant::now();
        let result = sets.wait(Ok((Some(limit), None)))?;
        let left = limit.saturating_sub(start.elapsed());
        let _ = abi::write(
            timeout,
            timeval { tv_sec: left.as_secs() as i64, tv_usec: left.subsec_micros().into() },
        );
        Some(result)
    }
}

/// The arguments of `select`.
struct Sets {
    end: c_int,
    sets: [*mut fd_set; 3],
}

impl Sets {
    const ASKED: [i16; 3] = [libc::POLLIN, libc::POLLOUT, libc::POLLPRI];
    const ANSWERS: [i16; 3] = [
        libc::POLLIN | libc::POLLHUP | libc::POLLERR,
        libc::POLLOUT | libc::POLLERR,
        libc::POLLPRI,
    ];

    /// # Safety
    /// The sets must be as `select` asks, for as long as the result lives.
    #[inline(always)]
    unsafe fn new(end: c_int, sets: [*mut fd_set; 3]) -> Self {
        Self { end: within_sets(end), sets }
    }

    #[inline(always)]
    fn words(&self, set: usize, end: usize) -> &[std::cell::Cell<u64>] {
        // SAFETY: the program's set has room for `end` bits.
        unsafe { abi::slice(self.sets[set].cast(), end.div_ceil(64)) }.unwrap_or_default()
    }

    #[inline(always)]
    fn word(&self, set: usize, index: usize) -> u64 {
        self.words(set, self.end.max(0) as usize).get(index).map_or(0, std::cell::Cell::get)
    }

    #[inline(always)]
    fn members(&self) -> impl Iterator<Item = c_int> {
        let (mut words, mut bits, mut start) = (0..(self.end.max(0) as usize).div_ceil(64), 0, 0);
        std::iter::from_fn(move || {
            while bits == 0 {
                let index = words.next()?;
                bits = self.word(0, index) | self.word(1, index) | self.word(2, index);
                start = index as c_int * 64;
            }
            let fd = start + bits.trailing_zeros() as c_int;
            bits &= bits - 1;
            (fd < self.end).then_some(fd)
        })
    }

    fn entries(&self) -> impl Iterator<Item = pollfd> {
        self.members().map(|fd| {
            let asked =
                (0..3).filter(|&set| self.word(set, fd as usize / 64) >> (fd % 64) & 1 != 0);
            raw::poll_entry(fd, asked.fold(0, |events, set| events | Self::ASKED[set]))
        })
    }

    fn wait(&self, terms: Terms) -> Option<c_int> {
        call::cancellation_point();
        call::answer(|| {
            let (timeout, mask) = terms?;
            let mut entries: Entries = self.entries().collect();
            let wait = keelgram_socket::wait::Wait::new(Runtime::get(), ShardSet::NONE, timeout);
            while crate::wait::poll::wait(&mut entries, wait.remaining(), mask)? > 0 {
                if entries.iter().any(|entry| entry.revents & libc::POLLNVAL != 0) {
                    let readable = entries.iter().filter(|entry| entry.revents & libc::POLLIN != 0);
                    readable
                        .filter_map(|entry| files::socket(entry.fd))
                        .for_each(|it| it.waiter().return_news());
                    return Err(Errno::BADF);
                }
                if entries.iter().any(|entry| Self::answers(entry).next().is_some()) {
                    break;
                }
                // `poll` reports a hang-up even where `select` does not.
                entries.retain(|entry| entry.revents == 0);
            }
            Ok(Some(self.fill_in(&entries)))
        })
        .or_else(|| leftovers::inside(|| self.report_leftovers()).flatten())
    }

    fn report_leftovers(&self) -> Option<c_int> {
        let mut entries: Entries = self.entries().collect();
        leftovers::poll(&mut entries).map(|_| self.fill_in(&entries))
    }

    fn answers(entry: &pollfd) -> impl Iterator<Item = usize> {
        (0..3).filter(|&set| {
            entry.events & Self::ASKED[set] != 0 && entry.revents & Self::ANSWERS[set] != 0
        })
    }

    fn fill_in(&self, entries: &[pollfd]) -> c_int {
        let end = self.end.max(0) as usize;
        (0..3).flat_map(|set| self.words(set, end)).for_each(|word| word.set(0));
        let ready = entries
            .iter()
            .flat_map(|entry| Self::answers(entry).map(|set| (set, entry.fd as usize)));
        ready
            .inspect(|&(set, fd)| {
                self.words(set, end)[fd / 64].update(|word| word | 1 << (fd % 64))
            })
            .count() as c_int
    }
}
