//! Work that a thread puts off until it has let go of some kind of lock.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;

type Jobs = Vec<Box<dyn FnOnce()>>;

/// Added to the depth while jobs wait, so that one comparison ends a hold.
const HAS_JOBS: u32 = 1 << 31;

/// Only for a `thread_local`.
pub(crate) struct Postponed {
    depth: Cell<u32>,
    /// Never dropped: registering a destructor calls `malloc`.
    jobs: RefCell<ManuallyDrop<Jobs>>,
}

/// Says that this thread holds such a lock. It must outlive that lock's guard.
pub struct Hold(*const Postponed);

impl Postponed {
    pub const fn new() -> Self {
        Self { depth: Cell::new(0), jobs: RefCell::new(ManuallyDrop::new(Vec::new())) }
    }

    #[inline(always)]
    pub fn hold(&self) -> Hold {
        self.depth.set(self.depth.get() + 1);
        Hold(self)
    }

    pub fn is_held(&self) -> bool {
        self.depth.get() != 0
    }

    /// Runs `job` now, or as the last hold ends.
    pub fn when_free(&self, job: impl FnOnce() + 'static) {
        if !self.is_held() {
            return job();
        }
        self.jobs.borrow_mut().push(Box::new(job));
        self.depth.set(self.depth.get() | HAS_JOBS);
    }

    pub fn hurry_newest(&self) {
        let mut jobs = self.jobs.borrow_mut();
        let newest = jobs.len().min(1);
        jobs.rotate_right(newest);
    }

    #[cold]
    fn run_jobs(&self) {
        self.depth.set(0);
        let jobs = std::mem::take(&mut **self.jobs.borrow_mut());
        super::section::uncancellable(|| jobs.into_iter().for_each(|job| job()));
    }
}

impl Drop for Hold {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: this thread's own variable, which has no destructor.
        let postponed = unsafe { &*self.0 };
        postponed.depth.set(postponed.depth.get() - 1);
        if postponed.depth.get() == HAS_JOBS {
            postponed.run_jobs();
        }
    }
}
