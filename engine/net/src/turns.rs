//! The lock under which any thread may run a shard's driver. No slow call is made under it.

use std::sync::MutexGuard;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use keelgram_sys::lock::Lock;
use keelgram_sys::section::uncancellable;
use keelgram_sys::{background, fork_lock, sleep, slow};

use crate::Sockets;
use crate::driver::Driver;
use crate::inquiries::Inquiries;

type Guard<'a, S> = MutexGuard<'a, Option<Box<Driver<S>>>>;

pub struct Turns<S: Sockets> {
    driver: Lock<Option<Box<Driver<S>>>>,
    /// Threads that wait for the lock, which one that spins would take again before they woke.
    queued: AtomicU32,
    is_active: AtomicBool,
}

impl<S: Sockets> Turns<S> {
    pub fn new() -> Self {
        Self { driver: Lock::new(None), queued: 0.into(), is_active: false.into() }
    }

    pub fn install(&self, driver: Box<Driver<S>>) {
        *self.driver.lock() = Some(driver);
    }

    /// Whether the last turn left any session, or any datagram that waits for one.
    #[inline(always)]
    pub fn is_active(&self) -> bool {
        self.is_active.load(Relaxed)
    }

    pub fn deactivate(&self) {
        self.is_active.store(false, Relaxed);
    }

    /// Whether any thread waits for its turn.
    #[inline(always)]
    pub fn has_queue(&self) -> bool {
        self.queued.load(Relaxed) != 0
    }

    /// Whether another thread has the driver just now.
    pub fn is_busy(&self) -> bool {
        self.driver.try_lock().is_none()
    }

    /// `None` if the driver has not started, or if waiting for it could deadlock a fork.
    pub fn with_driver<R>(&self, work: impl FnOnce(&mut Driver<S>) -> R) -> Option<R> {
        self.run(self.lock()?, Instant::now(), work)
    }

    #[inline(always)]
    fn lock(&self) -> Option<Guard<'_, S>> {
        self.driver.try_lock().or_else(|| self.queue_for_lock())
    }

    /// The holder may be in foreign code, so a thread that a fork could be waiting for gives up.
    #[cold]
    fn queue_for_lock(&self) -> Option<Guard<'_, S>> {
        self.queued.fetch_add(1, Relaxed);
        let guard = match fork_lock::is_held() {
            true => fork_lock::lock_unless_forking(&self.driver),
            false => Some(self.driver.lock()),
        };
        self.queued.fetch_sub(1, Relaxed);
        guard
    }

    #[inline(always)]
    pub fn run_if_free(&self, now: Instant, work: impl FnOnce(&mut Driver<S>)) {
        if let Some(guard) = self.driver.try_lock() {
            self.run(guard, now, work);
        }
    }

    /// Runs `work`, and then answers what it has left the endpoint asking.
    fn run<R>(
        &self,
        mut guard: Guard<'_, S>,
        now: Instant,
        work: impl FnOnce(&mut Driver<S>) -> R,
    ) -> Option<R> {
        let driver = guard.as_mut()?;
        let _hold = slow::forbid();
        driver.set_time(now);
        let result = uncancellable(|| {
            let result = work(driver);
            if driver.awaits_threads() && !self.has_queue() {
                keelgram_sys::unlikely();
                driver.flush();
            }
            result
        });
        self.is_active
            .store(driver.endpoint.has_sessions() || !driver.endpoint.is_drained(), Relaxed);
        if driver.endpoint.has_inquiries() {
            Inquiries::answer_after_turn(driver);
        }
        drop(guard);
        Some(result)
    }

    /// Drives the engine from this thread until `is_done` or for `limit`.
    pub fn wait_until(&self, limit: Duration, is_done: impl Fn(&mut Driver<S>) -> bool) {
        const MIN_NAP: Duration = Duration::from_micros(50);
        // Hundreds of processes may be waiting for one busy peer, and must leave it the processors.
        let max_nap = Duration::from_millis(if background::is_running() { 50 } else { 2 });
        let started = Instant::now();
        let step = |driver: &mut Driver<S>| {
            is_done(driver) || {
                driver.poll_and_flush();
                is_done(driver)
            }
        };
        while self.with_driver(step) == Some(false) && started.elapsed() < limit {
            sleep::briefly((started.elapsed() / 8).clamp(MIN_NAP, max_nap));
        }
    }
}
