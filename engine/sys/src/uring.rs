//! Whether a process has an io_uring whose requests no hook sees.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use super::clock::Tick;
use super::procfs::Maps;

/// The search takes longer the more a process has mapped, so it rests in proportion.
const REST_PER_SEARCH: u32 = 200;
const LONGEST_REST: Duration = Duration::from_secs(1);

/// What is known of the process's rings. A forked child has the same ones.
pub struct Rings {
    has_opaque: AtomicBool,
    searched_at: AtomicU64,
    rests_until: AtomicU64,
}

impl Rings {
    pub const fn none() -> Self {
        Self {
            has_opaque: AtomicBool::new(false),
            searched_at: AtomicU64::new(0),
            rests_until: AtomicU64::new(0),
        }
    }

    pub fn has_opaque(&self) -> bool {
        self.has_opaque.load(Relaxed)
    }

    /// Returns whether this is news.
    pub fn note_opaque(&self) -> bool {
        !self.has_opaque() && !self.has_opaque.swap(true, Relaxed)
    }

    /// How long until it is time to search again.
    pub fn rest(&self) -> Duration {
        Tick(self.rests_until.load(Relaxed)).since(Tick::now())
    }

    pub fn searched_at(&self) -> Tick {
        Tick(self.searched_at.load(Relaxed))
    }

    /// Returns whether it has found an opaque ring.
    pub fn search(&self) -> bool {
        let started = Instant::now();
        self.searched_at.store(Tick::now().0, Relaxed);
        let found = Maps::read().is_some_and(|maps| shows_opaque_ring(&maps));
        let rest = (started.elapsed() * REST_PER_SEARCH).min(LONGEST_REST);
        self.rests_until.store(Tick::now().after(rest).0, Relaxed);
        found
    }
}

/// liburing makes its system calls itself, and may make a ring at any moment. The hooks map each ring
/// that they follow, read-only.
fn shows_opaque_ring(maps: &Maps) -> bool {
    let rings = || maps.regions().filter(|region| region.name == "anon_inode:[io_uring]");
    let is_followed = |inode| rings().any(|region| region.inode == inode && !region.is_writable);
    let is_liburing =
        |path: &str| path.rsplit('/').next().is_some_and(|it| it.starts_with("liburing"));
    maps.regions().any(|region| is_liburing(region.name))
        || rings().any(|it| !is_followed(it.inode))
}
