//! One row for each receiver that has held up this process's sends, for `keelgram stat`.

use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use keelgram_proto::Kind;
use keelgram_sys::clock::Tick;
use keelgram_sys::lock::Lock;
use keelgram_sys::memory::Atomics;
use keelgram_sys::process::PerProcess;
use keelgram_sys::sockaddr;
use zerocopy::FromBytes;

use super::Page;

/// The first has no receiver: it takes the figures of those that have made way for newer ones.
pub(super) const ROWS: usize = 112;

static WRITING: PerProcess<Lock<()>> = PerProcess::new();

#[derive(FromBytes)]
#[repr(C)]
pub(super) struct Row {
    /// The address, and then the kind above the port.
    receiver: [AtomicU64; 3],
    nanoseconds: AtomicU64,
    refusals: AtomicU64,
    used_at: AtomicU64,
}

// SAFETY: its fields are atomics.
unsafe impl Atomics for Row {}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WaitRow {
    /// `None` for all those that no longer have a row of their own.
    pub receiver: Option<(Kind, SocketAddr)>,
    /// In blocking sends, summed over threads.
    pub waited: Duration,
    /// Non-blocking sends that found no room.
    pub refusals: u64,
}

pub fn add_wait(kind: Kind, receiver: SocketAddr, time: Duration) {
    super::page().inspect(|page| add(page, (kind, receiver), time.as_nanos() as u64, 0));
}

pub fn add_refusal(kind: Kind, receiver: SocketAddr) {
    super::page().inspect(|page| add(page, (kind, receiver), 0, 1));
}

fn add(page: &Page, (kind, address): (Kind, SocketAddr), nanoseconds: u64, refusals: u64) {
    let [high, low] = sockaddr::ip_words(address.ip());
    let receiver = [high, low, u64::from(kind == Kind::Rds) << 16 | u64::from(address.port())];
    let _alone = WRITING.get_or_init(Lock::default).lock();
    let (others, rows) = (&page.wait_rows()[0], &page.wait_rows()[1..]);
    let row = rows.iter().find(|row| row.receiver() == receiver).unwrap_or_else(|| {
        let row = rows.iter().min_by_key(|row| row.used_at.load(Relaxed)).unwrap_or(others);
        others.add(row.nanoseconds.swap(0, Relaxed), row.refusals.swap(0, Relaxed));
        row.receiver.iter().zip(receiver).for_each(|(word, value)| word.store(value, Relaxed));
        page.waits_in_use().store(ROWS as u64, Release);
        row
    });
    row.add(nanoseconds, refusals);
    row.used_at.store(Tick::now().0, Relaxed);
}

pub(super) fn read(page: &Page) -> Vec<WaitRow> {
    let rows = page.wait_rows().iter().take(page.waits_in_use().load(Acquire) as usize);
    let decode = |(index, row): (usize, &Row)| {
        let [high, low, port] = row.receiver();
        let kind = if port >> 16 == 0 { Kind::Udp } else { Kind::Rds };
        let address = SocketAddr::new(sockaddr::ip_from_words([high, low]), port as u16);
        WaitRow {
            receiver: (index != 0).then_some((kind, address)),
            waited: Duration::from_nanos(row.nanoseconds.load(Relaxed)),
            refusals: row.refusals.load(Relaxed),
        }
    };
    let rows = rows.enumerate().map(decode);
    rows.filter(|row| !row.waited.is_zero() || row.refusals != 0).collect()
}

impl Row {
    fn receiver(&self) -> [u64; 3] {
        self.receiver.each_ref().map(|word| word.load(Relaxed))
    }

    /// Only for the holder of `WRITING`.
    fn add(&self, nanoseconds: u64, refusals: u64) {
        for (total, more) in [(&self.nanoseconds, nanoseconds), (&self.refusals, refusals)] {
            total.store(total.load(Relaxed).wrapping_add(more), Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_receiver_always_gets_a_row_and_no_time_is_lost() {
        let page = Page::create().unwrap();
        let receiver = |port| (Kind::Rds, SocketAddr::from(([10, 0, 0, 1], port)));
        for port in (1..=500).chain([500]) {
            add(&page, receiver(port), 1000, 1);
        }
        let rows = read(&page);
        let waited = Duration::from_micros(2);
        assert!(rows.contains(&WaitRow { receiver: Some(receiver(500)), waited, refusals: 2 }));
        assert_eq!((rows.len(), rows[0].receiver), (ROWS, None));
        assert_eq!(rows.iter().map(|row| row.waited).sum::<Duration>().as_micros(), 501);
    }
}
