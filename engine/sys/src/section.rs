//! The stretch of a thread's time that it spends inside the library.
//!
//! A signal handler may send, fork, exit or jump out. None of that is safe in the middle of library
//! code, so a signal that arrives inside a section is blocked and queued again, and the kernel
//! delivers it when the section ends. Handlers thus run where they would for a real system call:
//! between calls, with nothing held.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{
    AtomicBool, AtomicI64, AtomicU8, AtomicU32, AtomicU64, AtomicUsize, compiler_fence,
};
use std::time::Duration;

use super::raw;

/// A signal stack below this size leaves too little for the library's deepest calls.
const ROOMY_STACK_BYTES: usize = 64 << 10;

static ALWAYS_NEEDS_CARE: AtomicBool = AtomicBool::new(false);
static RECALLS: AtomicU32 = AtomicU32::new(0);
static SITTING_OUT: AtomicU32 = AtomicU32::new(0);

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
    /// The start and size of the thread's signal stack, if it is a small one.
    small_stack: [AtomicUsize; 2],
    /// A wait has ended because of a [`Recall`], and for no other reason.
    was_recalled: AtomicBool,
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
            small_stack: [const { AtomicUsize::new(0) }; 2],
            was_recalled: AtomicBool::new(false),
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

    /// Whether the library's code cannot simply run here. One test covers all the rare reasons.
    #[inline(always)]
    pub fn needs_care(&self) -> bool {
        ALWAYS_NEEDS_CARE.load(Relaxed) || self.is_on_small_stack()
    }

    #[inline(always)]
    pub fn is_on_small_stack(&self) -> bool {
        let local = std::mem::MaybeUninit::<u8>::uninit();
        THREAD.with(|Thread { small_stack: [start, bytes], .. }| {
            local.as_ptr().addr().wrapping_sub(start.load(Relaxed)) < bytes.load(Relaxed)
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
    thread.was_recalled.store(false, Relaxed);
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

/// Call when the thread has set its signal stack.
pub fn note_signal_stack(stack: &libc::stack_t) {
    let is_small = stack.ss_flags & libc::SS_DISABLE == 0 && stack.ss_size < ROOMY_STACK_BYTES;
    THREAD.with(|Thread { small_stack: [start, bytes], .. }| {
        start.store(stack.ss_sp.addr(), Relaxed);
        bytes.store(if is_small { stack.ss_size } else { 0 }, Relaxed);
    });
}

/// Makes [`Section::needs_care`] true in every thread, for good.
pub fn take_care_always() {
    ALWAYS_NEEDS_CARE.store(true, Relaxed);
}

/// While it lives, every wait in the process ends as if a signal had come.
pub struct Recall(());

impl Recall {
    const PAUSE: Duration = Duration::from_micros(100);

    pub fn begin() -> Self {
        RECALLS.fetch_add(1, SeqCst);
        Self(())
    }

    /// If a recall has ended this thread's call, waits for it to be over and returns true.
    #[cold]
    pub fn sit_out() -> bool {
        let was_recalled = THREAD.with(|thread| thread.was_recalled.swap(false, Relaxed));
        if was_recalled {
            SITTING_OUT.fetch_add(1, SeqCst);
            while RECALLS.load(SeqCst) != 0 {
                super::sleep::briefly(Self::PAUSE);
            }
            SITTING_OUT.fetch_sub(1, SeqCst);
        }
        was_recalled
    }

    pub fn forget_in_child() {
        RECALLS.store(0, SeqCst);
        SITTING_OUT.store(0, SeqCst);
    }
}

impl Drop for Recall {
    /// What comes next may be a filter that forbids the others' pauses.
    fn drop(&mut self) {
        RECALLS.fetch_sub(1, SeqCst);
        for _ in (0..10_000).take_while(|_| SITTING_OUT.load(SeqCst) != 0) {
            super::sleep::briefly(Self::PAUSE);
        }
    }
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
        0 if RECALLS.load(Relaxed) == 0 => None,
        0 => {
            THREAD.with(|thread| thread.was_recalled.store(true, Relaxed));
            Some(Interruption::Restart)
        }
        1 => Some(Interruption::Restart),
        _ => Some(Interruption::Fail),
    }
}

/// Runs `work`, and then puts `errno` back as it was.
#[inline(always)]
pub fn keeping_errno<R>(work: impl FnOnce() -> R) -> R {
    // SAFETY: this thread's own variable.
    let (errno, saved) = unsafe { (libc::__errno_location(), *libc::__errno_location()) };
    let result = work();
    // SAFETY: as above.
    unsafe { *errno = saved };
    result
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
