//! A verdict that is inherited exactly as the filter is: a second filter, which changes nothing but
//! the error for closing one impossible descriptor. The next program's loader needs `close`, so asking
//! is always safe.

use libc::*;

use super::filter::step;
use crate::{Errno, raw};

const DESCRIPTOR: u32 = 0xcb47_5342;
const ANSWER: Errno = Errno::NOTUNIQ;

/// Install it just before a filter that shuts the library out.
pub static FILTER: [sock_filter; 6] = [
    step(BPF_LD | BPF_ABS, 0, 0, 0),
    step(BPF_JMP | BPF_JEQ, SYS_close as u32, 0, 3),
    step(BPF_LD | BPF_ABS, 16, 0, 0),
    step(BPF_JMP | BPF_JEQ, DESCRIPTOR, 0, 1),
    step(BPF_RET, SECCOMP_RET_ERRNO | ANSWER.raw_os_error() as u32, 0, 0),
    step(BPF_RET, SECCOMP_RET_ALLOW, 0, 0),
];

pub fn is_present() -> bool {
    // SAFETY: takes no pointer, and no descriptor is negative.
    unsafe { raw::syscall(SYS_close, [DESCRIPTOR as usize, 0, 0, 0, 0, 0]) == Err(ANSWER) }
}
