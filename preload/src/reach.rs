//! How far `select` may read into the program's sets.
//!
//! Old programs pass their descriptor limit with sets of the usual size. The kernel forgives that,
//! since it reads no further than its own table. The library's high descriptors enlarge the table, so
//! the size that it would have without them is worked out here.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use keelgram_engine::sys::clock::Tick;
use keelgram_engine::sys::fd::{self as private, borrow};
use rustix::process::{Resource, getrlimit};

use crate::{call, inherit};

const USUAL: u32 = libc::FD_SETSIZE as u32;

static TABLE_SIZE: AtomicU32 = AtomicU32::new(USUAL);

/// The program has this descriptor.
#[inline(always)]
pub fn note(fd: c_int) {
    if fd >= USUAL as c_int {
        TABLE_SIZE.fetch_max((fd as u32 + 1).next_power_of_two(), Relaxed);
    }
}

#[inline(always)]
pub fn within_sets(end: c_int) -> c_int {
    let is_limit = || getrlimit(Resource::Nofile).current == Some(end as u64);
    if end > USUAL as c_int && private::has_had_any() && is_limit() {
        table_size().min(end as u32) as c_int
    } else {
        end
    }
}

#[cold]
fn table_size() -> u32 {
    static LISTED_AT: AtomicU64 = AtomicU64::new(0);
    let now = Tick::now().0;
    if LISTED_AT.swap(now, Relaxed) != now {
        call::inside(|| inherit::open_descriptors().into_iter().for_each(note));
    }
    // Numbers are given out in order, so a table that has grown since has its old end open.
    let is_open = |fd| !private::is_private(fd) && rustix::io::fcntl_getfd(borrow(fd)).is_ok();
    while is_open(TABLE_SIZE.load(Relaxed) as c_int) {
        note(TABLE_SIZE.load(Relaxed) as c_int);
    }
    TABLE_SIZE.load(Relaxed)
}
