//! The library's timeouts run by the kernel's clock, whatever another preloaded library does to libc's.

use std::arch::global_asm;
use std::ffi::c_int;

use rustix::time::{ClockId, clock_gettime};

// A hidden definition captures every call inside this library, `Instant::now` included, and no other.
global_asm!(
    ".globl clock_gettime",
    ".hidden clock_gettime",
    ".type clock_gettime, @function",
    "clock_gettime: jmp {read}",
    read = sym read,
);

/// The standard library asks for these two clocks only.
extern "C" fn read(clock: libc::clockid_t, time: &mut libc::timespec) -> c_int {
    let is_wall = clock == libc::CLOCK_REALTIME;
    let now = clock_gettime(if is_wall { ClockId::Realtime } else { ClockId::Monotonic });
    (time.tv_sec, time.tv_nsec) = (now.tv_sec, now.tv_nsec);
    0
}
