//! Options that describe a socket's queue, and so must count routed datagrams too.

use std::ffi::c_int;

use crate::Socket;

/// About what Linux charges a receive buffer for a datagram, beyond its payload.
const OVERHEAD_BYTES: usize = 768;

impl Socket {
    /// Corrects the kernel's answer to `getsockopt` at `SOL_SOCKET`.
    pub fn amend_udp_option(&self, name: c_int, value: &mut [u8]) {
        let Some(first) = value.first_chunk_mut() else { return };
        let (kernels, queue) = (i32::from_ne_bytes(*first), self.inbox.queue());
        let amended = match name {
            // Linux notes it for connected sockets only. Here the reader's processor does the work.
            libc::SO_INCOMING_CPU
                if kernels < 0 && self.names().peer.is_some() && queue.end() != 0 =>
            {
                rustix::thread::sched_getcpu() as i32
            }
            libc::SO_MEMINFO => {
                let depth = queue.depth();
                let bytes =
                    depth.bytes.saturating_add(depth.datagrams.saturating_mul(OVERHEAD_BYTES));
                kernels.saturating_add(bytes.try_into().unwrap_or(i32::MAX))
            }
            _ => kernels,
        };
        *first = amended.to_ne_bytes();
    }
}
