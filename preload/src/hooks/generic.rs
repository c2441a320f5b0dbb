//! `syscall`, through which some libraries reach sockets. Locks use it too, so it must stay cheap.

use std::ffi::c_long;

use keelgram_sys::{raw, section};

use super::{
    control, creating, descriptors, forking, memory, naming, privileges, process, receive, select,
    send, signals, transfer, waiting,
};
use crate::real::hooks;
use crate::{call, real, uring};

hooks! {
    fn syscall(number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_long {
        if number != libc::SYS_futex
            // SAFETY: the program's own arguments.
            && let Some(result) = unsafe { by_hook(number, [a, b, c, d, e, f]) }
        {
            return result;
        }
        // SAFETY: the program's own arguments.
        unsafe { in_kernel(number, [a, b, c, d, e, f]) }
    }
}

#[inline(always)]
unsafe fn in_kernel(number: c_long, arguments: [usize; 6]) -> c_long {
    let [a, b, c, d, e, f] = arguments;
    // SAFETY: the caller's contract.
    unsafe {
        if real::has_syscall() {
            return real::syscall(number, a, b, c, d, e, f);
        }
        raw::syscall(number, arguments).map_or_else(call::fail, |result| result as c_long)
    }
}

/// Hands the call to the hook of the same name, if that could matter.
#[inline(never)]
#[allow(non_upper_case_globals, reason = "libc's names for the numbers")]
pub unsafe fn by_hook(number: c_long, arguments: [usize; 6]) -> Option<c_long> {
    use libc::*;
    let [a, b, c, d, e, f] = arguments;
    let is_about_known = !descriptors::is_foreign(a as c_int);
    macro_rules! hook {
        ($hook:path: $($argument:ident)*) => {
            (!section::is_inside()).then(|| $hook($($argument as _),*) as c_long)
        };
    }
    // SAFETY: each of these system calls takes the arguments of the function of its name.
    unsafe {
        let fork = || forking::around_fork(|| in_kernel(number, arguments));
        match number {
            SYS_socket => hook!(creating::socket: a b c),
            SYS_dup2 => hook!(descriptors::dup2: a b),
            SYS_dup3 => hook!(descriptors::dup3: a b c),
            SYS_close_range => hook!(descriptors::close_range: a b c),
            SYS_sendmsg => hook!(send::sendmsg: a b c),
            SYS_recvmsg => hook!(receive::recvmsg: a b c),
            SYS_splice => hook!(transfer::splice: a b c d e f),
            SYS_poll => hook!(waiting::poll: a b c),
            SYS_select => hook!(select::select: a b c d e),
            SYS_ppoll if waiting::has_known_entry(a as _, b as _) => hook!(waiting::ppoll: a b c d),
            SYS_pselect6 if select::has_known_member(a as _, [b, c, d].map(|set| set as _)) => {
                let mask = crate::abi::read(f as *const usize).unwrap_or(0);
                hook!(select::pselect: a b c d e mask)
            }
            SYS_epoll_create => hook!(waiting::epoll_create: a),
            SYS_epoll_create1 => hook!(waiting::epoll_create1: a),
            SYS_epoll_ctl => hook!(waiting::epoll_ctl: a b c d),
            SYS_execve => hook!(process::execve: a b c),
            SYS_execveat => hook!(process::execveat: a b c d e),
            SYS_chroot => hook!(process::chroot: a),
            SYS_fork => Some(fork()),
            // A child on a stack of its own would not return here.
            SYS_clone if b == 0 && forking::is_like_fork(a as u64) => Some(fork()),
            SYS_clone3 => {
                let asked = crate::abi::read(a as *const [u64; 8]).ok().filter(|_| b >= 64)?;
                let [flags, _, _, _, _, stack, ..] = asked;
                (stack == 0 && forking::is_like_fork(flags)).then(fork)
            }
            SYS_mlockall => hook!(memory::mlockall: a),
            SYS_io_uring_setup => {
                let result = in_kernel(number, arguments);
                if result >= 0
                    && let Ok(setup) = crate::abi::read(b as *const uring::Setup)
                {
                    uring::after_setup(result as c_int, setup);
                }
                Some(result)
            }
            SYS_io_uring_enter => {
                uring::before_enter(a as c_int, b as u32, d as u32);
                None
            }
            SYS_io_uring_register => {
                uring::before_register(b as u32);
                None
            }
            SYS_exit_group => {
                crate::process::lifecycle::before_exit();
                None
            }
            SYS_exit => {
                privileges::before_thread_exit();
                None
            }
            SYS_sigaltstack => hook!(signals::sigaltstack: a b),
            _ if privileges::NUMBERS.contains(&number) && !section::is_inside() => {
                Some(privileges::by_number(number, arguments, |it| in_kernel(number, it)))
            }
            _ if !is_about_known => None,
            SYS_close => hook!(descriptors::close: a),
            SYS_dup => hook!(descriptors::dup: a),
            SYS_fcntl => hook!(control::fcntl: a b c),
            SYS_ioctl => hook!(control::ioctl: a b c),
            SYS_setsockopt => hook!(control::setsockopt: a b c d e),
            SYS_getsockopt => hook!(control::getsockopt: a b c d e),
            SYS_bind => hook!(naming::bind: a b c),
            SYS_connect => hook!(naming::connect: a b c),
            SYS_listen => hook!(naming::listen: a b),
            SYS_accept => hook!(naming::accept: a b c),
            SYS_accept4 => hook!(naming::accept4: a b c d),
            SYS_shutdown => hook!(naming::shutdown: a b),
            SYS_getsockname => hook!(naming::getsockname: a b c),
            SYS_getpeername => hook!(naming::getpeername: a b c),
            SYS_write => hook!(send::write: a b c),
            SYS_writev => hook!(send::writev: a b c),
            SYS_sendto => hook!(send::sendto: a b c d e f),
            SYS_sendmmsg => hook!(send::sendmmsg: a b c d),
            SYS_sendfile => hook!(transfer::sendfile: a b c d),
            SYS_read => hook!(receive::read: a b c),
            SYS_readv => hook!(receive::readv: a b c),
            SYS_recvfrom => hook!(receive::recvfrom: a b c d e f),
            SYS_recvmmsg => hook!(receive::recvmmsg: a b c d e),
            SYS_epoll_wait => hook!(waiting::epoll_wait: a b c d),
            SYS_epoll_pwait => hook!(waiting::epoll_pwait: a b c d e),
            SYS_epoll_pwait2 => hook!(waiting::epoll_pwait2: a b c d e),
            _ => None,
        }
    }
}
