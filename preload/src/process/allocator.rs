//! The library's own heap. The program's may be half-way through a call that a signal handler has
//! interrupted, or may itself be calling a hook.

use std::alloc::{GlobalAlloc, Layout};

use dlmalloc::Dlmalloc;
use keelgram_sys::lock::{Freeze, Lock};
use keelgram_sys::reserve;

struct Heap {
    memory: Dlmalloc,
    allocations: u64,
}

struct Allocator(Lock<Heap>);

#[global_allocator]
static ALLOCATOR: Allocator =
    Allocator(Lock::new(Heap { memory: Dlmalloc::new(), allocations: 0 }));

impl Allocator {
    #[inline]
    fn obtain(&self, bytes: usize, attempt: impl Fn(&mut Dlmalloc) -> *mut u8) -> *mut u8 {
        let mut heap = self.0.lock();
        heap.allocations += 1;
        loop {
            let at = attempt(&mut heap.memory);
            if !at.is_null() || !reserve::give_back(bytes) {
                return at;
            }
        }
    }
}

// SAFETY: every call is dlmalloc's own, under a lock.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract is dlmalloc's.
        self.obtain(layout.size(), |memory| unsafe { memory.malloc(layout.size(), layout.align()) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        self.obtain(layout.size(), |memory| unsafe { memory.calloc(layout.size(), layout.align()) })
    }

    unsafe fn realloc(&self, at: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above.
        self.obtain(size, |memory| unsafe {
            memory.realloc(at, layout.size(), layout.align(), size)
        })
    }

    unsafe fn dealloc(&self, at: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { self.0.lock().memory.free(at, layout.size(), layout.align()) }
    }
}

pub fn allocations() -> u64 {
    ALLOCATOR.0.lock().allocations
}

pub fn fork_lock() -> &'static impl Freeze {
    &ALLOCATOR.0
}
