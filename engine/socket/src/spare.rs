//! One inbox kept from a closed socket for the next. A client that opens a socket for each request
//! would otherwise spend most of its time making and unmapping inboxes.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard};

use keelgram_proto::Kind;
use keelgram_shm::Inbox;
use keelgram_sys::Result;
use keelgram_sys::fd::PrivateFd;
use keelgram_sys::lock::Lock;

use crate::{Opt, Socket};

/// Counts the events that put every inbox within someone else's reach.
static ERA: AtomicU64 = AtomicU64::new(1);
const SHARED: u64 = 0;

static SPARE: Lock<Option<Housing>> = Lock::new(None);

pub(crate) struct Housing {
    pub inbox: Arc<Inbox>,
    pub file: InboxFile,
}

pub(crate) struct InboxFile {
    fd: Arc<PrivateFd>,
    /// The era in which only this process has had it, or `SHARED`.
    private_in: AtomicU64,
}

impl InboxFile {
    /// For passing to another process.
    pub fn share(&self) -> &PrivateFd {
        self.private_in.store(SHARED, Relaxed);
        &self.fd
    }
}

impl Housing {
    pub fn new(kind: Kind) -> Result<Self> {
        let era = ERA.load(Relaxed);
        match SPARE.lock().take_if(|spare| spare.inbox.kind() == kind) {
            Some(spare) => {
                spare.inbox.format();
                Ok(spare)
            }
            None => Inbox::create(kind).map(|(inbox, fd)| Self::of(inbox.into(), fd.into(), era)),
        }
    }

    pub fn from_another_process(inbox: Inbox, fd: PrivateFd) -> Self {
        Self::of(inbox.into(), fd.into(), SHARED)
    }

    fn of(inbox: Arc<Inbox>, fd: Arc<PrivateFd>, era: u64) -> Self {
        Self { inbox, file: InboxFile { fd, private_in: era.into() } }
    }
}

/// Call at a fork, which the result must outlive, and at a change of user.
pub(crate) fn end_era() -> MutexGuard<'static, Option<Housing>> {
    let mut spare = SPARE.lock();
    ERA.fetch_add(1, Relaxed);
    *spare = None;
    spare
}

impl Drop for Socket {
    fn drop(&mut self) {
        let Some(mut spare) = SPARE.try_lock().filter(|spare| spare.is_none()) else { return };
        let era = self.inbox_file.private_in.load(Relaxed);
        // Only a served socket can have had remote flows, which a wipe leaves.
        if era == ERA.load(Relaxed)
            && Arc::strong_count(&self.inbox) == 1
            && !self.inbox.is(Opt::Served)
            && self.inbox.wipe()
        {
            *spare =
                Some(Housing::of(Arc::clone(&self.inbox), Arc::clone(&self.inbox_file.fd), era));
        }
    }
}
