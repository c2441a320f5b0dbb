//! The devices that have channels, as the data path sees them.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use keelgram_sys::slow;
use rustix::event::epoll::EventFlags;

use super::endpoints::Endpoints;
use super::pool::Pool;
use super::raw::Extension;
use crate::link::poller::Poller;

pub struct DataPath {
    adapter: u64,
    endpoints: Endpoints,
    pool: Pool,
}

pub struct DataPaths {
    open: Vec<DataPath>,
    /// Watches every pool.
    poller: Poller,
}

impl DataPaths {
    pub fn new() -> io::Result<Self> {
        Ok(Self { open: Vec::new(), poller: Poller::new()? })
    }

    pub fn insert(&mut self, adapter: u64, pool: Pool) -> io::Result<()> {
        let added = self.poller.add(&pool, adapter, EventFlags::IN);
        match added {
            Ok(()) => self.open.push(DataPath { adapter, endpoints: Endpoints::default(), pool }),
            Err(_) => slow::when_allowed(move || drop(pool)),
        }
        added
    }

    /// Dropping the result is slow.
    pub fn remove(&mut self, adapter: u64) -> Option<DataPath> {
        let removed = self.open.extract_if(.., |it| it.adapter == adapter).next();
        removed.inspect(|it| self.poller.remove(&it.pool))
    }

    pub fn get(&mut self, adapter: u64) -> Option<(&mut Endpoints, &mut Pool)> {
        self.open.iter_mut().find(|it| it.adapter == adapter).map(DataPath::parts)
    }

    pub fn iter(&mut self) -> impl Iterator<Item = (&mut Endpoints, &mut Pool)> {
        self.open.iter_mut().map(DataPath::parts)
    }

    /// The memory that each adapter is waiting for.
    pub fn extensions(&mut self) -> Vec<(u64, Extension)> {
        let stocks = self.open.iter_mut().map(|it| (it.adapter, it.pool.large()));
        let short = stocks.filter(|(_, stock)| stock.is_short());
        short.map(|(adapter, stock)| (adapter, stock.next_extension())).collect()
    }
}

impl DataPath {
    fn parts(&mut self) -> (&mut Endpoints, &mut Pool) {
        (&mut self.endpoints, &mut self.pool)
    }
}

impl AsFd for DataPaths {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}
