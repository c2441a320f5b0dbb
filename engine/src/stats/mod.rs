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
const COUNTERS_AT: usize = 128;
/// Threads count in different copies of the counters, so as not to pass a cache line around.
const STRIPES: usize = 16;
const ROWS_AT: usize = COUNTERS_AT + STRIPES * size_of::<Stripe>();
const MESSAGES_AT: usize = ROWS_AT + sessions::ROWS * size_of::<sessions::Row>();
const PAGE_BYTES: usize = MESSAGES_AT + messages::ROWS * size_of::<messages::Row>();

type Stripe = [AtomicU64; 128];
const _: () = assert!(Counter::ALL.len() <= size_of::<Stripe>() / size_of::<AtomicU64>());

struct Page {
    memory: Mapping<PAGE_BYTES>,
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

    #[inline(always)]
    fn stripes(&self) -> &[Stripe] {
        self.memory.slice(COUNTERS_AT, STRIPES)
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
        let of_stripe = |stripe: &Stripe| {
            parts.iter().map(|&part| stripe[part as usize].load(Relaxed)).fold(0, u64::wrapping_add)
        };
        self.stripes().iter().map(of_stripe).fold(0, u64::wrapping_add)
    }
}

/// Made at the first count, so a process that routes nothing has none.
#[inline(always)]
fn page() -> Option<&'static Page> {
    PAGE.get().or_else(|| PAGE.get_or_try_init(Page::create).ok())
}

fn rows_in_use(count: usize) {
    if let Some(page) = page() {
        page.rows_in_use().fetch_max(count as u64, Relaxed);
    }
}

/// `TxPkts` and `RxPkts` are sums of the counts by link, and need no counting.
pub fn add(counter: Counter, amount: u64) {
    add_all([(counter, amount)]);
}

#[inline(always)]
pub fn add_all<const N: usize>(amounts: [(Counter, u64); N]) {
    if let Some(page) = page() {
        let stripe = &page.stripes()[own_stripe()];
        for (counter, amount) in amounts {
            stripe[counter as usize].fetch_add(amount, Relaxed);
        }
    }
}

/// Threads differ in their stacks, whose address costs nothing to read.
#[inline(always)]
fn own_stripe() -> usize {
    let local = 0_u8;
    ((&raw const local).addr() >> 20).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - STRIPES.ilog2())
}

pub fn set(gauge: Counter, level: u64) {
    if let Some(page) = page() {
        page.stripes()[0][gauge as usize].store(level, Relaxed);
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
