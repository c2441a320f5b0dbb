//! Installing signal handlers.

use std::ffi::c_int;

use libc::sighandler_t;

use crate::real::{self, hooks};
use crate::signals::{set_action, set_handler};

hooks! {
    fn sigaction(number: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int {
        set_action(number, new, old)
    }

    fn __sigaction(number: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int {
        set_action(number, new, old)
    }

    fn signal(number: c_int, handler: sighandler_t) -> sighandler_t {
        set_handler(number, || real::signal(number, handler))
    }

    fn bsd_signal(number: c_int, handler: sighandler_t) -> sighandler_t {
        set_handler(number, || real::signal(number, handler))
    }

    fn sysv_signal(number: c_int, handler: sighandler_t) -> sighandler_t {
        set_handler(number, || real::sysv_signal(number, handler))
    }

    fn __sysv_signal(number: c_int, handler: sighandler_t) -> sighandler_t {
        set_handler(number, || real::sysv_signal(number, handler))
    }

    fn sigset(number: c_int, handler: sighandler_t) -> sighandler_t {
        set_handler(number, || real::sigset(number, handler))
    }
}
