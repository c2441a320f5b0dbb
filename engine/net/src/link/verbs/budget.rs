//! How the locked-memory limit is divided between queues and buffers.
//!
//! Adapters pin their queues too, and the sizes here are a ConnectX's. It gives each request of a
//! send queue 196 bytes plus the inline size, rounded up to 64, and rounds the queue up to a power
//! of two. A lean channel then locks about 26 KiB: 12 of queues, 5 of completions, 4 of mailbox and
//! 5 of small buffers. A hundred sessions take 5.2 MiB, and leave large buffers their 2.5.

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::credit::LARGE_BYTES;
use super::raw::{MAX_DEPTH, Shape};

/// Almost 2 MiB in flight, which fills 400 Gb/s over a round trip of 40 µs.
const DEEP: Shape = Shape { depth: MAX_DEPTH, inline_bytes: 256 };
/// The most that fits a send queue of 8 KiB, with a 64-byte datagram still inline.
const LEAN: Shape = Shape { depth: 24, inline_bytes: 124 };
const LEAN_CHANNEL_BYTES: u64 = 26 << 10;
/// Each this much of the limit allows one deep channel.
const LIMIT_PER_DEEP_CHANNEL: u64 = 1 << 20;

/// Large buffers of one device.
pub const FEWEST_BUFFERS: usize = 4;
const MAX_BUFFERS: usize = 1024;

/// How much memory this process may lock, and how much verbs call for. All in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LockedMemory {
    /// `None` if there is none, or it does not bind this process.
    pub limit: Option<u64>,
    /// Below this, verbs are not used.
    pub needed: u64,
    /// Below this, one stream cannot keep a megabyte in flight.
    pub wanted: u64,
}

pub fn locked_memory() -> LockedMemory {
    LockedMemory::under(getrlimit(Resource::Memlock).current.filter(|_| !is_exempt()))
}

/// The capability counts only in the first user namespace.
fn is_exempt() -> bool {
    const FIRST_NAMESPACE: u64 = 0xEFFF_FFFD;
    capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK))
        && !rustix::fs::stat(c"/proc/self/ns/user").is_ok_and(|it| it.st_ino != FIRST_NAMESPACE)
}

impl LockedMemory {
    fn under(limit: Option<u64>) -> Self {
        Self { limit, needed: 512 << 10, wanted: 8 << 20 }
    }

    fn for_buffers(&self) -> u64 {
        self.limit.unwrap_or(u64::MAX) / 16 * 5
    }

    /// The most large buffers for each of `devices` that have channels.
    pub(super) fn buffers(&self, devices: usize) -> usize {
        let share = self.for_buffers() / LARGE_BYTES as u64 / devices.max(1) as u64;
        (share as usize).clamp(FEWEST_BUFFERS, MAX_BUFFERS)
    }

    /// The queues of a channel that joins this many.
    pub(super) fn shape(&self, channels: usize) -> Shape {
        let deep_channels = self.limit.unwrap_or(u64::MAX) / LIMIT_PER_DEEP_CHANNEL;
        if (channels as u64) < deep_channels { DEEP } else { LEAN }
    }

    /// About how many sessions fit, on a ConnectX.
    pub fn sessions(&self) -> Option<u64> {
        let rest = self.limit? - self.for_buffers();
        Some(rest / 20 * 19 / (2 * LEAN_CHANNEL_BYTES))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_in_use_share_the_buffers() {
        let usual = LockedMemory::under(Some(8 << 20));
        assert_eq!([1, 2, 100].map(|devices| usual.buffers(devices)), [80, 40, FEWEST_BUFFERS]);
        assert_eq!(LockedMemory::under(None).buffers(8), MAX_BUFFERS);
    }

    #[test]
    fn the_first_channels_are_deep() {
        let usual = LockedMemory::under(Some(8 << 20));
        assert_eq!([0, 7, 8].map(|channels| usual.shape(channels)), [DEEP, DEEP, LEAN]);
        assert_eq!(LockedMemory::under(None).shape(10_000), DEEP);
    }
}
