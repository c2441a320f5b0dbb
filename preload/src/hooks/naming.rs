//! Naming sockets, and the calls that RDS refuses.

use std::ffi::c_int;
use std::sync::Arc;

use keelgram_socket::rds::Rds;
use keelgram_socket::{Runtime, Socket, udp};
use keelgram_sys::{Errno, Result, sockaddr as address};
use libc::{sockaddr, socklen_t};

use crate::call::Answer;
use crate::fd::table::Use;
use crate::fd::{files, table};
use crate::real::hooks;
use crate::{abi, call, real};

hooks! {
    fn bind(fd: c_int, name: *const sockaddr, length: socklen_t) -> c_int {
        // SAFETY: the program's own arguments.
        unsafe { bind_or_connect(fd, name, length, |rds, fd, name| rds.bind(fd, name), true, || real::bind(fd, name, length)) }
    }

    fn listen(fd: c_int, backlog: c_int) -> c_int {
        refuse_rds(fd).unwrap_or_else(|| real::listen(fd, backlog))
    }

    fn shutdown(fd: c_int, how: c_int) -> c_int {
        refuse_rds(fd).unwrap_or_else(|| {
            let ends_sending = matches!(how, libc::SHUT_WR | libc::SHUT_RDWR);
            if ends_sending && Runtime::get().has_sessions() && table::usage(fd) != Use::Foreign {
                call::inside(|| {
                    files::socket(fd).inspect(|socket| socket.finish_discovery());
                });
            }
            let result = real::shutdown(fd, how);
            // The kernel shuts even a socket that it calls unconnected.
            if ends_sending {
                super::control::note_changes(fd, udp::Changes::KERNEL_SENDS);
            }
            if matches!(how, libc::SHUT_RD | libc::SHUT_RDWR) {
                super::control::note_changes(fd, udp::Changes::READ_SHUT);
            }
            result
        })
    }

    fn getsockname(fd: c_int, name: *mut sockaddr, length: *mut socklen_t) -> c_int {
        // SAFETY: the program's own arguments.
        unsafe {
            on_rds(fd, |rds| abi::write(length, rds.name(abi::room(name, length)?) as socklen_t).map(|()| 0))
                .unwrap_or_else(|| real::getsockname(fd, name, length))
        }
    }

    fn getpeername(fd: c_int, name: *mut sockaddr, length: *mut socklen_t) -> c_int {
        // SAFETY: the program's own arguments.
        unsafe {
            on_rds(fd, |rds| {
                let peer = rds.peer().ok_or(Errno::NOTCONN)?;
                abi::write(length, address::encode(peer, abi::room(name, length)?) as socklen_t).map(|()| 0)
            })
            .unwrap_or_else(|| real::getpeername(fd, name, length))
        }
    }

    fn connect(fd: c_int, name: *const sockaddr, length: socklen_t) -> c_int {
        // SAFETY: the program's own arguments.
        unsafe { bind_or_connect(fd, name, length, |rds, _, name| rds.connect(name), false, || real::connect(fd, name, length)) }
    }

    fn __connect(fd: c_int, name: *const sockaddr, length: socklen_t) -> c_int {
        // SAFETY: the program's own arguments.
        unsafe { connect(fd, name, length) }
    }

    fn accept(fd: c_int, name: *mut sockaddr, length: *mut socklen_t) -> c_int {
        // SAFETY: the program's own arguments.
        refuse_rds(fd).unwrap_or_else(|| unsafe { real::accept(fd, name, length) })
    }

    fn accept4(fd: c_int, name: *mut sockaddr, length: *mut socklen_t, flags: c_int) -> c_int {
        // SAFETY: the program's own arguments.
        refuse_rds(fd).unwrap_or_else(|| unsafe { real::accept4(fd, name, length, flags) })
    }
}

/// Runs `work` if `fd` is an RDS socket.
#[inline(always)]
pub fn on_rds(fd: c_int, mut work: impl FnMut(Rds<'_>) -> Result<c_int>) -> Option<c_int> {
    let if_rds =
        |socket: &Arc<Socket>, _| -> Answer<c_int> { socket.rds().map(&mut work).transpose() };
    (table::usage(fd) == Use::Routed).then(|| call::on_socket(fd, if_rds)).flatten()
}

#[inline(always)]
fn refuse_rds(fd: c_int) -> Option<c_int> {
    on_rds(fd, |_| Err(Errno::OPNOTSUPP))
}

/// `bind` or `connect`. The kernel names a UDP socket, and then has the last word on what that did.
#[inline(always)]
unsafe fn bind_or_connect(
    fd: c_int,
    name: *const sockaddr,
    length: socklen_t,
    for_rds: fn(Rds<'_>, c_int, &[u8]) -> Result<()>,
    is_bind: bool,
    in_kernel: impl FnOnce() -> c_int,
) -> c_int {
    if !matches!(table::usage(fd), Use::Unbound | Use::Plain | Use::Routed) {
        return in_kernel();
    }
    // SAFETY: the caller's contract.
    let name = unsafe { abi::bytes(name, (length as usize).min(abi::MAX_NAME_BYTES + 1)) };
    if let Some(result) = on_rds(fd, |rds| for_rds(rds, fd, name?).map(|()| 0)) {
        return result;
    }
    if name.ok().and_then(address::port).is_some_and(files::is_listed) {
        // Before the kernel can deliver anything to it.
        call::with_table(|| files::route(fd).map(drop));
    }
    if !is_bind && table::usage(fd) == Use::Routed {
        call::inside(|| files::socket(fd).map(|socket| socket.before_connect(fd)));
    }
    let result = in_kernel();
    call::with_table(|| {
        Runtime::get().note_binding();
        match files::socket(fd).as_ref().and_then(Socket::udp) {
            Some(udp) if is_bind && result == 0 => udp.note_bind(fd),
            Some(udp) => udp.refresh_names(fd),
            None => files::classify(fd, is_bind),
        }
    });
    result
}
