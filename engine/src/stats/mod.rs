//! Counters, kept in a page that other processes can read without the program's help.

mod counters;
pub mod messages;
pub mod report;
pub mod sessions;
mod survey;

use std::ffi::CStr;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

pub use counters::Counter;
use rustix::mm::MapFlags;
pub use survey::{Engine, SocketRow, survey};

use crate::sys::fd::{Fork, PrivateFd};
use crate::sys::memory::{self, Mapping};
use crate::sys::process::PerProcess;

const FILE_NAME: &CStr = c"keelgram-stats";
const FORMAT: u64 = u64::from_le_bytes(*b"KGstat\0\x01");
const COUNTERS_AT: usize = 64;
const ROWS_AT: usize = 4096;
const MESSAGES_AT: usize = ROWS_AT + sessions::ROWS * size_of::<sessions::Row>();
const PAGE_BYTES: usize = MESSAGES_AT + messages::ROWS * size_of::<messages::Row>();

struct Page {
    memory: Mapping,
    /// Readers find the page through this.
    _file: Option<PrivateFd>,
}

static PAGE: PerProcess<Page> = PerProcess::new();

impl Page {
    fn create() -> crate::sys::Result<Self> {
        let file = memory::create_file(FILE_NAME, PAGE_BYTES)?;
        let memory = Mapping::new(&file, MapFlags::SHARED)?;
        let page = Self { memory, _file: PrivateFd::duplicate(file.as_fd(), Fork::Close).ok() };
        page.format().store(FORMAT, Relaxed);
        Ok(page)
    }

    fn format(&self) -> &AtomicU64 {
        &self.memory.slice(0, 1)[0]
    }

    fn rows_in_use(&self) -> &AtomicU64 {
        &self.memory.slice(8, 1)[0]
    }

    #[inline]
    fn counter(&self, counter: Counter) -> &AtomicU64 {
        &self.memory.slice(COUNTERS_AT, Counter::ALL.len())[counter as usize]
    }

    fn rows(&self) -> &[sessions::Row] {
        self.memory.slice(ROWS_AT, sessions::ROWS)
    }

    fn messages_in_use(&self) -> &AtomicU64 {
        &self.memory.slice(16, 1)[0]
    }

    fn message_rows(&self) -> &[messages::Row] {
        self.memory.slice(MESSAGES_AT, messages::ROWS)
    }

    fn value(&self, counter: Counter) -> u64 {
        use Counter::*;
        let parts: &[Counter] = match counter {
            TxPkts => &[TxShm, TxVerbs, TxTcp],
            RxPkts => &[RxShm, RxVerbs, RxTcp],
            _ => &[counter],
        };
        parts.iter().fold(0, |sum, &part| sum.wrapping_add(self.counter(part).load(Relaxed)))
    }
}

/// Made at the first count, so a process that routes nothing has none.
#[inline]
fn page() -> Option<&'static Page> {
    PAGE.get().or_else(|| PAGE.get_or_try_init(Page::create).ok())
}

fn rows_in_use(count: usize) {
    if let Some(page) = page() {
        page.rows_in_use().fetch_max(count as u64, Relaxed);
    }
}

/// `TxPkts` and `RxPkts` are sums of the counts by link, and need no counting.
#[inline]
pub fn add(counter: Counter, amount: u64) {
    if let Some(page) = page() {
        page.counter(counter).fetch_add(amount, Relaxed);
    }
}

pub fn set(gauge: Counter, level: u64) {
    if let Some(page) = page() {
        page.counter(gauge).store(level, Relaxed);
    }
}

/// This process's own count.
pub fn get(counter: Counter) -> u64 {
    PAGE.get().map_or(0, |page| page.value(counter))
}

/// Whether this process has counted anything.
pub fn exists() -> bool {
    PAGE.get().is_some()
}
