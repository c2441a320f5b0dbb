//! One inbox kept from a closed socket for the next. A client that opens a socket for each request
//! would otherwise spend most of its time making and unmapping inboxes.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use keelgram_proto::Kind;
use keelgram_shm::Inbox;
use keelgram_sys::Result;
use keelgram_sys::fd::PrivateFd;

use crate::runtime::order::{Guard, Rank, Ranked};

/// In place of an epoch: another process may have the inbox.
const SHARED: u64 = 0;

/// An inbox and its file.
pub(crate) struct InboxHandle {
    inbox: Arc<Inbox>,
    file: Arc<PrivateFd>,
    /// The epoch in which only this process has had it, or `SHARED`.
    private_in: AtomicU64,
}

impl InboxHandle {
    pub fn from_another_process(inbox: Inbox, file: PrivateFd) -> Self {
        Self { inbox: inbox.into(), file: file.into(), private_in: SHARED.into() }
    }

    #[inline(always)]
    pub fn inbox(&self) -> &Arc<Inbox> {
        &self.inbox
    }

    pub fn share_file(&self) -> BorrowedFd<'_> {
        self.private_in.store(SHARED, Relaxed);
        self.file.as_fd()
    }
}

pub(crate) struct InboxPool {
    /// Counts the events that put every inbox within someone else's reach.
    epoch: AtomicU64,
    spare: Ranked<Option<InboxHandle>>,
}

impl InboxPool {
    pub const fn new() -> Self {
        Self { epoch: AtomicU64::new(SHARED + 1), spare: Ranked::new(Rank::InboxPool, None) }
    }

    /// The spare inbox, or else a new one.
    pub fn take(&self, kind: Kind) -> Result<InboxHandle> {
        let private_in = self.epoch.load(Relaxed).into();
        if let Some(spare) = self.spare.lock().take_if(|spare| spare.inbox.kind() == kind) {
            spare.inbox.format();
            return Ok(spare);
        }
        let (inbox, file) = Inbox::create(kind)?;
        Ok(InboxHandle { inbox: inbox.into(), file: file.into(), private_in })
    }

    /// Keeps a closed socket's inbox, if nobody else can reach it and it is quick to wipe.
    pub fn offer(&self, InboxHandle { inbox, file, private_in }: &InboxHandle) {
        let Some(mut spare) = self.spare.try_lock().filter(|spare| spare.is_none()) else { return };
        let epoch = private_in.load(Relaxed);
        if epoch == self.epoch.load(Relaxed) && Arc::strong_count(inbox) == 1 && inbox.wipe() {
            *spare = Some(InboxHandle {
                inbox: Arc::clone(inbox),
                file: Arc::clone(file),
                private_in: epoch.into(),
            });
        }
    }

    /// Call at a fork, which the result must outlive, and at a change of user.
    pub fn end_epoch(&self) -> Guard<'_, Option<InboxHandle>> {
        let mut spare = self.spare.lock();
        self.epoch.fetch_add(1, Relaxed);
        *spare = None;
        spare
    }
}
