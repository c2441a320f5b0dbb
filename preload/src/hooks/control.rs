//! Options, `fcntl` and `ioctl`.

use std::ffi::{c_int, c_ulong, c_void};
use std::sync::Arc;

use keelgram_ops::settings;
use keelgram_socket::rds::{Rds, SOL_RDS, Table};
use keelgram_socket::udp::Changes;
use keelgram_socket::{Runtime, Socket, rds};
use keelgram_sys::{Errno, Result, fd as private, section, sockaddr};
use libc::{O_ASYNC, O_NONBLOCK, SOL_SOCKET, socklen_t};

use super::naming::on_rds;
use crate::call::Answer;
use crate::fd::table::Use;
use crate::fd::{files, table};
use crate::real::hooks;
use crate::sandbox::leftovers;
use crate::{abi, call, real};

const SIOCGSTAMP: c_ulong = 0x8906;
const SIOCGSTAMPNS: c_ulong = 0x8907;
const SIOCGSTAMP_NEW: c_ulong = 0x8010_8906;
const SIOCGSTAMPNS_NEW: c_ulong = 0x8010_8907;
const SIOCRDSSETTOS: c_ulong = 0x89e0;
const SIOCRDSGETTOS: c_ulong = 0x89e1;

hooks! {
    fn setsockopt(fd: c_int, level: c_int, name: c_int, value: *const c_void, length: socklen_t) -> c_int {
        // SAFETY: the program's own arguments.
        unsafe {
            let set_for_rds = |rds: Rds<'_>| match level {
                SOL_RDS => rds.options().set(name, abi::bytes(value, length as usize)?).map(|()| 0),
                // RDS ignores the low-water mark, which here marks the descriptor.
                SOL_SOCKET => Ok(0),
                _ => Err(Errno::NOPROTOOPT),
            };
            if (level != SOL_SOCKET || name == libc::SO_RCVLOWAT) && let Some(result) = on_rds(fd, set_for_rds) {
                return result;
            }
            let result = real::setsockopt(fd, level, name, value, length);
            if result == 0 && table::usage(fd) != Use::Foreign {
                let value = abi::bytes(value, length as usize).unwrap_or_default();
                if (level, name) == (libc::SOL_IP, libc::IP_MULTICAST_IF) {
                    note_multicast_device(fd, value);
                }
                note_changes(fd, Changes::by_setting(level, name, value));
            } else if result != 0 {
                // Linux may change the mode of a source filter, and then fail.
                note_changes(fd, Changes::by_option(level, name) & Changes::GROUP_OPTIONS);
            }
            result
        }
    }

    fn getsockopt(fd: c_int, level: c_int, name: c_int, value: *mut c_void, length: *mut socklen_t) -> c_int {
        // SAFETY: the program's own arguments.
        unsafe {
            (table::usage(fd) == Use::Routed)
                .then(|| call::on_socket(fd, |socket, _| get_rds_option(socket, level, name, value, length)))
                .flatten()
                .unwrap_or_else(|| get_kernel_option(fd, level, name, value, length))
        }
    }

    fn fcntl(fd: c_int, command: c_int, argument: usize) -> c_int {
        // SAFETY: the program's own arguments.
        unsafe { control_file(fd, command, argument) }
    }

    fn fcntl64(fd: c_int, command: c_int, argument: usize) -> c_int {
        // SAFETY: the program's own arguments.
        unsafe { control_file(fd, command, argument) }
    }

    fn __fcntl(fd: c_int, command: c_int, argument: usize) -> c_int {
        // SAFETY: the program's own arguments.
        unsafe { control_file(fd, command, argument) }
    }

    fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
        if table::usage(fd) != Use::Routed {
            // SAFETY: the program's own arguments.
            return unsafe { real::ioctl(fd, request, argument) };
        }
        // SAFETY: the program's own arguments.
        unsafe { control_socket(fd, request, argument) }
    }
}

/// Linux does not give back an interface that was chosen by its index, so the socket is routed now
/// in order to keep it.
fn note_multicast_device(fd: c_int, value: &[u8]) {
    if settings::if_read().is_some_and(|settings| !settings.groups.is_empty()) {
        let index = value.get(std::mem::offset_of!(libc::ip_mreqn, imr_ifindex)..);
        let index = index.and_then(<[u8]>::first_chunk).map_or(0, |&it| u32::from_ne_bytes(it));
        call::with_table(|| {
            let socket = if index == 0 { files::socket(fd) } else { files::route(fd) };
            socket.as_ref().and_then(|it| it.udp()).map(|udp| udp.set_multicast_device(index))
        });
    }
}

pub fn note_changes(fd: c_int, changes: Changes) {
    if changes != Changes::default() && table::usage(fd) != Use::Foreign {
        call::inside(|| apply_changes(fd, changes));
    }
}

/// Call inside a section.
pub fn apply_changes(fd: c_int, changes: Changes) {
    files::note_option(fd, changes);
    files::socket(fd).inspect(|socket| socket.options().refresh(fd, changes));
}

unsafe fn get_kernel_option(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    length: *mut socklen_t,
) -> c_int {
    // SAFETY: the caller's contract, and the kernel has just written `length` bytes of `value`.
    unsafe {
        let result = real::getsockopt(fd, level, name, value, length);
        if result == 0 && level == SOL_SOCKET && table::usage(fd) == Use::Routed {
            call::inside(|| {
                let socket = files::socket(fd);
                socket
                    .as_ref()
                    .and_then(Socket::udp)
                    .zip(abi::room(value, length).ok())
                    .map(|(it, value)| it.amend_option(name, value))
            });
        }
        result
    }
}

unsafe fn get_rds_option(
    socket: &Arc<Socket>,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    length: *mut socklen_t,
) -> Answer<c_int> {
    let Some(rds) = socket.rds() else { return Ok(None) };
    let number = rds.options().get(level, name).map(c_int::to_ne_bytes);
    if level == SOL_SOCKET && number.is_none() {
        return Ok(None);
    }
    // SAFETY: the caller's contract.
    unsafe {
        let Some(number) = number else {
            let table = (level == SOL_RDS)
                .then(|| Table::read(Runtime::get(), name))
                .flatten()
                .ok_or(Errno::NOPROTOOPT)?;
            let room = if value.is_null() { &mut [] } else { abi::room(value, length)? };
            abi::write(length, table.bytes.len() as socklen_t)?;
            room.get_mut(..table.bytes.len()).ok_or(Errno::NOSPC)?.copy_from_slice(&table.bytes);
            return Ok(Some(table.record_bytes as c_int));
        };
        let room = abi::room(value, length)?;
        let fits = room.len().min(number.len());
        if level == SOL_RDS && fits < number.len() {
            return Err(Errno::INVAL);
        }
        room[..fits].copy_from_slice(&number[..fits]);
        abi::write(length, fits as socklen_t).map(|()| Some(0))
    }
}

#[inline(always)]
unsafe fn control_file(fd: c_int, command: c_int, argument: usize) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        if table::usage(fd) == Use::Foreign && !private::is_private(fd) {
            return real::fcntl(fd, command, argument);
        }
        control_known_file(fd, command, argument)
    }
}

#[inline(never)]
unsafe fn control_known_file(fd: c_int, command: c_int, argument: usize) -> c_int {
    if private::is_private(fd) && !section::is_inside() {
        return call::fail(Errno::BADF);
    }
    // SAFETY: the caller's contract.
    let in_kernel = |argument| unsafe { real::fcntl(fd, command, argument) };
    let flags = argument as c_int;
    match command {
        libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => {
            super::descriptors::note_duplicate(fd, in_kernel(argument))
        }
        libc::F_GETFL => {
            let flags = in_kernel(argument);
            let shown =
                |rds: Rds<'_>| Ok(if rds.is_nonblocking() { flags } else { flags & !O_NONBLOCK });
            on_rds(fd, shown).unwrap_or(flags)
        }
        libc::F_SETFL => {
            let result =
                in_kernel(on_rds(fd, |_| Ok(flags | O_NONBLOCK)).unwrap_or(flags) as usize);
            if result == 0 && table::usage(fd) == Use::Routed {
                call::on_socket::<c_int>(fd, |socket, _| {
                    socket.options().set_nonblocking(flags & O_NONBLOCK != 0);
                    socket.options().set_async(flags & O_ASYNC != 0);
                    Ok(None)
                });
            }
            result
        }
        _ => in_kernel(argument),
    }
}

#[inline(never)]
unsafe fn control_socket(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        let is_on = || abi::read(argument.cast::<c_int>()).map(|value| value != 0);
        let answered = call::on_socket(fd, |socket, _| {
            let done = match (request as u32 as c_ulong, socket.udp(), socket.rds()) {
                (libc::FIONBIO, _, rds) => {
                    socket.options().set_nonblocking(is_on()?);
                    return Ok(rds.map(|_| 0));
                }
                (libc::FIOASYNC, ..) => {
                    socket.options().set_async(is_on()?);
                    return Ok(None);
                }
                (libc::FIONREAD, Some(udp), _) => {
                    abi::write(argument.cast(), udp.next_length(fd) as c_int)
                }
                (SIOCGSTAMP | SIOCGSTAMPNS | SIOCGSTAMP_NEW | SIOCGSTAMPNS_NEW, Some(udp), _) => {
                    let Some(time) = udp.last_arrival() else { return Ok(None) };
                    let unit = if request as u16 == SIOCGSTAMP as u16 { 1000 } else { 1 };
                    abi::write(argument.cast(), [time / 1_000_000_000, time % 1_000_000_000 / unit])
                }
                (libc::FIONREAD | libc::TIOCOUTQ, _, Some(_)) => Err(Errno::NOTTY),
                (SIOCRDSSETTOS, _, Some(rds)) => {
                    abi::read(argument.cast::<u8>()).and_then(|_| rds.options().set_tos())
                }
                (SIOCRDSGETTOS, _, Some(_)) => abi::write(argument.cast(), 0u8),
                (libc::SIOCGIFCONF, _, Some(_)) => list_rds_interfaces(fd, argument.cast()),
                _ => return Ok(None),
            };
            done.map(|()| Some(0))
        });
        let of_leftover = || {
            let length = files::socket(fd)?.leftovers().next_length()?;
            abi::write(argument.cast(), length as c_int).ok().map(|()| 0)
        };
        answered
            .or_else(|| (request == libc::FIONREAD).then(|| leftovers::inside(of_leftover))??)
            .unwrap_or_else(|| real::ioctl(fd, request, argument))
    }
}

/// `SIOCGIFCONF`, for the interfaces that can carry RDS.
unsafe fn list_rds_interfaces(fd: c_int, request: *mut libc::ifconf) -> Result<()> {
    const ENTRY_BYTES: usize = size_of::<libc::ifreq>();
    // SAFETY: the caller's contract, and the kernel writes no more than the length it is given.
    unsafe {
        let mut asked = abi::read(request)?;
        let list = |room: *mut u8, bytes: usize| {
            let mut own = libc::ifconf { ifc_len: bytes as c_int, ..asked };
            own.ifc_ifcu.ifcu_buf = room.cast();
            real::ioctl(fd, libc::SIOCGIFCONF, (&raw mut own).cast());
            own.ifc_len as usize
        };
        let mut all = vec![0; list(std::ptr::null_mut(), 0)];
        let length = list(all.as_mut_ptr(), all.len());
        let can_carry = |entry: &&[u8]| {
            let (label, address) = entry.split_at(libc::IFNAMSIZ);
            sockaddr::decode(address).is_some_and(|it| rds::is_listed(label, it.ip()))
        };
        let mut kept =
            all[..length].chunks_exact(ENTRY_BYTES).filter(can_carry).collect::<Vec<_>>().concat();
        if !asked.ifc_ifcu.ifcu_buf.is_null() {
            kept.truncate(asked.ifc_len.max(0) as usize / ENTRY_BYTES * ENTRY_BYTES);
            abi::slice_mut(asked.ifc_ifcu.ifcu_buf.cast(), kept.len())?.copy_from_slice(&kept);
        }
        asked.ifc_len = kept.len() as c_int;
        abi::write(request, asked)
    }
}
