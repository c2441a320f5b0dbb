//! The library's own heap. The program's may be half-way through a call that a signal handler has
//! interrupted, or may itself be calling a hook.

use std::alloc::{GlobalAlloc, Layout};

use dlmalloc::Dlmalloc;
use keelgram_engine::sys::lock::{Freeze, Lock};

struct Heap {
    memory: Dlmalloc,
    allocations: u64,
}

struct Allocator(Lock<Heap>);

#[global_allocator]
static ALLOCATOR: Allocator =
    Allocator(Lock::new(Heap { memory: Dlmalloc::new(), allocations: 0 }));

// SAFETY: every call is dlmalloc's own, under a lock.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let mut heap = self.0.lock();
        heap.allocations += 1;
        // SAFETY: the caller's contract is dlmalloc's.
        unsafe { heap.memory.malloc(layout.size(), layout.align()) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        let mut heap = self.0.lock();
        heap.allocations += 1;
        // SAFETY: as above.
        unsafe { heap.memory.calloc(layout.size(), layout.align()) }
    }

    unsafe fn realloc(&self, at: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        let mut heap = self.0.lock();
        heap.allocations += 1;
        // SAFETY: as above.
        unsafe { heap.memory.realloc(at, layout.size(), layout.align(), size) }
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
