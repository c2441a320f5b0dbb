//! Closing and duplicating. To the program, the library's own descriptors are not open.

use std::ffi::{c_char, c_int, c_uint};

use keelgram_sys::fd::{self as private, borrow};
use keelgram_sys::{Errno, Result, background, raw, renumber, sandbox, section};
use libc::FILE;

use crate::fd::table::Use;
use crate::fd::{files, select_limit, table};
use crate::real::hooks;
use crate::sandbox::leftovers;
use crate::wait::recall;
use crate::{call, real};

hooks! {
    fn close(fd: c_int) -> c_int {
        close_one(fd)
    }

    fn __close(fd: c_int) -> c_int {
        close_one(fd)
    }

    fn close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int {
        close_many(first, last, flags as c_uint).map_or_else(call::fail, |()| 0)
    }

    fn closefrom(first: c_int) {
        let first = first.max(0);
        if close_many(first as c_uint, c_uint::MAX, 0).is_err() {
            // A kernel before 5.9.
            let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
            (first..limit.unwrap_or(1 << 20).min(1 << 20) as c_int).for_each(|fd| _ = close_one(fd));
        }
    }

    fn fclose(stream: *mut FILE) -> c_int {
        // SAFETY: the program's own arguments.
        unsafe { around_stream(stream, || real::fclose(stream)) }
    }

    fn freopen(path: *const c_char, mode: *const c_char, stream: *mut FILE) -> *mut FILE {
        // SAFETY: the program's own arguments.
        unsafe { around_stream(stream, || real::freopen(path, mode, stream)) }
    }

    fn freopen64(path: *const c_char, mode: *const c_char, stream: *mut FILE) -> *mut FILE {
        // SAFETY: the program's own arguments.
        unsafe { freopen(path, mode, stream) }
    }

    fn dup(fd: c_int) -> c_int {
        note_duplicate(fd, real::dup(fd))
    }

    fn dup2(old: c_int, new: c_int) -> c_int {
        // SAFETY: the number is the program's to overwrite.
        duplicate_onto(old, new, || unsafe { real::dup2(old, new) })
    }

    fn __dup2(old: c_int, new: c_int) -> c_int {
        // SAFETY: takes no pointer.
        unsafe { dup2(old, new) }
    }

    fn dup3(old: c_int, new: c_int, flags: c_int) -> c_int {
        if flags & !libc::O_CLOEXEC != 0 {
            // SAFETY: the number is the program's to overwrite.
            return unsafe { real::dup3(old, new, flags) };
        }
        // SAFETY: the number is the program's to overwrite.
        duplicate_onto(old, new, || unsafe { real::dup3(old, new, flags) })
    }
}

#[inline(always)]
pub fn is_foreign(fd: c_int) -> bool {
    table::usage(fd) == Use::Foreign && !private::is_private(fd)
}

#[inline(always)]
fn close_one(fd: c_int) -> c_int {
    if is_foreign(fd) && !section::is_inside() {
        return close_foreign(fd);
    }
    close_known(fd)
}

#[inline(always)]
fn close_foreign(fd: c_int) -> c_int {
    // SAFETY: the descriptor is the program's to close.
    let result = unsafe { real::close(fd) };
    if result == 0 {
        select_limit::note(fd);
    }
    result
}

#[inline(never)]
fn close_known(fd: c_int) -> c_int {
    // Unlike libc's, this is no cancellation point, which the library's own code could not survive.
    // SAFETY: takes no pointer.
    let close = || unsafe { raw::syscall(libc::SYS_close, [fd as usize, 0, 0, 0, 0, 0]) };
    let result = if private::is_private(fd) && !section::is_inside() {
        Err(Errno::BADF)
    } else {
        let release = || files::release(fd, close).inspect(|_| select_limit::note(fd));
        leftovers::inside(|| leftovers::forget(fd));
        call::with_table(release).unwrap_or_else(close)
    };
    result.map_or_else(call::fail, |_| 0)
}

fn close_many(first: c_uint, last: c_uint, flags: c_uint) -> Result<()> {
    let in_kernel = |first, last| close_range_in_kernel(first, last, flags);
    if sandbox::is_shut_out() {
        return in_kernel(first, last).inspect(|()| forget_leftovers(first, last, flags));
    }
    if first > last || flags & !libc::CLOSE_RANGE_UNSHARE != 0 {
        return in_kernel(first, last);
    }
    // An empty range finds out whether the kernel has the call, and unshares the table if asked.
    let begin = || in_kernel(c_uint::MAX, c_uint::MAX);
    let is_shared_with_thread = flags != 0 && super::privileges::is_alone_with_background_thread();
    is_shared_with_thread
        .then(|| call::with_table(|| background::pause(begin)))
        .flatten()
        .unwrap_or_else(begin)?;
    // The table is the caller's own by now, or is shared with the background thread alone.
    let in_kernel = |first, last| close_range_in_kernel(first, last, 0);
    select_limit::note_all();
    if let Ok(first) = c_int::try_from(first) {
        table::known(first, last.try_into().unwrap_or(c_int::MAX))
            .for_each(|fd| _ = close_known(fd));
    }
    let close_public = || private::for_each_public_range(first, last, in_kernel);
    call::inside(|| background::between_tasks(close_public))
        .unwrap_or_else(|| in_kernel(first, last))
}

fn forget_leftovers(first: c_uint, last: c_uint, flags: c_uint) {
    let [first, last] = [first, last].map(|fd| fd.try_into().unwrap_or(c_int::MAX));
    if flags & libc::CLOSE_RANGE_CLOEXEC == 0 {
        leftovers::inside(|| table::known(first, last).for_each(leftovers::forget));
    }
}

fn close_range_in_kernel(first: c_uint, last: c_uint, flags: c_uint) -> Result<()> {
    let arguments = [first as usize, last as usize, flags as usize, 0, 0, 0];
    // SAFETY: takes no pointer.
    unsafe { raw::syscall(libc::SYS_close_range, arguments) }.map(drop)
}

/// stdio closes its descriptor inside libc, and may write to it first.
unsafe fn around_stream<R: Copy>(stream: *mut FILE, close: impl Fn() -> R) -> R {
    let fd = if stream.is_null() || !files::may_have_sockets() {
        -1
    } else {
        // SAFETY: the caller's contract. A stream with no descriptor sets `errno`, which is restored.
        call::inside(|| unsafe { libc::fileno(stream) }).unwrap_or(-1)
    };
    select_limit::note(fd);
    if table::usage(fd) == Use::Foreign {
        return close();
    }
    replace(fd, close)
}

/// Runs a libc function that ends the descriptor `fd`, keeping the `errno` that it sets.
fn replace<R: Copy>(fd: c_int, function: impl Fn() -> R) -> R {
    let with_errno = || (section::uncancellable(&function), std::io::Error::last_os_error());
    let release = || match table::usage(fd) {
        Use::Foreign => background::between_tasks(with_errno),
        _ => files::release(fd, with_errno),
    };
    match call::with_table(release) {
        Some((result, error)) => {
            if let Some(error) = Errno::from_io_error(&error) {
                call::fail::<c_int>(error);
            }
            result
        }
        None => {
            leftovers::inside(|| leftovers::forget(fd));
            function()
        }
    }
}

/// Passes on the result of duplicating `old`.
#[inline(always)]
pub fn note_duplicate(old: c_int, new: c_int) -> c_int {
    select_limit::note(new);
    if new >= 0 && (table::usage(old) != Use::Foreign || table::usage(new) != Use::Foreign) {
        add_duplicate(old, new);
    }
    new
}

#[inline(never)]
fn add_duplicate(old: c_int, new: c_int) {
    call::with_table(|| files::add_duplicate(old, new));
    leftovers::inside(|| leftovers::add_duplicate(old, new));
}

/// Sleepers and epolls know a descriptor by its number, so they must all follow it to its new one.
#[cold]
fn vacate(old: c_int) -> Result<()> {
    recall::with_no_waiters(|| {
        let Some(new) = renumber::vacate(old)? else { return Ok(()) };
        for (fd, file) in files::all() {
            file.epoll.iter().for_each(|epoll| epoll.renumber(fd, old, new));
        }
        Ok(())
    })
}

#[inline(always)]
fn duplicate_onto(old: c_int, new: c_int, duplicate: impl Fn() -> c_int) -> c_int {
    if old == new {
        return duplicate();
    }
    if is_foreign(new) && !background::is_running()
        || sandbox::is_shut_out()
        || rustix::io::fcntl_getfd(borrow(old)).is_err()
    {
        return note_duplicate(old, duplicate());
    }
    if private::is_private(new)
        && let Some(Err(error)) = call::with_table(|| vacate(new))
    {
        return call::fail(error);
    }
    note_duplicate(old, replace(new, duplicate))
}
