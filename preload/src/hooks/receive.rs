//! The receive and read families.

use std::ffi::{c_int, c_uint, c_void};
use std::io::IoSliceMut;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Instant;

use keelgram_socket::{Lane, Socket, Traffic};
use keelgram_sys::clock::Tick;
use keelgram_sys::raw::{Incoming, Received};
use keelgram_sys::{Errno, Result, sandbox, sockaddr as address, unlikely};
use libc::{iovec, mmsghdr, msghdr, off_t, sockaddr, socklen_t, timespec};

use super::check_fits;
use super::send::socket_flags;
use crate::abi::Scatter;
use crate::fd::plain::{PlainWait, wait_alone};
use crate::fd::table::{Lookup, Slot, Use};
use crate::fd::{files, table};
use crate::real::hooks;
use crate::{abi, call, real};

hooks! {
    fn read(fd: c_int, room: *mut c_void, length: usize) -> isize {
        match table::look_up(fd) {
            // SAFETY: the program's own arguments.
            Lookup::Foreign => unsafe { real::read(fd, room, length) },
            Lookup::Plain(slot) => {
                // SAFETY: the program's own arguments.
                unsafe { wait_alone!(slot, read or read_known(fd: c_int, room: *mut c_void, length: usize) -> isize) }
            }
            // SAFETY: the program's own arguments.
            Lookup::Other(_) => unsafe { read_known(fd, room, length) },
        }
    }

    fn __read(fd: c_int, room: *mut c_void, length: usize) -> isize {
        // SAFETY: the program's own arguments.
        unsafe { read(fd, room, length) }
    }

    fn __read_chk(fd: c_int, room: *mut c_void, length: usize, room_length: usize) -> isize {
        check_fits(length, room_length);
        // SAFETY: the program's own arguments.
        unsafe { read(fd, room, length) }
    }

    fn recv(fd: c_int, room: *mut c_void, length: usize, flags: c_int) -> isize {
        match table::look_up(fd) {
            // SAFETY: the program's own arguments.
            Lookup::Foreign => unsafe { real::recv(fd, room, length, flags) },
            Lookup::Plain(slot) => {
                // SAFETY: the program's own arguments.
                unsafe { wait_alone!(slot, recv or receive_nameless(fd: c_int, room: *mut c_void, length: usize, flags: c_int) -> isize) }
            }
            // SAFETY: the program's own arguments.
            Lookup::Other(slot) => unsafe { receive_known(slot, fd, room, length, flags, null_mut(), null_mut()) },
        }
    }

    fn __recv_chk(fd: c_int, room: *mut c_void, length: usize, room_length: usize, flags: c_int) -> isize {
        check_fits(length, room_length);
        // SAFETY: the program's own arguments.
        unsafe { recv(fd, room, length, flags) }
    }

    fn recvfrom(fd: c_int, room: *mut c_void, length: usize, flags: c_int, name: *mut sockaddr, name_length: *mut socklen_t) -> isize {
        match table::look_up(fd) {
            // SAFETY: the program's own arguments.
            Lookup::Foreign => unsafe { real::recvfrom(fd, room, length, flags, name, name_length) },
            Lookup::Plain(slot) => {
                // SAFETY: the program's own arguments.
                unsafe { wait_alone!(slot, recvfrom or receive_past_lane(fd: c_int, room: *mut c_void, length: usize, flags: c_int, name: *mut sockaddr, name_length: *mut socklen_t) -> isize) }
            }
            // SAFETY: the program's own arguments.
            Lookup::Other(slot) => unsafe { receive_known(slot, fd, room, length, flags, name, name_length) },
        }
    }

    fn __recvfrom_chk(fd: c_int, room: *mut c_void, length: usize, room_length: usize, flags: c_int, name: *mut sockaddr, name_length: *mut socklen_t) -> isize {
        check_fits(length, room_length);
        // SAFETY: the program's own arguments.
        unsafe { recvfrom(fd, room, length, flags, name, name_length) }
    }

    fn readv(fd: c_int, parts: *const iovec, count: c_int) -> isize {
        if table::usage(fd) == Use::Foreign {
            // SAFETY: the program's own arguments.
            return unsafe { real::readv(fd, parts, count) };
        }
        // SAFETY: the program's own arguments.
        receive(fd, || unsafe { read_vector(fd, parts, count, 0) }, || unsafe { real::readv(fd, parts, count) })
    }

    fn preadv2(fd: c_int, parts: *const iovec, count: c_int, offset: off_t, flags: c_int) -> isize {
        // SAFETY: the program's own arguments.
        let routed = || unsafe { read_vector(fd, parts, count, socket_flags(offset, flags)?) };
        // SAFETY: the program's own arguments.
        receive(fd, routed, || unsafe { real::preadv2(fd, parts, count, offset, flags) })
    }

    fn preadv64v2(fd: c_int, parts: *const iovec, count: c_int, offset: off_t, flags: c_int) -> isize {
        // SAFETY: the program's own arguments.
        unsafe { preadv2(fd, parts, count, offset, flags) }
    }

    fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize {
        if table::usage(fd) != Use::Foreign {
            // SAFETY: the program's own arguments.
            return unsafe { receive_known_message(fd, message, flags) };
        }
        // SAFETY: the program's own arguments.
        let result = unsafe { real::recvmsg(fd, message, flags) };
        // SAFETY: the kernel has just filled it in.
        if result >= 0 && unsafe { (*message).msg_controllen } != 0 {
            // SAFETY: the kernel has just filled it in.
            unsafe { adopt_passed(&*message) };
        }
        result
    }

    fn recvmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int, timeout: *mut timespec) -> c_int {
        // SAFETY: the program's own arguments.
        let in_kernel = || unsafe { real::recvmmsg(fd, messages, count, flags, timeout) };
        if table::usage(fd) != Use::Foreign {
            // SAFETY: the program's own arguments.
            return receive(fd, || unsafe { receive_batch(fd, messages, count, flags, timeout) }, in_kernel);
        }
        let result = in_kernel();
        // SAFETY: the program's own arguments.
        for message in unsafe { abi::slice(messages, result.max(0) as usize) }.unwrap_or_default() {
            // SAFETY: the kernel has just filled it in.
            unsafe { adopt_passed(&message.msg_hdr) };
        }
        result
    }
}

#[inline(never)]
unsafe fn adopt_passed(header: &msghdr) {
    // SAFETY: the kernel has just filled the message in.
    for fd in unsafe { abi::passed_descriptors(header) } {
        call::with_table(|| files::adopt(fd));
    }
}

/// Chooses between `routed` and `in_kernel`.
#[inline(always)]
pub fn receive<T>(
    fd: c_int,
    routed: impl FnOnce() -> Option<T>,
    in_kernel: impl FnOnce() -> T,
) -> T {
    let mut usage = table::usage(fd);
    if usage == Use::Unbound {
        route_unbound(fd);
        usage = table::usage(fd);
    }
    if usage == Use::Plain
        && let Some(_waiting) = PlainWait::begin(fd)
    {
        return in_kernel();
    }
    (usage != Use::Foreign).then(routed).flatten().unwrap_or_else(in_kernel)
}

/// Another thread's first send may route the socket while this one waits.
#[cold]
fn route_unbound(fd: c_int) {
    call::with_table(|| files::route(fd).map(drop));
}

/// Runs `work` unless the socket's shared state is lost.
#[inline(always)]
fn on_receiver<T: From<i8>>(
    fd: c_int,
    mut work: impl FnMut(&Arc<Socket>, Tick) -> Result<T>,
) -> Option<T> {
    call::cancellation_point();
    call::on_reader(fd, move |socket, now| {
        (!socket.is_damaged()).then(|| work(socket, now)).transpose()
    })
}

#[inline(always)]
unsafe fn take(
    socket: &Arc<Socket>,
    fd: c_int,
    vector: &[iovec],
    [name, control]: [&mut [u8]; 2],
    flags: c_int,
    now: Tick,
) -> Result<Received> {
    if abi::overlap(vector) {
        // SAFETY: the caller's contract.
        return unsafe { take_by_copy(socket, fd, vector, [name, control], flags, now) };
    }
    // SAFETY: the caller's contract, and the check above.
    let mut scatter = unsafe { Scatter::new(vector) };
    let room = &mut Incoming { name, parts: &mut scatter.parts, control, flags };
    abi::check_reach(take_into(socket, fd, room, now)?, scatter.has_bad_part)
}

#[cold]
unsafe fn take_by_copy(
    socket: &Arc<Socket>,
    fd: c_int,
    vector: &[iovec],
    [name, control]: [&mut [u8]; 2],
    flags: c_int,
    now: Tick,
) -> Result<Received> {
    /// The largest message of RDS, and so more than any datagram.
    const MAX_BYTES: usize = 1 << 20;
    let bytes = vector.iter().map(|part| part.iov_len.min(MAX_BYTES)).sum::<usize>();
    let mut buffer = vec![0; bytes.min(MAX_BYTES)];
    let parts = &mut [IoSliceMut::new(&mut buffer)];
    let received = take_into(socket, fd, &mut Incoming { name, parts, control, flags }, now)?;
    buffer.truncate(received.bytes);
    // SAFETY: the caller's contract.
    unsafe { abi::spread(&buffer, vector) }.map(|()| received)
}

#[inline(always)]
fn take_into(
    socket: &Arc<Socket>,
    fd: c_int,
    room: &mut Incoming<'_, '_>,
    now: Tick,
) -> Result<Received> {
    if sandbox::is_shut_out() {
        return socket.leftovers().receive(fd, room);
    }
    let received = socket.receive(fd, room, now)?;
    table::lane(fd).inspect(|lane| lane.receive.learn(socket, now));
    Ok(received)
}

#[inline(never)]
unsafe fn read_known(fd: c_int, room: *mut c_void, length: usize) -> isize {
    // SAFETY: the caller's contract.
    unsafe {
        if length != 0
            && let Some(received) = receive_in_either_lane(fd, room, length, 0, None)
        {
            return received.bytes as isize;
        }
        let routed = || match length {
            0 => table::usage(fd).eq(&Use::Routed).then_some(0),
            _ => receive_one(fd, room, length, 0, null_mut(), null_mut()),
        };
        receive(fd, routed, || real::read(fd, room, length))
    }
}

#[inline(always)]
unsafe fn receive_nameless(fd: c_int, room: *mut c_void, length: usize, flags: c_int) -> isize {
    // SAFETY: the caller's contract.
    unsafe { receive_past_lane(fd, room, length, flags, null_mut(), null_mut()) }
}

/// Jumps to one of three functions, so that none pays for another's registers.
#[inline(always)]
unsafe fn receive_known(
    slot: &Slot,
    fd: c_int,
    room: *mut c_void,
    length: usize,
    flags: c_int,
    name: *mut sockaddr,
    name_length: *mut socklen_t,
) -> isize {
    // SAFETY: the caller's contract.
    unsafe {
        match slot.lane() {
            Some(lane) if lane.receive.is_open_for(Traffic::Local) => {
                receive_by_lane::<true>(lane, room, length, flags, name, name_length)
            }
            Some(lane) if lane.receive.is_open_for(Traffic::Remote) => {
                receive_by_lane::<false>(lane, room, length, flags, name, name_length)
            }
            _ => receive_past_lane(fd, room, length, flags, name, name_length),
        }
    }
}

#[inline(never)]
unsafe fn receive_by_lane<const IS_LOCAL: bool>(
    lane: &Lane,
    room: *mut c_void,
    length: usize,
    flags: c_int,
    name: *mut sockaddr,
    name_length: *mut socklen_t,
) -> isize {
    let traffic = if IS_LOCAL { Traffic::Local } else { Traffic::Remote };
    // SAFETY: the caller's contract.
    unsafe {
        if let Ok(place) = (!name.is_null()).then(|| abi::room(name, name_length)).transpose()
            && let Some(received) = receive_in_lane(traffic, lane, room, length, flags, place)
        {
            if !name.is_null() {
                name_length.write_unaligned(received.name_bytes as socklen_t);
            }
            return received.bytes as isize;
        }
        unlikely();
        receive_past_lane(lane.fd, room, length, flags, name, name_length)
    }
}

#[inline(always)]
unsafe fn receive_in_either_lane(
    fd: c_int,
    room: *mut c_void,
    length: usize,
    flags: c_int,
    name: Option<&mut [u8]>,
) -> Option<Received> {
    let lane = table::lane(fd)?;
    // SAFETY: the caller's contract.
    unsafe {
        if lane.receive.is_open_for(Traffic::Local) {
            return receive_in_lane(Traffic::Local, lane, room, length, flags, name);
        }
        lane.receive.is_open_for(Traffic::Remote).then_some(())?;
        receive_in_lane(Traffic::Remote, lane, room, length, flags, name)
    }
}

/// `None` if nothing was taken.
#[inline(always)]
unsafe fn receive_in_lane(
    traffic: Traffic,
    lane: &Lane,
    room: *mut c_void,
    length: usize,
    flags: c_int,
    name: Option<&mut [u8]>,
) -> Option<Received> {
    /// These mean nothing when a datagram is there and fits.
    const HARMLESS: c_int =
        libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL | libc::MSG_TRUNC | libc::MSG_WAITALL;
    (flags & !HARMLESS == 0 && abi::is_plain(room, length)).then_some(())?;
    // SAFETY: the caller's contract.
    let buffer = unsafe { std::slice::from_raw_parts_mut(room.cast(), length) };
    call::in_lane(
        #[inline(always)]
        move |now| lane.receive.receive(traffic, buffer, name, flags, now),
    )
}

#[inline(never)]
unsafe fn receive_past_lane(
    fd: c_int,
    room: *mut c_void,
    length: usize,
    flags: c_int,
    name: *mut sockaddr,
    name_length: *mut socklen_t,
) -> isize {
    // SAFETY: the caller's contract.
    unsafe {
        let routed = || receive_one(fd, room, length, flags, name, name_length);
        receive(fd, routed, || real::recvfrom(fd, room, length, flags, name, name_length))
    }
}

#[inline(always)]
unsafe fn receive_one(
    fd: c_int,
    room: *mut c_void,
    length: usize,
    flags: c_int,
    name: *mut sockaddr,
    name_length: *mut socklen_t,
) -> Option<isize> {
    // SAFETY: the caller's contract.
    on_receiver(fd, move |socket, now| unsafe {
        // As in the kernel, a bad place for the name is found only after the datagram is taken.
        let place = (!name.is_null()).then(|| abi::room(name, name_length));
        let fault = place.as_ref().and_then(|place| place.as_ref().err().copied());
        let place = place.and_then(Result::ok).unwrap_or_default();
        let buffer = abi::slice_mut(room.cast(), length);
        let is_bad = buffer.is_err();
        let parts = &mut [IoSliceMut::new(buffer.unwrap_or_default())];
        let room = &mut Incoming { name: place, parts, control: &mut [], flags };
        let received = abi::check_reach(take_into(socket, fd, room, now)?, is_bad)?;
        if !name.is_null() {
            fault.map_or(Ok(()), Err)?;
            abi::write(name_length, received.name_bytes as socklen_t)?;
        }
        Ok(received.bytes as isize)
    })
}

#[inline(never)]
unsafe fn read_vector(fd: c_int, parts: *const iovec, count: c_int, flags: c_int) -> Option<isize> {
    // SAFETY: the caller's contract.
    on_receiver(fd, |socket, now| unsafe {
        let vector = abi::vector(parts, count as usize, Errno::INVAL)?;
        if vector.iter().all(|part| part.iov_len == 0) {
            return Ok(0);
        }
        Ok(take(socket, fd, vector, [&mut [], &mut []], flags, now)?.bytes as isize)
    })
}

#[inline(never)]
unsafe fn receive_known_message(fd: c_int, message: *mut msghdr, flags: c_int) -> isize {
    // SAFETY: the caller's contract.
    unsafe {
        if let Some(bytes) = receive_message_in_lane(fd, message, flags) {
            return bytes as isize;
        }
        let take = |socket: &Arc<Socket>, now| {
            take_message(socket, fd, message, flags, now).map(|bytes| bytes as isize)
        };
        receive(fd, || on_receiver(fd, take), || real::recvmsg(fd, message, flags))
    }
}

#[inline(always)]
unsafe fn receive_message_in_lane(fd: c_int, message: *mut msghdr, flags: c_int) -> Option<usize> {
    // SAFETY: the caller's contract.
    unsafe {
        let header = abi::read(message).ok().filter(|header| header.msg_iovlen == 1)?;
        let part = abi::read(header.msg_iov).ok()?;
        let name = abi::slice_mut(header.msg_name.cast(), abi::name_length(&header).ok()?).ok()?;
        let received = receive_in_either_lane(fd, part.iov_base, part.iov_len, flags, Some(name))?;
        report(message, header, received, flags).ok()
    }
}

unsafe fn take_message(
    socket: &Arc<Socket>,
    fd: c_int,
    message: *mut msghdr,
    flags: c_int,
    now: Tick,
) -> Result<usize> {
    // SAFETY: the caller's contract.
    unsafe {
        let header = abi::read(message)?;
        let name_room = abi::name_length(&header)?.min(address::V6_BYTES);
        let vector = abi::vector(header.msg_iov, header.msg_iovlen, Errno::MSGSIZE)?;
        let name = abi::slice_mut(header.msg_name.cast(), name_room)?;
        let control =
            abi::slice_mut(header.msg_control.cast(), header.msg_controllen).unwrap_or_default();
        let received = take(socket, fd, vector, [name, control], flags, now)?;
        report(message, header, received, flags)
    }
}

#[inline(always)]
unsafe fn report(
    message: *mut msghdr,
    mut header: msghdr,
    received: Received,
    flags: c_int,
) -> Result<usize> {
    if !header.msg_name.is_null() {
        header.msg_namelen = received.name_bytes as socklen_t;
    }
    header.msg_controllen = received.control_bytes;
    header.msg_flags = received.flags | flags & libc::MSG_CMSG_CLOEXEC;
    // SAFETY: the caller's contract.
    unsafe { abi::write(message, header) }.map(|()| received.bytes)
}

/// As in the kernel, the timeout is looked at only between datagrams.
unsafe fn receive_batch(
    fd: c_int,
    messages: *mut mmsghdr,
    count: c_uint,
    flags: c_int,
    timeout: *mut timespec,
) -> Option<c_int> {
    // SAFETY: the caller's contract.
    on_receiver(fd, |socket, now| unsafe {
        let limit = abi::timeout(timeout)?.map(|limit| (Instant::now(), limit));
        let mut each = flags & !libc::MSG_WAITFORONE;
        let mut taken = 0;
        for message in abi::slice_mut(messages, (count as usize).min(abi::MAX_PARTS))? {
            match take_message(socket, fd, &raw mut message.msg_hdr, each, now) {
                Ok(bytes) => message.msg_len = bytes as c_uint,
                Err(error) if taken == 0 => return Err(error),
                Err(_) => break,
            }
            taken += 1;
            if flags & libc::MSG_WAITFORONE != 0 {
                each |= libc::MSG_DONTWAIT;
            }
            if let Some((start, limit)) = limit {
                let left = limit.saturating_sub(start.elapsed());
                abi::write(
                    timeout,
                    timespec { tv_sec: left.as_secs() as i64, tv_nsec: left.subsec_nanos().into() },
                )?;
                if left.is_zero() {
                    break;
                }
            }
        }
        Ok(taken)
    })
}
