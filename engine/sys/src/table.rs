//! A table indexed by descriptor number, readable with no lock and no allocation.

use std::os::fd::RawFd;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicI32, AtomicPtr};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use zerocopy::FromZeros;

use crate::unlikely;

const LEAF_BITS: u32 = 16;
const LEAF_SLOTS: usize = 1 << LEAF_BITS;

/// Every `i32` has a place. Leaves are never freed, and untouched pages cost nothing.
pub struct FdTable<S> {
    /// The first leaf, which nearly every lookup finds with no pointer to follow.
    low: [S; LEAF_SLOTS],
    leaves: [AtomicPtr<S>; 1 << (u32::BITS - LEAF_BITS)],
    end: AtomicI32,
}

impl<S: FromZeros + Sync> FdTable<S> {
    #[expect(clippy::new_without_default, reason = "too large for a stack; only statics hold one")]
    pub const fn new() -> Self {
        // SAFETY: `S` is valid as zeros.
        let low = unsafe { std::mem::zeroed() };
        Self { low, leaves: [const { AtomicPtr::new(null_mut()) }; _], end: AtomicI32::new(0) }
    }

    #[inline(always)]
    pub fn get(&self, fd: RawFd) -> Option<&S> {
        if let Some(slot) = self.low.get(fd as u32 as usize) {
            return Some(slot);
        }
        unlikely();
        let leaf = self.leaves[fd as u32 as usize >> LEAF_BITS].load(Acquire);
        // SAFETY: a leaf is a zeroed array of LEAF_SLOTS that is never unmapped.
        (!leaf.is_null()).then(|| unsafe { &*leaf.add(fd as usize % LEAF_SLOTS) })
    }

    /// `None` for a negative number, or without memory.
    pub fn get_or_create(&self, fd: RawFd) -> Option<&S> {
        let leaf = &self.leaves[usize::try_from(fd).ok()? >> LEAF_BITS];
        if self.get(fd).is_none() {
            let bytes = LEAF_SLOTS * size_of::<S>();
            let access = ProtFlags::READ | ProtFlags::WRITE;
            // SAFETY: a new mapping at an address of the kernel's choice.
            let new =
                unsafe { mmap_anonymous(null_mut(), bytes, access, MapFlags::PRIVATE) }.ok()?;
            if leaf.compare_exchange(null_mut(), new.cast(), AcqRel, Acquire).is_err() {
                // SAFETY: nobody else saw this mapping.
                let _ = unsafe { munmap(new, bytes) };
            }
        }
        self.end.fetch_max(fd.saturating_add(1), Relaxed);
        self.get(fd)
    }

    pub fn is_unused(&self) -> bool {
        self.end.load(Relaxed) == 0
    }

    /// The slots from `first` to `last` that may be in use.
    pub fn range(&self, first: RawFd, last: RawFd) -> impl Iterator<Item = (RawFd, &S)> {
        let last = last.min(self.end.load(Relaxed) - 1);
        (first >> LEAF_BITS..=last >> LEAF_BITS)
            .map(|leaf| leaf << LEAF_BITS)
            .filter(|&start| self.get(start).is_some())
            .flat_map(move |start| start.max(first)..=last.min(start | (LEAF_SLOTS as i32 - 1)))
            .filter_map(|fd| Some((fd, self.get(fd)?)))
    }
}
