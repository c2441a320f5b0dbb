//! System calls that must be made with the program's own bytes, past libc and the hooks.

use std::arch::asm;
use std::ffi::{c_int, c_long};
use std::io::{IoSlice, IoSliceMut};
use std::os::fd::RawFd;
use std::ptr::null_mut;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Errno, Result};

/// # Safety
/// The arguments must be valid for the call.
#[inline(always)]
pub unsafe fn syscall(number: c_long, arguments: [usize; 6]) -> Result<usize> {
    let result: isize;
    // SAFETY: the kernel's calling convention; the caller answers for the arguments.
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") number as isize => result,
            in("rdi") arguments[0], in("rsi") arguments[1], in("rdx") arguments[2],
            in("r10") arguments[3], in("r8") arguments[4], in("r9") arguments[5],
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    match result {
        -4095..0 => Err(Errno::from_raw_os_error(-result as i32)),
        _ => Ok(result as usize),
    }
}

/// Reads a socket option into `value` and returns its length.
pub fn get_option_bytes(fd: RawFd, level: c_int, name: c_int, value: &mut [u8]) -> Result<usize> {
    let mut length = value.len() as u32;
    let (value, length_at) = (value.as_mut_ptr() as usize, &raw mut length as usize);
    let arguments = [fd as usize, level as usize, name as usize, value, length_at, 0];
    // SAFETY: the kernel writes at most `length` bytes.
    unsafe { syscall(libc::SYS_getsockopt, arguments) }.map(|_| length as usize)
}

pub fn get_option<T: FromBytes + IntoBytes>(fd: RawFd, level: c_int, name: c_int) -> Result<T> {
    let mut value = T::new_zeroed();
    get_option_bytes(fd, level, name, value.as_mut_bytes()).map(|_| value)
}

/// Four bytes cannot hold a pointer for the kernel to follow.
pub fn set_option<T>(fd: RawFd, level: c_int, name: c_int, value: &T) -> Result<()>
where
    T: IntoBytes + Immutable,
{
    const { assert!(size_of::<T>() <= size_of::<c_int>()) };
    let value = value.as_bytes();
    let arguments =
        [fd as usize, level as usize, name as usize, value.as_ptr() as usize, value.len(), 0];
    // SAFETY: the kernel only reads the value.
    unsafe { syscall(libc::SYS_setsockopt, arguments) }.map(drop)
}

/// The identity of a socket, the same through every descriptor for it and never reused.
pub fn cookie(fd: RawFd) -> Result<u64> {
    get_option(fd, libc::SOL_SOCKET, libc::SO_COOKIE)
}

/// `SIOCGSTAMPNS`: when the datagram last read arrived, in nanoseconds since 1970, or 0.
pub fn last_arrival(fd: RawFd) -> u64 {
    const SIOCGSTAMPNS: usize = 0x8907;
    let mut time = [0u64; 2];
    let arguments = [fd as usize, SIOCGSTAMPNS, &raw mut time as usize, 0, 0, 0];
    // SAFETY: the kernel writes one `timespec`.
    let _ = unsafe { syscall(libc::SYS_ioctl, arguments) };
    time[0] * 1_000_000_000 + time[1]
}

/// The effective user of the other end when it connected or listened.
pub fn peer_user(fd: RawFd) -> Result<u32> {
    get_option(fd, libc::SOL_SOCKET, libc::SO_PEERCRED).map(|[_, user, _]: [u32; 3]| user)
}

/// One datagram as a program hands it over.
#[derive(Clone, Copy, Default)]
pub struct Outgoing<'a> {
    /// A `sockaddr`; `None` for the connected peer.
    pub name: Option<&'a [u8]>,
    pub parts: &'a [IoSlice<'a>],
    pub control: &'a [u8],
    pub flags: c_int,
}

impl Outgoing<'_> {
    #[inline]
    pub fn bytes(&self) -> usize {
        total_bytes(self.parts)
    }
}

#[inline]
pub fn total_bytes(parts: &[IoSlice<'_>]) -> usize {
    parts.iter().fold(0, |sum, part| sum.saturating_add(part.len()))
}

/// The room a program offers for one datagram.
pub struct Incoming<'a, 'b> {
    pub name: &'a mut [u8],
    pub parts: &'a mut [IoSliceMut<'b>],
    pub control: &'a mut [u8],
    pub flags: c_int,
}

/// What `recvmsg` reports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Received {
    pub bytes: usize,
    /// The whole length of the name, even if it was cut.
    pub name_bytes: usize,
    pub control_bytes: usize,
    pub flags: c_int,
}

pub fn send(fd: RawFd, message: &Outgoing<'_>) -> Result<usize> {
    let header = libc::msghdr {
        msg_name: message.name.map_or(null_mut(), |name| name.as_ptr().cast_mut().cast()),
        msg_namelen: message.name.map_or(0, |name| name.len() as u32),
        msg_iov: message.parts.as_ptr().cast_mut().cast(),
        msg_iovlen: message.parts.len(),
        msg_control: message.control.as_ptr().cast_mut().cast(),
        msg_controllen: message.control.len(),
        msg_flags: 0,
    };
    let arguments = [fd as usize, &raw const header as usize, message.flags as usize, 0, 0, 0];
    // SAFETY: the header describes borrowed slices, and `IoSlice` is an `iovec`.
    unsafe { syscall(libc::SYS_sendmsg, arguments) }
}

/// Never waits.
pub fn receive(fd: RawFd, room: &mut Incoming<'_, '_>) -> Result<Received> {
    let pointer = |bytes: &mut [u8]| match bytes {
        [] => null_mut(),
        _ => bytes.as_mut_ptr().cast(),
    };
    let mut spare_name = [0; size_of::<libc::sockaddr_in6>()];
    let name = if room.name.is_empty() { &mut spare_name[..] } else { &mut *room.name };
    let mut header = libc::msghdr {
        msg_name: pointer(name),
        msg_namelen: name.len() as u32,
        msg_iov: room.parts.as_mut_ptr().cast(),
        msg_iovlen: room.parts.len(),
        msg_control: pointer(room.control),
        msg_controllen: room.control.len(),
        msg_flags: 0,
    };
    let flags = room.flags | libc::MSG_DONTWAIT;
    let arguments = [fd as usize, &raw mut header as usize, flags as usize, 0, 0, 0];
    // SAFETY: the header describes exclusively borrowed slices, and `IoSliceMut` is an `iovec`.
    let bytes = unsafe { syscall(libc::SYS_recvmsg, arguments) }?;
    Ok(Received {
        bytes,
        name_bytes: header.msg_namelen as usize,
        control_bytes: header.msg_controllen,
        flags: header.msg_flags,
    })
}

/// Polls without waiting, and returns how many entries have events.
pub fn poll_now(entries: &mut [libc::pollfd]) -> Result<usize> {
    match poll_within_limit(entries) {
        Err(Errno::INVAL) => super::wide_poll::now(entries),
        result => result,
    }
}

pub(super) fn poll_within_limit(entries: &mut [libc::pollfd]) -> Result<usize> {
    loop {
        let arguments = [entries.as_mut_ptr() as usize, entries.len(), 0, 0, 0, 0];
        // SAFETY: the kernel writes only to the entries.
        match unsafe { syscall(libc::SYS_poll, arguments) } {
            Err(Errno::INTR) => {}
            result => return result,
        }
    }
}

/// The descriptors to read, to write, and with exceptions, as bits.
pub(super) type Sets = [Vec<u64>; 3];

/// The arguments of `pselect6`.
pub(super) fn select_arguments(sets: &mut Sets, timeout: usize, mask: usize) -> [usize; 6] {
    let end = sets.iter().map(Vec::len).min().unwrap_or(0) * 64;
    let [read, write, exception] = sets.each_mut().map(|set| set.as_mut_ptr() as usize);
    [end, read, write, exception, timeout, mask]
}

pub(super) fn select_now(sets: &mut Sets) -> Result<usize> {
    let mut no_time = [0u64; 2];
    let arguments = select_arguments(sets, &raw mut no_time as usize, 0);
    // SAFETY: the kernel writes only to the sets and the timeout.
    rustix::io::retry_on_intr(|| unsafe { syscall(libc::SYS_pselect6, arguments) })
}

/// Whether the kernel's descriptor table ends before `fd`, which `select` then leaves untouched.
pub fn is_past_table(fd: u16) -> bool {
    let word = usize::from(fd / 64);
    let mut sets: Sets = std::array::from_fn(|_| vec![0; word + 1]);
    sets[2][word] = 1 << (fd % 64);
    select_now(&mut sets) == Ok(0) && sets[2][word] != 0
}

pub const fn poll_entry(fd: RawFd, events: i16) -> libc::pollfd {
    libc::pollfd { fd, events, revents: 0 }
}

/// Those of `events` that `fd` has now, and its errors.
pub fn events_now(fd: RawFd, events: i16) -> i16 {
    let mut entry = [poll_entry(fd, events)];
    poll_now(&mut entry).map_or(0, |_| entry[0].revents)
}

/// Changes this thread's signal mask and returns the old one.
pub fn mask_signals(how: c_int, signals: u64) -> u64 {
    let mut old = 0u64;
    let arguments = [how as usize, &raw const signals as usize, &raw mut old as usize, 8, 0, 0];
    // SAFETY: both sets are the kernel's eight bytes.
    let _ = unsafe { syscall(libc::SYS_rt_sigprocmask, arguments) };
    old
}

/// Sends the signal that `O_ASYNC` would send for new input on `fd`.
pub fn signal_owner(fd: RawFd) {
    use linux_raw_sys::general::{
        F_GETOWN_EX, F_GETSIG, F_OWNER_PID, F_OWNER_TID, POLL_IN, f_owner_ex,
    };
    let mut owner = f_owner_ex { type_: 0, pid: 0 };
    // SAFETY: the kernel writes only `owner`, and `info` is a `siginfo_t` that it only reads.
    unsafe {
        let query = |what, at| syscall(libc::SYS_fcntl, [fd as usize, what as usize, at, 0, 0, 0]);
        let _ = query(F_GETOWN_EX, &raw mut owner as usize);
        let signal = match query(F_GETSIG, 0) {
            Ok(0) | Err(_) => libc::SIGIO,
            Ok(chosen) => chosen as i32,
        };
        // Only the kernel may claim POLL_IN towards another thread; SI_SIGIO has the same layout.
        let mut info = [0i32; 32];
        info[..7].copy_from_slice(&[signal, 0, libc::SI_SIGIO, 0, POLL_IN as i32, 0, fd]);
        let (signal, info) = (signal as usize, info.as_ptr() as usize);
        let _ = match (owner.type_ as u32, owner.pid) {
            (_, 0) => Ok(0),
            (F_OWNER_TID, thread) => {
                syscall(libc::SYS_tkill, [thread as usize, signal, 0, 0, 0, 0])
            }
            (F_OWNER_PID, id) => {
                syscall(libc::SYS_rt_sigqueueinfo, [id as usize, signal, info, 0, 0, 0])
            }
            (_, group) => syscall(libc::SYS_kill, [-group as usize, signal, 0, 0, 0, 0]),
        };
    }
}
