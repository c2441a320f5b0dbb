//! How far `select` looks into the program's sets.
//!
//! The kernel reads no further than its descriptor table, which starts small and never shrinks. So it
//! forgives old programs that pass their descriptor limit with sets of the usual size, and overlooks
//! closed descriptors past the table's end. The library's high descriptors enlarge the table, so the
//! size that it would have without them is worked out here.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use keelgram_sys::clock::Tick;
use keelgram_sys::fd::{self as private, borrow};
use keelgram_sys::{raw, sandbox};
use rustix::process::{Resource, getrlimit};

use crate::call;
use crate::fd::files;
use crate::process::inherit;

const SMALLEST: u32 = 64;
const USUAL: u32 = libc::FD_SETSIZE as u32;

static TABLE_SIZE: AtomicU32 = AtomicU32::new(SMALLEST);
static LISTED_AT: AtomicU64 = AtomicU64::new(0);

/// Call before the library has any descriptor. A table above the usual size may be the work of the
/// library in an earlier program.
pub fn measure_inherited_table() {
    let ends = (SMALLEST.ilog2()..USUAL.ilog2()).map(|power| 1 << power);
    ends.take_while(|&fd| !raw::is_past_table(fd)).for_each(|fd| note(fd.into()));
}

/// A child's table is as small as its open descriptors allow.
pub fn begin_in_child() {
    TABLE_SIZE.store(SMALLEST, Relaxed);
    LISTED_AT.store(0, Relaxed);
}

/// The program has, or has had, this descriptor.
#[inline(always)]
pub fn note(fd: c_int) {
    if fd >= SMALLEST as c_int {
        TABLE_SIZE.fetch_max((fd as u32 + 1).next_power_of_two(), Relaxed);
    }
}

/// Call before closing descriptors whose numbers are not known.
#[cold]
pub fn note_all() {
    if files::may_have_sockets() {
        let high = |fd: &c_int| *fd >= SMALLEST as c_int && is_open(*fd as u32);
        call::with_table(|| inherit::open_descriptors().into_iter().filter(high).for_each(note));
    }
}

/// An `end` that is safe to read up to.
#[inline(always)]
pub fn within_sets(end: c_int) -> c_int {
    if end > USUAL as c_int { within_large_sets(end) } else { end }
}

#[cold]
fn within_large_sets(end: c_int) -> c_int {
    if !has_enlarged_table() || getrlimit(Resource::Nofile).current != Some(end as u64) {
        return end;
    }
    let now = Tick::now().0;
    if LISTED_AT.swap(now, Relaxed) != now {
        note_all();
    }
    table_size().max(USUAL).min(end as u32) as c_int
}

/// Under a seccomp filter there may be no way to look.
fn has_enlarged_table() -> bool {
    private::has_had_any() && !sandbox::is_shut_out()
}

fn table_size() -> u32 {
    // Numbers are given out in order, so a table that has grown unseen has its old end open.
    while is_open(TABLE_SIZE.load(Relaxed)) {
        note(TABLE_SIZE.load(Relaxed) as c_int);
    }
    TABLE_SIZE.load(Relaxed)
}

/// After a failure with `EBADF`: where the kernel would have stopped looking, if before `end`.
#[cold]
pub fn short_of(end: c_int) -> Option<c_int> {
    let size = || Some(table_size()).filter(|&size| size < end as u32);
    has_enlarged_table().then(size)??;
    note_all();
    size().map(|size| size as c_int)
}

fn is_open(fd: u32) -> bool {
    !private::is_private(fd as c_int) && rustix::io::fcntl_getfd(borrow(fd as c_int)).is_ok()
}
