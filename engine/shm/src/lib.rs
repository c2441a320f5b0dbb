//! A socket's receive queue, in memory shared by all its holders and its trusted senders.

mod backing;
mod bell;
mod chunks;
mod flows;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod kernel_queue;
mod layout;
mod lines;
mod losses;
#[cfg(test)]
mod models;
mod names;
mod observers;
mod options;
mod queue;
mod record;
mod share;
mod stall;
mod store;
#[cfg(test)]
mod tests;
mod word;

use std::io::IoSlice;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use bell::{Bell, Gong};
use keelgram_ops::settings;
use keelgram_proto::Kind;
use keelgram_sys::clock::{self, Tick};
use keelgram_sys::fd::{Fork, PrivateFd};
use keelgram_sys::{Errno, Result};
pub use kernel_queue::KernelQueue;
pub use layout::{FILE_NAME, Record};
pub use names::Names;
pub use observers::stamp_until;
pub use options::Opt;
pub use queue::{Rejected, Slot};
use rustix::event::{EventfdFlags, eventfd};
use rustix::mm::MapFlags;
pub use share::Share;
pub use stall::Level;
pub use store::{Corrupt, Store};

/// Longer than any scheduler tick, so that a route checked during an exit is checked again after it.
const EXIT_DOUBT: Duration = Duration::from_millis(50);

/// What holders ask of writers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flag {
    /// Someone relies on the bell to be readable exactly while datagrams are queued.
    Mirror = 1,
    /// Note the time of arrival.
    Stamp = 2,
    /// Keep a segmented send in one piece.
    Coalesce = 4,
    /// A hook has read the socket.
    Heard = 8,
    /// Use kernel UDP from now on.
    KernelOnly = 16,
    /// The socket has asked for packet info.
    Locate = 32,
    /// The socket sent before it had read anything, as a client does.
    Asks = 1 << 8,
    /// It read first, as a server does.
    Answers = 1 << 9,
    /// It has sent to more than one destination.
    SeveralPeers = 1 << 10,
    /// Until the stall ends, drop what has no room: the only reader is itself waiting to send.
    Sheds = 1 << 11,
    /// Drop rather than wait. A holder has the port in `KEELGRAM_NO_WAIT_PORTS`.
    NoWait = 1 << 12,
    /// Note in each record how many datagrams have been lost.
    CountDrops = 1 << 13,
    /// More than one process has held the socket.
    Shared = 1 << 14,
    /// Note the time of arrival, for a capture.
    Captured = 1 << 16,
    /// A holder moves datagrams from the kernel socket to here.
    Absorbs = 1 << 20,
}

const STAMPS: u32 = Flag::Stamp as u32 | Flag::Captured as u32;
const ANNOTATIONS: u32 = STAMPS | Flag::Locate as u32 | Flag::CountDrops as u32;

pub struct Inbox {
    store: Store,
    bell: PrivateFd,
}

impl Deref for Inbox {
    type Target = Store;

    #[inline(always)]
    fn deref(&self) -> &Store {
        &self.store
    }
}

impl Inbox {
    /// Returns the inbox, and its file for granting to others.
    pub fn create(kind: Kind) -> Result<(Self, PrivateFd)> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let bell = PrivateFd::duplicate(bell.as_fd(), Fork::Keep)?;
        let (store, file) = Store::create(kind)?;
        Ok((Self { store, bell }, PrivateFd::duplicate(file.as_fd(), Fork::Keep)?))
    }

    /// Opens what another holder has handed over.
    pub fn open(file: BorrowedFd<'_>, bell: BorrowedFd<'_>) -> Result<Self> {
        Self::with_bell(Store::open(file, MapFlags::SHARED)?, bell)
    }

    /// Opens what a holder has granted to a sender.
    pub fn open_for_writing(file: BorrowedFd<'_>, bell: BorrowedFd<'_>) -> Result<Self> {
        Self::with_bell(Store::open_for_writing(file)?, bell)
    }

    fn with_bell(store: Store, bell: BorrowedFd<'_>) -> Result<Self> {
        const ANON_INODE_FS_MAGIC: i64 = 0x0904_1934;
        // Ringing must not write to a real file on a stranger's behalf.
        if rustix::fs::fstatfs(bell)?.f_type != ANON_INODE_FS_MAGIC {
            return Err(Errno::PROTO);
        }
        Ok(Self { store, bell: PrivateFd::duplicate(bell, Fork::Keep)? })
    }

    /// Queues one datagram, stalled or not. `bytes` is the length of `parts` together.
    #[inline(always)]
    pub fn push(
        &self,
        record: &Record,
        parts: &[IoSlice<'_>],
        bytes: usize,
    ) -> Result<(), Rejected> {
        self.push_if(record, parts, bytes, |_| true)
    }

    /// Like `push`, for a datagram that has been accepted and so takes memory whatever the budget.
    pub fn push_accepted(&self, record: &Record, payload: &[u8]) -> Result<(), Rejected> {
        let push = || self.push(record, &[IoSlice::new(payload)], payload.len());
        match push() {
            Err(Rejected::NoMemory) => self.insist_on_room(payload.len()).and_then(|()| push()),
            result => result,
        }
    }

    #[inline(always)]
    fn push_if(
        &self,
        record: &Record,
        parts: &[IoSlice<'_>],
        bytes: usize,
        is_wanted: impl FnMut(Slot) -> bool,
    ) -> Result<(), Rejected> {
        let flags = self.header().notices.flags.load(Relaxed);
        let annotated;
        let record = if flags & ANNOTATIONS == 0 {
            record
        } else {
            annotated = annotate(self, record, flags);
            &annotated
        };
        let position = self.append(record, parts, bytes, is_wanted)?;
        if self.has(Flag::Mirror) {
            self.ring();
        } else {
            self.bell().ring_if_armed();
        }
        if flags & Flag::Heard as u32 == 0 {
            let since = &self.header().notices.unheard_since;
            let _ = since.compare_exchange(0, Tick::now().0, Relaxed, Relaxed);
        }
        self.stall_if_full(position);
        Ok(())
    }

    #[inline(always)]
    pub fn has_data(&self) -> bool {
        self.queue().front().is_some()
    }

    pub fn bell_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    #[inline(always)]
    pub fn bell(&self) -> Bell<'_, AtomicU64, PrivateFd> {
        Bell { state: &self.header().notices.bell, gong: &self.bell }
    }

    /// Wakes every waiter, to look at the socket again.
    pub fn ring(&self) {
        self.bell.ring();
    }
}

impl Store {
    #[inline(always)]
    pub fn has(&self, flag: Flag) -> bool {
        self.header().notices.flags.load(SeqCst) & flag as u32 != 0
    }

    pub fn set(&self, flag: Flag, on: bool) {
        let flags = &self.header().notices.flags;
        if on {
            flags.fetch_or(flag as u32, SeqCst);
        } else {
            flags.fetch_and(!(flag as u32), SeqCst);
        }
    }

    #[inline(always)]
    pub fn epoch(&self) -> u32 {
        self.header().notices.epoch.load(SeqCst)
    }

    /// Makes every sender ask the kernel again where its datagrams belong.
    pub fn unsettle_routes(&self) {
        self.header().notices.epoch.fetch_add(1, SeqCst);
        self.wake_senders(u32::MAX);
    }

    /// For a holder whose descriptors the kernel will close later, unseen.
    pub fn announce_exit(&self) {
        self.header().notices.in_doubt_until.store(Tick::now().after(EXIT_DOUBT).0, SeqCst);
        self.unsettle_routes();
    }

    pub fn is_in_doubt(&self, now: Tick) -> bool {
        now.0 < self.header().notices.in_doubt_until.load(SeqCst)
    }

    /// A sender has moved to kernel UDP, so what is queued now must be read before the kernel's.
    pub fn fence_kernel(&self) {
        self.header().readers.kernel_fence.fetch_max(self.queue().end(), SeqCst);
    }

    pub fn is_kernel_fenced(&self) -> bool {
        self.queue().position() < self.header().readers.kernel_fence.load(SeqCst)
    }

    pub fn set_heard(&self, is_heard: bool) {
        self.header().notices.unheard_since.store(0, Relaxed);
        self.set(Flag::Heard, is_heard);
    }

    /// Whether datagrams have waited so long, with no hook ever reading, that none seems likely to.
    pub fn is_unheard(&self, now: Tick) -> bool {
        let since = self.header().notices.unheard_since.load(Relaxed);
        !self.has(Flag::Heard) && since != 0 && now.since(Tick(since)) >= patience()
    }

    /// The cookie and inode of the program's socket.
    pub fn identity(&self) -> (u64, u64) {
        let notices = &self.header().notices;
        (notices.cookie.load(Relaxed), notices.inode.load(Relaxed))
    }

    pub fn set_identity(&self, cookie: u64, inode: u64) {
        let notices = &self.header().notices;
        notices.cookie.store(cookie, Relaxed);
        notices.inode.store(inode, Relaxed);
    }
}

#[inline(never)]
fn annotate(store: &Store, record: &Record, flags: u32) -> Record {
    let mut record = *record;
    if flags & STAMPS != 0 && record.arrived_at == 0 {
        record.arrived_at = clock::wall_time();
    }
    if flags & Flag::Captured as u32 != 0 {
        store.stop_stamping_if_due(record.arrived_at);
    }
    if flags & Flag::Locate as u32 != 0 {
        record.flags |= Record::LOCATED;
    }
    if flags & Flag::CountDrops as u32 != 0 {
        record.drops = store.all_drops();
    }
    record
}

/// How long a socket may go unread before senders conclude that no hook sees its reader.
pub fn patience() -> Duration {
    let usual = Duration::from_secs(2);
    settings::get().stall_timeout.filter(|timeout| !timeout.is_zero()).unwrap_or(usual)
}
