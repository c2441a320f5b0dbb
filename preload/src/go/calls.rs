//! What becomes of each system call of Go's.

use std::ffi::c_long;

use keelgram_sys::process;
use libc::{
    CLONE_NEWPID, CLONE_SETTLS, CLONE_THREAD, CLONE_VM, SYS_arch_prctl, SYS_clone, SYS_clone3,
    SYS_execve, SYS_exit, SYS_fork, SYS_vfork,
};

use super::switch::Registers;
use super::{exec, own_file, threads};
use crate::{abi, call, hooks};

const ARCH_SET_FS: usize = 0x1002;
const NEW_THREAD: usize = (CLONE_THREAD | CLONE_SETTLS) as usize;

pub enum Outcome {
    /// Go's own instruction makes the call.
    ForKernel,
    /// As the kernel would: an error is its negated number.
    Returned(c_long),
    Fork(Child),
    EndThread,
}

/// Whether the caller is a child between `fork` and `exec`. Go runs no `pthread_atfork` handler, so
/// such a child has only its `exec` handled.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Child {
    No,
    /// It shares its parent's memory, where locks come free, and can hand its sockets on.
    Borrowing,
    /// It must not enter the library. The next program claims its sockets at their doors.
    Apart,
}

/// # Safety
/// The arguments must be valid for the call.
#[inline]
#[allow(non_upper_case_globals, reason = "libc's names for the numbers")]
pub unsafe fn make(registers: &Registers, child: Child) -> Outcome {
    let (number, arguments) = (registers.number(), registers.arguments());
    let [first, second, ..] = arguments;
    // SAFETY: the caller's contract.
    unsafe {
        match number {
            SYS_execve => through_libc(|| execute(arguments, child)),
            _ if child != Child::No => Outcome::ForKernel,
            SYS_arch_prctl if first == ARCH_SET_FS => threads::keep_thread_pointer(second),
            SYS_clone if first & NEW_THREAD == NEW_THREAD => threads::start(registers),
            SYS_exit => Outcome::EndThread,
            SYS_clone => fork(first),
            SYS_clone3 => abi::read(first as *const usize).map_or(Outcome::ForKernel, fork),
            SYS_fork => fork(0),
            SYS_vfork => fork(CLONE_VM as usize),
            _ => own_file::redirect(number, arguments)
                .map(Outcome::Returned)
                .unwrap_or_else(|| through_libc(|| hooks::by_hook(number, arguments))),
        }
    }
}

fn fork(flags: usize) -> Outcome {
    // The hooks know a borrowing child by its process id, which a new namespace could repeat.
    let is_borrowing = flags & (CLONE_VM | CLONE_NEWPID) as usize == CLONE_VM as usize;
    Outcome::Fork(if is_borrowing { Child::Borrowing } else { Child::Apart })
}

unsafe fn execute([path, arguments, environment, ..]: [usize; 6], child: Child) -> Option<c_long> {
    // A child made where no site saw it has no parent that would put the thread's record right.
    if child == Child::No && process::is_borrowing_memory() {
        return None;
    }
    let execve = |path| {
        // SAFETY: the caller's contract.
        unsafe {
            match child {
                Child::Apart => exec::execve(path, arguments as _, environment as _),
                _ => libc::execve(path, arguments as _, environment as _),
            }
        }
    };
    // SAFETY: as above.
    Some(unsafe { own_file::with_real_path(path as _, execve) }.into())
}

/// Turns libc's way of failing into the kernel's. `errno` belongs to the C code that may have called
/// into Go.
#[inline]
fn through_libc(function: impl FnOnce() -> Option<c_long>) -> Outcome {
    // SAFETY: this thread's own variable.
    let (errno, saved) = unsafe { (libc::__errno_location(), *libc::__errno_location()) };
    let outcome = match function() {
        None => Outcome::ForKernel,
        Some(-1) => Outcome::Returned((-call::last_error().raw_os_error()).into()),
        Some(value) => Outcome::Returned(value),
    };
    // SAFETY: as above.
    unsafe { *errno = saved };
    outcome
}
