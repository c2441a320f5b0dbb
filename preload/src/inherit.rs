//! Sockets across `exec` and spawn: handing them on, and taking them up at load.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::{IntoRawFd, RawFd};

use keelgram_engine::socket::handover::{self, Belongings};
use keelgram_engine::socket::registry;
use keelgram_engine::sys::fd::{self, borrow};
use keelgram_engine::sys::{process, raw};
use rustix::fs::{Mode, OFlags, RawDir};
use rustix::io::{FdFlags, fcntl_getfd};

use crate::files::{self, STRUCTURE};
use crate::{call, epoll, life, table};

/// Without `/proc`, only these descriptors are looked at.
const PROBED: RawFd = 1024;
const MOST_PARCELS: usize = 256;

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
    let mut unpacked: Vec<_> =
        parcels.iter().filter_map(|&parcel| Belongings::unpack(parcel)).collect();
    let notes: Vec<_> = parcels.iter().map(|&parcel| handover::read_note(parcel)).collect();
    parcels.into_iter().for_each(close);
    for fd in sockets {
        match unpacked.iter().position(|it| raw::cookie(fd) == Ok(it.cookie())) {
            Some(index) if registry::by_cookie(unpacked[index].cookie()).is_none() => {
                files::add_routed(fd, unpacked.swap_remove(index).settle(fd));
            }
            _ => files::adopt(fd),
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
    let mut parcels = [-1; MOST_PARCELS];
    if files::may_have_sockets() {
        call::inside(|| life::start().then(|| pack(&mut parcels)));
    }
    let result = exec();
    parcels.into_iter().filter(|&fd| fd >= 0).for_each(close);
    life::stay();
    result
}

fn pack(parcels: &mut [RawFd]) {
    if !process::is_borrowing_memory() {
        life::leave();
    }
    if registry::all().is_empty() {
        return;
    }
    let inherited = open_sockets().into_iter().filter(|&fd| is_inheritable(fd));
    let mut cookies: Vec<_> = inherited.filter_map(|fd| raw::cookie(fd).ok()).collect();
    cookies.sort_unstable();
    cookies.dedup();
    let packed = cookies.into_iter().filter_map(|cookie| registry::by_cookie(cookie)?.pack().ok());
    let epolls = epoll::exec::describe(is_inheritable);
    let packed = epolls.and_then(|note| handover::pack_note(&note).ok()).into_iter().chain(packed);
    for (place, parcel) in parcels.iter_mut().zip(packed) {
        *place = parcel.into_raw_fd();
    }
}

/// A spawn runs no hook between fork and exec, so the new program claims its sockets at their doors.
/// `also` are the descriptors that it is given although they close on exec.
pub fn before_spawn(also: impl Fn(RawFd) -> bool) {
    if files::may_have_sockets() {
        call::restructure(|| {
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
    file.socket.get().inspect(|socket| socket.lend());
}
