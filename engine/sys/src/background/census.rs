//! glibc's count of threads. The thread that brings it to zero calls `exit`, so the background thread
//! is left out of it, and the process ends with the program's last thread.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

#[derive(Clone, Copy)]
pub struct Census(&'static AtomicU32);

impl Census {
    /// glibc exports the count for debuggers. The first call takes the loader's lock.
    pub fn find() -> Option<Self> {
        static FOUND: OnceLock<Option<Census>> = OnceLock::new();
        // SAFETY: the symbol is an `unsigned int` that glibc changes only atomically.
        *FOUND.get_or_init(|| unsafe {
            let count = libc::dlsym(libc::RTLD_DEFAULT, c"__nptl_nthreads".as_ptr());
            count.cast::<AtomicU32>().as_ref().map(Self)
        })
    }

    pub fn leave_out_one(self) {
        self.0.fetch_sub(1, SeqCst);
    }

    /// Call before a thread that was left out ends.
    pub fn put_back_one(self) {
        self.0.fetch_add(1, SeqCst);
    }

    pub fn threads(self) -> u32 {
        self.0.load(SeqCst)
    }
}
