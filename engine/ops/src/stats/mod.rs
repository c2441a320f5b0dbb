//! Counters, kept in a page that other processes can read without the program's help.

mod counters;
pub mod files;
pub mod groups;
pub mod messages;
mod metrics;
pub mod report;
pub mod sessions;
mod snapshot;
mod tally;
pub mod tap;
pub mod waits;

use std::ffi::CStr;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

pub use counters::Counter;
use keelgram_sys::fd::{Fork, PrivateFd};
use keelgram_sys::memory::{self, Mapping};
use keelgram_sys::process::{self, PerProcess};
use rustix::mm::MapFlags;
pub use snapshot::Snapshot;
pub use tally::Tally;

const FILE_NAME: &CStr = c"keelgram-stats";
const FORMAT: u64 = u64::from_le_bytes(*b"KGstat\0\x01");
const COUNTERS_AT: usize = 128;
/// Threads count in different copies of the counters, so as not to pass a cache line around. Each lane
/// has two: one for the first thread to come, which needs no locked instruction, and one for the rest.
const LANES: usize = 16;
const STRIPES: usize = 2 * LANES;
const ROWS_AT: usize = COUNTERS_AT + STRIPES * size_of::<Stripe>();
const MESSAGES_AT: usize = ROWS_AT + sessions::ROWS * size_of::<sessions::Row>();
const WAITS_AT: usize = MESSAGES_AT + messages::ROWS * size_of::<messages::Row>();
const PAGE_BYTES: usize = WAITS_AT + waits::ROWS * size_of::<waits::Row>();
// Readers know version 1 by its size.
const _: () = assert!(PAGE_BYTES == 786_560);

type Stripe = [AtomicU64; 128];
const _: () = assert!(Counter::ALL.len() <= size_of::<Stripe>() / size_of::<AtomicU64>());

struct Page {
    memory: Mapping<PAGE_BYTES>,
    first_in_lane: [AtomicU64; LANES],
    /// Readers find the page through this.
    _file: Option<PrivateFd>,
}

static PAGE: PerProcess<Page> = PerProcess::new();

impl Page {
    fn create() -> keelgram_sys::Result<Self> {
        let file = memory::create_file(FILE_NAME, PAGE_BYTES)?;
        let memory = Mapping::new(&file, MapFlags::SHARED)?;
        memory.populate(0, ROWS_AT)?;
        memory.populate(WAITS_AT, PAGE_BYTES - WAITS_AT)?;
        let page = Self::new(memory, PrivateFd::duplicate(file.as_fd(), Fork::Close).ok());
        page.format().store(FORMAT, Relaxed);
        Ok(page)
    }

    /// Maps another process's page, if it is of this version.
    fn open(file: impl AsFd, sharing: MapFlags) -> Option<Self> {
        let page = Self::new(Mapping::new(file, sharing).ok()?, None);
        (page.memory.bytes() == PAGE_BYTES && page.format().load(Relaxed) == FORMAT).then_some(page)
    }

    fn new(memory: Mapping<PAGE_BYTES>, file: Option<PrivateFd>) -> Self {
        Self { memory, first_in_lane: Default::default(), _file: file }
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

    fn waits_in_use(&self) -> &AtomicU64 {
        &self.memory.slice(24, 1)[0]
    }

    fn wait_rows(&self) -> &[waits::Row] {
        self.memory.slice(WAITS_AT, waits::ROWS)
    }

    #[inline(always)]
    fn tap_control(&self) -> &tap::Control {
        &self.memory.slice(32, 1)[0]
    }

    /// The calling thread's, and whether it was the first there.
    #[inline(always)]
    fn lane(&self) -> (usize, bool) {
        let thread = process::thread();
        let lane = (thread.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - LANES.ilog2())) as usize;
        let first = &self.first_in_lane[lane];
        let is_alone = match first.load(Relaxed) {
            0 => first.compare_exchange(0, thread, Relaxed, Relaxed).is_ok(),
            first => first == thread,
        };
        (lane, is_alone)
    }

    #[inline(always)]
    fn add<const N: usize>(&self, amounts: [(Counter, u64); N]) {
        let (lane, is_alone) = self.lane();
        for (counter, amount) in amounts {
            if is_alone {
                let count = &self.stripes()[LANES + lane][counter as usize];
                count.store(count.load(Relaxed).wrapping_add(amount), Relaxed);
            } else {
                self.stripes()[lane][counter as usize].fetch_add(amount, Relaxed);
            }
        }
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

/// Makes the page before anything is counted, so that a capture sees a forked daemon's first datagram.
pub fn publish() {
    page();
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
        page.add(amounts);
    }
}

/// Counts a datagram that has come. Returns whether the [`tap`] wants it, which this way costs no
/// second search for the page.
#[inline(always)]
#[must_use]
pub fn add_received(by_link: Counter, bytes: usize) -> bool {
    page().is_some_and(|page| {
        page.add([(by_link, 1), (Counter::RxBytes, bytes as u64)]);
        page.tap_control().is_leased()
    })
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

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn threads_that_share_a_lane_lose_no_count() {
        let (threads, counts) = (4 * LANES, 100_000);
        let (page, start) = (Page::create().unwrap(), Barrier::new(threads));
        std::thread::scope(|scope| {
            for _ in 0..threads {
                scope.spawn(|| {
                    start.wait();
                    (0..counts).for_each(|_| page.add([(Counter::TxBytes, 3)]));
                });
            }
        });
        assert_eq!(page.value(Counter::TxBytes), 3 * counts * threads as u64);
    }
}
