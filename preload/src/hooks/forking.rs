//! The ways to make a process, but for `fork` and `daemon`, which run the `pthread_atfork` handlers.

use std::ffi::{c_char, c_int, c_void};

use libc::{FILE, pid_t, posix_spawn_file_actions_t, posix_spawnattr_t};

use crate::go::exec;
use crate::go::exec::Search;
use crate::process::inherit::before_spawn;
use crate::process::lifecycle;
use crate::real::{CloneEntry, Strings, hooks};
use crate::{abi, call, real};

hooks! {
    fn _Fork() -> pid_t {
        // SAFETY: `around_fork` keeps the library's locks whole.
        around_fork(|| unsafe { real::_Fork() }.into()) as pid_t
    }

    fn clone(entry: CloneEntry, stack: *mut c_void, flags: c_int, argument: *mut c_void, parent_id: *mut pid_t, storage: *mut c_void, child_id: *mut pid_t) -> c_int {
        let Some(entry) = entry.filter(|_| is_like_fork(flags as u64)) else {
            // SAFETY: the program's own arguments.
            return unsafe { real::clone(entry, stack, flags, argument, parent_id, storage, child_id) };
        };
        let mut start: Start = (entry, argument);
        let start = (&raw mut start).cast();
        // SAFETY: the program's own arguments, and the child has its own copy of `start`.
        around_fork(|| unsafe { real::clone(Some(begin_clone), stack, flags, start, parent_id, storage, child_id) }.into()) as c_int
    }

    fn __clone(entry: CloneEntry, stack: *mut c_void, flags: c_int, argument: *mut c_void, parent_id: *mut pid_t, storage: *mut c_void, child_id: *mut pid_t) -> c_int {
        // SAFETY: the program's own arguments.
        unsafe { clone(entry, stack, flags, argument, parent_id, storage, child_id) }
    }

    fn pidfd_spawn(child: *mut c_int, path: *const c_char, actions: *const posix_spawn_file_actions_t, attributes: *const posix_spawnattr_t, arguments: Strings, environment: Strings) -> c_int {
        // SAFETY: the program's own arguments.
        before_spawn(|fd| unsafe { is_duplicated_by(actions, fd) });
        // SAFETY: the program's own arguments.
        unsafe { real::pidfd_spawn(child, path, actions, attributes, arguments, environment) }
    }

    fn pidfd_spawnp(child: *mut c_int, file: *const c_char, actions: *const posix_spawn_file_actions_t, attributes: *const posix_spawnattr_t, arguments: Strings, environment: Strings) -> c_int {
        // SAFETY: the program's own arguments.
        before_spawn(|fd| unsafe { is_duplicated_by(actions, fd) });
        // SAFETY: the program's own arguments.
        unsafe { real::pidfd_spawnp(child, file, actions, attributes, arguments, environment) }
    }

    fn posix_spawn(child: *mut pid_t, path: *const c_char, actions: *const posix_spawn_file_actions_t, attributes: *const posix_spawnattr_t, arguments: Strings, environment: Strings) -> c_int {
        // SAFETY: the program's own arguments.
        before_spawn(|fd| unsafe { is_duplicated_by(actions, fd) });
        // SAFETY: the program's own arguments.
        unsafe { exec::posix_spawn(Search::No, child, path, actions, attributes, arguments, environment) }
    }

    fn posix_spawnp(child: *mut pid_t, file: *const c_char, actions: *const posix_spawn_file_actions_t, attributes: *const posix_spawnattr_t, arguments: Strings, environment: Strings) -> c_int {
        // SAFETY: the program's own arguments.
        before_spawn(|fd| unsafe { is_duplicated_by(actions, fd) });
        // SAFETY: the program's own arguments.
        unsafe { exec::posix_spawn(Search::InPath, child, file, actions, attributes, arguments, environment) }
    }

    fn system(command: *const c_char) -> c_int {
        before_spawn(|_| false);
        // SAFETY: the program's own arguments.
        unsafe { real::system(command) }
    }

    fn popen(command: *const c_char, mode: *const c_char) -> *mut FILE {
        before_spawn(|_| false);
        // SAFETY: the program's own arguments.
        unsafe { real::popen(command, mode) }
    }
}

/// Whether a child made with these flags has its own copy of the memory, the descriptors and this
/// thread's variables.
pub fn is_like_fork(flags: u64) -> bool {
    flags & (libc::CLONE_VM | libc::CLONE_FILES | libc::CLONE_SETTLS) as u64 == 0
}

type Start = (unsafe extern "C" fn(*mut c_void) -> c_int, *mut c_void);

/// Its child ends inside libc, where no hook sees.
unsafe extern "C" fn begin_clone(start: *mut c_void) -> c_int {
    lifecycle::in_child();
    // SAFETY: `clone` passes its `Start`, of which the child has a copy.
    let status = unsafe {
        let (entry, argument) = *start.cast::<Start>();
        entry(argument)
    };
    lifecycle::before_exit();
    // libc would end this thread alone, and the background one would keep the child alive.
    real::_exit(status);
    status
}

pub fn around_fork(fork: impl FnOnce() -> i64) -> i64 {
    if call::inside(lifecycle::start) != Some(true) {
        return fork();
    }
    lifecycle::before_fork();
    let child = fork();
    if child == 0 {
        lifecycle::in_child()
    } else {
        lifecycle::in_parent()
    }
    child
}

/// Reads glibc's list of file actions, whose layout has been the same since it was introduced.
unsafe fn is_duplicated_by(actions: *const posix_spawn_file_actions_t, fd: c_int) -> bool {
    const DUP2: c_int = 1;
    #[repr(C)]
    struct List {
        allocated: c_int,
        used: c_int,
        actions: *const [c_int; 8],
    }
    // SAFETY: the caller's contract.
    let list = unsafe {
        abi::read(actions.cast::<List>()).and_then(|it| abi::slice(it.actions, it.used as usize))
    };
    list.is_ok_and(|list| list.iter().any(|action| action[0] == DUP2 && action[2] == fd))
}
