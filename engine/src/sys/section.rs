//! The stretch of a thread's time that it spends inside the library.
//!
//! A signal handler may send, fork, exit or jump out. None of that is safe in the middle of library
//! code, so a signal that arrives inside a section is blocked and queued again, and the kernel
//! delivers it when the section ends. Handlers thus run where they would for a real system call:
//! between calls, with nothing held.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU8, AtomicU64, compiler_fence};

use super::raw;

/// What the signals held back so far mean for a blocking call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interruption {
    /// Every handler has `SA_RESTART`.
    Restart = 1,
    Fail = 2,
}

/// Atomics, because a signal handler on the same thread changes them.
pub(super) struct Thread {
    inside: AtomicBool,
    interruption: AtomicU8,
    /// Signals blocked only to hold them back.
    held: AtomicU64,
    /// Held signals that only a wait's temporary mask let in.
    let_in: AtomicU64,
    /// Held signals that came again, and must be raised anew.
    owed: AtomicU64,
    /// The `timespec` that the next sleep will read. A signal zeroes it, closing the gap between
    /// the last check and the system call.
    pub(super) timeout: [AtomicI64; 2],
}

thread_local! {
    pub(super) static THREAD: Thread = const {
        Thread {
            inside: AtomicBool::new(false),
            interruption: AtomicU8::new(0),
            held: AtomicU64::new(0),
            let_in: AtomicU64::new(0),
            owed: AtomicU64::new(0),
            timeout: [AtomicI64::new(0), AtomicI64::new(0)],
        }
    };
}

/// Ends the section when dropped. Handlers run inside that drop and may never return, so it must be
/// the last thing that its frame releases.
pub struct Section(PhantomData<*const ()>);

impl Section {
    /// `None` if the library itself is the caller.
    #[inline(always)]
    pub fn enter() -> Option<Self> {
        THREAD.with(|thread| {
            if thread.inside.load(Relaxed) {
                return None;
            }
            thread.inside.store(true, Relaxed);
            compiler_fence(SeqCst);
            Some(Self(PhantomData))
        })
    }
}

impl Drop for Section {
    #[inline(always)]
    fn drop(&mut self) {
        THREAD.with(|thread| {
            compiler_fence(SeqCst);
            thread.inside.store(false, Relaxed);
            compiler_fence(SeqCst);
            if thread.interruption.load(Relaxed) != 0 {
                release_signals(thread);
            }
        });
    }
}

#[cold]
fn release_signals(thread: &Thread) {
    thread.interruption.store(0, Relaxed);
    let (held, let_in) = (thread.held.swap(0, Relaxed), thread.let_in.swap(0, Relaxed));
    let owed = thread.owed.swap(0, Relaxed);
    for signal in (1..=64).filter(|signal| owed & 1 << (signal - 1) != 0) {
        // SAFETY: takes no pointer.
        unsafe { libc::raise(signal) };
    }
    raw::mask_signals(libc::SIG_UNBLOCK, held | let_in);
    if let_in != 0 {
        raw::mask_signals(libc::SIG_BLOCK, let_in);
    }
}

#[inline(always)]
pub fn is_inside() -> bool {
    THREAD.with(|thread| thread.inside.load(Relaxed))
}

/// Returns whether the signal was being held already, and if so keeps it for the section's end.
/// Valgrind ignores a handler's change to the mask, so queueing it again would never end.
pub fn owe_if_held(signal: c_int) -> bool {
    THREAD.with(|thread| {
        let held = (thread.held.load(Relaxed) | thread.let_in.load(Relaxed)) & 1 << (signal - 1);
        thread.owed.fetch_or(held, Relaxed);
        held != 0
    })
}

/// Notes that a handler has been put off. `was_blocked`: the thread's own mask has the signal.
pub fn hold_signal(signal: c_int, was_blocked: bool, effect: Interruption) {
    THREAD.with(|thread| {
        let set = if was_blocked { &thread.let_in } else { &thread.held };
        set.fetch_or(1 << (signal - 1), Relaxed);
        thread.interruption.fetch_max(effect as u8, Relaxed);
        thread.timeout.iter().for_each(|field| field.store(0, Relaxed));
    });
}

#[inline]
pub fn interruption() -> Option<Interruption> {
    match THREAD.with(|thread| thread.interruption.load(Relaxed)) {
        0 => None,
        1 => Some(Interruption::Restart),
        _ => Some(Interruption::Fail),
    }
}

unsafe extern "C-unwind" {
    fn pthread_setcancelstate(state: c_int, old: &mut c_int) -> c_int;
}

/// Runs `work` safe from `pthread_cancel`, which any libc call in rdma-core could act on.
#[inline]
pub fn uncancellable<R>(work: impl FnOnce() -> R) -> R {
    const DISABLE: c_int = 1;
    let mut old = 0;
    // SAFETY: changes only this thread's cancellation state.
    unsafe { pthread_setcancelstate(DISABLE, &mut old) };
    let result = work();
    // SAFETY: as above.
    unsafe { pthread_setcancelstate(old, &mut 0) };
    result
}
