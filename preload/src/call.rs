//! The frame around every call that is not simply passed through.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::sync::Arc;

use keelgram_socket::{RESTART, Socket};
use keelgram_sys::clock::Tick;
use keelgram_sys::section::{Recall, Section, uncancellable};
use keelgram_sys::{Errno, Result, background, process, sandbox, spare_stack};

use crate::fd::{files, table};
use crate::process::lifecycle;
use crate::sandbox::leftovers;
use crate::sanitizers::Opaque;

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

/// Runs `work` in a section, leaving `errno` as it was. `None` if the library itself is the caller,
/// or a seccomp filter has shut it out. Signal handlers that were put off run before this returns,
/// and may jump out of it.
#[inline(always)]
pub fn inside<R>(work: impl FnOnce() -> R) -> Option<R> {
    inside_or_leftovers(None, work)
}

/// Tries a call in a descriptor's lane. `None` leaves it to the ordinary way.
#[inline(always)]
pub fn in_lane<R>(work: impl FnOnce(Tick) -> Option<R>) -> Option<R> {
    cancellation_point();
    let section = Section::enter().filter(|section| !section.needs_care())?;
    let result = work(Tick::now());
    drop(section);
    result
}

/// Like `inside`, and also runs `work` if the socket `reader` has leftovers.
#[inline(always)]
fn inside_or_leftovers<R>(reader: Option<RawFd>, work: impl FnOnce() -> R) -> Option<R> {
    let section = Section::enter()?;
    let errno = errno();
    // SAFETY: this thread's own variable.
    let saved = unsafe { *errno };
    let result =
        if section.needs_care() { with_care(&section, reader, work) } else { Some(work()) };
    // SAFETY: as above.
    unsafe { *errno = saved };
    drop(section);
    result
}

#[cold]
#[inline(never)]
fn with_care<R>(section: &Section, reader: Option<RawFd>, work: impl FnOnce() -> R) -> Option<R> {
    let _opaque = Opaque::begin();
    if sandbox::is_shut_out() {
        return reader.is_some_and(leftovers::has_any).then(work);
    }
    Some(if section.is_on_small_stack() { spare_stack::run(work) } else { work() })
}

/// For work on the descriptor table, which a `vfork` child must leave as its parent has it.
pub fn with_table<R>(work: impl FnOnce() -> R) -> Option<R> {
    let if_own = || (lifecycle::start() && !process::is_borrowing_memory()).then(work);
    inside(|| uncancellable(if_own)).flatten()
}

/// Turns `work`'s answer into C's, restarting after signals as the kernel would.
#[inline(always)]
pub fn answer<T: From<i8>>(work: impl FnMut() -> Answer<T>) -> Option<T> {
    answer_or_leftovers(None, work)
}

#[inline(always)]
fn answer_or_leftovers<T: From<i8>>(
    reader: Option<RawFd>,
    mut work: impl FnMut() -> Answer<T>,
) -> Option<T> {
    // Apart from the loop, so that the compiler prepares nothing for a second turn, and so that its
    // large frame is made only on a stack with room for it.
    #[inline(never)]
    fn attempt<T>(work: &mut impl FnMut() -> Answer<T>) -> Answer<T> {
        work()
    }
    loop {
        match inside_or_leftovers(reader, || attempt(&mut work))? {
            Ok(result) => return result,
            Err(RESTART) => _ = Recall::sit_out(),
            Err(Errno::INTR) if Recall::sit_out() => {}
            Err(error) => return Some(fail(error)),
        }
    }
}

/// Runs `work` if `fd` is a routed socket. The descriptor is looked up anew after each restart.
#[inline(always)]
pub fn on_socket<T: From<i8>>(
    fd: RawFd,
    work: impl FnMut(&Arc<Socket>, Tick) -> Answer<T>,
) -> Option<T> {
    answer(with_socket(fd, work))
}

/// Like `on_socket`, for `work` that can also read leftovers.
#[inline(always)]
pub fn on_reader<T: From<i8>>(
    fd: RawFd,
    work: impl FnMut(&Arc<Socket>, Tick) -> Answer<T>,
) -> Option<T> {
    answer_or_leftovers(Some(fd), with_socket(fd, work))
}

#[inline(always)]
fn with_socket<T>(
    fd: RawFd,
    mut work: impl FnMut(&Arc<Socket>, Tick) -> Answer<T>,
) -> impl FnMut() -> Answer<T> {
    move || {
        let Some(file) = table::file(fd) else { return Ok(None) };
        let Some(socket) = file.socket.get() else { return Ok(None) };
        let now = Tick::now();
        let is_live = socket.was_verified_at(now) || verify(socket, fd, now);
        if is_live { work(socket, now) } else { Ok(None) }
    }
}

#[cold]
fn verify(socket: &Arc<Socket>, fd: RawFd, now: Tick) -> bool {
    if sandbox::is_shut_out() {
        return true;
    }
    background::make_way(now);
    let is_live = files::check_in(socket, fd, now);
    if !is_live && !process::is_borrowing_memory() {
        files::forget(fd);
    }
    is_live
}
