//! A process cannot read the filters that it inherited, and a wrong guess may kill it. So a child that
//! the program never sees tries each call, with arguments that make it fail harmlessly.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use rustix::fs::{CWD, Mode, OFlags};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use super::calls::{CALLS, Call};
use super::{Fate, Verdict};
use crate::{Errno, Result, raw};

/// Asks in a way that the loader has just used, if `/proc` is there.
pub fn is_filtered() -> bool {
    let mode = mode_in_proc().ok().flatten().or_else(|| {
        // SAFETY: takes no pointer.
        unsafe { raw::syscall(libc::SYS_prctl, [libc::PR_GET_SECCOMP as usize, 0, 0, 0, 0, 0]) }
            .ok()
    });
    mode != Some(0)
}

fn mode_in_proc() -> Result<Option<usize>> {
    const LABEL: &[u8] = b"\nSeccomp:\t";
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let file = rustix::fs::openat(CWD, c"/proc/thread-self/status", flags, Mode::empty())?;
    let (mut chunk, mut text) = ([0; 2048], Vec::new());
    while let length @ 1.. = rustix::io::read(&file, &mut chunk)? {
        text.extend_from_slice(&chunk[..length]);
    }
    let line = text.windows(LABEL.len() + 1).find(|window| window.starts_with(LABEL));
    // A kernel without seccomp has no such line.
    Ok(Some(line.map_or(0, |line| usize::from(line[LABEL.len()] != b'0'))))
}

pub fn run() -> Verdict {
    let mut verdict = Verdict::STRICT;
    let (bytes, access) = (size_of::<Progress>(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: a new mapping at an address of the kernel's choice.
    if let Ok(shared) = unsafe { mm::mmap_anonymous(null_mut(), bytes, access, MapFlags::SHARED) } {
        // SAFETY: zeros are a valid `Progress`, and the reference ends before the mapping.
        unsafe {
            let _ = judge(&*shared.cast(), &mut verdict);
            let _ = mm::munmap(shared, bytes);
        }
    }
    verdict
}

struct Progress {
    /// The call that the child is at.
    index: AtomicUsize,
    /// It ended there by choice, because the call failed.
    has_failed: AtomicBool,
    /// The first child begins with `wait4`, which the parent dares only once it has seen it run.
    has_tried_waiting: AtomicBool,
    can_wait: AtomicBool,
}

/// Each call that does not run costs one child.
fn judge(progress: &Progress, verdict: &mut Verdict) -> Result<()> {
    let mut first = 0;
    while first < CALLS.len() {
        progress.index.store(first, SeqCst);
        let had_tried_waiting = progress.has_tried_waiting.load(SeqCst);
        try_in_child(progress)?;
        if !had_tried_waiting
            && progress.has_tried_waiting.load(SeqCst)
            && !progress.can_wait.load(SeqCst)
        {
            continue;
        }
        let end = progress.index.load(SeqCst);
        verdict.0[first..end].fill(Fate::Runs);
        let Some(call) = CALLS.get(end) else { break };
        if progress.has_failed.swap(false, SeqCst) {
            verdict.0[end] = Fate::Fails;
        }
        if !call.bears(verdict.0[end]) {
            break;
        }
        first = end + 1;
    }
    Ok(())
}

/// Where `wait4` is refused the child stays a zombie, which the program's own waits pass over.
fn try_in_child(progress: &Progress) -> Result<()> {
    // SAFETY: a fork that sends no `SIGCHLD` and returns to the parent once the child, which makes
    // only system calls, has ended.
    let child =
        unsafe { raw::syscall(libc::SYS_clone, [libc::CLONE_VFORK as usize, 0, 0, 0, 0, 0]) }?;
    if child == 0 {
        try_calls(progress);
        // SAFETY: takes no pointer.
        let _ = unsafe { raw::syscall(libc::SYS_exit_group, [0; 6]) };
        std::process::abort();
    }
    if progress.can_wait.load(SeqCst) {
        let _ = wait_for(child);
    }
    Ok(())
}

fn try_calls(progress: &Progress) {
    // A filter that kills would otherwise leave a core dump.
    let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
    if !progress.has_tried_waiting.swap(true, SeqCst) {
        if wait_for(i32::MAX as usize) != Err(Errno::CHILD) {
            return;
        }
        progress.can_wait.store(true, SeqCst);
    }
    let rest = &CALLS[progress.index.load(SeqCst)..];
    rest.iter().take_while(|call| runs(call)).for_each(|_| _ = progress.index.fetch_add(1, SeqCst));
    progress.has_failed.store(true, SeqCst);
}

fn wait_for(child: usize) -> Result<usize> {
    let arguments = [child, 0, libc::__WCLONE as usize, 0, 0, 0];
    // SAFETY: takes no pointer.
    rustix::io::retry_on_intr(|| unsafe { raw::syscall(libc::SYS_wait4, arguments) })
}

fn runs(call: &Call) -> bool {
    const KERNELS_OWN: [Errno; 7] = [
        Errno::BADF,
        Errno::FAULT,
        Errno::INVAL,
        Errno::NOMEM,
        Errno::SRCH,
        Errno::TOOBIG,
        Errno::PROTONOSUPPORT,
    ];
    // These have no harmless form. A filter that lets a process start lets a thread start and end.
    matches!(call.number, libc::SYS_clone | libc::SYS_exit)
        // SAFETY: no argument is a valid address, and this process is about to end.
        || unsafe { raw::syscall(call.number, call.arguments()) }
            .map_or_else(|error| KERNELS_OWN.contains(&error), |_| true)
}
