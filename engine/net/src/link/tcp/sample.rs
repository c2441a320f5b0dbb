//! What the kernel knows about a connection.

use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use linux_raw_sys::net::tcp_info;

/// From `TCP_INFO`. A field that the kernel is too old to have is 0.
#[derive(Clone, Copy, Default)]
pub struct Sample {
    /// Probes of a closed window that have had no answer.
    pub probes: u8,
    pub segment_bytes: u32,
    pub unacknowledged_segments: u32,
    /// Segments that the peer has, behind one that it lacks.
    pub selectively_acknowledged_segments: u32,
    pub acknowledged_bytes: u64,
    pub unsent_bytes: u32,
    pub min_round_trip_micros: u32,
    /// In order or not.
    pub delivered_segments: u32,
    pub window_bytes: u32,
}

impl Sample {
    /// All zeros if the kernel will not say, which reads as settled.
    pub fn take(socket: impl AsFd) -> Self {
        let (fd, mut length) =
            (socket.as_fd().as_raw_fd(), size_of::<tcp_info>() as libc::socklen_t);
        // SAFETY: the kernel writes at most `length` bytes, and any bits are a valid `tcp_info`.
        let info = unsafe {
            let mut info: tcp_info = std::mem::zeroed();
            libc::getsockopt(
                fd,
                libc::IPPROTO_TCP,
                libc::TCP_INFO,
                (&raw mut info).cast(),
                &mut length,
            );
            info
        };
        Self {
            probes: info.tcpi_probes,
            segment_bytes: info.tcpi_snd_mss,
            unacknowledged_segments: info.tcpi_unacked,
            selectively_acknowledged_segments: info.tcpi_sacked,
            acknowledged_bytes: info.tcpi_bytes_acked,
            unsent_bytes: info.tcpi_notsent_bytes,
            min_round_trip_micros: info.tcpi_min_rtt,
            delivered_segments: info.tcpi_delivered,
            window_bytes: info.tcpi_snd_wnd,
        }
    }

    pub fn round_trip(&self) -> Duration {
        Duration::from_micros(self.min_round_trip_micros.min(1_000_000).into())
    }
}
