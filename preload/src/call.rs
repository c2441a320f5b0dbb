//! The frame around every call that is not simply passed through.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::sync::Arc;

use keelgram_engine::socket::{RESTART, Socket};
use keelgram_engine::sys::clock::Tick;
use keelgram_engine::sys::section::{Section, uncancellable};
use keelgram_engine::sys::{Errno, Result, process};

use crate::{files, life, table};

/// `Ok(None)` leaves the call to the real function.
pub type Answer<T> = Result<Option<T>>;

unsafe extern "C-unwind" {
    safe fn pthread_testcancel();
}

/// A call that never blocks must still act on a pending cancellation.
#[inline(always)]
pub fn cancellation_point() {
    pthread_testcancel();
}

#[inline(always)]
fn errno() -> *mut c_int {
    // SAFETY: has no preconditions.
    unsafe { libc::__errno_location() }
}

pub fn last_error() -> Errno {
    // SAFETY: this thread's own variable.
    Errno::from_raw_os_error(unsafe { *errno() })
}

/// Sets `errno`, and returns C's mark of failure.
pub fn fail<T: From<i8>>(error: Errno) -> T {
    // SAFETY: this thread's own variable.
    unsafe { *errno() = error.raw_os_error() };
    T::from(-1)
}

/// Runs `work` in a section, leaving `errno` as it was. `None` if the library itself is the caller.
/// Signal handlers that were put off run before this returns, and may jump out of it.
#[inline(always)]
pub fn inside<R>(work: impl FnOnce() -> R) -> Option<R> {
    let section = Section::enter()?;
    let errno = errno();
    // SAFETY: this thread's own variable.
    let saved = unsafe { *errno };
    let result = work();
    // SAFETY: as above.
    unsafe { *errno = saved };
    drop(section);
    Some(result)
}

/// For work on the descriptor table, which a `vfork` child must leave as its parent has it.
pub fn restructure<R>(work: impl FnOnce() -> R) -> Option<R> {
    let if_own = || (life::start() && !process::is_borrowing_memory()).then(work);
    // redhook's hooks get here, and abort the process if a cancellation unwinds through them.
    inside(|| uncancellable(if_own)).flatten()
}

/// Turns `work`'s answer into C's, restarting after signals as the kernel would.
#[inline(always)]
pub fn answer<T: From<i8>>(mut work: impl FnMut() -> Answer<T>) -> Option<T> {
    // Apart from the loop, so that the compiler prepares nothing for a second turn.
    #[inline(never)]
    fn attempt<T>(work: &mut impl FnMut() -> Answer<T>) -> Option<Answer<T>> {
        inside(work)
    }
    loop {
        match attempt(&mut work)? {
            Ok(result) => return result,
            Err(RESTART) => {}
            Err(error) => return Some(fail(error)),
        }
    }
}

/// Runs `work` if `fd` is a routed socket. The descriptor is looked up anew after each restart.
#[inline(always)]
pub fn on_socket<T: From<i8>>(
    fd: RawFd,
    mut work: impl FnMut(&Arc<Socket>, Tick) -> Answer<T>,
) -> Option<T> {
    answer(move || {
        let Some(file) = table::file(fd) else { return Ok(None) };
        let Some(socket) = file.socket.get() else { return Ok(None) };
        let now = Tick::now();
        if files::check_in(socket, fd, now) { work(socket, now) } else { step_aside(fd) }
    })
}

#[cold]
fn step_aside<T>(fd: RawFd) -> Answer<T> {
    if !process::is_borrowing_memory() {
        files::forget(fd);
    }
    Ok(None)
}
