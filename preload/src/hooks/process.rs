//! Executing, exiting and dropping privileges.

use std::arch::naked_asm;
use std::ffi::{c_char, c_int};

use keelgram_socket::{Runtime, lifecycle as engine};
use keelgram_sys::process;
use libc::uid_t;

use crate::fd::table::Use;
use crate::fd::{files, table};
use crate::go::exec;
use crate::process::inherit::around_exec;
use crate::process::lifecycle;
use crate::real::{Strings, hooks};
use crate::{call, real};

unsafe extern "C" {
    static environ: Strings;
}

hooks! {
    /// Its parent ends inside libc, where no hook sees.
    fn daemon(keeps_directory: c_int, keeps_streams: c_int) -> c_int {
        lifecycle::before_exit();
        // SAFETY: takes no pointer.
        let result = unsafe { real::daemon(keeps_directory, keeps_streams) };
        lifecycle::stay();
        result
    }

    fn _exit(status: c_int) {
        lifecycle::before_exit();
        real::_exit(status)
    }

    fn _Exit(status: c_int) {
        // SAFETY: takes no pointer.
        unsafe { _exit(status) }
    }

    fn execve(path: *const c_char, arguments: Strings, environment: Strings) -> c_int {
        // SAFETY: the program's own arguments.
        around_exec(|| unsafe { exec::execve(path, arguments, environment) })
    }

    fn execv(path: *const c_char, arguments: Strings) -> c_int {
        // SAFETY: the program's own arguments.
        around_exec(|| unsafe { exec::execve(path, arguments, environ) })
    }

    fn execvpe(file: *const c_char, arguments: Strings, environment: Strings) -> c_int {
        // SAFETY: the program's own arguments.
        around_exec(|| unsafe { exec::execvpe(file, arguments, environment) })
    }

    fn execvp(file: *const c_char, arguments: Strings) -> c_int {
        // SAFETY: the program's own arguments.
        around_exec(|| unsafe { exec::execvpe(file, arguments, environ) })
    }

    fn fexecve(fd: c_int, arguments: Strings, environment: Strings) -> c_int {
        // SAFETY: the program's own arguments.
        around_exec(|| unsafe { real::fexecve(fd, arguments, environment) })
    }

    fn execveat(directory: c_int, path: *const c_char, arguments: Strings, environment: Strings, flags: c_int) -> c_int {
        // SAFETY: the program's own arguments.
        around_exec(|| unsafe { real::execveat(directory, path, arguments, environment, flags) })
    }

    fn chroot(path: *const c_char) -> c_int {
        if files::may_have_sockets() {
            // The last chance to read it from /proc.
            call::with_table(process::pid_namespace);
        }
        // SAFETY: the program's own arguments.
        let result = unsafe { real::chroot(path) };
        if result == 0 {
            call::with_table(process::confine);
        }
        result
    }

    fn setuid(user: uid_t) -> c_int {
        becoming(user, || real::setuid(user))
    }

    fn seteuid(user: uid_t) -> c_int {
        becoming(user, || real::seteuid(user))
    }

    fn setreuid(real_user: uid_t, effective: uid_t) -> c_int {
        becoming(effective, || real::setreuid(real_user, effective))
    }

    fn setresuid(real_user: uid_t, effective: uid_t, saved: uid_t) -> c_int {
        becoming(effective, || real::setresuid(real_user, effective, saved))
    }
}

/// Stable Rust cannot define a variadic function. This puts the five register arguments just below
/// those on the stack, which makes them one array, and calls the form that takes an array.
macro_rules! listed_exec {
    ($($name:ident => $target:ident,)*) => {$(
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name() {
            naked_asm!(
                "pop rax",
                "push r9", "push r8", "push rcx", "push rdx", "push rsi",
                "mov rsi, rsp",
                "push rax",
                "call {target}",
                "pop rcx",
                "add rsp, 40",
                "push rcx",
                "ret",
                target = sym $target,
            )
        }
    )*};
}

listed_exec! {
    execl => execv,
    execlp => execvp,
    execle => exec_with_trailing_environment,
}

unsafe extern "C" fn exec_with_trailing_environment(
    path: *const c_char,
    arguments: Strings,
) -> c_int {
    // SAFETY: `execle`'s list ends in a null pointer, and the environment follows it.
    unsafe {
        let count = (0..).take_while(|&index| !(*arguments.add(index)).is_null()).count();
        execve(path, arguments, (*arguments.add(count + 1)).cast())
    }
}

pub fn becoming(user: uid_t, change: impl FnOnce() -> c_int) -> c_int {
    if !files::may_have_sockets() || user == uid_t::MAX || user == process::user() {
        return change();
    }
    call::with_table(|| {
        // Senders trust a door only if the socket's creator opened it, so it must be opened now.
        for fd in table::known(0, c_int::MAX).filter(|&fd| table::usage(fd) == Use::Unbound) {
            files::route(fd);
        }
        engine::before_becoming(Runtime::get(), user);
    });
    let result = change();
    call::with_table(|| {
        engine::after_changing_user(Runtime::get());
        crate::fd::files::reset_lanes();
    });
    result
}
