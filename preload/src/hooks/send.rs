//! The send and write families.

use std::ffi::{c_int, c_uint, c_void};
use std::io::IoSlice;
use std::ptr::null;
use std::slice::from_raw_parts;
use std::sync::Arc;

use keelgram_ops::stats::{self, Counter};
use keelgram_socket::{Kind, Lane, Runtime, Sent, Socket, Traffic, udp};
use keelgram_sys::clock::Tick;
use keelgram_sys::raw::{self, Outgoing};
use keelgram_sys::{Errno, Result, sandbox, sockaddr as address, unlikely};
use libc::{iovec, mmsghdr, msghdr, off_t, sockaddr, socklen_t};

use crate::call::Answer;
use crate::fd::table::{Lookup, Slot, Use};
use crate::fd::{files, table};
use crate::process::inherit;
use crate::real::hooks;
use crate::{abi, call, real};

hooks! {
    fn write(fd: c_int, data: *const c_void, length: usize) -> isize {
        match table::look_up(fd) {
            // SAFETY: the program's own arguments.
            Lookup::Foreign | Lookup::Plain(_) => unsafe { real::write(fd, data, length) },
            // SAFETY: the program's own arguments.
            Lookup::Other(_) => unsafe { write_known(fd, data, length) },
        }
    }

    fn __write(fd: c_int, data: *const c_void, length: usize) -> isize {
        // SAFETY: the program's own arguments.
        unsafe { write(fd, data, length) }
    }

    fn send(fd: c_int, data: *const c_void, length: usize, flags: c_int) -> isize {
        match table::look_up(fd) {
            // SAFETY: the program's own arguments.
            Lookup::Foreign | Lookup::Plain(_) => unsafe { real::send(fd, data, length, flags) },
            // SAFETY: the program's own arguments.
            Lookup::Other(slot) => unsafe { send_known(slot, fd, data, length, flags, null(), 0) },
        }
    }

    fn __send(fd: c_int, data: *const c_void, length: usize, flags: c_int) -> isize {
        // SAFETY: the program's own arguments.
        unsafe { send(fd, data, length, flags) }
    }

    fn sendto(fd: c_int, data: *const c_void, length: usize, flags: c_int, name: *const sockaddr, name_length: socklen_t) -> isize {
        // SAFETY: the program's own arguments.
        unsafe {
            match table::look_up(fd) {
                Lookup::Other(slot) => send_known(slot, fd, data, length, flags, name, name_length),
                Lookup::Plain(_) if has_listed_port(name, name_length) => {
                    send_past_lane(fd, data, length, flags, name, name_length)
                }
                _ => real::sendto(fd, data, length, flags, name, name_length),
            }
        }
    }

    fn writev(fd: c_int, parts: *const iovec, count: c_int) -> isize {
        if table::usage(fd) == Use::Foreign {
            // SAFETY: the program's own arguments.
            return unsafe { real::writev(fd, parts, count) };
        }
        // SAFETY: the program's own arguments.
        unsafe { write_vector(fd, parts, count, 0) }.unwrap_or_else(|| unsafe { real::writev(fd, parts, count) })
    }

    fn pwritev2(fd: c_int, parts: *const iovec, count: c_int, offset: off_t, flags: c_int) -> isize {
        (table::usage(fd) != Use::Foreign)
            // SAFETY: the program's own arguments.
            .then(|| unsafe { write_vector(fd, parts, count, socket_flags(offset, flags)?) })
            .flatten()
            // SAFETY: the program's own arguments.
            .unwrap_or_else(|| unsafe { real::pwritev2(fd, parts, count, offset, flags) })
    }

    fn pwritev64v2(fd: c_int, parts: *const iovec, count: c_int, offset: off_t, flags: c_int) -> isize {
        // SAFETY: the program's own arguments.
        unsafe { pwritev2(fd, parts, count, offset, flags) }
    }

    fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize {
        // SAFETY: the program's own arguments.
        if table::usage(fd) == Use::Foreign && unsafe { abi::read(message) }.is_ok_and(|it| it.msg_controllen == 0) {
            // SAFETY: the program's own arguments.
            return unsafe { real::sendmsg(fd, message, flags) };
        }
        // SAFETY: the program's own arguments.
        unsafe { send_message(fd, message, flags) }
    }

    fn sendmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int {
        let count = (count as usize).min(abi::MAX_PARTS);
        let is_known = files::may_have_sockets() && !sandbox::is_shut_out();
        // SAFETY: the program's own arguments.
        let Some(batch) = unsafe { abi::slice_mut(messages, count) }.ok().filter(|_| is_known) else {
            // SAFETY: the program's own arguments.
            return unsafe { real::sendmmsg(fd, messages, count as c_uint, flags) };
        };
        // SAFETY: the program's own arguments.
        batch.iter().for_each(|message| unsafe { prepare_message(fd, &message.msg_hdr) });
        if table::usage(fd) != Use::Routed {
            // SAFETY: the program's own arguments.
            return unsafe { real::sendmmsg(fd, messages, count as c_uint, flags) };
        }
        let failed = batch.iter_mut().position(|message| {
            Runtime::get().hold_next_send();
            // SAFETY: the program's own arguments.
            let sent = unsafe { send_message(fd, &raw const message.msg_hdr, flags) };
            sent.try_into().map(|bytes| message.msg_len = bytes).is_err()
        });
        call::inside(|| Runtime::get().end_batch());
        if failed == Some(0) { -1 } else { failed.unwrap_or(count) as c_int }
    }
}

/// What `preadv2` and `pwritev2` mean on a socket, or `None` if they will fail.
pub fn socket_flags(offset: off_t, flags: c_int) -> Option<c_int> {
    const IGNORED: c_int = libc::RWF_HIPRI | libc::RWF_DSYNC | libc::RWF_SYNC | libc::RWF_APPEND;
    let is_valid = offset == -1 && flags & !(IGNORED | libc::RWF_NOWAIT) == 0;
    is_valid.then_some(if flags & libc::RWF_NOWAIT != 0 { libc::MSG_DONTWAIT } else { 0 })
}

#[inline(always)]
unsafe fn has_listed_port(name: *const sockaddr, name_length: socklen_t) -> bool {
    name_length >= 4
        // SAFETY: the caller's contract.
        && unsafe { abi::bytes(name, 4) }.ok().and_then(address::port).is_some_and(files::is_listed)
}

/// Routes a UDP socket if this send calls for it, and returns whether it is routed.
#[inline(always)]
pub fn prepare(fd: c_int, name: Option<&[u8]>) -> bool {
    let is_for_listed = || name.and_then(address::port).is_some_and(files::is_listed);
    match table::usage(fd) {
        Use::Routed => true,
        Use::Plain if !is_for_listed() => false,
        Use::Plain | Use::Unbound => route_for_send(fd, is_for_listed()),
        _ => false,
    }
}

#[cold]
fn route_for_send(fd: c_int, is_for_listed: bool) -> bool {
    call::with_table(|| {
        if !is_for_listed {
            udp::autobind(fd);
            files::classify(fd, false);
        } else if files::route(fd).is_none() {
            stats::add(Counter::FallbackResources, 1);
        }
    });
    table::usage(fd) == Use::Routed
}

unsafe fn prepare_message(fd: c_int, header: &msghdr) {
    // SAFETY: the caller's contract.
    unsafe {
        if table::usage(fd) != Use::Foreign {
            prepare(fd, abi::name_of(header).unwrap_or_default());
            return;
        }
        for passed in abi::passed_descriptors(header).filter(|&fd| table::usage(fd) != Use::Foreign)
        {
            call::with_table(|| inherit::lend(passed));
        }
    }
}

/// A UDP call with bad arguments goes to the kernel, which knows what to say.
#[inline(always)]
pub fn transmit(
    socket: &Arc<Socket>,
    fd: c_int,
    message: Result<Outgoing<'_>>,
    now: Tick,
) -> Answer<isize> {
    match message {
        Ok(message) => match socket.send(fd, &message, now)? {
            Sent::Routed(bytes) => {
                table::lane(fd).inspect(|lane| lane.send.learn(socket));
                Ok(Some(bytes as isize))
            }
            Sent::LeftToKernel => Ok(None),
        },
        Err(error) if socket.kind() == Kind::Rds => Err(error),
        Err(_) => Ok(None),
    }
}

/// On a socket that keeps boundaries, `write` means `MSG_EOR`, which UDP ignores and RDS refuses.
const WRITE_FLAGS: c_int = libc::MSG_EOR;

/// `None` if nothing was sent.
#[inline(always)]
unsafe fn send_in_lane(
    traffic: Traffic,
    lane: &Lane,
    data: *const c_void,
    length: usize,
    flags: c_int,
    name: *const sockaddr,
    name_length: socklen_t,
) -> Option<isize> {
    abi::is_plain(data, length).then_some(())?;
    let name = match name {
        _ if name.is_null() => None,
        _ if abi::is_bad(name) => return None,
        // SAFETY: the caller's contract.
        _ => Some(unsafe { from_raw_parts(name.cast(), name_length as usize) }),
    };
    // SAFETY: the caller's contract.
    let data = unsafe { from_raw_parts(data.cast(), length) };
    call::in_lane(
        #[inline(always)]
        move |now| lane.send.send(traffic, data, name, flags, now).then_some(length as isize),
    )
}

#[inline(never)]
unsafe fn send_in_either_lane(
    fd: c_int,
    data: *const c_void,
    length: usize,
    flags: c_int,
    name: *const sockaddr,
    name_length: socklen_t,
) -> Option<isize> {
    let lane = table::lane(fd)?;
    let traffic =
        [Traffic::Local, Traffic::Remote].into_iter().find(|&it| lane.send.is_open_for(it))?;
    // SAFETY: the caller's contract.
    unsafe { send_in_lane(traffic, lane, data, length, flags, name, name_length) }
}

#[inline(never)]
unsafe fn write_known(fd: c_int, data: *const c_void, length: usize) -> isize {
    // SAFETY: the caller's contract.
    unsafe {
        send_in_either_lane(fd, data, length, WRITE_FLAGS, null(), 0)
            .or_else(|| send_one(fd, data, length, WRITE_FLAGS, Ok(None)))
            .unwrap_or_else(|| real::write(fd, data, length))
    }
}

/// Jumps to one of three functions, so that none pays for another's registers.
#[inline(always)]
unsafe fn send_known(
    slot: &Slot,
    fd: c_int,
    data: *const c_void,
    length: usize,
    flags: c_int,
    name: *const sockaddr,
    name_length: socklen_t,
) -> isize {
    // SAFETY: the caller's contract.
    unsafe {
        match slot.lane() {
            Some(lane) if lane.send.is_open_for(Traffic::Local) => {
                send_by_lane::<true>(lane, data, length, flags, name, name_length)
            }
            Some(lane) if lane.send.is_open_for(Traffic::Remote) => {
                send_by_lane::<false>(lane, data, length, flags, name, name_length)
            }
            _ => send_past_lane(fd, data, length, flags, name, name_length),
        }
    }
}

#[inline(never)]
unsafe fn send_by_lane<const IS_LOCAL: bool>(
    lane: &Lane,
    data: *const c_void,
    length: usize,
    flags: c_int,
    name: *const sockaddr,
    name_length: socklen_t,
) -> isize {
    let traffic = if IS_LOCAL { Traffic::Local } else { Traffic::Remote };
    // SAFETY: the caller's contract.
    unsafe {
        send_in_lane(traffic, lane, data, length, flags, name, name_length).unwrap_or_else(|| {
            unlikely();
            send_past_lane(lane.fd, data, length, flags, name, name_length)
        })
    }
}

#[inline(never)]
unsafe fn send_past_lane(
    fd: c_int,
    data: *const c_void,
    length: usize,
    flags: c_int,
    name: *const sockaddr,
    name_length: socklen_t,
) -> isize {
    // SAFETY: the caller's contract.
    unsafe {
        let name_bytes = (name_length as usize).min(abi::MAX_NAME_BYTES + 1);
        let destination = (!name.is_null()).then(|| abi::bytes(name, name_bytes)).transpose();
        send_one(fd, data, length, flags, destination)
            .unwrap_or_else(|| real::sendto(fd, data, length, flags, name, name_length))
    }
}

#[inline(always)]
unsafe fn send_one(
    fd: c_int,
    data: *const c_void,
    length: usize,
    flags: c_int,
    name: Result<Option<&[u8]>>,
) -> Option<isize> {
    // SAFETY: the caller's contract.
    let data = unsafe { abi::bytes(data, length) };
    prepare(fd, name.unwrap_or_default()).then(|| send_routed(fd, data, flags, name))?
}

#[inline(always)]
fn send_routed(
    fd: c_int,
    data: Result<&[u8]>,
    flags: c_int,
    name: Result<Option<&[u8]>>,
) -> Option<isize> {
    call::cancellation_point();
    match (data, name) {
        (Ok(data), Ok(name)) => call::on_socket(fd, move |socket, now| {
            let parts = &[IoSlice::new(data)];
            transmit(socket, fd, Ok(Outgoing { name, parts, control: &[], flags }), now)
        }),
        (Err(error), _) | (_, Err(error)) => {
            call::on_socket(fd, move |socket, now| transmit(socket, fd, Err(error), now))
        }
    }
}

#[inline(never)]
unsafe fn write_vector(
    fd: c_int,
    parts: *const iovec,
    count: c_int,
    flags: c_int,
) -> Option<isize> {
    prepare(fd, None).then(call::cancellation_point)?;
    call::on_socket(fd, |socket, now| {
        // SAFETY: the caller's contract.
        let parts = unsafe { abi::gather(abi::vector(parts, count as usize, Errno::INVAL)?) }?;
        if raw::total_bytes(&parts) == 0 {
            return Ok(Some(0));
        }
        transmit(
            socket,
            fd,
            Ok(Outgoing { parts: &parts, flags: flags | WRITE_FLAGS, ..Default::default() }),
            now,
        )
    })
}

#[inline(never)]
unsafe fn send_message(fd: c_int, message: *const msghdr, flags: c_int) -> isize {
    // SAFETY: the caller's contract.
    unsafe {
        let header = abi::read(message);
        if let Ok(header @ msghdr { msg_iovlen: 1, msg_controllen: 0, .. }) = header
            && let Ok(iovec { iov_base, iov_len }) = abi::read(header.msg_iov)
            && let (name, name_length) = (header.msg_name.cast(), header.msg_namelen)
            && let Some(sent) = send_in_either_lane(fd, iov_base, iov_len, flags, name, name_length)
        {
            return sent;
        }
        header.iter().for_each(|header| prepare_message(fd, header));
        let routed = (table::usage(fd) == Use::Routed).then(|| {
            call::cancellation_point();
            call::on_socket(fd, |socket, now| {
                let header = header?;
                let name = abi::name_of(&header)?;
                let parts =
                    abi::gather(abi::vector(header.msg_iov, header.msg_iovlen, Errno::MSGSIZE)?)?;
                let control = abi::bytes(header.msg_control, header.msg_controllen);
                transmit(
                    socket,
                    fd,
                    control.map(|control| Outgoing { name, parts: &parts, control, flags }),
                    now,
                )
            })
        });
        routed.flatten().unwrap_or_else(|| real::sendmsg(fd, message, flags))
    }
}
