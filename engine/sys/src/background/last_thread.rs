//! Ends the process when the program's last thread has gone in a way that `Census` does not cover:
//! a seccomp filter killed it, or glibc is older than 2.34. Linux gives no notice of either, so the
//! background thread looks from time to time, but only once one of them has become possible.

use std::ffi::c_void;
use std::ptr::dangling;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rustix::process::{Signal, getpid, kill_process};

use super::pthread::Pthread;
use crate::{Errno, process, raw};

const CHECK_INTERVAL: Duration = Duration::from_millis(250);

static FILTER_KILLS_THREADS: AtomicBool = AtomicBool::new(false);
static STARTER_HAS_ENDED: AtomicBool = AtomicBool::new(false);

/// Call before installing a seccomp filter that may kill a single thread.
pub fn expect_killed_threads() {
    FILTER_KILLS_THREADS.store(true, SeqCst);
    super::wake();
}

/// Call from the thread that starts the background thread, if there is no census. While that one
/// lives, the program has a thread.
pub(super) fn watch_starter() {
    extern "C" fn note_end(_: *mut c_void) {
        STARTER_HAS_ENDED.store(true, SeqCst);
        super::wake();
    }
    static KEY: OnceLock<Option<libc::pthread_key_t>> = OnceLock::new();
    let key = KEY.get_or_init(|| {
        let mut key = 0;
        // SAFETY: writes only the key.
        (unsafe { libc::pthread_key_create(&raw mut key, Some(note_end)) } == 0).then_some(key)
    });
    // SAFETY: the key exists, and nothing reads through the value.
    key.map(|key| unsafe { libc::pthread_setspecific(key, dangling()) });
}

/// The background thread's checks.
#[derive(Default)]
pub(super) struct Checks {
    due: Option<Instant>,
}

impl Checks {
    /// Makes a check if one is due, and returns the time of the next.
    pub fn run(&mut self) -> Option<Instant> {
        let has_ended_normally = STARTER_HAS_ENDED.load(SeqCst);
        let now = (has_ended_normally || FILTER_KILLS_THREADS.load(SeqCst)).then(Instant::now)?;
        if self.due.is_none_or(|due| due <= now) {
            self.due = Some(now + CHECK_INTERVAL);
            match is_only_thread_left() {
                true if has_ended_normally => exit_as_glibc_would(),
                true => die_as_the_filter_would(),
                false => {}
            }
        }
        self.due
    }
}

/// A main thread that has ended is still counted, but has no executable.
fn is_only_thread_left() -> bool {
    rustix::fs::stat(c"/proc/self/exe").err() == Some(Errno::NOENT)
        && process::thread_count() == Some(2)
}

/// On a new thread, because the program's exit handlers may need this one.
fn exit_as_glibc_would() {
    let _ = Pthread::spawn(|| std::process::exit(0));
}

fn die_as_the_filter_would() {
    let (signal, default_action) = (libc::SIGSYS as usize, [0_usize; 4]);
    // SAFETY: zeros are the kernel's `sigaction` for the default, which it only reads.
    let _ = unsafe {
        raw::syscall(libc::SYS_rt_sigaction, [signal, default_action.as_ptr() as usize, 0, 8, 0, 0])
    };
    raw::mask_signals(libc::SIG_UNBLOCK, 1 << (signal - 1));
    let _ = kill_process(getpid(), Signal::SYS);
    // The first process of a namespace is deaf to its own signals.
    // SAFETY: takes no pointer.
    let _ = unsafe { raw::syscall(libc::SYS_exit_group, [128 + signal, 0, 0, 0, 0, 0]) };
}
