//! An epoll of the library's own, whose entries follow a descriptor that changes its number.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::{Arc, MutexGuard, Weak};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use super::Result;
use super::fd::{Fork, PrivateFd, borrow};
use super::lock::Lock;
use super::process::PerProcess;

/// By descriptor, and then by the address of the epoll.
type Entries = BTreeMap<(RawFd, usize), (Weak<PrivateFd>, u64, EventFlags)>;

fn entries() -> MutexGuard<'static, Entries> {
    static ENTRIES: PerProcess<Lock<Entries>> = PerProcess::new();
    ENTRIES.get_or_init(Lock::default).lock()
}

pub struct PrivateEpoll(Arc<PrivateFd>);

impl PrivateEpoll {
    pub fn new() -> io::Result<Self> {
        Ok(Self(PrivateFd::new(epoll::create(CreateFlags::CLOEXEC)?, Fork::Close)?.into()))
    }

    pub fn add(&self, fd: impl AsFd, token: u64, interest: EventFlags) -> Result<()> {
        let mut entries = entries();
        epoll::add(self, &fd, EventData::new_u64(token), interest)?;
        entries.insert(self.key(fd), (Arc::downgrade(&self.0), token, interest));
        Ok(())
    }

    pub fn modify(&self, fd: impl AsFd, token: u64, interest: EventFlags) -> Result<()> {
        let mut entries = entries();
        epoll::modify(self, &fd, EventData::new_u64(token), interest)?;
        entries.insert(self.key(fd), (Arc::downgrade(&self.0), token, interest));
        Ok(())
    }

    pub fn remove(&self, fd: impl AsFd) {
        let mut entries = entries();
        let _ = epoll::delete(self, &fd);
        entries.remove(&self.key(fd));
    }

    fn key(&self, fd: impl AsFd) -> (RawFd, usize) {
        (fd.as_fd().as_raw_fd(), Arc::as_ptr(&self.0).addr())
    }
}

impl AsFd for PrivateEpoll {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Moves the entries of `old` to the number that `change` gives it.
pub(crate) fn renumber(
    old: RawFd,
    change: impl FnOnce() -> Result<Option<RawFd>>,
) -> Result<Option<RawFd>> {
    let mut entries = entries();
    let Some(new) = change()? else { return Ok(None) };
    let keys: Vec<_> = entries.range((old, 0)..=(old, usize::MAX)).map(|(&key, _)| key).collect();
    for key in keys {
        let Some((owner, token, interest)) = entries.remove(&key) else { continue };
        // The deletion fails for an entry of an earlier descriptor with this number.
        if let Some(epoll) = owner.upgrade().filter(|it| epoll::delete(it, borrow(old)).is_ok()) {
            epoll::add(&epoll, borrow(new), EventData::new_u64(token), interest)?;
            entries.insert((new, key.1), (owner, token, interest));
        }
    }
    Ok(Some(new))
}
