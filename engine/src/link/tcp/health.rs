//! Finds silent loss from what the kernel knows about a connection.
//!
//! The peer's kernel acknowledges bytes even while its process is stopped, until its window closes.
//! So the path has failed only if the window is open and nothing is acknowledged.
//! `TCP_USER_TIMEOUT` cannot tell the two apart, and never fires before the first 200 ms retry.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};

/// A host answers window probes at a limited rate, so one or two may go unanswered.
const UNANSWERED_PROBES_OF_A_DEAD_PATH: u8 = 4;

/// The start of Linux's `struct tcp_info`, up to the last field of version 5.4.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Sample {
    _state: [u8; 3],
    probes: u8,
    _options: [u32; 3],
    segment_bytes: u32,
    _receive_segment_bytes: u32,
    unacknowledged_segments: u32,
    _times: [u32; 29],
    unsent_bytes: u32,
    min_round_trip_micros: u32,
    _rates: [u32; 10],
    delivered_segments: u32,
    _totals: [u32; 8],
    window_bytes: u32,
}

impl Sample {
    /// All zeros if the kernel will not say, which reads as settled.
    pub fn take(socket: BorrowedFd<'_>) -> Self {
        let mut sample = Self::default();
        let mut length = size_of::<Self>() as libc::socklen_t;
        let (fd, place) = (socket.as_raw_fd(), (&raw mut sample).cast());
        // SAFETY: the kernel writes at most `length` bytes, and any bits are a valid `Sample`.
        unsafe { libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, place, &mut length) };
        sample
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Everything written has been acknowledged.
    Settled,
    /// Bytes are on their way, or the peer is not reading.
    Waiting,
    /// Nothing was acknowledged since the last look.
    Silent,
    Failed,
}

#[derive(Default)]
pub struct Health {
    /// The count of delivered segments, and when it was first seen with bytes outstanding.
    progress: Option<(u32, Instant)>,
}

impl Health {
    pub fn judge(&mut self, sample: Sample, now: Instant, timeout: Duration) -> Verdict {
        let previous = self.progress.take();
        let is_in_flight = sample.unacknowledged_segments > 0;
        if !is_in_flight && sample.unsent_bytes == 0 {
            return Verdict::Settled;
        }
        let needed = if is_in_flight { 1 } else { sample.unsent_bytes.min(sample.segment_bytes) };
        if sample.window_bytes < needed {
            let is_dead = sample.probes >= UNANSWERED_PROBES_OF_A_DEAD_PATH;
            return if is_dead { Verdict::Failed } else { Verdict::Waiting };
        }
        let since = previous.filter(|(count, _)| *count == sample.delivered_segments);
        self.progress = since.or(Some((sample.delivered_segments, now)));
        let round_trip = Duration::from_micros(sample.min_round_trip_micros.min(1_000_000).into());
        match since {
            None => Verdict::Waiting,
            // The bytes were written up to one look before they were first seen.
            Some((_, since)) if now - since >= timeout * 5 / 6 + 3 * round_trip => Verdict::Failed,
            Some(_) => Verdict::Silent,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use super::*;

    const TIMEOUT: Duration = Duration::from_millis(150);

    /// The verdicts at 0, 100 and 200 ms.
    fn verdicts(sample_at: impl Fn(u32) -> Sample) -> [Verdict; 3] {
        let (mut health, start) = (Health::default(), Instant::now());
        let step = Duration::from_millis(100);
        [0, 1, 2].map(|look| health.judge(sample_at(look), start + step * look, TIMEOUT))
    }

    fn open_window() -> Sample {
        Sample { window_bytes: 65_535, segment_bytes: 1448, ..Sample::default() }
    }

    #[test]
    fn the_layout_is_the_kernels() {
        let offsets = [
            offset_of!(Sample, segment_bytes),
            offset_of!(Sample, unacknowledged_segments),
            offset_of!(Sample, unsent_bytes),
            offset_of!(Sample, delivered_segments),
            offset_of!(Sample, window_bytes),
        ];
        assert_eq!(offsets, [16, 24, 144, 192, 228]);
    }

    #[test]
    fn unanswered_or_unsendable_bytes_fail_the_path() {
        let lost = Sample { unacknowledged_segments: 1, ..open_window() };
        let unroutable = Sample { unsent_bytes: 4, ..open_window() };
        for sample in [lost, unroutable] {
            assert_eq!(verdicts(|_| sample), [Verdict::Waiting, Verdict::Silent, Verdict::Failed]);
        }
    }

    #[test]
    fn a_busy_path_that_delivers_is_well() {
        let busy = Sample { unacknowledged_segments: 9, ..open_window() };
        let at = |look| Sample { delivered_segments: look, ..busy };
        assert_eq!(verdicts(at), [Verdict::Waiting; 3]);
    }

    #[test]
    fn a_closed_window_fails_only_when_its_probes_go_unanswered() {
        let stopped = Sample { unsent_bytes: 9000, window_bytes: 100, ..open_window() };
        assert_eq!(verdicts(|_| stopped), [Verdict::Waiting; 3]);
        assert_eq!(verdicts(|_| Sample { probes: 4, ..stopped })[0], Verdict::Failed);
    }
}
