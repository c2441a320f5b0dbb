//! Address space set aside for the heap. Sessions allocate as they queue, and a failed allocation
//! would abort the program.

use std::ptr::{null_mut, without_provenance_mut};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::mm::{self, MapFlags, ProtFlags};

use super::{Errno, Result};

const BYTES: usize = 16 << 20;
/// The heap grows in steps of this size, and needs some room for itself.
const STEP_BYTES: usize = 64 << 10;

static START: AtomicUsize = AtomicUsize::new(0);
static LEFT: AtomicUsize = AtomicUsize::new(0);

/// Takes no memory. Call it from one thread at a time.
pub fn set_aside() -> Result<()> {
    if START.load(Relaxed) != 0 {
        return Ok(());
    }
    // SAFETY: a new mapping at an address of the kernel's choice.
    match unsafe { mm::mmap_anonymous(null_mut(), BYTES, ProtFlags::empty(), MapFlags::PRIVATE) } {
        Ok(start) => {
            // SAFETY: this only keeps the new mapping from counting against `mlockall`'s limit.
            let _ = unsafe { mm::munlock(start, BYTES) };
            START.store(start.addr(), Relaxed);
            LEFT.store(BYTES, Release);
            Ok(())
        }
        // It is the limit on locked memory that is short.
        Err(Errno::AGAIN) => Ok(()),
        Err(error) => Err(error),
    }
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
