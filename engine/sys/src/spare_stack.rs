//! A roomy stack for a moment, since the program's may be a coroutine's or a signal handler's.

use std::arch::naked_asm;
use std::ptr::null_mut;

use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use super::raw;
use super::section::uncancellable;

const BYTES: usize = 256 << 10;
const GUARD_BYTES: usize = 4096;
const NO_SIGNAL_STACK: libc::stack_t =
    libc::stack_t { ss_sp: null_mut(), ss_flags: libc::SS_DISABLE, ss_size: 0 };

/// Runs `work` on a new stack or, without memory for one, on the caller's. Call inside a section.
pub fn run<R>(work: impl FnOnce() -> R) -> R {
    let (mut work, mut result) = (Some(work), None);
    uncancellable(|| run_once(&mut || result = work.take().map(|work| work())));
    result.expect("the work has run")
}

fn run_once(work: &mut dyn FnMut()) {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: a new mapping at an address of the kernel's choice.
    let Ok(bottom) = (unsafe { mm::mmap_anonymous(null_mut(), BYTES, access, MapFlags::PRIVATE) })
    else {
        return work();
    };
    // Once a handler has left its signal stack, the kernel would put the next one on top of it.
    let mut mask = raw::mask_signals(libc::SIG_BLOCK, u64::MAX);
    let mut without_signal_stack = || {
        let signal_stack = swap_signal_stack(Some(&NO_SIGNAL_STACK));
        raw::mask_signals(libc::SIG_SETMASK, mask);
        work();
        mask = raw::mask_signals(libc::SIG_BLOCK, u64::MAX);
        swap_signal_stack(Some(&signal_stack));
    };
    // SAFETY: the mapping is ours, and nothing refers to it once `call_on` has returned.
    unsafe {
        let _ = mm::mprotect(bottom, GUARD_BYTES, MprotectFlags::empty());
        call_on(&mut (&mut without_signal_stack as _), bottom.addr() + BYTES);
        let _ = mm::munmap(bottom, BYTES);
    }
    raw::mask_signals(libc::SIG_SETMASK, mask);
}

fn swap_signal_stack(new: Option<&libc::stack_t>) -> libc::stack_t {
    let mut old = NO_SIGNAL_STACK;
    let new = new.map_or(0, |new| std::ptr::from_ref(new) as usize);
    // SAFETY: both are `stack_t`s, and a new stack is none or the program's own.
    let _ =
        unsafe { raw::syscall(libc::SYS_sigaltstack, [new, &raw mut old as usize, 0, 0, 0, 0]) };
    old
}

/// # Safety
/// `top` must be the aligned end of memory that nothing else uses.
#[unsafe(naked)]
unsafe extern "C" fn call_on(work: &mut &mut dyn FnMut(), top: usize) {
    extern "C" fn call(work: &mut &mut dyn FnMut()) {
        work();
    }
    naked_asm!(
        ".cfi_startproc",
        "push rbp",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset rbp, -16",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        "mov rsp, rsi",
        "call {call}",
        "leave",
        ".cfi_def_cfa rsp, 8",
        "ret",
        ".cfi_endproc",
        call = sym call,
    )
}
