//! The thread under the reactor. It holds no state, so it can end and start again.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::process::{Pid, getpid};
use rustix::thread::gettid;

use super::census::Census;
use super::last_thread;
use super::placement::Placement;
use super::pthread::Pthread;
use crate::lock::Lock;
use crate::{process, raw, sleep, spare_stack};

pub struct Thread {
    /// Returns once `must_stop`.
    work: fn(),
    /// It runs, or has been stopped on purpose.
    is_settled: AtomicBool,
    must_stop: AtomicBool,
    running: Lock<Option<Running>>,
}

struct Running {
    handle: Pthread,
    id: Pid,
    starter: u64,
    census: Option<Census>,
    placement: Placement,
}

impl Thread {
    pub fn new(work: fn()) -> Self {
        Self { work, is_settled: false.into(), must_stop: false.into(), running: Lock::default() }
    }

    /// Starts it if need be, which calls the program's `malloc`.
    pub fn ensure(&self) -> io::Result<()> {
        if self.is_settled.load(SeqCst) {
            return Ok(());
        }
        let mut running = self.running.lock();
        if running.is_none() {
            *running = Some(Running::start(self.work)?);
            self.is_settled.store(true, SeqCst);
        }
        Ok(())
    }

    pub fn must_stop(&self) -> bool {
        self.must_stop.load(SeqCst)
    }

    pub fn is_running(&self) -> bool {
        self.running.lock().is_some()
    }

    /// Whether the caller is the only other thread.
    pub fn is_alone_with_caller(&self) -> bool {
        self.running.lock().as_ref().is_some_and(Running::is_alone_with_caller)
    }

    /// Whether the caller speaks for the process, unlike a worker that changes only itself.
    pub fn follows_caller(&self) -> bool {
        self.running.lock().as_ref().is_some_and(|it| {
            it.starter == process::thread() || it.is_alone_with_caller() || gettid() == getpid()
        })
    }

    pub fn avoid_caller(&self) {
        if let Some(running) = self.running.try_lock().as_deref_mut().and_then(Option::as_mut) {
            running.placement.avoid_caller(running.id);
        }
    }

    /// Ends it for good. `wake` must make it look at `must_stop`.
    pub fn end(&self, wake: impl FnOnce()) {
        self.stop(&mut self.running.lock(), wake);
    }

    /// Runs `work` while it does not exist. It then starts again, as a copy of the caller.
    pub fn pause<R>(&self, wake: impl FnOnce(), work: impl FnOnce() -> R) -> R {
        let mut running = self.running.lock();
        let was_running = self.stop(&mut running, wake);
        let result = work();
        if was_running {
            *running = Running::start(self.work).inspect_err(super::warn_of_absence).ok();
            self.is_settled.store(running.is_some(), SeqCst);
        }
        result
    }

    fn stop(&self, running: &mut Option<Running>, wake: impl FnOnce()) -> bool {
        let Some(Running { handle, id, census, .. }) = running.take() else { return false };
        census.inspect(|census| census.put_back_one());
        self.must_stop.store(true, SeqCst);
        wake();
        handle.join();
        self.must_stop.store(false, SeqCst);
        // The kernel counts a thread for a moment after it has woken the joiner. A tracer can
        // stretch that moment without limit.
        for _ in 0..20_000 {
            let is_gone = process::is_gone(id.as_raw_pid() as u32);
            sleep::briefly(Duration::from_micros(50));
            if is_gone {
                break;
            }
        }
        true
    }
}

impl Running {
    fn start(work: fn()) -> io::Result<Self> {
        spare_stack::run(|| Self::spawn(work))
    }

    fn spawn(work: fn()) -> io::Result<Self> {
        // The thread inherits this mask, so it never takes one of the program's signals.
        let mask = raw::mask_signals(libc::SIG_BLOCK, u64::MAX);
        let spawned = Pthread::spawn(work);
        raw::mask_signals(libc::SIG_SETMASK, mask);
        let (handle, census) = (spawned?, Census::find());
        census.map_or_else(last_thread::watch_starter, Census::leave_out_one);
        let (id, mut placement) = (handle.id().unwrap_or_else(gettid), Placement::default());
        placement.avoid_caller(id);
        Ok(Self { handle, id, starter: process::thread(), census, placement })
    }

    fn is_alone_with_caller(&self) -> bool {
        match self.census {
            Some(census) => census.threads() == 1,
            None => process::thread_count() == Some(2),
        }
    }
}
