//! A socket's receive queue, in memory shared by all its holders and its trusted senders.

mod backing;
mod chunks;
mod dedup;
pub mod door_turn;
mod doorbell;
mod flags;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod kernel_queue;
mod layout;
mod long_copy;
mod losses;
#[cfg(test)]
mod models;
mod observers;
mod prefetch;
mod queue;
mod reader;
mod record;
mod share;
mod socket_state;
mod stall;
mod store;
#[cfg(test)]
mod tests;
mod word;
mod writer;

use std::io::IoSlice;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

pub use dedup::FlowWriter;
use doorbell::{Doorbell, EventFd};
pub use flags::{Flags, RecordFlags, Reports};
use keelgram_ops::settings;
use keelgram_proto::Kind;
use keelgram_sys::clock::{self, Tick};
use keelgram_sys::fd::{Fork, PrivateFd};
use keelgram_sys::{Errno, Result, process};
pub use kernel_queue::KernelQueue;
pub use layout::{FILE_NAME, Record};
pub use observers::stamp_until;
pub use queue::{Rejected, Slot};
pub use reader::Reader;
use rustix::event::{EventfdFlags, eventfd};
use rustix::mm::MapFlags;
pub use share::Share;
pub use socket_state::{Names, SocketState};
pub use stall::Level;
pub use store::{Corrupt, Store};
pub use writer::Writer;

/// Longer than any scheduler tick, so that a route checked during an exit is checked again after it.
const EXIT_DOUBT: Duration = Duration::from_millis(50);

/// One of a socket's two queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peeked {
    Neither = 0,
    Inbox = 1,
    Kernel = 2,
}

pub struct Inbox {
    store: Store,
    doorbell: PrivateFd,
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
        let doorbell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let doorbell = PrivateFd::duplicate(doorbell.as_fd(), Fork::Keep)?;
        let (store, file) = Store::create(kind)?;
        Ok((Self { store, doorbell }, PrivateFd::duplicate(file.as_fd(), Fork::Keep)?))
    }

    /// Opens what another holder has handed over.
    pub fn open(file: BorrowedFd<'_>, doorbell: BorrowedFd<'_>) -> Result<Self> {
        Self::with_doorbell(Store::open(file, MapFlags::SHARED)?, doorbell)
    }

    /// Opens what a holder has granted to a sender.
    pub fn open_for_writing(file: BorrowedFd<'_>, doorbell: BorrowedFd<'_>) -> Result<Self> {
        Self::with_doorbell(Store::open_for_writing(file)?, doorbell)
    }

    fn with_doorbell(store: Store, doorbell: BorrowedFd<'_>) -> Result<Self> {
        const ANON_INODE_FS_MAGIC: i64 = 0x0904_1934;
        // Notifying must not write to a real file on a stranger's behalf.
        if rustix::fs::fstatfs(doorbell)?.f_type != ANON_INODE_FS_MAGIC {
            return Err(Errno::PROTO);
        }
        Ok(Self { store, doorbell: PrivateFd::duplicate(doorbell, Fork::Keep)? })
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
        let flags = self.flags();
        let annotated;
        let record = if !flags.intersects(Flags::ANNOTATIONS) {
            record
        } else {
            annotated = annotate(self, record, flags);
            &annotated
        };
        let position = self.append(record, parts, bytes, is_wanted)?;
        self.notify_readers();
        if !flags.contains(Flags::READER_SEEN) {
            let since = &self.header().control.unread_since;
            let _ = since.compare_exchange(0, Tick::now().0, Relaxed, Relaxed);
        }
        self.stall_if_full(position);
        Ok(())
    }

    /// Call after publishing.
    #[inline(always)]
    fn notify_readers(&self) {
        if self.has(Flags::NOTIFY_ALWAYS) {
            self.notify();
        } else {
            self.doorbell().notify_if_armed();
        }
    }

    #[inline(always)]
    pub fn has_data(&self) -> bool {
        self.queue().front().is_some()
    }

    pub fn doorbell_fd(&self) -> BorrowedFd<'_> {
        self.doorbell.as_fd()
    }

    #[inline(always)]
    pub fn doorbell(&self) -> Doorbell<'_, AtomicU64, PrivateFd> {
        Doorbell { state: &self.header().control.doorbell, eventfd: &self.doorbell }
    }

    /// Wakes every waiter, to look at the socket again.
    pub fn notify(&self) {
        self.doorbell.notify();
    }
}

impl Store {
    #[inline(always)]
    pub fn state(&self) -> &SocketState {
        &self.header().socket
    }

    #[inline(always)]
    pub fn names(&self) -> Names {
        self.state().names()
    }

    pub fn set_names(&self, names: Names) {
        self.state().set_names(names);
        self.invalidate_routes();
    }

    #[inline(always)]
    pub fn flags(&self) -> Flags {
        Flags::from_bits_retain(self.header().control.flags.load(SeqCst))
    }

    #[inline(always)]
    pub fn has(&self, flag: Flags) -> bool {
        self.flags().contains(flag)
    }

    /// The queue in which a peek has found the datagram that the next read must return.
    #[inline(always)]
    pub fn peeked(&self) -> Peeked {
        match self.header().readers.peeked.load(Relaxed) {
            1 => Peeked::Inbox,
            2 => Peeked::Kernel,
            _ => Peeked::Neither,
        }
    }

    #[inline(always)]
    pub fn set_peeked(&self, queue: Peeked) {
        self.header().readers.peeked.store(queue as u32, Relaxed);
    }

    /// Whether this process's id means the same to the socket's other holders.
    #[inline(always)]
    pub(crate) fn shares_pid_namespace(&self) -> bool {
        let namespace = self.header().control.pid_namespace.load(Relaxed);
        namespace != 0 && namespace == process::pid_namespace()
    }

    pub fn set(&self, flag: Flags, on: bool) {
        let flags = &self.header().control.flags;
        if on {
            flags.fetch_or(flag.bits(), SeqCst);
        } else {
            flags.fetch_and(!flag.bits(), SeqCst);
        }
    }

    #[inline(always)]
    pub fn epoch(&self) -> u32 {
        self.header().control.epoch.load(SeqCst)
    }

    /// Makes every sender ask the kernel again where its datagrams belong.
    pub fn invalidate_routes(&self) {
        self.header().control.epoch.fetch_add(1, SeqCst);
        self.wake_senders(u32::MAX);
    }

    /// For a holder whose descriptors the kernel will close later, unseen.
    pub fn announce_exit(&self) {
        self.header().control.in_doubt_until.store(Tick::now().after(EXIT_DOUBT).0, SeqCst);
        self.invalidate_routes();
    }

    pub fn is_in_doubt(&self, now: Tick) -> bool {
        now.0 < self.header().control.in_doubt_until.load(SeqCst)
    }

    /// A sender has moved to kernel UDP, so what is queued now must be read before the kernel's.
    pub fn fence_kernel(&self) {
        self.header().readers.kernel_fence.fetch_max(self.queue().end(), SeqCst);
    }

    pub fn is_kernel_fenced(&self) -> bool {
        self.queue().position() < self.header().readers.kernel_fence.load(SeqCst)
    }

    pub fn set_reader_seen(&self, is_seen: bool) {
        let since = self.header().control.unread_since.swap(0, Relaxed);
        // Senders may have gone over to the kernel. One at the door began to count before the inbox.
        if since != 0 && Tick::now().since(Tick(since)) >= unseen_reader_timeout() / 2 {
            self.fence_kernel();
        }
        self.set(Flags::READER_SEEN, is_seen);
    }

    /// Whether datagrams have waited so long, with no hook ever reading, that none seems likely to.
    pub fn is_reader_unseen(&self, now: Tick) -> bool {
        let since = self.header().control.unread_since.load(Relaxed);
        !self.has(Flags::READER_SEEN)
            && since != 0
            && now.since(Tick(since)) >= unseen_reader_timeout()
    }

    /// The cookie and inode of the program's socket.
    pub fn identity(&self) -> (u64, u64) {
        let control = &self.header().control;
        (control.cookie.load(Relaxed), control.inode.load(Relaxed))
    }

    pub fn set_identity(&self, cookie: u64, inode: u64) {
        let control = &self.header().control;
        control.cookie.store(cookie, Relaxed);
        control.inode.store(inode, Relaxed);
    }
}

#[inline(never)]
fn annotate(store: &Store, record: &Record, flags: Flags) -> Record {
    let mut record = *record;
    if flags.intersects(Flags::STAMPS) && record.arrived_at == 0 {
        record.arrived_at = clock::wall_time();
    }
    if flags.contains(Flags::CAPTURED) {
        store.stop_stamping_if_due(record.arrived_at);
    }
    if flags.contains(Flags::LOCATE) {
        record.flags |= RecordFlags::LOCATED;
    }
    if flags.contains(Flags::COUNT_DROPS) {
        record.drops = store.all_drops();
    }
    record
}

/// How long a socket may go unread before senders conclude that no hook sees its reader.
pub fn unseen_reader_timeout() -> Duration {
    let usual = Duration::from_secs(2);
    settings::get().stall_timeout.filter(|timeout| !timeout.is_zero()).unwrap_or(usual)
}
