//! Installing signal handlers, and the stacks that they run on.

use std::ffi::c_int;

use keelgram_sys::section;
use libc::{sighandler_t, stack_t};

use crate::process::signals::{set_action, set_handler};
use crate::real::hooks;
use crate::{abi, real};

hooks! {
    fn sigaltstack(new: *const stack_t, old: *mut stack_t) -> c_int {
        // SAFETY: the program's own arguments.
        let stack = unsafe { abi::read(new) };
        // SAFETY: the program's own arguments.
        let result = unsafe { real::sigaltstack(new, old) };
        if let (Ok(stack), 0) = (stack, result) {
            section::note_signal_stack(&stack);
        }
        result
    }

    fn sigaction(number: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int {
        // SAFETY: the program's own arguments.
        unsafe { set_action(number, new, old) }
    }

    fn __sigaction(number: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int {
        // SAFETY: the program's own arguments.
        unsafe { set_action(number, new, old) }
    }

    fn signal(number: c_int, handler: sighandler_t) -> sighandler_t {
        // SAFETY: the program's own arguments.
        set_handler(number, || unsafe { real::signal(number, handler) })
    }

    fn bsd_signal(number: c_int, handler: sighandler_t) -> sighandler_t {
        // SAFETY: the program's own arguments.
        set_handler(number, || unsafe { real::signal(number, handler) })
    }

    fn sysv_signal(number: c_int, handler: sighandler_t) -> sighandler_t {
        // SAFETY: the program's own arguments.
        set_handler(number, || unsafe { real::sysv_signal(number, handler) })
    }

    fn __sysv_signal(number: c_int, handler: sighandler_t) -> sighandler_t {
        // SAFETY: the program's own arguments.
        set_handler(number, || unsafe { real::sysv_signal(number, handler) })
    }

    fn sigset(number: c_int, handler: sighandler_t) -> sighandler_t {
        // SAFETY: the program's own arguments.
        set_handler(number, || unsafe { real::sigset(number, handler) })
    }
}
