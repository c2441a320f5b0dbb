//! Creating sockets.

use std::ffi::c_int;

use keelgram_ops::settings;
use keelgram_socket::Runtime;
use keelgram_socket::rds::Rds;
use keelgram_sys::{Errno, Result};
use libc::{SOCK_CLOEXEC, SOCK_NONBLOCK};

use crate::fd::table::Use;
use crate::fd::{files, table};
use crate::process::lifecycle;
use crate::real::hooks;
use crate::{call, real};

hooks! {
    fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int {
        if let Some(fd) = call::answer(|| is_served(family).then(|| create_rds(kind, protocol)).transpose()) {
            return fd;
        }
        let fd = real::socket(family, kind, protocol);
        let is_udp = matches!(family, libc::AF_INET | libc::AF_INET6)
            && kind & !(SOCK_NONBLOCK | SOCK_CLOEXEC) == libc::SOCK_DGRAM
            && matches!(protocol, 0 | libc::IPPROTO_UDP);
        if fd >= 0 && is_udp && files::may_have_sockets() && !settings::get().udp_ports.is_empty() {
            call::with_table(|| files::add_udp(fd));
        } else if table::usage(fd) != Use::Foreign {
            call::with_table(|| files::forget(fd));
        }
        fd
    }

    fn socketpair(family: c_int, kind: c_int, protocol: c_int, pair: *mut c_int) -> c_int {
        let refusal = || check_rds(kind, protocol).and(Err(Errno::OPNOTSUPP));
        call::answer(|| is_served(family).then(refusal).transpose())
            // SAFETY: the program's own arguments.
            .unwrap_or_else(|| unsafe { real::socketpair(family, kind, protocol, pair) })
    }
}

fn is_served(family: c_int) -> bool {
    lifecycle::start() && settings::get().family == Some(family)
}

fn check_rds(kind: c_int, protocol: c_int) -> Result<()> {
    match (kind & !(SOCK_NONBLOCK | SOCK_CLOEXEC), protocol) {
        (libc::SOCK_SEQPACKET, 0) => Ok(()),
        (0..=10, _) => Err(Errno::SOCKTNOSUPPORT),
        _ => Err(Errno::INVAL),
    }
}

fn create_rds(kind: c_int, protocol: c_int) -> Result<c_int> {
    check_rds(kind, protocol)?;
    let (rds, fd) =
        Rds::create(Runtime::get(), kind & SOCK_NONBLOCK != 0, kind & SOCK_CLOEXEC != 0)?;
    files::forget(fd);
    files::add_routed(fd, rds);
    Ok(fd)
}
