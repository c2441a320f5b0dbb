//! Keeps the background thread from starving behind a real-time thread of the program's.

use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::{raw, sandbox};

#[derive(Default)]
pub struct Placement {
    has_moved: bool,
}

impl Placement {
    /// Acts if `thread` can run only where the caller, at a real-time priority, may never give way.
    pub fn avoid_caller(&mut self, thread: Pid) -> Option<()> {
        let priority = sandbox::allows_optional_calls().then(|| real_time_priority(None))??;
        let taken = sched_getaffinity(None).ok()?;
        let is_stuck = without(sched_getaffinity(Some(thread)).ok()?, &taken).count() == 0
            && real_time_priority(Some(thread)).is_none_or(|own| own <= priority);
        if !is_stuck {
            return None;
        }
        let move_to = |cpus| sched_setaffinity(Some(thread), &without(cpus, &taken)).is_ok();
        let mut all = CpuSet::new();
        (0..CpuSet::MAX_CPU).for_each(|cpu| all.set(cpu));
        // The first process keeps off isolated processors.
        let ordinary = sched_getaffinity(Some(Pid::INIT)).unwrap_or(all);
        if !std::mem::replace(&mut self.has_moved, true) && (move_to(ordinary) || move_to(all)) {
            set_policy(thread, libc::SCHED_OTHER, 0);
        } else {
            set_policy(thread, libc::SCHED_FIFO, priority + 1);
        }
        Some(())
    }
}

fn without(mut cpus: CpuSet, others: &CpuSet) -> CpuSet {
    (0..CpuSet::MAX_CPU).filter(|&cpu| others.is_set(cpu)).for_each(|cpu| cpus.unset(cpu));
    cpus
}

fn real_time_priority(thread: Option<Pid>) -> Option<i32> {
    let mut priority = 0;
    let arguments = [Pid::as_raw(thread) as usize, &raw mut priority as usize, 0, 0, 0, 0];
    // SAFETY: a `sched_param` is one `int`.
    unsafe { raw::syscall(libc::SYS_sched_getparam, arguments) }.ok()?;
    (priority > 0).then_some(priority)
}

fn set_policy(thread: Pid, policy: i32, priority: i32) {
    let arguments =
        [thread.as_raw_pid() as usize, policy as usize, &raw const priority as usize, 0, 0, 0];
    // SAFETY: a `sched_param` is one `int`.
    let _ = unsafe { raw::syscall(libc::SYS_sched_setscheduler, arguments) };
}
