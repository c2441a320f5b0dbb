//! Sleeps that a signal or `pthread_cancel` ends, whenever it arrives.

use std::ffi::{c_int, c_long};
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, compiler_fence};
use std::time::Duration;

use rustix::thread::futex;

use super::section::{THREAD, interruption};
use super::{Errno, Result, raw, sandbox, wide_poll};

/// The exception: a short pause that is no cancellation point.
pub fn briefly(length: Duration) {
    let _ = rustix::thread::nanosleep(&length.try_into().unwrap_or_default());
}

/// `ppoll`. Like the other sleeps, `None` waits without limit and `EINTR` reports a signal.
pub fn poll(
    entries: &mut [libc::pollfd],
    timeout: Option<Duration>,
    mask: Option<&u64>,
) -> Result<usize> {
    let (at, count) = (entries.as_mut_ptr() as usize, entries.len());
    // SAFETY: the kernel writes only to the entries and the timeout.
    match unsafe { sleep(libc::SYS_ppoll, timeout, |time| [at, count, time, address(mask), 8, 0]) }
    {
        Err(Errno::INVAL) => wide_poll::wait(entries, timeout, mask),
        result => result,
    }
}

pub(super) fn select(
    sets: &mut raw::Sets,
    timeout: Option<Duration>,
    mask: Option<&u64>,
) -> Result<usize> {
    let sized_mask = [address(mask), 8];
    let arguments = |time| raw::select_arguments(sets, time, &raw const sized_mask as usize);
    // SAFETY: the kernel writes only to the sets and the timeout.
    unsafe { sleep(libc::SYS_pselect6, timeout, arguments) }
}

/// `epoll_pwait2`, which kernels before 5.11 lack.
pub fn epoll(
    epoll: RawFd,
    events: &mut [libc::epoll_event],
    timeout: Option<Duration>,
    mask: Option<&u64>,
) -> Result<usize> {
    let (at, room) = (events.as_mut_ptr() as usize, events.len());
    let arguments = |time| [epoll as usize, at, room, time, address(mask), 8];
    // SAFETY: the kernel writes only to the events.
    unsafe { sleep(libc::SYS_epoll_pwait2, timeout, arguments) }
}

/// Waits for `wake` on a word in shared memory, unless it no longer holds `expected`.
pub fn on_word(word: &AtomicU32, expected: u32, timeout: Duration) {
    let (at, wait) = (word.as_ptr() as usize, libc::FUTEX_WAIT as usize);
    // SAFETY: the kernel only reads the word and the timeout.
    let _ = unsafe {
        sleep(libc::SYS_futex, Some(timeout), |time| [at, wait, expected as usize, time, 0, 0])
    };
}

/// Changes the word and wakes the `most` that have slept longest. Returns whether others may sleep on.
pub fn wake(word: &AtomicU32, most: u32) -> bool {
    let (value, most) = (word.fetch_add(1, SeqCst).wrapping_add(1), most.min(1 << 30));
    if sandbox::is_shut_out() {
        // The sleepers have a timeout.
        return false;
    }
    // `FUTEX_CMP_REQUEUE` wakes `most`, moves one more sleeper, and returns the sum. Moving it to the
    // word that it is on changes nothing, and the sum then shows whether anyone is left.
    let found = futex::cmp_requeue(word, futex::Flags::empty(), most, 1, word, value);
    found.map_or_else(
        |_| futex::wake(word, futex::Flags::empty(), most).is_ok(),
        |found| found > most as usize,
    )
}

fn address(mask: Option<&u64>) -> usize {
    mask.map_or(0, |mask| std::ptr::from_ref(mask) as usize)
}

/// # Safety
/// `arguments` must turn the address of a `timespec` into valid arguments.
unsafe fn sleep(
    number: c_long,
    timeout: Option<Duration>,
    arguments: impl FnOnce(usize) -> [usize; 6],
) -> Result<usize> {
    // The kernel saturates this to "never", and then programs no timer.
    let timeout = timeout.unwrap_or(Duration::MAX);
    let time = THREAD.with(|thread| {
        thread.timeout[0].store(timeout.as_secs().min(i64::MAX as u64) as i64, Relaxed);
        thread.timeout[1].store(timeout.subsec_nanos().into(), Relaxed);
        thread.timeout.as_ptr() as usize
    });
    compiler_fence(SeqCst);
    if interruption().is_some() {
        return Err(Errno::INTR);
    }
    // SAFETY: the caller answers for the arguments.
    match unsafe { cancellable(number, arguments(time)) } {
        Ok(0) if interruption().is_some() => Err(Errno::INTR),
        result => result,
    }
}

unsafe extern "C-unwind" {
    fn pthread_setcanceltype(kind: c_int, old: &mut c_int) -> c_int;
}

/// A cancellation can unwind from any instruction here, so this frame owns nothing.
#[inline(never)]
unsafe fn cancellable(number: c_long, arguments: [usize; 6]) -> Result<usize> {
    const ASYNCHRONOUS: c_int = 1;
    let mut old = 0;
    // SAFETY: the caller answers for the arguments; the cancellation type is restored.
    unsafe {
        pthread_setcanceltype(ASYNCHRONOUS, &mut old);
        let result = raw::syscall(number, arguments);
        pthread_setcanceltype(old, &mut 0);
        result
    }
}
