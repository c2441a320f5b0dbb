//! The thin, typed edge between the engine and Linux.

pub mod background;
pub mod clock;
pub mod cmsg;
pub mod diag;
pub mod epoll;
pub mod fd;
pub mod fork_lock;
pub mod lock;
pub mod membership;
pub mod memory;
pub mod netlink;
mod postponed;
pub mod process;
pub mod procfs;
pub mod raw;
pub mod renumber;
pub mod reserve;
pub mod route;
pub mod sandbox;
pub mod section;
pub mod sleep;
pub mod slow;
pub mod sockaddr;
pub mod socket_filter;
pub mod spare_stack;
pub mod table;
mod throttle;
pub mod uring;
pub mod users;
mod wide_poll;

pub use postponed::Hold;
pub use rustix::io::Errno;
pub use throttle::Throttle;

pub type Result<T, E = Errno> = std::result::Result<T, E>;

/// The errno behind a standard error.
pub fn errno_of(error: &std::io::Error) -> Errno {
    Errno::from_io_error(error).unwrap_or(Errno::IO)
}

/// Marks a branch as rare, so that the others get the registers and come first.
#[cold]
#[inline(always)]
pub fn unlikely() {}
