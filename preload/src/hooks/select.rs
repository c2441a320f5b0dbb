//! `select`, by way of `poll`.

use std::ffi::c_int;
use std::time::{Duration, Instant};

use keelgram_engine::sys::fd::borrow;
use keelgram_engine::sys::{Errno, raw};
use keelgram_engine::wait::Entries;
use libc::{fd_set, pollfd, sigset_t, timespec, timeval};
use rustix::process::{Resource, getrlimit};

use super::waiting::{Terms, terms};
use crate::real::{self, hooks};
use crate::table::{self, Use};
use crate::{abi, call, files};

hooks! {
    fn select(end: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *mut timeval) -> c_int {
        if !files::may_have_sockets() {
            return real::select(end, read, write, except, timeout);
        }
        let end = within_sets(end);
        select_timed(Sets { end, sets: [read, write, except] }, timeout).unwrap_or_else(|| real::select(end, read, write, except, timeout))
    }

    fn __select(end: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *mut timeval) -> c_int {
        select(end, read, write, except, timeout)
    }

    fn pselect(end: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *const timespec, mask: *const sigset_t) -> c_int {
        let end = within_sets(end);
        let sets = Sets { end, sets: [read, write, except] };
        (files::may_have_sockets() && sets.has_known())
            .then(|| sets.wait(terms(abi::timeout(timeout), mask)))
            .flatten()
            .unwrap_or_else(|| real::pselect(end, read, write, except, timeout, mask))
    }
}

/// Old programs pass their descriptor limit with sets of the usual size. The kernel forgives that
/// while its table is small, which the library's high descriptors would end.
#[inline(always)]
fn within_sets(end: c_int) -> c_int {
    let usual = libc::FD_SETSIZE as c_int;
    let is_limit = || {
        getrlimit(Resource::Nofile).current == Some(end as u64)
            && rustix::io::fcntl_getfd(borrow(end - 1)).is_err()
    };
    if end > usual && files::may_have_sockets() && is_limit() { usual } else { end }
}

pub unsafe fn has_known_member(end: c_int, sets: [*mut fd_set; 3]) -> bool {
    Sets { end: within_sets(end), sets }.has_known()
}

#[inline(never)]
unsafe fn select_timed(sets: Sets, timeout: *mut timeval) -> Option<c_int> {
    // SAFETY: the caller's contract.
    unsafe {
        sets.has_known().then_some(())?;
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

/// The arguments of `select`, whose pointers are as that function asks.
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

    fn words(&self, set: usize, end: usize) -> &[std::cell::Cell<u64>] {
        // SAFETY: the program's set has room for `end` bits.
        unsafe { abi::slice(self.sets[set].cast(), end.div_ceil(64)) }.unwrap_or_default()
    }

    fn entries(&self) -> impl Iterator<Item = pollfd> {
        let end = self.end.max(0) as usize;
        let sets = [0, 1, 2].map(|set| self.words(set, end));
        (0..end.div_ceil(64))
            .flat_map(move |index| {
                let words = sets.map(|set| set.get(index).map_or(0, std::cell::Cell::get));
                let any = Some(words[0] | words[1] | words[2]).filter(|&bits| bits != 0);
                let bits = std::iter::successors(any, |bits| {
                    Some(bits & (bits - 1)).filter(|&bits| bits != 0)
                });
                bits.map(move |bits| (index * 64 + bits.trailing_zeros() as usize, words))
                    .filter(move |&(fd, _)| fd < end)
            })
            .map(|(fd, words)| {
                let asked = (0..3).filter(|&set| words[set] >> (fd % 64) & 1 != 0);
                raw::poll_entry(fd as c_int, asked.fold(0, |events, set| events | Self::ASKED[set]))
            })
    }

    fn has_known(&self) -> bool {
        self.entries().any(|entry| table::usage(entry.fd) != Use::Foreign)
    }

    fn wait(&self, terms: Terms) -> Option<c_int> {
        call::cancellation_point();
        call::answer(|| {
            let (timeout, mask) = terms?;
            let mut entries: Entries = self.entries().collect();
            let wait = keelgram_engine::wait::Wait::new(timeout);
            while crate::poll::wait(&mut entries, wait.remaining(), mask)? > 0 {
                if entries.iter().any(|entry| entry.revents & libc::POLLNVAL != 0) {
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
