//! `sendfile` and `splice`, which for a routed socket copy one datagram through a buffer.

use std::ffi::{c_int, c_uint};
use std::io::{IoSlice, IoSliceMut};
use std::sync::Arc;

use keelgram_socket::{Kind, RESTART, Socket};
use keelgram_sys::clock::Tick;
use keelgram_sys::fd::borrow;
use keelgram_sys::raw::{self, Incoming, Outgoing};
use keelgram_sys::section::{Interruption, interruption};
use keelgram_sys::{Errno, Result, sandbox, sleep};
use libc::off_t;
use rustix::fs::{FileType, OFlags, SeekFrom};

use super::{receive, send};
use crate::fd::table;
use crate::fd::table::Use;
use crate::real::hooks;
use crate::{abi, call, real};

/// A pipe's usual capacity, and more than any datagram.
const BUFFER_BYTES: usize = 1 << 16;

hooks! {
    fn sendfile(to: c_int, from: c_int, offset: *mut off_t, length: usize) -> isize {
        let routed = |socket: &Arc<Socket>, now| {
            // SAFETY: the program's own arguments.
            let start = if offset.is_null() { rustix::fs::tell(borrow(from)) } else { Ok(unsafe { abi::read(offset) }? as u64) };
            let mut buffer = vec![0; length.min(BUFFER_BYTES)];
            let read = |start| Ok((start, rustix::io::pread(borrow(from), &mut buffer[..], start)?));
            let Ok((start, bytes @ 1..)) = start.and_then(read) else { return Ok(None) };
            let sent = send_buffer(socket, to, &buffer[..bytes], 0, now)?;
            let end = start + sent as u64;
            // SAFETY: the program's own arguments.
            if offset.is_null() { rustix::fs::seek(borrow(from), SeekFrom::Start(end)).map(drop)? } else { unsafe { abi::write(offset, end as off_t) }? }
            Ok(Some(sent))
        };
        (table::usage(to) != Use::Foreign && send::prepare(to, None))
            .then(|| call::on_socket(to, routed))
            .flatten()
            // SAFETY: the program's own arguments.
            .unwrap_or_else(|| unsafe { real::sendfile(to, from, offset, length) })
    }

    fn sendfile64(to: c_int, from: c_int, offset: *mut off_t, length: usize) -> isize {
        // SAFETY: the program's own arguments.
        unsafe { sendfile(to, from, offset, length) }
    }

    fn splice(from: c_int, from_offset: *mut off_t, to: c_int, to_offset: *mut off_t, length: usize, flags: c_uint) -> isize {
        // SAFETY: the program's own arguments.
        let in_kernel = || unsafe { real::splice(from, from_offset, to, to_offset, length, flags) };
        let is_plausible = from_offset.is_null() && to_offset.is_null() && length > 0;
        if is_plausible && table::usage(from) != Use::Foreign && is_pipe(to) {
            let routed = || call::on_socket(from, |socket, now| into_pipe(socket, from, to, length, flags, now).map(Some));
            return receive::receive(from, routed, in_kernel);
        }
        (is_plausible && table::usage(to) != Use::Foreign && is_pipe(from) && send::prepare(to, None))
            .then(|| call::on_socket(to, |socket, now| out_of_pipe(socket, from, to, length, flags, now).map(Some)))
            .flatten()
            .unwrap_or_else(in_kernel)
    }
}

fn is_pipe(fd: c_int) -> bool {
    !sandbox::is_shut_out()
        && rustix::fs::fstat(borrow(fd))
            .is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode) == FileType::Fifo)
}

fn send_buffer(
    socket: &Arc<Socket>,
    fd: c_int,
    buffer: &[u8],
    flags: c_int,
    now: Tick,
) -> Result<isize> {
    if socket.kind() == Kind::Rds {
        return Err(Errno::OPNOTSUPP);
    }
    let message = Outgoing { parts: &[IoSlice::new(buffer)], flags, ..Default::default() };
    match send::transmit(socket, fd, Ok(message), now)? {
        Some(sent) => Ok(sent),
        None => raw::send(fd, &message).map(|sent| sent as isize),
    }
}

fn await_pipe(pipe: c_int, events: i16, flags: c_uint) -> Result<()> {
    let waits = flags & libc::SPLICE_F_NONBLOCK == 0
        && !rustix::fs::fcntl_getfl(borrow(pipe))?.contains(OFlags::NONBLOCK);
    while raw::events_now(pipe, events) == 0 {
        match interruption() {
            _ if !waits => return Err(Errno::AGAIN),
            Some(Interruption::Restart) => return Err(RESTART),
            Some(Interruption::Fail) => return Err(Errno::INTR),
            None => _ = sleep::poll(&mut [raw::poll_entry(pipe, events)], None, None),
        }
    }
    Ok(())
}

/// The bytes leave the pipe only once they are sent, so they are first read from a copy.
fn out_of_pipe(
    socket: &Arc<Socket>,
    pipe: c_int,
    fd: c_int,
    length: usize,
    flags: c_uint,
    now: Tick,
) -> Result<isize> {
    await_pipe(pipe, libc::POLLIN, flags)?;
    let (copy, inlet) = rustix::pipe::pipe_with(rustix::pipe::PipeFlags::CLOEXEC)?;
    let bytes = rustix::pipe::tee(
        borrow(pipe),
        &inlet,
        length.min(BUFFER_BYTES),
        rustix::pipe::SpliceFlags::NONBLOCK,
    )?;
    if bytes == 0 {
        return Ok(0);
    }
    let mut buffer = vec![0; bytes];
    rustix::io::read(&copy, &mut buffer[..])?;
    drop((copy, inlet));
    let more = if flags & libc::SPLICE_F_MORE != 0 { libc::MSG_MORE } else { 0 };
    let sent = send_buffer(socket, fd, &buffer, more, now)?;
    rustix::io::read(borrow(pipe), &mut buffer[..]).map(|_| sent)
}

fn into_pipe(
    socket: &Arc<Socket>,
    fd: c_int,
    pipe: c_int,
    length: usize,
    flags: c_uint,
    now: Tick,
) -> Result<isize> {
    await_pipe(pipe, libc::POLLOUT, flags)?;
    let mut buffer = vec![0; length.min(BUFFER_BYTES)];
    let mut room = Incoming {
        name: &mut [],
        parts: &mut [IoSliceMut::new(&mut buffer)],
        control: &mut [],
        flags: 0,
    };
    let bytes = socket.receive(fd, &mut room, now)?.bytes;
    rustix::io::write(borrow(pipe), &buffer[..bytes]).map(|written| written as isize)
}
