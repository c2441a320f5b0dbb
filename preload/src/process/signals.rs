//! The program's signal handlers, wrapped so that none runs inside a section.
//!
//! Wrapping starts with the first socket that could be routed. The program still sees its own
//! handlers and flags.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use keelgram_sys::raw;
use keelgram_sys::section::{self, Interruption};
use libc::{
    SA_RESETHAND, SA_RESTART, SA_SIGINFO, SIG_DFL, SIG_IGN, sigaction, sighandler_t, siginfo_t,
};

use crate::real;

const SIGNALS: usize = 65;
/// Flags that the wrapper cannot leave to the kernel, kept above the handler's address.
const HAS_SIGINFO: usize = 1 << 63;
const RESETS: usize = 1 << 62;

static IS_WRAPPING: AtomicBool = AtomicBool::new(false);
static HANDLERS: [AtomicUsize; SIGNALS] = [const { AtomicUsize::new(0) }; SIGNALS];

fn wrapper_address() -> sighandler_t {
    wrapper as unsafe extern "C-unwind" fn(_, _, _) as sighandler_t
}

/// A fault cannot be put off.
fn slot(signal: c_int) -> Option<&'static AtomicUsize> {
    use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
    let is_fault =
        matches!(signal, SIGSEGV | SIGBUS | SIGFPE | SIGILL | SIGTRAP | SIGSYS | SIGABRT);
    HANDLERS.get(signal as usize).filter(|_| !is_fault && IS_WRAPPING.load(SeqCst))
}

pub fn wrap_handlers() {
    if !IS_WRAPPING.load(Relaxed) && !IS_WRAPPING.swap(true, SeqCst) {
        (1..SIGNALS as c_int).for_each(wrap_current);
    }
}

/// Gives the kernel the program's own handlers again.
pub fn unwrap_handlers() {
    IS_WRAPPING.store(false, SeqCst);
    for (signal, kept) in (0..).zip(&HANDLERS).skip(1) {
        let mut action = current(signal);
        if action.sa_sigaction == wrapper_address() {
            unwrap(&mut action, kept.load(SeqCst));
            // SAFETY: the action is the one that the program asked for.
            unsafe { real::sigaction(signal, &raw const action, std::ptr::null_mut()) };
        }
    }
}

fn current(signal: c_int) -> sigaction {
    // SAFETY: zeros are a valid action, and the call only fills it in.
    unsafe {
        let mut action = std::mem::zeroed();
        real::sigaction(signal, std::ptr::null(), &raw mut action);
        action
    }
}

fn wrap_current(signal: c_int) {
    let action = current(signal);
    if slot(signal).is_some() && is_programs(&action) {
        // SAFETY: the action is the kernel's own.
        unsafe { set_action(signal, &raw const action, std::ptr::null_mut()) };
    }
}

fn is_programs(action: &sigaction) -> bool {
    ![SIG_DFL, SIG_IGN, wrapper_address()].contains(&action.sa_sigaction)
}

/// # Safety
/// As for `sigaction`.
pub unsafe fn set_action(signal: c_int, new: *const sigaction, old: *mut sigaction) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        let Some(slot) = slot(signal) else { return real::sigaction(signal, new, old) };
        let mut previous = slot.load(SeqCst);
        let mut new = new.as_ref().copied();
        if let Some(action) = new.as_mut().filter(|action| is_programs(action)) {
            let keep = |flag, mark| if action.sa_flags & flag != 0 { mark } else { 0 };
            let kept =
                action.sa_sigaction | keep(SA_SIGINFO, HAS_SIGINFO) | keep(SA_RESETHAND, RESETS);
            previous = slot.swap(kept, SeqCst);
            action.sa_sigaction = wrapper_address();
            action.sa_flags = action.sa_flags & !SA_RESETHAND | SA_SIGINFO;
        }
        let result = real::sigaction(signal, new.as_ref().map_or(std::ptr::null(), |new| new), old);
        if let Some(old) =
            old.as_mut().filter(|old| result == 0 && old.sa_sigaction == wrapper_address())
        {
            unwrap(old, previous);
        }
        result
    }
}

fn unwrap(action: &mut sigaction, kept: usize) {
    let flag = |mark, flag| if kept & mark != 0 { flag } else { 0 };
    action.sa_sigaction = address(kept);
    action.sa_flags =
        action.sa_flags & !SA_SIGINFO | flag(HAS_SIGINFO, SA_SIGINFO) | flag(RESETS, SA_RESETHAND);
}

fn address(kept: usize) -> sighandler_t {
    kept & !(HAS_SIGINFO | RESETS)
}

/// For `signal` and its like, which reach `sigaction` inside libc.
pub fn set_handler(signal: c_int, install: impl FnOnce() -> sighandler_t) -> sighandler_t {
    let Some(slot) = slot(signal) else { return install() };
    let previous = slot.load(SeqCst);
    let old = install();
    if old != libc::SIG_ERR {
        wrap_current(signal);
    }
    if old == wrapper_address() { address(previous) } else { old }
}

unsafe extern "C-unwind" fn wrapper(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    let kept = HANDLERS[signal as usize].load(SeqCst);
    // SAFETY: the kernel passes a valid `info` and `context`, and the address is the program's handler.
    // One that takes a single argument ignores the others.
    unsafe {
        if section::is_inside() && put_off(signal, info, &mut *context.cast()) {
            return;
        }
        if kept & RESETS != 0 {
            let mut action = current(signal);
            unwrap(&mut action, kept);
            action.sa_sigaction = SIG_DFL;
            real::sigaction(signal, &raw const action, std::ptr::null_mut());
        }
        type Handler = unsafe extern "C-unwind" fn(c_int, *mut siginfo_t, *mut c_void);
        std::mem::transmute::<usize, Handler>(address(kept))(signal, info, context);
    }
}

/// Queues the signal again for this thread, and leaves it blocked until the section ends.
fn put_off(signal: c_int, info: *mut siginfo_t, context: &mut libc::ucontext_t) -> bool {
    if section::owe_if_held(signal) {
        return true;
    }
    let bit = 1 << (signal - 1);
    // The handler may have `SA_NODEFER`.
    raw::mask_signals(libc::SIG_BLOCK, bit);
    let process = rustix::process::getpid().as_raw_pid() as usize;
    let thread = rustix::thread::gettid().as_raw_pid() as usize;
    let arguments = [process, thread, signal as usize, info as usize, 0, 0];
    // SAFETY: `info` is the kernel's own, and a signal set starts with the kernel's eight bytes.
    let mask_on_return = unsafe {
        if raw::syscall(libc::SYS_rt_tgsigqueueinfo, arguments).is_err() {
            return false;
        }
        &mut *(&raw mut context.uc_sigmask).cast::<u64>()
    };
    let restarts = current(signal).sa_flags & SA_RESTART != 0;
    let effect = if restarts { Interruption::Restart } else { Interruption::Fail };
    section::hold_signal(signal, *mask_on_return & bit != 0, effect);
    *mask_on_return |= bit;
    true
}
