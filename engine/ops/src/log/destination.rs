//! Writes a line without disturbing the program: no signal, no long wait, no stranger's descriptor.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::ptr;

use keelgram_sys::raw::mask_signals;
use once_cell::race::OnceBox;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};

/// How long a line waits for a full pipe before it is dropped.
const PATIENCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

// SAFETY: the program may close or replace descriptor 2, which at worst makes a call on it fail;
// `is_original_standard_error` checks what it is before each write.
const STANDARD_ERROR: BorrowedFd<'static> = unsafe { BorrowedFd::borrow_raw(libc::STDERR_FILENO) };

/// Device and inode of descriptor 2 at load, if it was open.
static ORIGINAL: OnceBox<Option<(u64, u64)>> = OnceBox::new();

fn identity(fd: BorrowedFd<'_>) -> Option<(u64, u64)> {
    rustix::fs::fstat(fd).ok().map(|status| (status.st_dev, status.st_ino))
}

pub(super) fn remember_standard_error() -> Option<(u64, u64)> {
    *ORIGINAL.get_or_init(|| Box::new(identity(STANDARD_ERROR)))
}

/// A daemon may have put a client's socket or a data file there since.
fn is_original_standard_error() -> bool {
    remember_standard_error().is_some_and(|original| identity(STANDARD_ERROR) == Some(original))
}

/// Appends to `file`, or to standard error if there is none or it cannot be written.
pub(super) fn write(file: Option<&Path>, line: &[u8]) {
    // Opened for each line, which follows rotation and leaves no descriptor behind.
    let is_filed = file.is_some_and(|path| write_file(path, OFlags::APPEND, line).is_ok());
    if !is_filed && is_original_standard_error() {
        let _ = write_quietly(STANDARD_ERROR, line);
    }
}

/// Creates or opens `path` with the further `flags`, and writes to it once.
pub(crate) fn write_file(path: &Path, flags: OFlags, bytes: &[u8]) -> Result<()> {
    let always =
        OFlags::WRONLY | OFlags::CREATE | OFlags::CLOEXEC | OFlags::NOCTTY | OFlags::NONBLOCK;
    write_quietly(rustix::fs::open(path, always | flags, Mode::from(0o644))?.as_fd(), bytes)
}

fn write_quietly(fd: BorrowedFd<'_>, line: &[u8]) -> Result<()> {
    if poll(&mut [PollFd::new(&fd, PollFlags::OUT)], Some(&PATIENCE)) == Ok(0) {
        return Err(Errno::AGAIN);
    }
    let raised_by_writes = bit(libc::SIGPIPE) | bit(libc::SIGXFSZ) | bit(libc::SIGTTOU);
    let previous_mask = mask_signals(libc::SIG_BLOCK, raised_by_writes);
    let already_pending = pending();
    let written = rustix::io::write(fd, line);
    match written {
        Err(Errno::PIPE) => discard(bit(libc::SIGPIPE) & !already_pending),
        Err(Errno::FBIG) => discard(bit(libc::SIGXFSZ) & !already_pending),
        _ => {}
    }
    mask_signals(libc::SIG_SETMASK, previous_mask);
    written.map(drop)
}

// Raw calls, because glibc's `sigtimedwait` is a cancellation point.

type SignalSet = u64;
const SET_BYTES: usize = size_of::<SignalSet>();

const fn bit(signal: i32) -> SignalSet {
    1 << (signal - 1)
}

fn pending() -> SignalSet {
    let mut set: SignalSet = 0;
    // SAFETY: the pointer is to a live set of the size given.
    unsafe { libc::syscall(libc::SYS_rt_sigpending, &mut set, SET_BYTES) };
    set
}

fn discard(set: SignalSet) {
    let at_once = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    let no_details = ptr::null_mut::<libc::siginfo_t>();
    // SAFETY: the set and the time are live, and the details may be null.
    unsafe { libc::syscall(libc::SYS_rt_sigtimedwait, &set, no_details, &at_once, SET_BYTES) };
}
