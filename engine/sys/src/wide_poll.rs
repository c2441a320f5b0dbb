//! `poll` over more entries than `RLIMIT_NOFILE`, which Linux refuses. The library adds entries of its
//! own to the program's, and a confined daemon may set the limit to zero. `select` has no such limit.

use std::time::Duration;

use libc::{POLLIN, POLLNVAL, POLLOUT, POLLPRI, POLLRDNORM, POLLWRBAND, POLLWRNORM, pollfd};
use rustix::process::{Resource, getrlimit};

use super::fd::borrow;
use super::{Errno, Result, raw, sleep};

/// The events that each of `select`'s sets stands for.
const EVENTS: [i16; 3] = [POLLIN | POLLRDNORM, POLLOUT | POLLWRNORM | POLLWRBAND, POLLPRI];
/// How often to look at an entry that waits only for an error or a hang-up, which no set can say.
const BLIND_CHECK: Duration = Duration::from_millis(10);

/// Like `raw::poll_now`.
#[cold]
pub(super) fn now(entries: &mut [pollfd]) -> Result<usize> {
    match getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) as usize {
        0 => by_select_alone(entries),
        limit => entries.chunks_mut(limit).map(raw::poll_within_limit).sum(),
    }
}

/// Like `sleep::poll`, but may return early.
#[cold]
pub(super) fn wait(
    entries: &mut [pollfd],
    timeout: Option<Duration>,
    mask: Option<&u64>,
) -> Result<usize> {
    if let ready @ 1.. = now(entries)? {
        return Ok(ready);
    }
    let is_blind = |entry: &pollfd| entry.fd >= 0 && entry.events & (EVENTS[0] | EVENTS[1]) == 0;
    let check = entries.iter().any(is_blind).then_some(BLIND_CHECK);
    match sleep::select(&mut sets(entries), timeout.into_iter().chain(check).min(), mask) {
        Ok(_) | Err(Errno::BADF) => now(entries),
        Err(error) => Err(error),
    }
}

fn by_select_alone(entries: &mut [pollfd]) -> Result<usize> {
    for entry in entries.iter_mut() {
        let is_closed = entry.fd >= 0 && rustix::io::fcntl_getfd(borrow(entry.fd)).is_err();
        entry.revents = if is_closed { POLLNVAL } else { 0 };
    }
    let mut sets = sets(entries);
    raw::select_now(&mut sets)?;
    for entry in entries.iter_mut().filter(|entry| is_open(entry)) {
        let (word, bit) = place(entry);
        for (set, events) in sets.iter().zip(EVENTS) {
            entry.revents |= if set[word] & bit != 0 { entry.events & events } else { 0 };
        }
    }
    Ok(entries.iter().filter(|entry| entry.revents != 0).count())
}

fn is_open(entry: &pollfd) -> bool {
    entry.fd >= 0 && entry.revents != POLLNVAL
}

fn place(entry: &pollfd) -> (usize, u64) {
    (entry.fd as usize / 64, 1 << (entry.fd % 64))
}

fn sets(entries: &[pollfd]) -> raw::Sets {
    let open = || entries.iter().filter(|entry| is_open(entry));
    let words = open().map(|entry| place(entry).0 + 1).max().unwrap_or(0);
    EVENTS.map(|events| {
        let mut set = vec![0; words];
        for (word, bit) in open().filter(|entry| entry.events & events != 0).map(place) {
            set[word] |= bit;
        }
        set
    })
}
