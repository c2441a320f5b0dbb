//! What each descriptor number stands for.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI16, AtomicPtr, AtomicU8, AtomicU64, AtomicUsize};

use keelgram_socket::{Lane, Socket};
use keelgram_sys::lock::RawSpinLock;
use keelgram_sys::table::FdTable;
use zerocopy::FromZeros;

use crate::fd::files::File;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Use {
    Foreign,
    /// A UDP socket with no port yet, as far as this process knows.
    Unbound,
    /// A UDP socket on a port that is not listed. It becomes routed if it sends to one that is.
    Plain,
    Routed,
    Epoll,
    /// An epoll that holds a routed socket, and so has entries that the program must not see.
    RoutedEpoll,
    /// An io_uring that was made through libc.
    Ring,
}

impl Use {
    /// Far enough from zero that no count changes the sign.
    const fn bias(self) -> i16 {
        if matches!(self, Self::Plain) { i16::MIN / 2 } else { -(i16::MIN / 2) }
    }
}

fn waiters(biased: i16) -> i16 {
    biased - if biased < 0 { Use::Plain } else { Use::Routed }.bias()
}

#[derive(FromZeros)]
#[repr(C, align(32))]
pub struct Slot {
    /// Threads waiting in the kernel on a `Plain` socket, added to the `bias` of its use. So the
    /// instruction that counts a waiter also tells whether the socket is still plain.
    plain_waiters: AtomicI16,
    usage: AtomicU8,
    /// It is routed, and waits for the last plain waiter to leave before it receives.
    is_opening: AtomicBool,
    lock: RawSpinLock,
    /// From `Arc::into_raw`, or 0.
    file: AtomicUsize,
    /// Made when the number is first routed, and kept for whatever it names later.
    lane: AtomicPtr<Lane>,
}

static TABLE: FdTable<Slot> = FdTable::new();

/// The numbers below 64 that are not foreign, as `select` would list them.
static KNOWN_LOW: AtomicU64 = AtomicU64::new(0);

#[inline(always)]
pub fn slot(fd: RawFd) -> Option<&'static Slot> {
    TABLE.get(fd)
}

#[inline(always)]
pub fn lane(fd: RawFd) -> Option<&'static Lane> {
    TABLE.get(fd)?.lane()
}

#[inline(always)]
pub fn usage(fd: RawFd) -> Use {
    TABLE.get(fd).map_or(Use::Foreign, Slot::usage)
}

pub enum Lookup {
    Foreign,
    Plain(&'static Slot),
    Other(&'static Slot),
}

#[inline(always)]
pub fn look_up(fd: RawFd) -> Lookup {
    let Some(slot) = TABLE.get(fd) else { return Lookup::Foreign };
    match slot.usage() {
        Use::Foreign => Lookup::Foreign,
        Use::Plain => Lookup::Plain(slot),
        _ => Lookup::Other(slot),
    }
}

#[inline(always)]
pub fn has_had_any() -> bool {
    !TABLE.is_unused()
}

#[inline(always)]
pub fn known_low() -> u64 {
    KNOWN_LOW.load(Relaxed)
}

pub fn set_usage(fd: RawFd, usage: Use) {
    if let Some(slot) = TABLE.get(fd) {
        // First, so that whoever sees `Plain` can be counted.
        let rebias = |biased| Some(waiters(biased) + usage.bias());
        let _ = slot.plain_waiters.fetch_update(SeqCst, SeqCst, rebias);
        slot.usage.store(usage as u8, SeqCst);
    }
}

/// Call inside a section, like everything below.
#[inline(always)]
pub fn file(fd: RawFd) -> Option<Arc<File>> {
    let slot = TABLE.get(fd)?;
    let _held = slot.lock.lock();
    let file = slot.file.load(Relaxed) as *const File;
    // SAFETY: the slot owns a count, which only `replace` gives up, under the same lock.
    (!file.is_null()).then(|| unsafe {
        Arc::increment_strong_count(file);
        Arc::from_raw(file)
    })
}

/// Starts the number's lane afresh, once the calls that are in it have ended. Call under `STRUCTURE`.
pub fn reset_lane(fd: RawFd) {
    if let Some((slot, file)) = TABLE.get(fd).zip(file(fd)) {
        slot.attach_lane(fd, file.socket.get());
    }
}

/// Returns what the number stood for.
pub fn replace(fd: RawFd, new: Option<(Arc<File>, Use)>) -> Option<Arc<File>> {
    let slot = if new.is_some() { TABLE.get_or_create(fd) } else { TABLE.get(fd) }?;
    slot.attach_lane(fd, new.as_ref().and_then(|(file, _)| file.socket.get()));
    let (file, usage) =
        new.map_or((0, Use::Foreign), |(file, usage)| (Arc::into_raw(file) as usize, usage));
    let held = slot.lock.lock();
    let old = slot.file.swap(file, Relaxed) as *const File;
    drop(held);
    slot.plain_waiters.store(usage.bias(), SeqCst);
    slot.is_opening.store(false, SeqCst);
    slot.usage.store(usage as u8, SeqCst);
    let bit = 1_u64.checked_shl(fd as u32).unwrap_or(0);
    if file == 0 {
        KNOWN_LOW.fetch_and(!bit, Relaxed)
    } else {
        KNOWN_LOW.fetch_or(bit, Relaxed)
    };
    // SAFETY: takes over the count that the slot owned.
    (!old.is_null()).then(|| unsafe { Arc::from_raw(old) })
}

/// The numbers from `first` to `last` that are not foreign.
pub fn known(first: RawFd, last: RawFd) -> impl Iterator<Item = RawFd> {
    TABLE.range(first, last).filter(|(_, slot)| slot.usage.load(Relaxed) != 0).map(|(fd, _)| fd)
}

pub fn set_opening(fd: RawFd, is_opening: bool) {
    if let Some(slot) = TABLE.get(fd) {
        slot.is_opening.store(is_opening, SeqCst);
    }
}

pub fn has_plain_waiter(fd: RawFd) -> bool {
    TABLE.get(fd).is_some_and(|slot| waiters(slot.plain_waiters.load(SeqCst)) > 0)
}

/// The waiters were the parent's threads, and only the parent learns when the socket may open.
pub fn forget_plain_waiters(fd: RawFd) {
    if let Some(slot) = TABLE.get(fd) {
        slot.plain_waiters.store(slot.usage().bias(), SeqCst);
        slot.is_opening.store(false, SeqCst);
    }
}

impl Slot {
    #[inline(always)]
    pub fn usage(&self) -> Use {
        // SAFETY: only `Use` values are ever stored.
        unsafe { std::mem::transmute(self.usage.load(SeqCst)) }
    }

    pub fn is_opening(&self) -> bool {
        self.is_opening.load(SeqCst)
    }

    /// Returns whether the socket is `Plain`.
    #[inline(always)]
    pub fn count_plain_waiter(&self, change: i16) -> bool {
        self.plain_waiters.fetch_add(change, SeqCst).wrapping_add(change) < 0
    }

    /// Its descriptor, by a search.
    pub fn number(&self) -> Option<RawFd> {
        TABLE.range(0, RawFd::MAX).find(|(_, slot)| std::ptr::eq(*slot, self)).map(|(fd, _)| fd)
    }

    #[inline(always)]
    pub fn lane(&self) -> Option<&'static Lane> {
        // SAFETY: null, or a box that is never freed.
        unsafe { self.lane.load(Acquire).as_ref() }
    }

    fn attach_lane(&self, fd: RawFd, socket: Option<&Arc<Socket>>) {
        if socket.is_some() && self.lane().is_none() {
            self.lane.store(Box::into_raw(Box::new(Lane::new(fd))), Release);
        }
        self.lane().inspect(|lane| lane.attach(socket));
    }
}
