//! Address space set aside for the heap. Sessions allocate as they queue, and a failed allocation
//! would abort the program.

use std::ops::Range;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::mm::{self, MapFlags, ProtFlags};

use super::memory::{self, budget};
use super::{Errno, Result};

const BYTES: usize = 16 << 20;
const LEAST_BYTES: usize = 2 << 20;
/// The heap grows in steps of this size, and needs some room for itself.
const STEP_BYTES: usize = 64 << 10;

static START: AtomicUsize = AtomicUsize::new(0);
static LEFT: AtomicUsize = AtomicUsize::new(0);

/// Takes no memory. Call it from one thread at a time.
pub fn set_aside() -> Result<()> {
    if START.load(Relaxed) != 0 {
        return Ok(());
    }
    // Under a tight limit the reserve would itself be what the program lacks.
    let bytes = (budget::spare_beside(0) / 2).min(BYTES) / STEP_BYTES * STEP_BYTES;
    if bytes < LEAST_BYTES {
        return Err(Errno::NOMEM);
    }
    // SAFETY: a new mapping at an address of the kernel's choice.
    let map = |bytes| unsafe {
        mm::mmap_anonymous(null_mut(), bytes, ProtFlags::empty(), MapFlags::PRIVATE)
    };
    START.store(memory::map_unlocked(bytes, map)?.addr(), Relaxed);
    LEFT.store(bytes, Release);
    budget::note_mapped(bytes);
    Ok(())
}

/// What is still set aside.
pub(super) fn addresses() -> Range<usize> {
    let left = LEFT.load(Acquire);
    START.load(Relaxed)..START.load(Relaxed) + left
}

/// Gives back enough for an allocation of `bytes`, and says whether there was that much.
#[cold]
pub fn give_back(bytes: usize) -> bool {
    let bytes = bytes.next_multiple_of(STEP_BYTES) + STEP_BYTES;
    LEFT.fetch_update(Acquire, Acquire, |left| left.checked_sub(bytes)).is_ok_and(|left| {
        let at = without_provenance_mut(START.load(Relaxed) + left - bytes);
        // SAFETY: nothing refers to the reserve, and each part of it is taken once.
        unsafe { mm::munmap(at, bytes) }.is_ok()
    })
}
