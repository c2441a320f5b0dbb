//! Calls by which a thread gives up privileges, or moves to other namespaces. Linux applies them to
//! the caller alone, so the background thread must be made to follow.

use std::ffi::{c_int, c_long, c_void};

use keelgram_sys::sandbox::Verdict;
use keelgram_sys::{Errno, background, raw};
use libc::{CLONE_NEWNET, CLONE_NEWPID};

use super::process::becoming;
use crate::process::lifecycle;
use crate::real::hooks;
use crate::{abi, call, go, real, sandbox};

hooks! {
    fn prctl(option: c_int, a: usize, b: usize, c: usize, d: usize) -> c_int {
        // SAFETY: the program's own arguments.
        let in_kernel = |[_, a, b, c, d, _]: [usize; 6]| unsafe { real::prctl(option, a, b, c, d) }.into();
        // SAFETY: the program's own arguments.
        unsafe { control_process([option as usize, a, b, c, d, 0], in_kernel) as c_int }
    }

    fn capset(header: *mut c_void, sets: *const c_void) -> c_int {
        // SAFETY: the program's own arguments.
        let result = unsafe { real::capset(header, sets) };
        // SAFETY: the program's own arguments.
        unsafe { follow(libc::SYS_capset, [header as usize, sets as usize, 0, 0, 0, 0], result.into()) as c_int }
    }

    fn unshare(flags: c_int) -> c_int {
        leave_namespaces(flags, |flags| real::unshare(flags).into()) as c_int
    }

    fn setns(fd: c_int, kinds: c_int) -> c_int {
        enter_namespaces(|| real::setns(fd, kinds).into()) as c_int
    }
}

/// The same calls and their like, as `syscall` knows them.
pub const NUMBERS: [c_long; 13] = {
    use libc::*;
    [
        SYS_prctl,
        SYS_seccomp,
        SYS_unshare,
        SYS_setns,
        SYS_setuid,
        SYS_setreuid,
        SYS_setresuid,
        SYS_setgid,
        SYS_setregid,
        SYS_setresgid,
        SYS_setgroups,
        SYS_capset,
        SYS_landlock_restrict_self,
    ]
};

/// Makes one of `NUMBERS`.
///
/// # Safety
/// As for the system call.
#[allow(non_upper_case_globals, reason = "libc's names for the numbers")]
pub unsafe fn by_number(
    number: c_long,
    arguments: [usize; 6],
    in_kernel: impl Fn([usize; 6]) -> c_long,
) -> c_long {
    use libc::*;
    let [a, b, c, ..] = arguments;
    // SAFETY: the caller's contract.
    unsafe {
        let followed = || follow(number, arguments, in_kernel(arguments));
        match number {
            SYS_prctl => control_process(arguments, in_kernel),
            SYS_seccomp if a as u32 == SECCOMP_SET_MODE_FILTER => {
                let install = |program, flags| in_kernel([a, flags, program as usize, 0, 0, 0]);
                sandbox::install_filter(c as _, b, install)
            }
            SYS_seccomp if a as u32 == SECCOMP_SET_MODE_STRICT && b as u32 == 0 && c == 0 => {
                sandbox::prepare_for(&Verdict::STRICT);
                in_kernel(arguments)
            }
            SYS_unshare => leave_namespaces(a as c_int, |flags| in_kernel([flags as usize; 6])),
            SYS_setns => enter_namespaces(|| in_kernel(arguments)),
            SYS_setuid => becoming(a as uid_t, || followed() as c_int).into(),
            SYS_setreuid | SYS_setresuid => becoming(b as uid_t, || followed() as c_int).into(),
            SYS_setgid
            | SYS_setregid
            | SYS_setresgid
            | SYS_setgroups
            | SYS_capset
            | SYS_landlock_restrict_self => followed(),
            _ => in_kernel(arguments),
        }
    }
}

unsafe fn control_process(
    arguments: [usize; 6],
    in_kernel: impl Fn([usize; 6]) -> c_long,
) -> c_long {
    use libc::*;
    let [option, mode, program, ..] = arguments;
    // SAFETY: the caller's contract.
    unsafe {
        match option as c_int {
            PR_SET_SECCOMP if mode == SECCOMP_MODE_FILTER as usize => {
                let install = |program, _| in_kernel([option, mode, program as usize, 0, 0, 0]);
                sandbox::install_filter(program as _, 0, install)
            }
            PR_SET_SECCOMP if mode == SECCOMP_MODE_STRICT as usize => {
                sandbox::prepare_for(&Verdict::STRICT);
                in_kernel(arguments)
            }
            PR_CAP_AMBIENT if mode == PR_CAP_AMBIENT_IS_SET as usize => in_kernel(arguments),
            PR_CAP_AMBIENT | PR_CAPBSET_DROP | PR_SET_KEEPCAPS | PR_SET_NO_NEW_PRIVS
            | PR_SET_SECUREBITS => follow(SYS_prctl, arguments, in_kernel(arguments)),
            _ => in_kernel(arguments),
        }
    }
}

/// Has the background thread repeat a call that has given `result`, and passes that on.
unsafe fn follow(number: c_long, mut arguments: [usize; 6], result: c_long) -> c_long {
    if result != 0 || !background::is_running() {
        return result;
    }
    call::with_table(|| {
        // SAFETY: the kernel has just read the same memory.
        let mut copy = unsafe { copy_memory(number, arguments) }.ok()?;
        // A goroutine speaks for its process on whichever thread it happens to run.
        (go::is_diverted() || background::follows_caller()).then(|| {
            background::run_and_wait(move || {
                let at = copy.as_mut_ptr() as usize;
                match number {
                    libc::SYS_capset => [arguments[0], arguments[1]] = [at, at + 8],
                    libc::SYS_setgroups => arguments[1] = at,
                    _ => {}
                }
                // SAFETY: the only pointers are into `copy`.
                let _ = unsafe { raw::syscall(number, arguments) };
            });
        })
    });
    result
}

/// The words that a call's arguments point to.
unsafe fn copy_memory(number: c_long, [a, b, ..]: [usize; 6]) -> Result<Vec<u32>, Errno> {
    const FIRST_CAPABILITY_VERSION: u32 = 0x1998_0330;
    // SAFETY: the caller's contract.
    unsafe {
        Ok(match number {
            libc::SYS_capset => {
                let version = abi::read(a as *const u32)?;
                let words = if version == FIRST_CAPABILITY_VERSION { 3 } else { 6 };
                // The header's 0 means the thread that makes the call.
                [&[version, 0], abi::slice(b as *const u32, words)?].concat()
            }
            libc::SYS_setgroups => abi::slice(b as *const u32, a as u32 as usize)?.to_vec(),
            _ => Vec::new(),
        })
    }
}

/// Makes a call as if the program had only its own threads, keeping the `errno` that it sets.
pub fn without_background_thread(make: impl Fn() -> c_long) -> c_long {
    let with_errno = || match make() {
        -1 => Err(call::last_error()),
        result => Ok(result),
    };
    match call::with_table(|| background::pause(with_errno)) {
        Some(result) => result.unwrap_or_else(call::fail),
        None => make(),
    }
}

/// A thread that ends by the bare system call leaves glibc's count of threads as it was.
pub fn before_thread_exit() {
    if is_alone_with_background_thread() {
        lifecycle::before_exit();
        call::with_table(background::end);
    }
}

pub fn is_alone_with_background_thread() -> bool {
    background::is_running() && call::with_table(background::is_alone_with_caller) == Some(true)
}

/// The background thread stays in the network namespace of its sockets if it can.
fn leave_namespaces(flags: c_int, in_kernel: impl Fn(c_int) -> c_long) -> c_long {
    if flags & !(CLONE_NEWNET | CLONE_NEWPID) == 0 || !is_alone_with_background_thread() {
        return in_kernel(flags);
    }
    // No thread can start after `CLONE_NEWPID`, so that comes last.
    match without_background_thread(|| in_kernel(flags & !CLONE_NEWPID)) {
        0 if flags & CLONE_NEWPID != 0 => in_kernel(CLONE_NEWPID),
        result => result,
    }
}

/// Some kinds of namespace admit only a process with one thread.
fn enter_namespaces(in_kernel: impl Fn() -> c_long) -> c_long {
    let result = in_kernel();
    let is_refused = result < 0 && matches!(call::last_error(), Errno::INVAL | Errno::USERS);
    if is_refused && is_alone_with_background_thread() {
        return without_background_thread(in_kernel);
    }
    result
}
