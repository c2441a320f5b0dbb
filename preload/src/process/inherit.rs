//! Sockets across `exec` and spawn: handing them on, and taking them up at load.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{IntoRawFd, RawFd};

use keelgram_socket::handover::SocketFds;
use keelgram_socket::{Runtime, handover};
use keelgram_sys::fd::{self, borrow};
use keelgram_sys::memory::budget::address_limit;
use keelgram_sys::{process, raw};
use rustix::fs::{Mode, OFlags, RawDir};
use rustix::io::{FdFlags, fcntl_getfd};

use crate::call;
use crate::fd::files::STRUCTURE;
use crate::fd::{files, table};
use crate::process::lifecycle;
use crate::wait::epoll;

/// Without `/proc`, only these descriptors are looked at.
const PROBED: RawFd = 1024;

/// The program's own.
pub fn open_descriptors() -> Vec<RawFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let mut open: Vec<RawFd> = Vec::new();
    if let Ok(directory) = rustix::fs::open(c"/proc/self/fd", flags, Mode::empty()) {
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut entries = RawDir::new(directory, &mut buffer);
        while let Some(Ok(entry)) = entries.next() {
            open.extend(
                entry.file_name().to_str().ok().and_then(|name| name.parse::<RawFd>().ok()),
            );
        }
    } else {
        open.extend(0..PROBED);
    }
    open.retain(|&fd| !fd::is_private(fd));
    open
}

fn open_sockets() -> Vec<RawFd> {
    let mut open = open_descriptors();
    open.retain(|&fd| raw::cookie(fd).is_ok());
    open
}

fn is_inheritable(fd: RawFd) -> bool {
    fcntl_getfd(borrow(fd)).is_ok_and(|flags| !flags.contains(FdFlags::CLOEXEC))
}

pub fn take_up_sockets() {
    let (parcels, sockets): (Vec<_>, Vec<_>) =
        open_sockets().into_iter().partition(|&fd| handover::is_parcel(fd));
    let (mut unpacked, mut notes) = (BTreeMap::new(), Vec::new());
    for parcel in parcels {
        match SocketFds::unpack(parcel) {
            Some(fds) => drop(unpacked.insert(fds.cookie(), fds)),
            None => notes.push(handover::read_note(parcel)),
        }
        close(parcel);
    }
    for fd in sockets {
        match raw::cookie(fd).ok().and_then(|cookie| unpacked.remove(&cookie)) {
            Some(fds) => files::add_routed(fd, fds.install(Runtime::get(), fd)),
            None => files::adopt(fd),
        }
    }
    notes.iter().for_each(|note| epoll::exec::restore(note));
}

fn close(fd: RawFd) {
    // SAFETY: takes no pointer.
    let _ = unsafe { raw::syscall(libc::SYS_close, [fd as usize, 0, 0, 0, 0, 0]) };
}

/// Runs `exec` with a parcel open for each routed socket that will survive it. A `vfork` child gets
/// here too, so nothing that is allocated outlives the preparation.
pub fn around_exec(exec: impl FnOnce() -> c_int) -> c_int {
    let prepare = || call::inside(|| lifecycle::start().then(pack)).flatten();
    let numbers = files::may_have_sockets().then(prepare).flatten().unwrap_or_default();
    call::inside(address_limit::restore);
    let result = exec();
    numbers.filter(|&fd| handover::is_parcel(fd)).for_each(close);
    lifecycle::stay();
    result
}

/// Returns the numbers among which the parcels lie.
fn pack() -> Range<RawFd> {
    if !process::is_borrowing_memory() {
        lifecycle::leave();
    }
    if Runtime::get().registry().all().is_empty() {
        return 0..0;
    }
    let inherited = open_sockets().into_iter().filter(|&fd| is_inheritable(fd));
    let mut cookies: Vec<_> = inherited.filter_map(|fd| raw::cookie(fd).ok()).collect();
    cookies.sort_unstable();
    cookies.dedup();
    let packed = cookies
        .into_iter()
        .filter_map(|cookie| Runtime::get().registry().by_cookie(cookie)?.handover().pack().ok());
    let epolls = epoll::exec::describe(is_inheritable);
    let packed = epolls.and_then(|note| handover::pack_note(&note).ok()).into_iter().chain(packed);
    let numbers = packed.map(IntoRawFd::into_raw_fd).map(|fd| fd..fd + 1);
    numbers.reduce(|all, one| all.start.min(one.start)..all.end.max(one.end)).unwrap_or_default()
}

/// A spawn runs no hook between fork and exec, so the new program claims its sockets at their doors.
/// `also` are the descriptors that it is given although they close on exec.
pub fn before_spawn(also: impl Fn(RawFd) -> bool) {
    if files::may_have_sockets() {
        call::with_table(|| {
            for fd in table::known(0, RawFd::MAX).filter(|&fd| also(fd) || is_inheritable(fd)) {
                lend(fd);
            }
        });
    }
}

/// Another process is about to get `fd`.
pub fn lend(fd: RawFd) {
    let Some(file) = table::file(fd) else { return };
    let structure = STRUCTURE.lock();
    files::note_shared(&file);
    drop(structure);
    file.socket.get().inspect(|socket| socket.handover().begin());
}
