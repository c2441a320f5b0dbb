//! How much address space and memory the library may take. Under a limit, that is a quarter of what
//! the program has left free.

pub mod address_limit;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

use rustix::process::{Resource, getrlimit};

use super::{PAGE_BYTES, cgroup};
use crate::clock::Tick;
use crate::{procfs, slow};

const SHARE: usize = 4;
/// What glibc's `malloc` maps for each new thread, and so for the background thread.
const ARENA_BYTES: usize = 64 << 20;
/// What may be charged between two looks at a control group that has a limit, and at one that has
/// none.
const STEP_BYTES: usize = 512 << 10;
const UNLIMITED_STEP_BYTES: usize = 8 << 20;
const FIRST_CEILING: usize = 2 * STEP_BYTES;
const REFUSAL_LIFE: Duration = Duration::from_millis(100);

struct Ledger {
    mapped: AtomicUsize,
    has_thread: AtomicBool,
    /// Shared pages that this process may have been the first to touch, and so pays for.
    charged: AtomicUsize,
    /// How far `charged` may rise before the next look.
    allowed: AtomicUsize,
    /// How far it could have risen at the last look, which stands in where none can be had.
    ceiling: AtomicUsize,
    /// The address space that was not the library's at the last look, which stands in likewise.
    programs_space: AtomicUsize,
    looked_at: AtomicU64,
    refused_at: AtomicU64,
}

static LEDGER: Ledger = Ledger {
    mapped: AtomicUsize::new(0),
    has_thread: AtomicBool::new(false),
    charged: AtomicUsize::new(0),
    allowed: AtomicUsize::new(STEP_BYTES),
    ceiling: AtomicUsize::new(FIRST_CEILING),
    programs_space: AtomicUsize::new(0),
    looked_at: AtomicU64::new(0),
    refused_at: AtomicU64::new(0),
};

pub(crate) fn note_mapped(bytes: usize) {
    LEDGER.mapped.fetch_add(bytes, Relaxed);
}

pub(super) fn note_unmapped(bytes: usize) {
    LEDGER.mapped.fetch_sub(bytes, Relaxed);
}

pub fn note_thread() {
    LEDGER.has_thread.store(true, Relaxed);
}

/// How much more the library may map, beside what its thread takes or will take.
pub fn spare_address_space() -> usize {
    match LEDGER.has_thread.load(Relaxed) {
        true => spare_beside(ARENA_BYTES),
        false => spare_beside(0).saturating_sub(ARENA_BYTES),
    }
}

/// `arena` is what libc has mapped on the library's behalf.
pub(crate) fn spare_beside(arena: usize) -> usize {
    let Some(limit) = getrlimit(Resource::As).current else { return usize::MAX };
    let held = LEDGER.mapped.load(Relaxed) + arena;
    spare(limit as usize, used_address_space().unwrap_or(held), held)
}

/// All that the library has mapped, if `limit` would not have allowed that much, and otherwise 0.
fn held_if_beyond_share(limit: usize) -> usize {
    let arena = if LEDGER.has_thread.load(Relaxed) { ARENA_BYTES } else { 0 };
    let held = LEDGER.mapped.load(Relaxed) + arena;
    let is_beyond = held > 0 && spare(limit, used_address_space().unwrap_or(held), held) == 0;
    if is_beyond { held } else { 0 }
}

/// The most that the library's heap may take, of which it has about `held`.
pub fn heap_share(held: usize) -> usize {
    /// The places in `/proc/self/statm` of what each limit counts.
    const LIMITS: [(Resource, usize); 2] = [(Resource::As, 0), (Resource::Data, 5)];
    let used = |field| {
        let pages = procfs::read("/proc/self/statm")?.split(' ').nth(field)?.parse::<usize>();
        Some(pages.ok()? * PAGE_BYTES)
    };
    let own = LIMITS.into_iter().filter_map(|(resource, field)| {
        Some((getrlimit(resource).current? as usize, used(field).unwrap_or(held)))
    });
    let groups = cgroup::limited().into_iter().map(|group| (group.limit, group.used));
    let shares = own.chain(groups).map(|(limit, used)| (limit.saturating_sub(used) + held) / SHARE);
    shares.min().unwrap_or(usize::MAX)
}

fn used_address_space() -> Option<usize> {
    let mapped = LEDGER.mapped.load(Relaxed);
    if slow::is_forbidden() {
        slow::when_allowed(|| _ = used_address_space());
        return Some(LEDGER.programs_space.load(Relaxed) + mapped);
    }
    let used = procfs::number("/proc/self/statm").map(|pages: usize| pages * PAGE_BYTES);
    used.inspect(|used| LEDGER.programs_space.store(used.saturating_sub(mapped), Relaxed))
}

/// `held` is the library's part of `used`.
fn spare(limit: usize, used: usize, held: usize) -> usize {
    (limit.saturating_sub(used).saturating_add(held) / SHARE).saturating_sub(held)
}

/// The memory that one mapping has been given, which counts until this is dropped.
#[derive(Default)]
pub struct Charge(AtomicUsize);

impl Charge {
    pub fn add(&self, bytes: usize) {
        self.0.fetch_add(bytes, Relaxed);
        LEDGER.charged.fetch_add(bytes, Relaxed);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        LEDGER.charged.fetch_sub(*self.0.get_mut(), Relaxed);
    }
}

/// Whether the process's control group can spare this much more memory.
pub fn can_charge(bytes: usize) -> bool {
    let wanted = LEDGER.charged.load(Relaxed) + bytes;
    if wanted <= LEDGER.allowed.load(Relaxed) {
        return true;
    }
    if Tick::now().since(Tick(LEDGER.refused_at.load(Relaxed))) < REFUSAL_LIFE {
        return false;
    }
    if slow::is_forbidden() {
        slow::when_allowed(move || _ = can_charge(bytes));
        return wanted <= LEDGER.ceiling.load(Relaxed);
    }
    look_at_control_group(bytes)
}

/// Call before work under a lock that may need much memory, and could not wait for it.
pub fn look_ahead() {
    let spare = LEDGER.ceiling.load(Relaxed).saturating_sub(LEDGER.charged.load(Relaxed));
    if spare <= FIRST_CEILING
        && Tick::now().since(Tick(LEDGER.looked_at.load(Relaxed))) >= REFUSAL_LIFE
    {
        look_at_control_group(0);
    }
}

fn look_at_control_group(bytes: usize) -> bool {
    let held = LEDGER.charged.load(Relaxed);
    let spare_in = |group: cgroup::Usage| {
        // Pages stay charged after their mapping has gone, so `held` alone is no bound.
        let above_floor = (group.limit - group.limit / 8).saturating_sub(group.used);
        spare(group.limit, group.used, held).min(above_floor)
    };
    let spare = cgroup::limited().into_iter().map(spare_in).min();
    let step = spare.map_or(UNLIMITED_STEP_BYTES, |spare| spare.min(STEP_BYTES.max(bytes)));
    LEDGER.looked_at.store(Tick::now().0, Relaxed);
    LEDGER.allowed.store(held + step, Relaxed);
    LEDGER.ceiling.store(spare.map_or(usize::MAX, |spare| held + spare), Relaxed);
    if step < bytes {
        LEDGER.refused_at.store(Tick::now().0, Relaxed);
    }
    step >= bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_library_stops_at_a_quarter_of_what_the_program_leaves() {
        let (limit, program) = (1000, 200);
        let held = (0..).find(|&held| spare(limit, program + held, held) == 0);
        assert_eq!(held, Some(200));
        assert_eq!(spare(limit, 2 * limit, 0), 0);
    }
}
