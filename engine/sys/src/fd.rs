//! The library's own descriptors: out of the program's way, and out of its reach.

mod budget;

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU8};

use budget::Limits;
pub use budget::Need;
use rustix::io::fcntl_dupfd_cloexec;
use rustix::process::{Resource, Rlimit, getrlimit, prlimit};

use super::lock::{Freeze, Lock};
use super::process::PerProcess;
use super::table::FdTable;
use super::{Errno, Result};

/// The kernel's table grows to the highest open number and `fork` copies it, so stay below this
/// where possible.
const HIGHEST_START: u64 = 16_000;

/// What a forked child does with a descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fork {
    Keep,
    Close,
}

struct Owner {
    /// Where the owner reads the number, which changes if the program claims it with `dup2`.
    number: &'static AtomicI32,
    fork: Fork,
}

static OWNERS: Lock<BTreeMap<RawFd, Owner>> = Lock::new(BTreeMap::new());
static PRIVATE: FdTable<AtomicU8> = FdTable::new();

/// A descriptor that is high, close-on-exec, and that the program cannot close or overwrite.
#[derive(Debug)]
pub struct PrivateFd(Box<AtomicI32>);

impl PrivateFd {
    pub fn new(fd: OwnedFd, fork: Fork) -> io::Result<Self> {
        Ok(Self::duplicate(fd.as_fd(), fork)?)
    }

    pub fn duplicate(fd: BorrowedFd<'_>, fork: Fork) -> Result<Self> {
        let number = Box::new(AtomicI32::new(-1));
        // SAFETY: the box stays in place, and `drop` withdraws it before it is freed.
        register(fd, Owner { number: unsafe { AtomicI32::from_ptr(number.as_ptr()) }, fork })?;
        Ok(Self(number))
    }
}

impl AsRawFd for PrivateFd {
    #[inline]
    fn as_raw_fd(&self) -> RawFd {
        self.0.load(Relaxed)
    }
}

impl AsFd for PrivateFd {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        borrow(self.as_raw_fd())
    }
}

impl Drop for PrivateFd {
    fn drop(&mut self) {
        let mut owners = OWNERS.lock();
        let number = self.as_raw_fd();
        if withdraw(&mut owners, number).is_some() {
            close(number);
        }
    }
}

/// Protects a descriptor that a C library keeps in a structure and will close itself. A forked
/// child closes its copy.
#[derive(Debug)]
pub struct ForeignFd(&'static AtomicI32);

impl ForeignFd {
    /// Moves the descriptor in `field` high and stores the new number there.
    ///
    /// # Safety
    /// `field` must hold an open descriptor, and stay valid until the result is dropped.
    pub unsafe fn adopt(field: *mut c_int) -> io::Result<Self> {
        // SAFETY: the caller keeps the field valid.
        let number = unsafe { AtomicI32::from_ptr(field) };
        let low = number.load(Relaxed);
        register(borrow(low), Owner { number, fork: Fork::Close })?;
        close(low);
        Ok(Self(number))
    }
}

impl Drop for ForeignFd {
    fn drop(&mut self) {
        withdraw(&mut OWNERS.lock(), self.0.load(Relaxed));
    }
}

/// Views a number as a descriptor. If it is not open, system calls answer `EBADF`.
#[inline]
pub fn borrow<'a>(fd: RawFd) -> BorrowedFd<'a> {
    // SAFETY: never -1, and only ever handed to system calls, which check it.
    unsafe { BorrowedFd::borrow_raw(if fd < 0 { RawFd::MAX } else { fd }) }
}

#[inline(always)]
pub fn is_private(fd: RawFd) -> bool {
    PRIVATE.get(fd).is_some_and(|mark| mark.load(Relaxed) != 0)
}

/// Ask before opening what the library can do without.
pub fn can_spare(need: Need) -> bool {
    let held = OWNERS.lock().len();
    Limits::now().can_spare(need, held as u64)
}

pub fn has_had_any() -> bool {
    !PRIVATE.is_unused()
}

/// Calls `each` with the stretches of `first..=last` that hold none of the library's descriptors.
pub fn for_each_public_range(
    first: u32,
    last: u32,
    mut each: impl FnMut(u32, u32) -> Result<()>,
) -> Result<()> {
    let owners = OWNERS.lock();
    let mut start = first;
    for own in owners.keys().map(|&fd| fd as u32).filter(|fd| (first..=last).contains(fd)) {
        if start < own {
            each(start, own - 1)?;
        }
        start = own + 1;
    }
    if start <= last { each(start, last) } else { Ok(()) }
}

/// Gives up the number `fd`, which the program is about to overwrite, and returns the new one.
pub(crate) fn vacate(fd: RawFd) -> Result<Option<RawFd>> {
    let mut owners = OWNERS.lock();
    if !owners.contains_key(&fd) {
        return Ok(None);
    }
    let moved = duplicate_high(borrow(fd), owners.len())?;
    let new = moved.as_raw_fd();
    withdraw(&mut owners, fd)
        .map(|owner| enter(&mut owners, moved, owner).map(|()| new))
        .transpose()
}

pub fn fork_lock() -> &'static impl Freeze {
    &OWNERS
}

pub fn close_unwanted_in_child() {
    close_all_but(Some(Fork::Keep));
}

pub fn close_all() {
    close_all_but(None);
}

fn close_all_but(kept: Option<Fork>) {
    OWNERS.lock().retain(|&fd, owner| {
        if Some(owner.fork) != kept {
            owner.number.store(-1, Relaxed);
            unmark(fd);
            close(fd);
        }
        Some(owner.fork) == kept
    });
}

fn register(fd: BorrowedFd<'_>, owner: Owner) -> Result<()> {
    let mut owners = OWNERS.lock();
    let fd = duplicate_high(fd, owners.len())?;
    enter(&mut owners, fd, owner)
}

fn enter(owners: &mut BTreeMap<RawFd, Owner>, fd: OwnedFd, owner: Owner) -> Result<()> {
    PRIVATE.get_or_create(fd.as_raw_fd()).ok_or(Errno::NOMEM)?.store(1, Relaxed);
    let fd = fd.into_raw_fd();
    owner.number.store(fd, Relaxed);
    owners.insert(fd, owner);
    Ok(())
}

fn withdraw(owners: &mut BTreeMap<RawFd, Owner>, fd: RawFd) -> Option<Owner> {
    unmark(fd);
    owners.remove(&fd)
}

fn unmark(fd: RawFd) {
    if let Some(mark) = PRIVATE.get(fd) {
        mark.store(0, Relaxed);
    }
}

fn close(fd: RawFd) {
    // SAFETY: callers own the descriptor and forget its number.
    drop(unsafe { OwnedFd::from_raw_fd(fd) });
}

/// Opens a short-lived descriptor even if the program has used all of its own.
pub fn despite_limit<T>(open: impl Fn() -> Result<T>) -> Result<T> {
    match open() {
        Err(Errno::MFILE) => with_highest_limit(open),
        opened => opened,
    }
}

fn with_highest_limit<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    // Two threads at once would restore each other's raised limit.
    static RAISING: PerProcess<Lock<()>> = PerProcess::new();
    let _raising = RAISING.get_or_init(Lock::default).lock();
    let limit = getrlimit(Resource::Nofile);
    let raised = Rlimit { current: limit.maximum, ..limit };
    let swap = |new| prlimit(None, Resource::Nofile, new);
    let programs = swap(raised)?;
    let result = work();
    // A limit that the program has set meanwhile stands.
    match swap(programs) {
        Ok(found) if found != raised => drop(swap(found)),
        _ => {}
    }
    result
}

/// Takes a number from the top quarter of the program's range or, once the library holds its allowance
/// or that is full, from above the soft limit. Failing both it works down, never into the lowest quarter.
fn duplicate_high(fd: BorrowedFd<'_>, held: usize) -> Result<OwnedFd> {
    let limits = Limits::now();
    let above = |start: u64| fcntl_dupfd_cloexec(fd, start as RawFd);
    let start = (limits.soft / 4 * 3).min(HIGHEST_START);
    let (within, beyond) = (|| above(start), || with_highest_limit(|| above(limits.soft)));
    let first = match held as u64 >= limits.allowance() && limits.hard > limits.soft {
        true => beyond().or_else(|_| within()),
        false => within().or_else(|_| beyond()),
    };
    first
        .or_else(|_| above(start / 3 * 2))
        .or_else(|_| above(start / 3))
        .map_err(|error| if error == Errno::INVAL { Errno::MFILE } else { error })
}
