//! What the kernel knows about a connection.

use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

/// The start of Linux's `struct tcp_info`, up to the last field of version 5.4.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Sample {
    pub _state: [u8; 3],
    /// Probes of a closed window that have had no answer.
    pub probes: u8,
    pub _options: [u32; 3],
    pub segment_bytes: u32,
    pub _receive_segment_bytes: u32,
    pub unacknowledged_segments: u32,
    /// Segments that the peer has, behind one that it lacks.
    pub selectively_acknowledged_segments: u32,
    pub _times: [u32; 22],
    pub acknowledged_bytes: u64,
    pub _received: [u32; 4],
    pub unsent_bytes: u32,
    pub min_round_trip_micros: u32,
    pub _rates: [u32; 10],
    /// In order or not.
    pub delivered_segments: u32,
    pub _totals: [u32; 8],
    pub window_bytes: u32,
}

impl Sample {
    /// All zeros if the kernel will not say, which reads as settled.
    pub fn take(socket: impl AsFd) -> Self {
        let mut sample = Self::default();
        let mut length = size_of::<Self>() as libc::socklen_t;
        let (fd, place) = (socket.as_fd().as_raw_fd(), (&raw mut sample).cast());
        // SAFETY: the kernel writes at most `length` bytes, and any bits are a valid `Sample`.
        unsafe { libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, place, &mut length) };
        sample
    }

    pub fn round_trip(&self) -> Duration {
        Duration::from_micros(self.min_round_trip_micros.min(1_000_000).into())
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use super::*;

    #[test]
    fn the_layout_is_the_kernels() {
        let offsets = [
            offset_of!(Sample, segment_bytes),
            offset_of!(Sample, unacknowledged_segments),
            offset_of!(Sample, selectively_acknowledged_segments),
            offset_of!(Sample, acknowledged_bytes),
            offset_of!(Sample, unsent_bytes),
            offset_of!(Sample, delivered_segments),
            offset_of!(Sample, window_bytes),
        ];
        assert_eq!(offsets, [16, 24, 28, 120, 144, 192, 228]);
    }
}
